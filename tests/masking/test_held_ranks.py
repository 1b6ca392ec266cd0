"""hold=True in real gloo processes on the loopback address."""

import json

import held_ranks
import pytest
from held_ranks import STEPS, hold
from support import torchrun

pytestmark = pytest.mark.xdist_group("held ranks")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(held_ranks.__file__, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("name", ["ddp", "compiled", "fsdp"])
def test_the_ranks_move_as_one_process_with_all_the_batches(found, name):
    assert found[0][name] == found[1][name] == hold(STEPS.flatten(1, 2))


def test_ranks_with_uneven_batches_agree(found):
    assert found[0]["join"] == found[1]["join"]
    assert found[0]["join"]["0"] > 1.5 * hold([])["0"]


def test_ranks_that_share_no_gradients_share_no_thresholds(found):
    assert (found[0]["alone"], found[1]["alone"]) == (hold(STEPS[:3, 0]), hold(STEPS[:, 1]))
