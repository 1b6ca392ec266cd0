"""Tests calibration on two ranks, which are real gloo processes on the loopback address."""

from collections import OrderedDict

import pytest
import ranks
from ranks import BATCHES
from support import assert_close, assert_same, counts, mlp, tiny, torchrun
from torch import nn

from sparsecal import calibrate, load
from sparsecal._run.result import run_of

pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Run ranks.py once, and return the folder that holds its runs."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(ranks.__file__, folder)
    return folder


@pytest.mark.parametrize("name", ["ddp", "gathered-0", "gathered-1"])
def test_ddp_with_uneven_batches_gives_one_result(runs, name):
    assert (runs / name / "thresholds.json").exists()
    assert_close(load(runs / name), calibrate(tiny("llama"), BATCHES))


@pytest.mark.parametrize("name", ["recent", "recent-0", "recent-1", "recent-resumed"])
def test_the_ranks_pool_their_recent_calls(runs, name):
    assert_same(load(runs / name), calibrate(mlp(), ranks.ROWS[-6:]))


def test_each_rank_gets_its_own_counts_back_from_a_lightning_checkpoint(runs):
    expected = calibrate(nn.Sequential(OrderedDict(net=mlp())), ranks.ROWS * 2)
    assert_same(load(runs / "lightning" / "run"), expected)


def test_fsdp2(runs):
    assert_close(load(runs / "fsdp"), calibrate(tiny("llama"), BATCHES[:4]))
    assert run_of(load(runs / "fsdp")).settings.recent == 200  # The optimizer's step was noticed.


@pytest.mark.parametrize("name", ["exact", "idle-rank"])
def test_exact_equals_one_process(runs, name):
    assert_same(load(runs / name), calibrate(tiny("llama"), BATCHES, exact=True))


@pytest.mark.filterwarnings("ignore:.*no token was routed")
def test_ranks_that_use_different_experts_give_the_union(runs):
    assert_same(load(runs / "experts"), calibrate(tiny("mixtral"), ranks.SINGLE_TOKENS, exact=True))


def test_allocation_equals_one_process(runs):
    assert_close(
        load(runs / "sensitivity"), calibrate(tiny("llama"), BATCHES, allocate="sensitivity")
    )


def test_ranks_learn_the_same_biases(runs):
    first, second = (run_of(runs / f"corrected-{rank}").records[0].bias for rank in (0, 1))
    assert first.any() and (first == second).all()


def test_what_a_dead_rank_had_saved_can_be_merged(runs, cli, tmp_path):
    assert cli("merge", *(runs / "died").glob("rank-*"), "-o", tmp_path)[0] == 0
    for folder in (runs / "died", tmp_path):
        assert counts(load(folder)) == counts(calibrate(tiny("llama"), BATCHES[:3]))
        assert any("unfinished" in text for text in load(folder).warnings)


def test_the_command_under_torchrun_equals_one_process(checkpoint, cli, tmp_path):
    command = ["run", "--model", checkpoint, "--num-samples", 5, "--seq-len", 32, "--exact"]
    printed = torchrun("-m", "sparsecal", *command, "-o", tmp_path / "two")
    assert cli(*command, "-o", tmp_path / "one")[0] == 0
    assert load(tmp_path / "two").to_frame().equals(load(tmp_path / "one").to_frame())
    assert printed.count("Wrote") == 1 and not list((tmp_path / "two").glob("rank-*"))
