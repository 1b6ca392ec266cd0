"""sparsecal export"""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from sparsecal._cli import options as o
from sparsecal._cli.console import note, print_json
from sparsecal._cli.inputs import check_output, load_weights, open_checkpoint, open_run
from sparsecal._errors import InputError, require, warn
from sparsecal._result import Result
from sparsecal._run.files import MAX_VALUES, STATE, THRESHOLDS, rank_folders
from sparsecal._run.manifest import check_destination, files_of_export
from sparsecal._run.run import Run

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
    weights: o.Weights = None,
    sparsity: o.OtherSparsity = None,
    clip: o.Clip = False,
    dense_prefix: o.DensePrefix = 1,
    include: o.Include = None,
    exclude: o.Exclude = None,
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
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write a run for others: as a model that transformers loads, as MNN's files or as ONNX."""
    if not run.exists():
        raise InputError(f"{run} does not exist")
    if (weights or max_shard_size) and format != "hf":
        raise InputError(f"--{'weights' if weights else 'max-shard-size'} needs --format hf")
    output = output or (run if run.is_dir() else run.parent) / format
    options: dict[str, Any] = {
        "clip": clip,
        "dense_prefix": dense_prefix,
        "include": include,
        "exclude": exclude,
    }
    if format == "mnn":
        if clip or include or exclude or model or dense_prefix != 1 or dtype not in (None, "fp32"):
            raise InputError(
                "MNN's files hold no model: --clip, --dense-prefix, --include, --exclude, --model "
                "and --dtype need --format onnx or hf"
            )
        _check_mnn_folder(output, run, overwrite)
        files = _write_mnn(open_run(run, sparsity), output)
    elif format == "hf":
        check_destination(output, overwrite)
        check_output(output.parent, overwrite=True)

        from sparsecal._decode.path import forecast
        from sparsecal._model.sites import find_sites
        from sparsecal._resolve import resolve_plan
        from sparsecal._shipping.write import DEFAULT_SHARD_SIZE, check_shard_size, export_hf

        check_shard_size(shard_size := max_shard_size or DEFAULT_SHARD_SIZE)
        result = open_run(run, sparsity)
        checkpoint = open_checkpoint(result, model, trust_remote_code)
        loaded = load_weights(checkpoint, dtype or checkpoint.own_dtype, "cpu")
        plan = resolve_plan(result, find_sites(loaded), **options)
        writing = {"tokenizer": checkpoint.tokenizer, "max_shard_size": shard_size}
        export_hf(loaded, plan, output, weights, overwrite=True, **writing)
        note(f"One sequence decodes {forecast(loaded, plan, weights)}.")
        files = [output / name for name in files_of_export(output)]
    else:
        path = output if output.suffix == ".onnx" else output / _ONNX_FILE
        check_output(path.parent, overwrite=True)
        _check_free(path, overwrite)
        require("onnxscript", "onnx")
        result = open_run(run, sparsity)
        loaded = load_weights(
            open_checkpoint(result, model, trust_remote_code), dtype or "fp32", "cpu"
        )
        note("Tracing the model, which can take minutes.")

        from sparsecal._onnx.export import export_onnx

        files = export_onnx(loaded, Result(result), _example(loaded), path, **options)
    if json:
        print_json({"format": format, "files": [str(file) for file in files]})
    else:
        print("\n".join(f"Wrote {file}" for file in files))
