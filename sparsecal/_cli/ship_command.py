"""The command `sparsecal ship`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from sparsecal._cli import options
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.data_options import DataFlags
from sparsecal._cli.inputs import (
    find_checkpoint,
)
from sparsecal._progress import note
from sparsecal._run.files import as_path
from sparsecal._shipping.ship_config import DEFAULT_MAX_KL, DEFAULT_TOKENS, ShipConfig


def ship(
    *,
    model: Annotated[str, Option("--model", "-m", help="Hub id or folder.")],
    revision: options.Revision = None,
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    max_kl: Annotated[
        float, Option(help="The budget: the mean KL to the original, for each decoded token.")
    ] = DEFAULT_MAX_KL,
    weights: Annotated[
        list[str] | None,
        Option(
            metavar="int8|int4|int4+|int4+4|unrounded",
            help="A width to try; repeatable. By default int4+4, int4+ and int8.",
        ),
    ] = None,
    unrounded: options.Unrounded = None,
    max_memory: Annotated[
        str | None, Option(help="Leave out widths whose weights take more, such as 2GB.")
    ] = None,
    tokens: Annotated[
        int, Option(help="About how many tokens of the data to use.")
    ] = DEFAULT_TOKENS,
    run: Annotated[
        Path | None,
        Option(help="Where to keep the run and the page. By default in sparsecal-runs, beside -o."),
    ] = None,
    own_replies: Annotated[
        bool, Option("--own-replies", help="Score the original's own replies, not the data's.")
    ] = False,
    text: DataFlags,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only say what time and memory it should take.")
    ] = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Export the fastest form of a model that stays within a budget, with the evidence."""
    config = ShipConfig(
        as_path(output),
        max_kl,
        weights or (),
        tuple(unrounded or ()),
        max_memory,
        tokens,
        run=run and as_path(run),
        own_replies=own_replies,
        overwrite=overwrite,
        dry_run=dry_run,
    )
    if not (text.data or text.dataset):
        note("No -d was given, so the budget holds for the bundled text, and may not for yours.")
    checkpoint = find_checkpoint(model, trust_remote_code=False, revision=revision)

    from sparsecal._report.ship_table import rows_of
    from sparsecal._shipping.ship import batches_from, load_original, run_pipeline

    batches = batches_from(text.source, checkpoint, tokens, text.seq_len)
    original = load_original(checkpoint, config)
    frame = run_pipeline(
        config, original, checkpoint.tokenizer, batches, text.source.describe(), revision
    )
    if json:
        print_json({"rows": frame.to_dict("records"), "folder": str(output), **frame.attrs})
    if json or dry_run:
        return
    print_table(rows_of(frame), left=2)
    print(f"\n{frame.attrs['endings']} Read them in {frame.attrs['page']}\nWrote {output}")
