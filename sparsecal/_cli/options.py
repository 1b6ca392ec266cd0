"""Flags that several commands share."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from sparsecal import _widths as widths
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
Dtype = Annotated[
    Literal["auto", "fp32", "fp16", "bf16"],
    Option(help="auto: the checkpoint's, or fp32 on a CPU that is slow at it if the model fits."),
]
Device = Annotated[
    str | None,
    Option(help="cpu, cuda, cuda:1, mps... or auto to spread and offload. By default, the best."),
]
MaxMemory = Annotated[
    str | None, Option(help="With --device auto: room for weights on each device, such as 8GB.")
]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Allow the model's own Python code to run.")
]

Data = Annotated[
    list[Path] | None,
    Option("--data", "-d", help="A file or folder; repeatable. By default, the bundled text."),
]
Dataset = Annotated[str | None, Option(help="A dataset of the datasets library, instead of -d.")]
DatasetConfig = Annotated[str | None, Option(help="The dataset's configuration.")]
Split = Annotated[str | None, Option(help="The dataset's split, or a slice such as train[:30].")]
TextColumn = Annotated[
    list[str] | None,
    Option(help="The column to read, if the layout is not recognised; or QUESTION,ANSWER."),
]
AssistantOnly = Annotated[
    bool, Option("--assistant-only", help="Score only the replies in the chats.")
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
Encoding = Annotated[str | None, Option(help="The files' encoding, if not UTF-8.")]
NumSamples = Annotated[
    int | None,
    Option(
        "--num-samples", "-n", min=1, help="Windows to use. By default 16, or more of short chats."
    ),
]
SeqLen = Annotated[
    int | None, Option(min=2, help="Tokens a window. By default 512, or the model's limit.")
]
BatchSize = Annotated[int, Option(min=1, help="Windows a forward pass.")]
Sampling = Annotated[
    Literal["random", "even", "first"], Option(help="Which windows of the text to take.")
]
Seed = Annotated[int, Option(min=0, help="Seeds the choice of windows.")]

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
Clip = Annotated[bool, Option("--clip", help="Also clamp inputs to their max values.")]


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
    widths.Weights | None,
    Option(help="Round the weights, for the CPU. By default, they stay as they are stored."),
]
