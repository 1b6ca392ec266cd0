"""Tests that no run is lost to a kill, a failed overwrite, a second writer or a deleted file."""

import itertools
import json
import os
import shutil
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
from support import assert_same, counts, mlp
from torch import nn

from sparsecal import Calibrator, InputError, SparsecalWarning, calibrate, load
from sparsecal._calibration import distributed, stream
from sparsecal._run import writer
from sparsecal._run.evaluation import write_scores
from sparsecal._run.result import run_of

RUN_FILES = {"calibration.safetensors", "thresholds.json", "max_values.json", "history.jsonl"}
BATCHES = list(torch.randn(4, 40, 16, generator=torch.Generator().manual_seed(0)))


@pytest.fixture(autouse=True)
def quick_updates(monkeypatch):
    monkeypatch.setattr(stream, "UPDATE_SECONDS", 0.01)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def old(folder):
    """Write a finished run with scores into `folder`, and return the folder's contents."""
    calibrate(mlp(), BATCHES[:2], 0.3, refine=True, output=folder)
    write_scores(run_of(folder), "eval.json", {"sparsity": 0.3})
    return contents(folder)


def contents(folder):
    """Return {relative path: bytes} for all files under a folder."""
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def wait_for(condition):
    """Poll until the background thread has made a condition true."""
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_whole(folder, expected):
    """Assert that a folder holds exactly the files of the expected result."""
    assert {path.name for path in folder.iterdir()} == RUN_FILES
    assert_same(load(folder), expected)
    assert json.loads((folder / "thresholds.json").read_text()) == expected.thresholds()
    assert json.loads((folder / "max_values.json").read_text()) == expected.max_values()
    # An update may come during the last step, before that step is counted.
    assert run_of(expected).settings.steps - load(folder).history()["step"].max() in (0, 1)


def failing(model, error=MemoryError):
    """Make a model raise an error at the end of its forward call, after updates have come due."""

    def hook(*_):
        time.sleep(0.1)
        raise error

    model[2].register_forward_hook(hook)
    return model


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"refine": True}], ids=str)
def test_a_kill_before_any_write_of_an_overwrite_then_resume(tmp_path, folder, old, options):
    model = mlp()
    expected = calibrate(model, BATCHES, **options)
    for fatal in itertools.count():
        copy = shutil.copytree(folder, tmp_path / str(fatal))
        if (child := os.fork()) == 0:
            try:
                stream.UPDATE_SECONDS, writes, replace = 60, itertools.count(), Path.replace
                Path.replace = lambda *p, n=fatal: os._exit(9) if next(writes) == n else replace(*p)  # noqa: B023
                calibrate(model, BATCHES, output=copy, overwrite=True, **options)
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        if load(copy).sparsity == 0.3:
            assert load(copy).thresholds() == load(folder).thresholds()
        else:
            calibrate(model, BATCHES, output=copy, resume=True, **options)
            assert_whole(copy, expected)
    assert fatal >= 3


@pytest.mark.parametrize("name", sorted(RUN_FILES - {"calibration.safetensors"}))
def test_resuming_a_finished_run_mends_its_files(folder, name):
    expected = calibrate(mlp(), BATCHES, output=folder)
    write_scores(run_of(folder), "eval.json", {"sparsity": 0.5})
    before = contents(folder)
    calibrate(mlp(), BATCHES, output=folder, resume=True)
    assert contents(folder) == before
    (folder / "eval.json").write_text('{"version": 1, "thresholds": "other", "scores": {}}')
    (folder / name).write_text("")
    calibrate(mlp(), BATCHES, output=folder, resume=True)
    assert_whole(folder, expected)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failure_in_the_first_batch_keeps_the_old_run(folder, old, error):
    with pytest.raises(error):
        calibrate(failing(mlp(), error), BATCHES, output=folder, overwrite=True)
    model = failing(mlp(), error)
    with pytest.raises(error), Calibrator(model, output=folder, overwrite=True):
        model(BATCHES[0])
    calibrator = Calibrator(model, output=folder, overwrite=True)
    with pytest.raises(error):
        model(BATCHES[0])
    calibrator.flush()
    with pytest.warns(SparsecalWarning, match="is kept"):
        calibrator.close()
    assert contents(folder) == old


@pytest.mark.filterwarnings(
    "error::sparsecal.SparsecalWarning",
    "ignore:every layer is skipped",
    "ignore:no layer saw any input",
    "ignore:.* is kept",
)
def test_a_run_that_counts_nothing_keeps_the_old_run(folder, old):
    with pytest.raises(InputError, match="no batches"):
        calibrate(mlp(), [], output=folder, overwrite=True)
    calibrate(mlp(), BATCHES, exclude="*", output=folder, overwrite=True)
    Calibrator(mlp(), output=folder, overwrite=True).close()
    assert contents(folder) == old


