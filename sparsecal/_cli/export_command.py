"""The command `sparsecal export`, which writes a run in a format that other programs load."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from sparsecal._cli import options
from sparsecal._cli.console import print_json
from sparsecal._cli.inputs import check_output, checkpoint_of_run, load_weights, open_run
from sparsecal._errors import InputError, warn
from sparsecal._progress import note
from sparsecal._run.export_manifest import check_destination, files_of_export
from sparsecal._run.files import MAX_VALUES, STATE, THRESHOLDS, rank_folders
from sparsecal._run.result import Result
from sparsecal._run.run import Run
from sparsecal._utils import require

if TYPE_CHECKING:
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint


def _check_mnn_folder(folder: Path, run_folder: Path, overwrite: bool) -> None:
    """Refuse a folder that holds a run, since MNN's two files are named like two of a run's."""
    is_source = folder.is_dir() and folder.samefile(run_folder)
    if is_source or (folder / STATE).exists() or rank_folders(folder):
        raise InputError(f"{folder} holds a run, whose own files these would replace: change -o")
    check_output(folder, overwrite=True)
    for name in (THRESHOLDS, MAX_VALUES):
        _check_file_is_free(folder / name, overwrite)


def _check_file_is_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists: change -o, or add --overwrite")


def _write_mnn(run: Run, folder: Path) -> list[Path]:
    """Write the run's thresholds and max values as MNN's two files, and return their paths."""
    from sparsecal._run import mnn

    files = mnn.write(folder, run.thresholds, run.max_values)
    if any(record.bias is not None for record in run.records):
        warn("the learned bias is left behind: MNN's files cannot hold it, and ONNX can")
    return files


def _load_on_cpu(checkpoint: "Checkpoint", dtype: Any) -> Any:
    """Load the model to export, and refuse a checkpoint that lacks some of its weights."""
    model = load_weights(checkpoint, options.LoadingFlags(dtype, "cpu"))
    checkpoint.require_all_weights()
    return model


def _dummy_inputs(model: Any) -> dict[str, Any]:
    """Return inputs for tracing the model. Any token ids do, since only their shapes matter."""
    import torch

    ids = torch.ones(2, 8, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": ids}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids[:, :5]
    return inputs


def export(
    run_folder: options.RunFolder,
    *,
    format: Annotated[Literal["hf", "mnn", "onnx"], Option(help="What to write; see above.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="A folder or .onnx file to write. By default, RUN/FORMAT."),
    ] = None,
    quantization: options.QuantizationFlags,
    sparsity: options.OtherSparsity = None,
    masking: options.MaskFlags,
    model_name: options.Model = None,
    dtype: Annotated[
        Literal["fp32", "fp16", "bf16"] | None,
        Option(help="The model's dtype. By default, the checkpoint's for hf and fp32 for onnx."),
    ] = None,
    max_shard_size: Annotated[
        str | None, Option(help="The largest size of a weights file, such as 2GB.", metavar="SIZE")
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Export a run for transformers, for MNN, or as ONNX.

    hf writes a folder with the model and its thresholds, which transformers loads as a sparse model
    and which `serve` and `generate` run. Only this format can have quantized weights.

    mnn writes no model, but only each layer's threshold and largest input, under MNN's op names.
    Those names cover only Llama-like decoders.

    onnx writes the model as a graph that includes the masks, which zero each layer's inputs below
    its threshold.
    """
    if not run_folder.exists():
        raise InputError(f"{run_folder} does not exist")
    weights, unrounded = quantization.weights, quantization.unrounded
    loading = options.LoadingFlags(trust_remote_code=trust_remote_code, revision=revision)
    if (weights or max_shard_size) and format != "hf":
        raise InputError(f"--{'weights' if weights else 'max-shard-size'} needs --format hf")
    # The user may have named one of the run's files in place of its folder.
    source_folder = run_folder if run_folder.is_dir() else run_folder.parent
    output = output or source_folder / format
    if format == "mnn":
        if masking != options.MaskFlags() or model_name or revision or dtype not in (None, "fp32"):
            raise InputError(
                "MNN's files hold no model: --clip, --dense-prefix, --include, --exclude, --model, "
                "--revision and --dtype need --format onnx or hf"
            )
        _check_mnn_folder(output, source_folder, overwrite)
        files = _write_mnn(open_run(run_folder, sparsity), output)
    elif format == "hf":
        check_destination(output, overwrite)
        check_output(output.parent, overwrite=True)

        from sparsecal._hf.acceleration.switch import expected_decoding
        from sparsecal._masking.resolve import resolve_plan
        from sparsecal._model.hook_points import find_hook_points
        from sparsecal._shipping.write_export import DEFAULT_SHARD_SIZE, export_hf, shard_bytes

        # The size is parsed here, so that a bad one is refused before the model is loaded.
        shard_size = shard_bytes(max_shard_size or DEFAULT_SHARD_SIZE)
        run = open_run(run_folder, sparsity)
        checkpoint = checkpoint_of_run(run, model_name, loading)
        model = _load_on_cpu(checkpoint, dtype or checkpoint.stored_dtype)
        plan = resolve_plan(run, find_hook_points(model), **vars(masking))
        saving = {"tokenizer": checkpoint.tokenizer, "max_shard_size": shard_size}
        export_hf(model, plan, output, weights, unrounded=unrounded, overwrite=overwrite, **saving)
        note(f"One sequence decodes {expected_decoding(model, plan, weights)}.")
        files = [output / name for name in files_of_export(output)]
    else:
        path = output if output.suffix == ".onnx" else output / "model.onnx"
        check_output(path.parent, overwrite=True)
        _check_file_is_free(path, overwrite)
        require("onnxscript", "onnx")
        run = open_run(run_folder, sparsity)
        model = _load_on_cpu(checkpoint_of_run(run, model_name, loading), dtype or "fp32")
        note("Tracing the model, which can take minutes.")

        from sparsecal._onnx.export import export_onnx

        files = export_onnx(model, Result(run), _dummy_inputs(model), path, **vars(masking))
    if json:
        print_json({"format": format, "files": [str(file) for file in files]})
    else:
        print("\n".join(f"Wrote {file}" for file in files))
