"""The commands `sparsecal run`, which calibrates, and `sparsecal merge`, which pools runs."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from sparsecal._cli import options
from sparsecal._cli.console import print_json
from sparsecal._cli.data_options import WindowFlags
from sparsecal._cli.inputs import (
    check_output,
    load_weights,
    new_run_folder,
    open_checkpoint,
    open_run,
)
from sparsecal._cli.show_command import print_summary
from sparsecal._errors import InputError
from sparsecal._progress import is_first_rank, note, progress
from sparsecal._run.layers import parse_target
from sparsecal._run.record import Recent, Recipe, Settings
from sparsecal._run.run import Run
from sparsecal._run.store import merge as merge_runs
from sparsecal._run.summary import summary
from sparsecal._run.writer import save_run
from sparsecal._script.launch import start_script

# This model is small enough to calibrate on a laptop's CPU, so `sparsecal run` works with no flags.
_DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
# A script gets this copy of the environment, from before the command sets any variable of its own.
_USER_ENVIRONMENT = dict(os.environ)
# Only these flags apply to a script, which loads its own model and data.
_SCRIPT_FLAGS = {"sparsity", "output", "include", "exclude", "channels", "recent", "overwrite"}


@contextmanager
def _process_group() -> Iterator[None]:
    """Join the other ranks in a process group for the block, if the command runs under torchrun."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield
        return
    import torch
    import torch.distributed as dist

    if torch.accelerator.is_available():
        rank = int(os.environ.get("LOCAL_RANK", "0"))
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    yield
    dist.destroy_process_group()


def _check_script(context: Context, script: str) -> None:
    """Check that the script exists, and that the user gave no flag that a script cannot use."""
    refused = [
        flag.opts[0]
        for flag in context.command.params
        if flag.name not in {*_SCRIPT_FLAGS, "script"}
        and context.get_parameter_source(str(flag.name)).name == "COMMANDLINE"  # type: ignore[union-attr]
    ]
    # Unlike Path.exists, os.path.exists never raises.
    if not os.path.exists(script):  # noqa: PTH110
        raise InputError(f"there is no script {script}. To calibrate a checkpoint, name it with -m")
    if refused:
        raise InputError(
            f"{', '.join(refused)} cannot be used with a script, which loads and runs its model "
            "itself and prints its own output. The script's own arguments go after its name"
        )


def _parse_recent(text: str | None) -> Recent:
    """Convert the value of `--recent` to the `recent` argument of a `Calibrator`."""
    if text is None:
        return "auto"
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise InputError(f"--recent takes a number of forward calls from 1, or all, not {text!r}")
    return None if text == "all" else int(text)


def _print_run(run: Run, folder: Path, as_json: bool) -> None:
    """Print the summary of a run that has just been written."""
    if as_json:
        print_json({"folder": str(folder)} | summary(run))
    else:
        print_summary(run)
        print(f"\nWrote {folder}", flush=True)


def _next_step(run: Run, folder: Path) -> str:
    """Suggest how to score a new run and, if it is not refined, how to improve it."""
    advice = f"Next: sparsecal eval {folder}"
    if run.settings.refine:
        return advice
    # Allocation draws labels from the model's own logits, and an encoder has none.
    has_logits = any(record.layer.role == "head" for record in run.records)
    flags = "--refine, --allocate sensitivity" if has_logits else "--refine"
    return f"{advice}. To lose less quality, run with {flags} or --correct."


