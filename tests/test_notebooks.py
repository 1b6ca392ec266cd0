import re
import shutil
from pathlib import Path

import nbformat
import pytest
import torch
from chats import TEMPLATE
from nbclient import NotebookClient
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import sparsecal

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "calibration_data" / "example"
each_notebook = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([""], special_tokens=["<end>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    wrapped = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<end>", chat_template=TEMPLATE
    )
    wrapped.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(wrapped), num_hidden_layers=2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def count_pictures(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


@each_notebook
def test_a_notebook_runs_in_a_real_kernel(path, tiny_model, tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns("runs")
    shutil.copytree(ROOT / "calibration_data", tmp_path / "calibration_data", ignore=ignored)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    monkeypatch.setenv("SPARSECAL_NOTEBOOK_SMALL", "1")
    monkeypatch.setenv("SPARSECAL_NOTEBOOK_MODEL", str(tiny_model))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    plotted = len(
        re.findall(r"plots\.|\.plot\(", "".join(c.source for c in notebook.cells if "outputs" in c))
    )
    assert count_pictures(NotebookClient(notebook, timeout=300).execute()) == plotted


@each_notebook
def test_a_notebook_keeps_clean_outputs_and_uses_only_public_names(path):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert count_pictures(notebook) >= 2
    assert not any(re.search(r"\._[a-z]", cell.source) for cell in code)
    for output in outputs(notebook):
        assert output.get("name") != "stderr"
        output.get("data", {}).pop("image/png", None)
    assert not re.search(r"(?<![\w.<])/\w+/|[A-Z]:\\\\", nbformat.writes(notebook))


def test_the_example_run_is_small_and_its_scores_belong_to_its_thresholds():
    assert sum(path.stat().st_size for path in EXAMPLE.iterdir()) < 1e6
    result = sparsecal.load(EXAMPLE)
    sweep = result.sweep_frame().set_index(["allocate", "target"])
    assert sweep["kl"]["sensitivity", 0.5] == pytest.approx(result.evaluation.kl)
