"""The flags that name text, and the batches that they give."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from typer import Option

from sparsecal._cli.options import ChatTemplateKwargs
from sparsecal._data import CALIBRATION_TEXT, SCORING_TEXT, Source, Windows, draw_windows
from sparsecal._errors import warn
from sparsecal._progress import note
from sparsecal._run.plan import PROMPT, DensePrefix

if TYPE_CHECKING:
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint

Sampling = Annotated[
    Literal["random", "even", "first"], Option(help="Which windows of the text to take.")
]


@dataclass
class DataFlags:
    data: Annotated[
        list[Path] | None,
        Option("--data", "-d", help="A file or folder; repeatable. By default, the bundled text."),
    ] = None
    dataset: Annotated[
        str | None, Option(help="A dataset of the datasets library, instead of -d.")
    ] = None
    dataset_config: Annotated[str | None, Option(help="The dataset's configuration.")] = None
    split: Annotated[
        str | None, Option(help="The dataset's split, or a slice such as train[:30].")
    ] = None
    text_column: Annotated[
        list[str] | None,
        Option(help="The column to read, if the layout is not recognised; or QUESTION,ANSWER."),
    ] = None
    encoding: Annotated[str | None, Option(help="The files' encoding, if not UTF-8.")] = None
    chat_template_kwargs: ChatTemplateKwargs = None
    seq_len: Annotated[
        int | None, Option(min=2, help="Tokens a window. By default 512; ship takes chats whole.")
    ] = None

    # The text if no other is named.
    _bundled: ClassVar[tuple[Path, ...]] = CALIBRATION_TEXT, SCORING_TEXT

    def __post_init__(self) -> None:
        self.source = Source(
            tuple(self.data or (() if self.dataset is not None else self._bundled)),
            *(self.dataset, self.dataset_config, self.split, self.text_column, self.encoding),
            assistant_only=getattr(self, "assistant_only", False),
            template_options=self.chat_template_kwargs or {},
        )
        self.source.check()


@dataclass
class WindowFlags(DataFlags):
    """To calibrate on."""

    num_samples: Annotated[
        int | None,
        Option(
            "--num-samples",
            "-n",
            min=1,
            help="Windows to use. By default 16, or more of short chats.",
        ),
    ] = None
    batch_size: Annotated[int, Option(min=1, help="Windows a forward pass.")] = 1
    sampling: Sampling = "random"
    seed: Annotated[int, Option(min=0, help="Seeds the choice of windows.")] = 0

    _bundled = (CALIBRATION_TEXT,)

    def windows(self, checkpoint: "Checkpoint", dense_prefix: DensePrefix = 1) -> Windows:
        marks_replies = dense_prefix == PROMPT and not checkpoint.config.is_encoder_decoder
        windows = draw_windows(
            replace(self.source, marks_replies=marks_replies),
            checkpoint.tokenizer,
            count=(count := self.num_samples),
            length=checkpoint.seq_len(self.seq_len),
            seed=self.seed,
            sampling=self.sampling,
            vocabulary=checkpoint.vocabulary,
        )
        if count is not None and len(windows) < count:
            warn(f"the text holds only {len(windows)} of the {count} windows asked for")
        note(f"data: {self.source.describe()}, {windows.describe()}")
        note(f"layout: {windows.layout}")
        return windows


@dataclass
class ScoredWindowFlags(WindowFlags):
    sampling: Sampling = "even"
    assistant_only: Annotated[
        bool, Option("--assistant-only", help="Score only the replies in the chats.")
    ] = False

    _bundled = (SCORING_TEXT,)
