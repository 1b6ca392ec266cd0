"""sparsecal ship"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from sparsecal._cli import options as o
from sparsecal._cli.console import note, print_json, print_table, progress
from sparsecal._cli.inputs import check_output, find_checkpoint
from sparsecal._data import CALIBRATION_TEXT, SCORING_TEXT, Source
from sparsecal._run.shipment import DEFAULT_MAX_KL, DEFAULT_TOKENS, order_of


def ship(
    model: Annotated[str, Option("--model", "-m", help="Hub id or folder.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    data: o.Data = None,
    max_kl: Annotated[
        float, Option(help="The budget: the mean KL to the original, for each decoded token.")
    ] = DEFAULT_MAX_KL,
    weights: Annotated[
        list[str] | None,
        Option(
            metavar="int8|int4|int4+4|unrounded",
            help="A width to try; repeatable. By default the first three. For a GPU, unrounded.",
        ),
    ] = None,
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
    dataset: o.Dataset = None,
    dataset_config: o.DatasetConfig = None,
    split: o.Split = None,
    text_column: o.TextColumn = None,
    encoding: o.Encoding = None,
    chat_template_kwargs: o.ChatTemplateKwargs = None,
    seq_len: o.SeqLen = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Export the fastest form of a model that stays within a budget, with the evidence."""
    order = order_of(output, max_kl, weights, max_memory, tokens, run, overwrite)
    check_output(order.folder.parent, overwrite=True)
    paths = tuple(data or (() if dataset else (CALIBRATION_TEXT, SCORING_TEXT)))
    source = Source(paths, dataset, dataset_config, split, text_column, encoding)
    source = replace(source, template_options=chat_template_kwargs or {})
    source.check()
    if not (data or dataset):
        note("No -d was given, so the budget holds for the bundled text, and may not for yours.")
    checkpoint = find_checkpoint(model, trust_remote_code=False)

    from sparsecal._choosing.ship import batches_from, fulfil, load_original
    from sparsecal._display.candidates import rows_of

    batches = batches_from(source, checkpoint, tokens, seq_len)
    original = load_original(checkpoint, order)
    named = "own files" if data else source.describe()  # for the card: a name may be private
    frame = fulfil(order, original, checkpoint.tokenizer, batches, named, progress, note)
    if json:
        print_json({"rows": frame.to_dict("records"), "folder": str(output), **frame.attrs})
        return
    print_table(rows_of(frame), left=2)
    print(f"\n{frame.attrs['endings']} Read them in {frame.attrs['page']}\nWrote {output}")
