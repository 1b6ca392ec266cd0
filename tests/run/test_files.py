"""Tests a run's folder: saving, loading, merging, resuming, and writes that fail."""

import errno
import json
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.numpy
import torch
from support import assert_same, counts, mlp, tiny, tokens

from sparsecal import Calibrator, InputError, SparsecalWarning, calibrate, evaluate, load
from sparsecal._calibration import stream
from sparsecal._calibration.stream import Ticker
from sparsecal._run import state_file
from sparsecal._run.evaluation import write_scores
from sparsecal._run.history import History, HistoryRow
from sparsecal._run.result import run_of

STATE = "calibration.safetensors"


@pytest.fixture
def batches():
    return list(torch.randn(7, 40, 16))


def test_an_idle_loop_has_its_files_updated_within_two_seconds(tmp_path, batches, monkeypatch):
    """The background thread's waits are recorded and skipped, so that no real clock is needed."""
    waits, tickers = [], []
    monkeypatch.setattr(Ticker, "start", lambda self, _: tickers.append(self))
    monkeypatch.setattr(stream, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
    with Calibrator(model := mlp(), output=tmp_path) as calibrator:
        for batch in batches[:2]:
            model(batch)
            ends = iter([False, True])
            stopped = SimpleNamespace(wait=lambda s, ends=ends: next(ends) or waits.append(s))
            with monkeypatch.context() as patch:
                patch.setattr(tickers[0], "_stopped", stopped)
                patch.setattr(tickers[0], "_close", lambda: None)
                tickers[0]._run()
            written = json.loads((tmp_path / "thresholds.json").read_text())
            assert written == calibrator.result().thresholds() and 0 < waits[-1] < 2


def contents(folder):
    """Return {file name: bytes} for a folder."""
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_folder_holds_the_four_files_and_loads_whole(tmp_path, batches):
    result = calibrate(mlp(), batches, exact=True, output=tmp_path / "a")
    load(tmp_path / "a").save(tmp_path / "b")
    for folder in (tmp_path / "a", tmp_path / "b"):
        files = contents(folder)
        assert files.keys() == {STATE, "thresholds.json", "max_values.json", "history.jsonl"}
        assert json.loads(files["thresholds.json"]) == result.thresholds()
        assert json.loads(files["max_values.json"]) == result.max_values()
        assert load(folder).to_frame().equals(result.to_frame())
        assert load(folder).history()["step"].max() == 7
        # No file has the private mode 0600 that temporary files often get.
        assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_format_version_1_opens_whole():
    folder = Path(__file__).parents[1] / "fixtures" / "v1"
    result = load(folder)
    assert result.thresholds() == json.loads((folder / "thresholds.json").read_text())
    assert result.max_values() == json.loads((folder / "max_values.json").read_text())
    assert counts(result) == {"0": 2560, "2": 3840}
    assert result.to_frame()["sensitivity"].notna().all() and len(result.history()) == 2
    assert [len(record.bias) for record in run_of(result).records] == [24, 8]
    assert result.evaluation.output_error > 0 and len(result.sweep_frame()) == 2


def test_a_run_is_replaced_only_with_overwrite(tmp_path, batches):
    calibrate(mlp(), batches, output=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before, other = contents(tmp_path), calibrate(mlp(), batches[:1])
    for attempt in (
        lambda: Calibrator(mlp(), output=tmp_path),
        lambda: calibrate(mlp(), batches, output=tmp_path),
        lambda: other.save(tmp_path),
    ):
        with pytest.raises(InputError, match=r"already holds a run.*overwrite=True"):
            attempt()
    # A run that fails in its first batch replaces nothing.
    with pytest.raises(RuntimeError):
        calibrate(mlp(), [torch.randn(3, 5)], output=tmp_path, overwrite=True)
    assert contents(tmp_path) == before
    calibrate(mlp(), batches[:1], output=tmp_path, overwrite=True)
    assert_same(load(tmp_path), other)
    assert len(load(tmp_path).history()) == 2 and (tmp_path / "notes.txt").exists()


def test_damage_anywhere_is_noticed_or_harmless(tmp_path, batches):
    result = calibrate(mlp(), batches, output=tmp_path)
    data, rng = (tmp_path / STATE).read_bytes(), random.Random(0)
    for index in [*range(0, 900, 7), *rng.sample(range(len(data)), 50)]:
        flipped = data[:index] + bytes([data[index] ^ 1 << rng.randrange(8)]) + data[index + 1 :]
        for damaged in (flipped, data[:index]):
            (tmp_path / STATE).write_bytes(damaged)
            try:
                assert load(tmp_path).to_frame().equals(result.to_frame())
            except InputError as error:
                assert STATE in str(error)


def test_a_newer_or_foreign_file_is_refused(tmp_path):
    for metadata, message in [({"format": "sparsecal", "version": "5"}, "upgrade"), ({}, "not wr")]:
        (tmp_path / STATE).write_bytes(safetensors.numpy.save({}, metadata or None))
        with pytest.raises(InputError, match=message):
            load(tmp_path)


def test_merging_equals_one_run_over_all_the_data(batches):
    first, second = calibrate(mlp(), batches[:2]), calibrate(mlp(), batches[2:])
    assert_same(first.merge(second), calibrate(mlp(), batches))
    assert_same(second.merge(first), calibrate(mlp(), batches))
    with pytest.warns(SparsecalWarning, match="no longer exact"):
        calibrate(mlp(), batches, exact=True).merge(first)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda b: calibrate(mlp(seed=1), b), "other weights"),
        (lambda b: calibrate(tiny("llama"), tokens()), r"layers \(0, 2"),
        (lambda b: calibrate(mlp(), b, 0.6), r"sparsity \(0.5 and 0.6\)"),
        (lambda b: calibrate(mlp(), b, exclude="2"), "exclude"),
        (lambda b: calibrate(mlp().double(), [b[0].double()]), "dtype"),
        (lambda b: calibrate(mlp(), b, refine=True), "depend on its own masks"),
    ],
)
def test_merge_says_how_runs_differ(other, message, batches):
    with pytest.raises(InputError, match=message):
        calibrate(mlp(), batches).merge(other(batches))


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"refine": True}], ids=str)
def test_resuming_after_an_interrupt_inside_a_batch(tmp_path, batches, options):
    model, calls = mlp(), iter(range(4))

    def interrupt(*_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    handle = model[1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        calibrate(model, batches, output=tmp_path, **options)
    handle.remove()
    assert_same(load(tmp_path), calibrate(model, batches[:4]))
    assert any("unfinished" in text for text in load(tmp_path).warnings)
    with pytest.raises(InputError, match=r"cannot resume.*sparsity"):
        calibrate(model, batches, 0.3, output=tmp_path, resume=True, **options)
    expected = calibrate(model, batches, **options).to_frame()
    # The second call finds the run already finished.
    for _ in range(2):
        resumed = calibrate(model, batches, output=tmp_path, resume=True, **options)
        assert resumed.to_frame().equals(expected)
    assert load(tmp_path).to_frame().equals(expected)


def test_a_full_disk_keeps_the_last_good_files_and_the_loop_goes_on(tmp_path, batches, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = mlp()
    with Calibrator(model, output=tmp_path) as calibrator:
        model(batches[0])
        calibrator.flush()
        before = contents(tmp_path)
        with monkeypatch.context() as patch, pytest.warns(SparsecalWarning, match="No space left"):
            patch.setattr("os.fsync", full)
            model(batches[1])
            calibrator.flush()
        assert contents(tmp_path) == before
    assert_same(load(tmp_path), calibrate(model, batches[:2]))


def test_an_unwritable_folder_warns_and_the_result_survives(tmp_path, batches):
    (tmp_path / "file").touch()
    with pytest.warns(SparsecalWarning, match="cannot write"):
        result = calibrate(mlp(), batches, exact=True, output=tmp_path / "file" / "run")
    assert_same(result, calibrate(mlp(), batches, exact=True))


@pytest.mark.parametrize("layers", [211, 31_000])
def test_a_week_of_history_stays_under_100_mb(layers, monkeypatch):
    history, now = History(), 0.0
    monkeypatch.setattr("time.monotonic", lambda: now)
    row = HistoryRow(
        10**6, "model.layers.10.mlp.experts.100.gate_up_proj", *[0.012345678901234567] * 8
    )
    history.append([row])
    line, updates = len(history.read()), 0
    while now < 7 * 24 * 3600:
        now += 1.5
        if history.is_due():
            history.append([])
            history._size, updates = history._size + line * layers, updates + 1
    assert updates > 5 and history._size < 100e6


def test_half_a_history_line_is_ignored(tmp_path, batches):
    calibrate(mlp(), batches, output=tmp_path)
    with (tmp_path / "history.jsonl").open("a") as file:
        file.write('{"step": 8, "na')
    assert load(tmp_path).history()["step"].max() == 7


def test_scores_of_other_thresholds_are_not_shown(tmp_path, batches):
    calibrate(mlp(), batches, output=tmp_path)
    result = load(tmp_path)
    scores = evaluate(mlp(), result, batches)
    write_scores(run_of(result), "eval.json", vars(scores))
    assert load(tmp_path).evaluation == scores
    (tmp_path / STATE).write_bytes(state_file.encode(run_of(result.with_sparsity(0.3))))
    assert load(tmp_path).evaluation is None


@pytest.mark.parametrize("refusals", [3, 1000])
def test_a_file_that_a_reader_holds_on_windows_is_tried_again(tmp_path, monkeypatch, refusals):
    result = calibrate(mlp(), [torch.randn(9, 16)])
    real_replace, attempts = Path.replace, iter(range(refusals))

    def held_open(source, target):
        if next(attempts, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return real_replace(source, target)

    monkeypatch.setattr(Path, "replace", held_open)
    monkeypatch.setattr("time.sleep", lambda _: None)
    if refusals == 3:
        result.save(tmp_path)
        assert_same(load(tmp_path), result)
    else:
        with pytest.raises(PermissionError):
            result.save(tmp_path)
        assert not list(tmp_path.glob("*.tmp"))
