"""The flags that several commands share.

Each alias here annotates one parameter of a command. A dataclass groups several flags: a command
that takes it as a parameter gets a flag for each of its fields (see `_for_typer`).
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from sparsecal import _schemes
from sparsecal._data.messages import template_options
from sparsecal._errors import InputError
from sparsecal._run.plan import MAX_DENSE_PREFIX, PROMPT, check_dense_prefix

RunFolder = Annotated[Path, Argument(help="A run: the folder that a calibration wrote.")]
RunOrExport = Annotated[Path, Argument(help="The folder of a calibration run, or of an export.")]
NewRunFolder = Annotated[
    Path | None,
    Option("--output", "-o", help="The new run's folder. By default in calibration_data/runs."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier output.")]
OtherSparsity = Annotated[
    float | None,
    Option("--sparsity", "-s", help="The fraction of inputs to zero. By default, the run's."),
]

Model = Annotated[
    str | None, Option("--model", "-m", help="The model's Hub id or folder. By default, the run's.")
]
Revision = Annotated[
    str | None, Option(help="A branch, tag or commit of the model on the Hub. A run remembers it.")
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Allow the checkpoint's own Python code to run.")
]


def _parse_template_options(text: str) -> dict[str, Any]:
    with suppress(InputError):
        return template_options(text)
    raise BadParameter(f'give JSON such as {{"enable_thinking": false}}, not {text!r}')


ChatTemplateKwargs = Annotated[
    Any,
    Option(parser=_parse_template_options, metavar="JSON", help="Variables for the chat template."),
]
Include = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Use only layers with such names; repeatable.")
]
Exclude = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Skip layers with such names; repeatable.")
]
Simulate = Annotated[
    Literal["fp16", "bf16", "bf16-truncate"] | None,
    Option(help="Round each linear layer's inputs to 16 bits, as a device in that format would."),
]


def _parse_dense_prefix(text: str) -> int | str:
    with suppress(ValueError):
        return check_dense_prefix(text if text == PROMPT else int(text))
    raise BadParameter(f"give {PROMPT} or a number from 0 to {MAX_DENSE_PREFIX:,}, not {text!r}")


DensePrefixFlag = Annotated[
    Any,
    Option(
        parser=_parse_dense_prefix,
        metavar="N|prompt",
        help="Leave the first N tokens of each sequence unmasked, or the whole prompt. Use prompt "
        "for a model that generates text, since masks speed up only the decoded tokens.",
    ),
]
Unrounded = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Do not quantize layers with such names; repeatable."),
]


@dataclass
class QuantizationFlags:
    """The flags that say how to quantize the weights. The fields are arguments of `evaluate`."""

    weights: Annotated[
        _schemes.Weights | None,
        Option(
            help="Quantize the weights with this scheme, for the CPU. int4+4 adds 4 more bits that "
            "only large activations read, and int4+ does so for a tenth of the weights. "
            "int4+ needs a run made with --channels, --refine or --allocate."
        ),
    ] = None
    unrounded: Unrounded = None

    def __post_init__(self) -> None:
        _schemes.check_weights(self.weights, self.unrounded)


@dataclass
class MaskFlags:
    """The flags that say how to apply a run's thresholds. The fields are the options of a plan."""

    clip: Annotated[
        bool, Option("--clip", help="Also clamp inputs to the largest value seen in calibration.")
    ] = False
    dense_prefix: DensePrefixFlag = 1
    include: Include = None
    exclude: Exclude = None


@dataclass
class LoadingFlags:
    """The flags that say how to load a checkpoint, in which dtype, and onto which device."""

    dtype: Annotated[
        Literal["auto", "fp32", "fp16", "bf16"],
        Option(
            help="The dtype to load the model in. auto is the checkpoint's, but calibrating and "
            "scoring use fp32 on a CPU that is slow at 16 bits, if the model then fits in memory."
        ),
    ] = "auto"
    device: Annotated[
        str | None,
        Option(
            help="A device such as cpu, cuda:1 or mps; or auto, to spread the model over all "
            "devices and offload the rest. By default, the best device for the weights."
        ),
    ] = None
    max_memory: Annotated[
        str | None, Option(help="With --device auto: the memory to use per device, such as 8GB.")
    ] = None
    trust_remote_code: TrustRemoteCode = False
    revision: Revision = None

    def prefer_cpu_for(self, weights: str | None) -> None:
        """Default to the CPU if `weights` names a quantization scheme, whose kernels are there."""
        self.device = self.device or ("cpu" if weights else None)
