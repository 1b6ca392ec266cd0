"""The command `sparsecal ship`, which runs the pipeline of `_shipping/ship.py`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sparsecal._cli import options
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.data_options import DataFlags
from sparsecal._cli.inputs import open_checkpoint
from sparsecal._progress import note
from sparsecal._shipping.ship_config import DEFAULT_MAX_KL, DEFAULT_TOKENS, ShipConfig


def ship(
    *,
    model_name: Annotated[str, Option("--model", "-m", help="The model's Hub id or folder.")],
    revision: options.Revision = None,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the exported model.")],
    max_kl: Annotated[
        float, Option(help="The budget: the most KL divergence from the original, per token.")
    ] = DEFAULT_MAX_KL,
    weights: Annotated[
        list[str] | None,
        Option(
            metavar="int8|int4|int4+|int4+4|unrounded",
            help="A quantization scheme to try; repeatable. By default int4+4, int4+ and int8.",
        ),
    ] = None,
    unrounded: options.Unrounded = None,
    max_memory: Annotated[
        str | None, Option(help="Try only schemes whose weights fit in this size, such as 2GB.")
    ] = None,
    tokens: Annotated[int, Option(help="About how many tokens of data to use.")] = DEFAULT_TOKENS,
    run_folder: Annotated[
        Path | None,
        Option(help="The folder for the run and report. By default in sparsecal-runs, beside -o."),
    ] = None,
    own_replies: Annotated[
        bool, Option("--own-replies", help="Score replies that the model writes, not the data's.")
    ] = False,
    text: DataFlags,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate time and memory.")] = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Export the fastest sparse model within a quality budget.

    This calibrates a causal language model, and quantizes its weights with several schemes. For
    each scheme it finds the highest activation sparsity (the fraction of the layers' inputs that
    are zeroed and skipped) within the budget. It then times these candidates and exports the
    fastest. The calibration run, all scores, and an HTML report with sample answers are kept in a
    second folder, so an interrupted command continues where it stopped.

    The budget is a mean KL divergence between the original's and the candidate's predictions of the
    next token, which is 0 if nothing changes. It holds for text like the data, so give your own
    chats with -d.

    Of the schemes, int4+4 is int4 with 4 more bits that only large activations read, and int4+ has
    those bits for a tenth of the weights. unrounded keeps the checkpoint's weights, for a GPU.
    """
    ship_config = ShipConfig(
        output,
        max_kl,
        weights or (),
        tuple(unrounded or ()),
        max_memory,
        tokens,
        run_folder=run_folder,
        own_replies=own_replies,
        overwrite=overwrite,
        dry_run=dry_run,
        data_name=text.source.describe(),
        revision=revision,
    )
    if not (text.data or text.dataset):
        note("No -d was given, so the budget holds for the bundled text, and may not for yours.")
    checkpoint = open_checkpoint(model_name, trust_remote_code=False, revision=revision)

    from sparsecal._report.ship_table import table_rows
    from sparsecal._shipping.ship import load_original, read_batches, run_pipeline

    batches = read_batches(text.source, checkpoint, tokens, text.seq_len)
    original = load_original(checkpoint, ship_config)
    frame = run_pipeline(ship_config, original, checkpoint.tokenizer, batches)
    if json:
        print_json({"rows": frame.to_dict("records"), "folder": str(output), **frame.attrs})
    elif not dry_run:
        print_table(table_rows(frame), left=2)
        print(f"\n{frame.attrs['endings']} Read them in {frame.attrs['page']}\nWrote {output}")
