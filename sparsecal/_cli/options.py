"""Flags that several commands share. A parameter that is a dataclass stands for its fields."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from sparsecal import _schemes
from sparsecal._data.messages import template_options
from sparsecal._errors import InputError
from sparsecal._run.plan import MAX_DENSE_PREFIX, PROMPT, check_dense_prefix

RunFolder = Annotated[Path, Argument(help="A run's folder.", show_default=False)]
RunOrExport = Annotated[
    Path, Argument(help="A run's folder, or an exported one.", show_default=False)
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is at the output.")]
OtherSparsity = Annotated[
    float | None, Option("--sparsity", "-s", help="Another target than the run's.")
]

Model = Annotated[
    str | None, Option("--model", "-m", help="Hub id or folder. By default, the run's.")
]
Revision = Annotated[
    str | None, Option(help="A branch, tag or commit of the model on the Hub. A run remembers it.")
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Allow the model's own Python code to run.")
]


def _template_options(text: str) -> dict[str, Any]:
    try:
        return template_options(text)
    except InputError:
        raise BadParameter(
            f'give JSON such as {{"enable_thinking": false}}, not {text!r}'
        ) from None


ChatTemplateKwargs = Annotated[
    Any,
    Option(parser=_template_options, metavar="JSON", help="Variables for the chat template."),
]
Include = Annotated[
    list[str] | None, Option(help="Only the layers that match this glob; repeatable.")
]
Exclude = Annotated[
    list[str] | None, Option(help="Not the layers that match this glob; repeatable.")
]
Simulate = Annotated[
    Literal["fp16", "bf16", "bf16-truncate"] | None,
    Option(help="Round every linear input as a device would."),
]


def _dense_prefix(text: str) -> int | str:
    with suppress(ValueError):
        return check_dense_prefix(text if text == PROMPT else int(text))
    raise BadParameter(f"give {PROMPT} or a number from 0 to {MAX_DENSE_PREFIX:,}, not {text!r}")


DensePrefix = Annotated[
    Any,
    Option(
        parser=_dense_prefix,
        metavar="N|prompt",
        help="Tokens at the start of a sequence that stay dense. prompt: all but the decoded ones.",
    ),
]
Weights = Annotated[
    _schemes.Weights | None,
    Option(help="Round the weights, for the CPU. By default, they stay as they are stored."),
]
Unrounded = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Do not round the layers that match this glob; repeatable."),
]


@dataclass
class QuantizationFlags:
    weights: Weights = None
    unrounded: Unrounded = None

    def __post_init__(self) -> None:
        _schemes.check_weights(self.weights, self.unrounded)


@dataclass
class MaskFlags:
    """The options of a plan."""

    clip: Annotated[bool, Option("--clip", help="Also clamp inputs to their max values.")] = False
    dense_prefix: DensePrefix = 1
    include: Include = None
    exclude: Exclude = None


@dataclass
class LoadingFlags:
    """How to hold the model's weights."""

    dtype: Annotated[
        Literal["auto", "fp32", "fp16", "bf16"],
        Option(
            help="auto: the checkpoint's. To calibrate or score on a CPU that is slow at that, "
            "fp32 if the model fits."
        ),
    ] = "auto"
    device: Annotated[
        str | None,
        Option(
            help="cpu, cuda, cuda:1, mps... or auto to spread and offload. By default, the best."
        ),
    ] = None
    max_memory: Annotated[
        str | None, Option(help="With --device auto: room for weights on each device, such as 8GB.")
    ] = None
    trust_remote_code: TrustRemoteCode = False
    revision: Revision = None

    def suit(self, weights: str | None) -> None:
        """Rounded weights have their kernels on the CPU, so that becomes the default."""
        self.device = self.device or ("cpu" if weights else None)
