"""The flags that say which text to read, and how to cut it into windows of tokens."""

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

SamplingFlag = Annotated[
    Literal["random", "even", "first"],
    Option(help="Take the windows at random, evenly spaced, or from the start of the text."),
]


@dataclass
class DataFlags:
    """The flags that name a text. Creating them checks that the text can be read.

    Attributes:
        source: The text that the flags name.
    """

    data: Annotated[
        list[Path] | None,
        Option("--data", "-d", help="A text file or folder; repeatable. By default, bundled text."),
    ] = None
    dataset: Annotated[str | None, Option(help="A Hugging Face dataset, in place of -d.")] = None
    dataset_config: Annotated[str | None, Option(help="The dataset's configuration.")] = None
    split: Annotated[str | None, Option(help="The dataset's split, such as train[:30].")] = None
    text_column: Annotated[
        list[str] | None,
        Option(help="The column of text, or a pair QUESTION,ANSWER. By default it is detected."),
    ] = None
    encoding: Annotated[str | None, Option(help="The files' encoding, if not UTF-8.")] = None
    chat_template_kwargs: ChatTemplateKwargs = None
    seq_len: Annotated[
        int | None,
        Option(
            min=2,
            help="Cut the text into windows of this many tokens. By default 512, but ship reads "
            "chats whole.",
        ),
    ] = None

    # These files are read if the flags name no text.
    _bundled: ClassVar[tuple[Path, ...]] = CALIBRATION_TEXT, SCORING_TEXT

    def __post_init__(self) -> None:
        default = self._bundled if self.dataset is None else ()
        self.source = Source(
            tuple(self.data or default),
            *(self.dataset, self.dataset_config, self.split, self.text_column, self.encoding),
            # Only `ScoredWindowFlags` has this flag.
            assistant_only=getattr(self, "assistant_only", False),
            template_options=self.chat_template_kwargs or {},
        )
        self.source.check()


@dataclass
class WindowFlags(DataFlags):
    """The flags that draw windows of tokens from a text, with the defaults for calibration."""

    num_samples: Annotated[
        int | None,
        Option(
            "--num-samples",
            "-n",
            min=1,
            help="How many windows of text to use. By default 16, or more of short chats.",
        ),
    ] = None
    batch_size: Annotated[int, Option(min=1, help="Windows per forward call.")] = 1
    sampling: SamplingFlag = "random"
    seed: Annotated[int, Option(min=0, help="The seed for the random choice of windows.")] = 0

    _bundled = (CALIBRATION_TEXT,)

    def windows(self, checkpoint: "Checkpoint", dense_prefix: DensePrefix = 1) -> Windows:
        """Tokenize the text, draw the windows, and tell the user what was read.

        Args:
            checkpoint: The checkpoint whose tokenizer and context length apply.
            dense_prefix: If this is "prompt", the replies in chats are labelled, since only they
                will be masked.
        """
        marks_replies = dense_prefix == PROMPT and not checkpoint.config.is_encoder_decoder
        windows = draw_windows(
            replace(self.source, marks_replies=marks_replies),
            checkpoint.tokenizer,
            count=self.num_samples,
            length=checkpoint.seq_len(self.seq_len),
            seed=self.seed,
            sampling=self.sampling,
            vocabulary=checkpoint.vocabulary,
        )
        if self.num_samples is not None and len(windows) < self.num_samples:
            warn(f"the text holds only {len(windows)} of the {self.num_samples} windows asked for")
        note(f"data: {self.source.describe()}, {windows.describe()}")
        note(f"layout: {windows.layout}")
        return windows


@dataclass
class ScoredWindowFlags(WindowFlags):
    """The same flags with the defaults for scoring: another bundled text, sampled evenly."""

    sampling: SamplingFlag = "even"
    assistant_only: Annotated[
        bool, Option("--assistant-only", help="Score only the assistant's replies in chats.")
    ] = False

    _bundled = (SCORING_TEXT,)
