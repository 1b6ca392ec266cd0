"""A run that never ended has newer thresholds than counts."""

import json
import shutil

import pytest
import torch
from support import mlp

import sparsecal
from sparsecal import SparsecalWarning, load


@pytest.fixture
def killed(tmp_path):
    """The folder as a kill leaves it, 20 passes after the counts were last saved."""
    model = mlp()
    with sparsecal.Calibrator(model, output=tmp_path / "live", recent=4) as calibrator:
        model(torch.randn(300, 16))
        calibrator.flush()
        for x in 5 * torch.randn(20, 300, 16):
            model(x)
        calibrator._stream.update()  # as its thread does
        return shutil.copytree(tmp_path / "live", tmp_path / "killed"), calibrator.result()


@pytest.mark.filterwarnings("error")
def test_it_loads_with_the_values_in_its_files_also_when_saved_again(killed, tmp_path):
    folder, latest = killed
    load(folder).save(tmp_path / "again")
    for result in (load(folder), load(tmp_path / "again")):
        assert result.thresholds() == json.loads((folder / "thresholds.json").read_text())
        assert result.plan().thresholds() == latest.thresholds()
        assert result.max_values() == latest.max_values()


def test_what_needs_its_older_counts_says_so(killed):
    result = load(killed[0])
    for use in (lambda: result.with_sparsity(0.3), lambda: result.merge(result)):
        with pytest.warns(SparsecalWarning, match="counts of step 1, which are older"):
            assert use().thresholds()["0"] < result.thresholds()["0"] / 3


def test_its_counts_stand_in_for_a_damaged_file(killed):
    (killed[0] / "thresholds.json").write_text('{"0": ')
    assert load(killed[0]).thresholds()["0"] == pytest.approx(0.67, abs=0.05)
