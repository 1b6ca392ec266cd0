"""Scores stored for several texts, the advice after a run, and source code as data."""

import json

import pytest
from support import save_checkpoint, tiny

import sparsecal

SMALL = ("-n", 2, "--seq-len", 32)


def test_a_run_keeps_its_scores_on_each_data(cli, checkpoint, tmp_path):
    run_folder, kls = tmp_path / "run", {}
    cli("run", "-m", checkpoint, "-o", run_folder, *SMALL)
    for name, text in (("prose.txt", "tide "), ("code.py", "x = 1\n"), ("prose.txt", "gull ")):
        (tmp_path / name).write_text(text * 100)
        printed = cli("eval", run_folder, "-d", tmp_path / name, "--json", *SMALL)[1]
        kls[name] = json.loads(printed)["kl"]
    sparsecal.load(run_folder).save(tmp_path / "copy")
    for folder in (run_folder, tmp_path / "copy"):
        stored = json.loads(cli("show", folder, "--json")[1])["evaluations"]
        assert {scores["data"]: scores["kl"] for scores in stored} == kls and len(stored) == 2
    assert sparsecal.load(run_folder).evaluation.data == "prose.txt"
    assert "quality (code.py)" in cli("compare", run_folder, tmp_path / "copy")[1]
    cli("sweep", run_folder, "-s", 0.3, *SMALL)
    assert "replaces" in cli("sweep", run_folder, "-s", 0.3, "-d", tmp_path / "code.py", *SMALL)[2]


def test_an_encoder_is_not_advised_to_allocate(cli, checkpoint, tmp_path):
    encoder = save_checkpoint(tiny("bert", vocab_size=300).bert, tmp_path / "encoder")
    for model, is_advised in ((encoder, False), (checkpoint, True)):
        status, _, err = cli("run", "-m", model, "-o", tmp_path / str(is_advised), *SMALL)
        assert status == 0 and ("--allocate" in err) == is_advised


@pytest.mark.parametrize(
    ("files", "read"),
    [
        (["a.py", "b.rs", "README.md", "c.png"], ["README.md", "a.py", "b.rs"]),
        (["make.py", "a.txt"], ["a.txt"]),
    ],
)
def test_a_folder_that_is_mostly_source_code_is_read_as_text(
    files, read, cli, checkpoint, tmp_path
):
    (folder := tmp_path / "data").mkdir()
    for name in files:
        (folder / name).write_text(f"{name} " * 40)
    (tmp_path / "joined.anything").write_text("\n\n".join(f"{name} " * 40 for name in read))
    for name in ("data", "joined.anything"):
        flags = "--sampling", "first", "-n", 50, "--seq-len", 32, "-o", tmp_path / f"run of {name}"
        assert cli("run", "-m", checkpoint, "-d", tmp_path / name, *flags)[0] == 0
    of_folder, of_file = map(sparsecal.load, sorted(tmp_path.glob("run of *")))
    assert of_folder.thresholds() == of_file.thresholds()


def test_a_named_file_that_is_no_text_is_refused(cli, checkpoint, tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(range(256)))
    status, _, err = cli("run", "-m", checkpoint, "-d", tmp_path / "a.bin", "-o", tmp_path / "run")
    assert status == 2 and "unknown type" in err
