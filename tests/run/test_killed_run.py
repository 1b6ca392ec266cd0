"""Tests a run that was killed, whose thresholds are newer than its saved histograms."""

import json
import shutil

import pytest
import torch
from support import mlp

import sparsecal
from sparsecal import SparsecalWarning, load


@pytest.fixture
def killed(tmp_path):
    """Return a folder as a kill leaves it, and the result that the run had reached by then.

    The kill comes 20 forward calls after the histograms were last saved.
    """
    model = mlp()
    with sparsecal.Calibrator(model, output=tmp_path / "live", recent=4) as calibrator:
        model(torch.randn(300, 16))
        calibrator.flush()
        for x in 5 * torch.randn(20, 300, 16):
            model(x)
        # The background thread makes this call, which writes only the small files.
        calibrator._stream.update()
        return shutil.copytree(tmp_path / "live", tmp_path / "killed"), calibrator.result()


@pytest.mark.filterwarnings("error")
def test_it_loads_with_the_values_in_its_files_also_when_saved_again(killed, tmp_path):
    folder, latest = killed
    load(folder).save(tmp_path / "again")
    for result in (load(folder), load(tmp_path / "again")):
        assert result.thresholds() == json.loads((folder / "thresholds.json").read_text())
        assert result.plan().thresholds() == latest.thresholds()
        assert result.max_values() == latest.max_values()


def test_using_its_older_histograms_gives_a_warning(killed):
    result = load(killed[0])
    for use in (lambda: result.with_sparsity(0.3), lambda: result.merge(result)):
        with pytest.warns(SparsecalWarning, match="counts of step 1, which are older"):
            assert use().thresholds()["0"] < result.thresholds()["0"] / 3


def test_its_histograms_are_used_if_the_thresholds_file_is_damaged(killed):
    (killed[0] / "thresholds.json").write_text('{"0": ')
    assert load(killed[0]).thresholds()["0"] == pytest.approx(0.67, abs=0.05)
