"""sparsecal export, and ship"""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from sparsecal._cli import options as o
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.inputs import (
    check_output,
    find_checkpoint,
    load_weights,
    open_checkpoint,
    open_run,
)
from sparsecal._cli.text import Data
from sparsecal._errors import InputError, require, warn
from sparsecal._progress import note
from sparsecal._run.exports import check_destination, files_of_export
from sparsecal._run.files import MAX_VALUES, STATE, THRESHOLDS, as_path, rank_folders
from sparsecal._run.result import Result
from sparsecal._run.run import Run
from sparsecal._shipping.order import DEFAULT_MAX_KL, DEFAULT_TOKENS, ShipConfig

_ONNX_FILE = "model.onnx"


def _check_mnn_folder(folder: Path, run: Path, overwrite: bool) -> None:
    """MNN's two files have the names of two of a run's, so they never go beside those."""
    is_source = folder.is_dir() and folder.samefile(run if run.is_dir() else run.parent)
    if is_source or (folder / STATE).exists() or rank_folders(folder):
        raise InputError(f"{folder} holds a run, whose own files these would replace: change -o")
    check_output(folder, overwrite=True)
    for name in (THRESHOLDS, MAX_VALUES):
        _check_free(folder / name, overwrite)


def _check_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists: change -o, or add --overwrite")


def _write_mnn(result: Run, folder: Path) -> list[Path]:
    from sparsecal._run import mnn

    files = mnn.write(folder, result.thresholds, result.max_values)
    if any(record.bias is not None for record in result.records):
        warn("the learned bias is left behind: MNN's files cannot hold it, and ONNX can")
    return files


def _example(model: Any) -> dict[str, Any]:
    """Any tokens do: tracing reads their shapes alone."""
    import torch

    ids = torch.ones(2, 8, dtype=torch.long)
    example = {"input_ids": ids, "attention_mask": ids}
    if model.config.is_encoder_decoder:
        example["decoder_input_ids"] = ids[:, :5]
    return example


def export(
    run: o.RunFolder,
    *,
    format: Annotated[
        Literal["hf", "mnn", "onnx"],
        Option(
            help="hf: a folder that transformers loads. mnn: thresholds under MNN's op names. "
            "onnx: the model with its masks."
        ),
    ],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A folder, or a .onnx file. By default, RUN/FORMAT."),
    ] = None,
    rounding: o.Rounding,
    sparsity: o.OtherSparsity = None,
    masking: o.Masking,
    model: o.Model = None,
    dtype: Annotated[
        Literal["fp32", "fp16", "bf16"] | None,
        Option(
            help="The model's precision. By default, the checkpoint's for hf and fp32 for onnx."
        ),
    ] = None,
    max_shard_size: Annotated[
        str | None, Option(help="The most for one file of weights, such as 2GB.", metavar="SIZE")
    ] = None,
    trust_remote_code: o.TrustRemoteCode = False,
    revision: o.Revision = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write a run for others: as a model that transformers loads, as MNN's files or as ONNX."""
    if not run.exists():
        raise InputError(f"{run} does not exist")
    weights = rounding.weights
    opening = o.Loading(trust_remote_code=trust_remote_code, revision=revision)
    if (weights or max_shard_size) and format != "hf":
        raise InputError(f"--{'weights' if weights else 'max-shard-size'} needs --format hf")
    output = output or (run if run.is_dir() else run.parent) / format
    if format == "mnn":
        if masking != o.Masking() or model or revision or dtype not in (None, "fp32"):
            raise InputError(
                "MNN's files hold no model: --clip, --dense-prefix, --include, --exclude, --model, "
                "--revision and --dtype need --format onnx or hf"
            )
        _check_mnn_folder(output, run, overwrite)
        files = _write_mnn(open_run(run, sparsity), output)
    elif format == "hf":
        check_destination(output, overwrite)
        check_output(output.parent, overwrite=True)

        from sparsecal._hf.kernels import forecast
        from sparsecal._masking.resolve import resolve_plan
        from sparsecal._model.sites import find_sites
        from sparsecal._shipping.write import DEFAULT_SHARD_SIZE, export_hf, shard_bytes

        shard_bytes(shard_size := max_shard_size or DEFAULT_SHARD_SIZE)
        result = open_run(run, sparsity)
        checkpoint = open_checkpoint(result, model, opening)
        loaded = load_weights(checkpoint, o.Loading(dtype or checkpoint.own_dtype, "cpu"))
        checkpoint.require_all_weights()
        plan = resolve_plan(result, find_sites(loaded), **vars(masking))
        writing = {"tokenizer": checkpoint.tokenizer, "max_shard_size": shard_size}
        export_hf(
            loaded,
            plan,
            output,
            weights,
            unrounded=rounding.unrounded,
            overwrite=overwrite,
            **writing,
        )
        note(f"One sequence decodes {forecast(loaded, plan, weights)}.")
        files = [output / name for name in files_of_export(output)]
    else:
        path = output if output.suffix == ".onnx" else output / _ONNX_FILE
        check_output(path.parent, overwrite=True)
        _check_free(path, overwrite)
        require("onnxscript", "onnx")
        result = open_run(run, sparsity)
        checkpoint = open_checkpoint(result, model, opening)
        loaded = load_weights(checkpoint, o.Loading(dtype or "fp32", "cpu"))
        checkpoint.require_all_weights()
        note("Tracing the model, which can take minutes.")

        from sparsecal._onnx.export import export_onnx

        files = export_onnx(loaded, Result(result), _example(loaded), path, **vars(masking))
    if json:
        print_json({"format": format, "files": [str(file) for file in files]})
    else:
        print("\n".join(f"Wrote {file}" for file in files))


def ship(
    *,
    model: Annotated[str, Option("--model", "-m", help="Hub id or folder.")],
    revision: o.Revision = None,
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
    unrounded: o.Unrounded = None,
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
    text: Data,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only say what time and memory it should take.")
    ] = False,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Export the fastest form of a model that stays within a budget, with the evidence."""
    order = ShipConfig(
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

    from sparsecal._report.candidates import rows_of
    from sparsecal._shipping.ship import batches_from, fulfil, load_original

    batches = batches_from(text.source, checkpoint, tokens, text.seq_len)
    original = load_original(checkpoint, order)
    frame = fulfil(order, original, checkpoint.tokenizer, batches, text.source.describe(), revision)
    if json:
        print_json({"rows": frame.to_dict("records"), "folder": str(output), **frame.attrs})
    if json or dry_run:
        return
    print_table(rows_of(frame), left=2)
    print(f"\n{frame.attrs['endings']} Read them in {frame.attrs['page']}\nWrote {output}")
