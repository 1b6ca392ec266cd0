"""sparsecal run, and merge"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from sparsecal._cli import options as o
from sparsecal._cli.console import print_json
from sparsecal._cli.data_options import WindowFlags
from sparsecal._cli.inputs import (
    DEFAULT_MODEL,
    check_output,
    find_checkpoint,
    load_weights,
    new_folder,
    open_run,
)
from sparsecal._cli.show_command import print_summary
from sparsecal._errors import InputError
from sparsecal._progress import is_first_rank, note, progress
from sparsecal._run.layers import parse_target
from sparsecal._run.record import Recent, Recipe, Settings
from sparsecal._run.store import merge as merge_runs
from sparsecal._run.summary import summary
from sparsecal._run.writer import save_run
from sparsecal._script.launch import start_script

_USERS_ENVIRONMENT = dict(os.environ)  # from before the command sets any variable of its own
_FOR_A_SCRIPT = {"sparsity", "output", "include", "exclude", "channels", "recent", "overwrite"}


@contextmanager
def _process_group() -> Iterator[None]:
    """Join the other ranks, under torchrun."""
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
    refused = [
        flag.opts[0]
        for flag in context.command.params
        if flag.name not in {*_FOR_A_SCRIPT, "script"}
        and context.get_parameter_source(str(flag.name)).name == "COMMANDLINE"  # type: ignore[union-attr]
    ]
    if not os.path.exists(script):  # noqa: PTH110 (it never raises)
        raise InputError(f"there is no script {script}. To calibrate a checkpoint, name it with -m")
    if refused:
        raise InputError(
            f"{', '.join(refused)} cannot be used with a script, which loads and runs its model "
            "itself and has stdout to itself. The script's own arguments go after its name"
        )


def _parse_recent(text: str | None) -> Recent:
    if text in (None, "all"):
        return None if text else "auto"
    if not (str(text).isdecimal() and int(str(text))):
        raise InputError(f"--recent takes a number of forward calls from 1, or all, not {text!r}")
    return int(str(text))


def run(
    context: Context,
    script: Annotated[
        list[str] | None,
        Argument(
            metavar="[SCRIPT [ARGS]...]",
            help="A Python script to run, whose models are calibrated. All after it is its own.",
            show_default=False,
        ),
    ] = None,
    *,
    sparsity: Annotated[
        list[str] | None,
        Option(
            "--sparsity",
            "-s",
            metavar="[GLOB=]VALUE",
            help="The share of inputs to zero, from 0 to below 1; by default 0.5. With a glob "
            "it is repeatable, and a layer takes the first that matches.",
        ),
    ] = None,
    model: Annotated[str, Option("--model", "-m", help="Hub id or folder.")] = DEFAULT_MODEL,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="By default, a new folder in calibration_data/runs."),
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Take one more pass, to match a sort bit for bit.")
    ] = False,
    refine: Annotated[
        bool, Option("--refine", help="Count again with the masks on, to land on the target.")
    ] = False,
    allocate: Annotated[
        Literal["uniform", "sensitivity"],
        Option(help="sensitivity: spend the sparsity where it hurts least, and refine."),
    ] = "uniform",
    correct: Annotated[
        bool, Option("--correct", help="Learn biases that repair the masks' error, and refine.")
    ] = False,
    simulate: o.Simulate = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    channels: Annotated[
        bool,
        Option("--channels", help="Also keep each input channel's max, RMS and non-zero fraction."),
    ] = False,
    recent: Annotated[
        str | None,
        Option(
            metavar="N|all",
            help="With a script: keep only its last N forward calls. By default all of them, "
            "or the last 200 once the weights change.",
        ),
    ] = None,
    text: WindowFlags,
    loading: o.LoadingFlags,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the unfinished run in the output folder.")
    ] = False,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Calibrate a checkpoint on text, or the models of a Python script, and write thresholds."""
    target = parse_target(sparsity or ["0.5"])
    if script:
        _check_script(context, script[0])
        check_output(folder := output or new_folder(), overwrite)
        options: dict[str, Any] = {"sparsity": target, "include": include, "exclude": exclude}
        options |= {"channels": channels, "recent": _parse_recent(recent), "overwrite": overwrite}
        start_script(script, folder, options, _USERS_ENVIRONMENT)
    if recent is not None:
        raise InputError("--recent needs a script: a checkpoint's weights do not change")
    if resume and (output is None or not output.is_dir()):
        raise InputError("--resume needs -o with the folder of the unfinished run")
    folder = output or new_folder()
    check_output(folder, overwrite or resume)

    from sparsecal._calibration import calibrate, distributed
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
    calibrate.check_request(settings, overwrite=overwrite, resume=resume)
    check_placement(Placement(loading.dtype, loading.device, loading.max_memory))
    checkpoint = find_checkpoint(model, loading.trust_remote_code, loading.revision)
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
        folder = distributed.gather(folder)[0]  # the ranks' clocks may name it differently
        result = calibrate.calibrate_run(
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
    if not is_first_rank():
        return
    if json:
        print_json({"folder": str(folder)} | summary(result))
        return
    print_summary(result)
    print(f"\nWrote {folder}", flush=True)
    advice = f"Next: sparsecal eval {folder}"
    if not result.settings.refine:
        # Allocation draws labels from the model's own logits, and an encoder has none.
        has_logits = any(record.layer.role == "head" for record in result.records)
        flags = "--refine, --allocate sensitivity" if has_logits else "--refine"
        advice += f". To lose less quality, run with {flags} or --correct."
    note(advice)


def merge(
    runs: Annotated[list[Path], Argument(help="Runs' folders.", show_default=False)],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="By default, a new folder in calibration_data/runs."),
    ] = None,
    sparsity: Annotated[
        float | None, Option("--sparsity", "-s", help="The target, if the runs' own differ.")
    ] = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Add up runs of one model, as if one run had seen all their data."""
    if len({os.path.realpath(run) for run in runs}) < len(runs):
        raise InputError("a run is named twice, and its data would count double")
    folder = output or new_folder()
    check_output(folder, overwrite)
    merged = open_run(runs[0], sparsity)
    for run in runs[1:]:
        other = open_run(run, sparsity)
        try:
            merged = merge_runs(merged, other)
        except InputError as error:
            raise InputError(f"{runs[0]} and {run}: {error}") from error
    save_run(merged, folder, overwrite)
    if json:
        print_json({"folder": str(folder)} | summary(merged))
    else:
        print_summary(merged)
        print(f"\nWrote {folder}")