def calibrate(
    context: Context,
    script: Annotated[
        list[str] | None,
        Argument(metavar="[SCRIPT [ARGS]...]", help="A Python script to run, and its arguments."),
    ] = None,
    *,
    sparsity: Annotated[
        list[str] | None,
        Option(
            "--sparsity",
            "-s",
            metavar="[GLOB=]VALUE",
            help="The fraction of inputs to zero, from 0 to below 1; by default 0.5. Repeat it "
            "with globs of layer names to give each layer the first value that matches.",
        ),
    ] = None,
    model_name: Annotated[
        str, Option("--model", "-m", help="The model's Hub id or folder.")
    ] = _DEFAULT_MODEL,
    output: options.NewRunFolder = None,
    exact: Annotated[
        bool, Option("--exact", help="Read the data again, to find exact quantiles of the inputs.")
    ] = False,
    refine: Annotated[
        bool, Option("--refine", help="Measure again with the masks on, to land on the target.")
    ] = False,
    allocate: Annotated[
        Literal["uniform", "sensitivity"],
        Option(help="Give all layers the same sparsity, or more to those where it hurts least."),
    ] = "uniform",
    correct: Annotated[
        bool, Option("--correct", help="Learn biases that make up for the error of the masks.")
    ] = False,
    simulate: options.Simulate = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    channels: Annotated[
        bool,
        Option("--channels", help="Also keep each input channel's max, RMS and non-zero fraction."),
    ] = False,
    recent: Annotated[
        str | None,
        Option(
            metavar="N|all",
            help="With a script: calibrate on only its last N forward calls. By default on all of "
            "them, or on the last 200 once the weights change.",
        ),
    ] = None,
    text: WindowFlags,
    loading: options.LoadingFlags,
    resume: Annotated[bool, Option("--resume", help="Continue the unfinished run in -o.")] = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Calibrate a checkpoint, or the models of a Python script.

    Calibration records a histogram of the magnitudes of each linear layer's inputs. From it comes
    the layer's threshold, below which a mask zeroes an input, so that the target fraction of the
    inputs (the sparsity) is zeroed. Both are written to a folder, which is called a run.

    With a SCRIPT, that script runs as it would under python, and every model that it calls is
    calibrated on the script's own data. Everything after its name goes to the script. Otherwise the
    checkpoint of -m reads a text that is cut into windows of --seq-len tokens.

    Masks change what later layers see, so plain thresholds overshoot the target a little, and
    --refine corrects that. To lose less quality at the same sparsity, use --allocate sensitivity or
    --correct, both of which refine too.
    """
    target = parse_target(sparsity or ["0.5"])
    if script:
        _check_script(context, script[0])
        check_output(folder := output or new_run_folder(), overwrite)
        kwargs: dict[str, Any] = {"sparsity": target, "include": include, "exclude": exclude}
        kwargs |= {"channels": channels, "recent": _parse_recent(recent), "overwrite": overwrite}
        # This call never returns, since the script takes over the process.
        start_script(script, folder, kwargs, _USER_ENVIRONMENT)
    if recent is not None:
        raise InputError("--recent needs a script: a checkpoint's weights do not change")
    if resume and (output is None or not output.is_dir()):
        raise InputError("--resume needs -o with the folder of the unfinished run")
    folder = output or new_run_folder()
    check_output(folder, overwrite or resume)

    from sparsecal._calibration import distributed
    from sparsecal._calibration.calibrate import calibrate_run, check_request
    from sparsecal._hf.checkpoints.placement import Placement, check_placement

    settings = Settings(
        target,
        data=text.source.describe(),
        include=tuple(include or ()),
        exclude=tuple(exclude or ()),
        simulate=simulate,
        exact=exact,
        refine=refine,
        allocate=allocate,
        correct=correct,
        channels=channels,
    )
    check_request(settings, overwrite=overwrite, resume=resume)
    check_placement(Placement(loading.dtype, loading.device, loading.max_memory))
    checkpoint = open_checkpoint(model_name, loading.trust_remote_code, loading.revision)
    windows = text.windows(checkpoint)
    recipe = Recipe(
        revision=loading.revision,
        samples=len(windows),
        seq_len=windows.length,
        real_tokens=windows.real_tokens,
        batch_size=text.batch_size,
        seed=text.seed,
        tokens=hashlib.sha256(windows.ids.tobytes()).hexdigest()[:16],
    )
    with _process_group():
        rank, ranks = distributed.rank_and_size()
        # A new folder is named for the time, on which ranks may disagree, so all use rank 0's.
        folder = distributed.gather(folder)[0]
        run = calibrate_run(
            load_weights(checkpoint, loading),
            checkpoint.batches(windows, text.batch_size)[rank::ranks],
            replace(settings, recipe=recipe),
            output=folder,
            overwrite=overwrite,
            resume=resume,
            distributed=True,
            progress=progress,
            strict=True,
        )
    if is_first_rank():
        _print_run(run, folder, json)
        if not json:
            note(_next_step(run, folder))


def merge(
    run_folders: Annotated[list[Path], Argument(help="The folders of the runs to merge.")],
    output: options.NewRunFolder = None,
    sparsity: Annotated[
        float | None, Option("--sparsity", "-s", help="The target sparsity, if the runs' differ.")
    ] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Merge calibration runs of one model into a new run.

    The runs' histograms are added up, so the new thresholds are those of one run on all their data.
    """
    if len(set(map(os.path.realpath, run_folders))) < len(run_folders):
        raise InputError("a run is named twice, and its data would count double")
    folder = output or new_run_folder()
    check_output(folder, overwrite)
    merged = open_run(run_folders[0], sparsity)
    for run_folder in run_folders[1:]:
        run = open_run(run_folder, sparsity)
        try:
            merged = merge_runs(merged, run)
        except InputError as error:
            raise InputError(f"{run_folders[0]} and {run_folder}: {error}") from error
    save_run(merged, folder, overwrite)
    _print_run(merged, folder, json)
