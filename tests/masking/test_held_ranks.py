"""Tests of hold=True in real gloo processes on the loopback address."""

import json

import held_ranks
import pytest
from held_ranks import STEPS, hold
from support import torchrun

pytestmark = pytest.mark.xdist_group("held ranks")


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    """Run held_ranks.py, and return each rank's thresholds by kind of parallelism."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(held_ranks.__file__, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("name", ["ddp", "compiled", "fsdp"])
def test_the_ranks_move_as_one_process_with_all_the_batches(by_rank, name):
    assert by_rank[0][name] == by_rank[1][name] == hold(STEPS.flatten(1, 2))


def test_ranks_with_uneven_batches_agree(by_rank):
    assert by_rank[0]["join"] == by_rank[1]["join"]
    assert by_rank[0]["join"]["0"] > 1.5 * hold([])["0"]


def test_ranks_that_share_no_gradients_share_no_thresholds(by_rank):
    assert (by_rank[0]["alone"], by_rank[1]["alone"]) == (hold(STEPS[:3, 0]), hold(STEPS[:, 1]))