def test_a_loop_that_calls_only_the_parts_replaces_the_old_run_as_it_goes(folder, old):
    parts = nn.ModuleList([nn.Linear(16, 4)])
    with Calibrator(parts, output=folder, overwrite=True):
        for x in BATCHES[:2]:
            parts[0](x)
        wait_for(lambda: load(folder).sparsity == 0.5)
    assert counts(load(folder)) == {"0": 2 * 40 * 16} and not (folder / "eval.json").exists()


@pytest.mark.parametrize("overwrite", [False, True])
def test_every_second_writer_is_refused(tmp_path, folder, cli, overwrite):
    model, other = mlp(), calibrate(mlp(), BATCHES, output=tmp_path / "other")
    with Calibrator(model, output=folder):
        for attempt in (
            lambda: Calibrator(model, output=folder, overwrite=overwrite),
            lambda: calibrate(mlp(), BATCHES, output=folder, overwrite=overwrite),
            lambda: calibrate(mlp(), BATCHES, output=folder, resume=True),
            lambda: other.save(folder, overwrite=overwrite),
        ):
            with pytest.raises(InputError, match="another run is writing"):
                attempt()
        status, _, errors = cli("merge", tmp_path / "other", "-o", folder, "--overwrite")
        assert status == 2 and "another run is writing" in errors
        model(BATCHES[0])
    assert_whole(folder, calibrate(model, BATCHES[:1]))


def test_an_abandoned_calibrator_is_closed_by_an_overwrite(folder):
    model = mlp()
    Calibrator(model, output=folder)
    model(BATCHES[0])
    assert_whole(folder, calibrate(model, BATCHES, output=folder, overwrite=True))


def test_a_run_that_writes_nothing_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="no batches"):
        calibrate(mlp(), [], output=tmp_path / "a" / "b")
    assert not list(tmp_path.iterdir())


ACCIDENTS = {
    "folder deleted": lambda folder: shutil.rmtree(folder, ignore_errors=True),
    "folder moved": lambda folder: folder.rename(folder.with_name("elsewhere")),
    "lock deleted": lambda folder: next(folder.glob(".writer*")).unlink(),
    **{f"{name} deleted": lambda folder, name=name: (folder / name).unlink() for name in RUN_FILES},
    **{
        f"{name} cut": lambda folder, name=name: os.truncate(folder / name, 9) for name in RUN_FILES
    },
}


@pytest.mark.parametrize("accident", sorted(ACCIDENTS))
def test_files_come_back_while_the_loop_is_idle(folder, accident):
    model = mlp()
    with Calibrator(model, output=folder) as calibrator:
        for x in BATCHES:
            model(x)
            calibrator.flush()
        before = contents(folder)
        ACCIDENTS[accident](folder)
        wait_for(lambda: all((folder / name).exists() for name in before))
        wait_for(lambda: all((folder / n).stat().st_size == len(before[n]) for n in before))
        assert (folder / "history.jsonl").read_bytes() == before[Path("history.jsonl")]
        assert_same(load(folder), calibrator.result())
    assert_whole(folder, calibrate(model, BATCHES))


# These calls fall in the first sweep over the data, and in each of the two sweeps that refine.
@pytest.mark.parametrize("call", [2, 6, 11])
def test_a_folder_deleted_in_any_stage_comes_back(folder, call):
    model, calls = mlp(), itertools.count()
    expected = calibrate(model, BATCHES, refine=True)
    model.register_forward_pre_hook(
        lambda *_: shutil.rmtree(folder, ignore_errors=True) if next(calls) == call else None
    )
    calibrate(model, BATCHES, refine=True, output=folder)
    assert_whole(folder, expected)


def test_a_run_that_took_the_place_of_a_deleted_one_is_left_alone(folder, monkeypatch):
    monkeypatch.setattr(stream, "UPDATE_SECONDS", 60)
    model = mlp()
    calibrator = Calibrator(model, output=folder)
    model(BATCHES[0])
    calibrator.flush()
    shutil.rmtree(folder)
    newer = calibrate(mlp(), BATCHES, output=folder)
    with pytest.warns(SparsecalWarning, match="another run has appeared"):
        calibrator.close()
    assert_whole(folder, newer)


@pytest.fixture
def as_rank(monkeypatch, folder):
    """Provide a function that makes the Calibrator of any rank in this process.

    That works because ranks coordinate only through their files.
    """
    # A new Calibrator would otherwise close the previous one, which here plays another rank.
    closing = "sparsecal._calibration.calibrator.close_previous_calibrator"
    monkeypatch.setattr(closing, lambda *_, **__: None)

    def make(rank, ranks, model, **options):
        monkeypatch.setattr(distributed, "rank_and_size", lambda: (rank, ranks))
        return Calibrator(model, output=folder, **options)

    return make


