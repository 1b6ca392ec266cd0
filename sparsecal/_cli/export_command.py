"""sparsecal export, and ship"""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from sparsecal._cli import options
from sparsecal._cli.console import print_json
from sparsecal._cli.inputs import (
    check_output,
    load_weights,
    open_checkpoint,
    open_run,
)
from sparsecal._errors import InputError, warn
from sparsecal._progress import note
from sparsecal._run.export_manifest import check_destination, files_of_export
from sparsecal._run.files import MAX_VALUES, STATE, THRESHOLDS, rank_folders
from sparsecal._run.result import Result
from sparsecal._run.run import Run
from sparsecal._utils import require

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
    run: options.RunFolder,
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
    rounding: options.QuantizationFlags,
    sparsity: options.OtherSparsity = None,
    masking: options.MaskFlags,
    model: options.Model = None,
    dtype: Annotated[
        Literal["fp32", "fp16", "bf16"] | None,
        Option(
            help="The model's precision. By default, the checkpoint's for hf and fp32 for onnx."
        ),
    ] = None,
    max_shard_size: Annotated[
        str | None, Option(help="The most for one file of weights, such as 2GB.", metavar="SIZE")
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write a run for others: as a model that transformers loads, as MNN's files or as ONNX."""
    if not run.exists():
        raise InputError(f"{run} does not exist")
    weights = rounding.weights
    opening = options.LoadingFlags(trust_remote_code=trust_remote_code, revision=revision)
    if (weights or max_shard_size) and format != "hf":
        raise InputError(f"--{'weights' if weights else 'max-shard-size'} needs --format hf")
    output = output or (run if run.is_dir() else run.parent) / format
    if format == "mnn":
        if masking != options.MaskFlags() or model or revision or dtype not in (None, "fp32"):
            raise InputError(
                "MNN's files hold no model: --clip, --dense-prefix, --include, --exclude, --model, "
                "--revision and --dtype need --format onnx or hf"
            )
        _check_mnn_folder(output, run, overwrite)
        files = _write_mnn(open_run(run, sparsity), output)
    elif format == "hf":
        check_destination(output, overwrite)
        check_output(output.parent, overwrite=True)

        from sparsecal._hf.acceleration.switch import expected_decoding
        from sparsecal._masking.resolve import resolve_plan
        from sparsecal._model.hook_points import find_hook_points
        from sparsecal._shipping.write_export import DEFAULT_SHARD_SIZE, export_hf, shard_bytes

        shard_bytes(shard_size := max_shard_size or DEFAULT_SHARD_SIZE)
        result = open_run(run, sparsity)
        checkpoint = open_checkpoint(result, model, opening)
        loaded = load_weights(
            checkpoint, options.LoadingFlags(dtype or checkpoint.own_dtype, "cpu")
        )
        checkpoint.require_all_weights()
        plan = resolve_plan(result, find_hook_points(loaded), **vars(masking))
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
        note(f"One sequence decodes {expected_decoding(loaded, plan, weights)}.")
        files = [output / name for name in files_of_export(output)]
    else:
        path = output if output.suffix == ".onnx" else output / _ONNX_FILE
        check_output(path.parent, overwrite=True)
        _check_free(path, overwrite)
        require("onnxscript", "onnx")
        result = open_run(run, sparsity)
        checkpoint = open_checkpoint(result, model, opening)
        loaded = load_weights(checkpoint, options.LoadingFlags(dtype or "fp32", "cpu"))
        checkpoint.require_all_weights()
        note("Tracing the model, which can take minutes.")

        from sparsecal._onnx.export import export_onnx

        files = export_onnx(loaded, Result(result), _example(loaded), path, **vars(masking))
    if json:
        print_json({"format": format, "files": [str(file) for file in files]})
    else:
        print("\n".join(f"Wrote {file}" for file in files))
