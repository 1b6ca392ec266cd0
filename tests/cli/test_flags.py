"""Flags at and past their limits give a result or one line, never a traceback."""

import pytest

HUGE = 10**20


@pytest.fixture
def calibrate(cli, checkpoint, tmp_path):
    """Write a short text, a.txt, and return a function that calls `sparsecal run` on it."""
    (tmp_path / "a.txt").write_text("sixteen letters " * 3)
    common = ("-m", checkpoint, "-d", tmp_path / "a.txt", "-o", tmp_path / "run", "--seq-len", 16)
    return lambda *flags: cli("run", *common, *flags)


@pytest.mark.parametrize("sampling", ["first", "even", "random"])
def test_huge_counts_take_all_the_text(calibrate, sampling):
    status, _, err = calibrate(
        "--sampling", sampling, "-n", HUGE, "--batch-size", HUGE, "--seed", HUGE
    )
    assert status == 0 and "3 x 16 tokens" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-n", "1e20"), "--num-samples"),
        (("-n", 0), "--num-samples"),
        (("--seq-len", HUGE), "--seq-len"),
        (("--device", "auto", "--max-memory", "9" * 400), "--max-memory"),
        (("-d", "x" * 5000), "cannot read"),
        (("-m", __file__), "is a file"),
    ],
)
def test_a_bad_value_is_one_line(calibrate, flags, message):
    status, _, err = calibrate(*flags)
    assert status == 2 and message in err and err.count("\n") == 1


@pytest.mark.parametrize("command", ["show", "eval", "sweep", "report", "merge"])
@pytest.mark.parametrize("path", ["missing", "a.txt", "a.txt/inside", ".", "x" * 5000], ids=len)
def test_what_is_no_run_is_one_line(cli, calibrate, command, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli(command, path)
    assert status == 2 and err.count("\n") == 1