def run_rank(as_rank, rank, ranks, batches, **options):
    """Calibrate on some batches as one rank, from start to finish."""
    with as_rank(rank, ranks, model := mlp(), **options):
        for x in batches:
            model(x)


@pytest.mark.parametrize("old_ranks", [1, 2, 3])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_quick_rank_never_pools_with_an_overwritten_run(folder, as_rank, old_ranks, order):
    for rank in range(old_ranks):
        run_rank(as_rank, rank, old_ranks, [9 * BATCHES[3]])
    run_rank(as_rank, order[0], 2, BATCHES[:1], overwrite=True)
    with pytest.warns(SparsecalWarning, match="only 1 of 2"):
        assert_same(load(folder), calibrate(mlp(), BATCHES[:1]))
    run_rank(as_rank, order[1], 2, BATCHES[1:3], overwrite=True)
    assert_same(load(folder), calibrate(mlp(), BATCHES[:3]))
    assert {path.name for path in folder.iterdir()} == RUN_FILES | {"rank-0", "rank-1"}


def test_the_shard_of_an_older_job_is_not_mistaken_for_a_peers(folder, as_rank):
    run_rank(as_rank, 0, 2, BATCHES[3:])
    os.utime(folder / "rank-0" / "calibration.safetensors", (0, 0))
    with pytest.raises(InputError, match="already holds a run"):
        as_rank(1, 2, mlp())
    run_rank(as_rank, 1, 2, BATCHES[:1], overwrite=True)
    assert [path.name for path in folder.iterdir()] == ["rank-1"]


def test_ranks_that_fail_in_their_first_batch_keep_the_old_run(folder, old, as_rank, monkeypatch):
    monkeypatch.setattr(writer, "_PEER_SECONDS", 0.01)
    for rank in (0, 1):
        model = failing(mlp())
        with pytest.raises(MemoryError), as_rank(rank, 2, model, overwrite=True):
            model(BATCHES[0])
    assert contents(folder) == old


@pytest.mark.filterwarnings("ignore:no layer saw")
def test_an_idle_rank_waits_for_another_to_replace_the_old_run(folder, old, as_rank):
    idle = threading.Thread(target=as_rank(1, 2, mlp(), overwrite=True).close)
    idle.start()
    run_rank(as_rank, 0, 2, BATCHES, overwrite=True)
    idle.join()
    assert (folder / "thresholds.json").exists()
    assert_same(load(folder), calibrate(mlp(), BATCHES))


@pytest.mark.filterwarnings("ignore:no layer saw")
@pytest.mark.parametrize(
    ("first", "second"), [((1, 2), (0, 1)), ((0, 1), (1, 2)), ((1, 2), (1, 2)), ((0, 2), (2, 3))]
)
def test_ranks_share_a_folder_only_with_their_own_job(as_rank, first, second):
    model = mlp()
    with as_rank(*first, model), pytest.raises(InputError, match="another run is writing"):
        as_rank(*second, model, overwrite=True)


def test_damaged_side_files_are_warnings(folder, old):
    good, lines = json.loads(old[Path("eval.json")]), len(load(folder).history())
    wrong = [5, [], {}, {"sparsity": "0.3"}, {"sparsity": 0.3, "kl": [1]}, {"sparsity": 10**400}]
    wrong += [[5], [{"sparsity": 0.3}], {"sparsity": 0.3, "layer_sparsity": {"0": "x"}}]
    texts = [json.dumps(good | {"scores": scores}).encode() for scores in wrong]
    texts += [b"", b"\xff", b"[" * 100_000, b"[]", json.dumps(good | {"version": 2}).encode()]
    for text in texts:
        for name, read in [("eval", lambda r: r.evaluation), ("sweep", lambda r: r.sweep_frame())]:
            (folder / f"{name}.json").write_bytes(text)
            with pytest.warns(SparsecalWarning, match=f"{name}.json .* left out"):
                assert read(load(folder)) is None
    (folder / "eval.json").write_text(json.dumps(good | {"scores": {"sparsity": 0, "note": "x"}}))
    with warnings.catch_warnings(action="error"):
        assert load(folder).evaluation.sparsity == 0

    row = json.loads(old[Path("history.jsonl")].splitlines()[0])
    bad = [row | change for change in ({"step": "x"}, {"max": None}, {"name": 1}, {"max": 10**400})]
    with (folder / "history.jsonl").open("a") as file:
        file.writelines(f"{line}\n" for line in ["[" * 100_000, "5", "\0", *map(json.dumps, bad)])
    with pytest.warns(SparsecalWarning, match=r"damaged lines \(7 of"):
        assert len(load(folder).history()) == lines
