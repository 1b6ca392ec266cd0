"""Tests exported folders behind a fake Hub, which listens on the loopback address."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlparse

import pytest
from chats import chat_checkpoint
from huggingface_hub import ModelCard
from support import tokens
from test_other_tools import python
from transformers import AutoModelForCausalLM

import sparsecal

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "export_v1" / "plain"
REFUSALS = {"gated": (403, "GatedRepo"), "forbidden": (403, "")}


class Hub(BaseHTTPRequestHandler):
    """Serves each folder of `server.revisions` under its key. Only me/open needs no token."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        path = urlparse(self.path).path
        _, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        if name in REFUSALS:
            return self.answer(REFUSALS[name][0], X_Error_Code=REFUSALS[name][1])
        if name != "open" and self.headers.get("Authorization") != "Bearer made-up":
            return self.answer(401, X_Error_Code="RepoNotFound")
        endpoint, wanted, *file = rest if rest[1:] else ["revision", "main"]
        commits = {ref: hashlib.sha1(ref.encode()).hexdigest() for ref in self.server.revisions}
        revision = next(ref for ref, commit in commits.items() if wanted in (ref, commit))
        folder, commit = self.server.revisions[revision], commits[revision]
        if path.startswith("/api"):
            subfolder = folder.joinpath(*file)
            files = [{"rfilename": entry.name} for entry in folder.iterdir()]
            tree = [
                {
                    "type": "file",
                    "path": entry.name,
                    "size": entry.stat().st_size,
                    "oid": hashlib.sha1(entry.read_bytes()).hexdigest(),
                }
                for entry in subfolder.glob("*.*")
            ]
            about = {"id": name, "sha": commit, "siblings": files}
            return self.answer(200, json.dumps(tree if endpoint == "tree" else about).encode())
        if not folder.joinpath(*file).is_file():
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        body = folder.joinpath(*file).read_bytes()
        return self.answer(200, body, X_Repo_Commit=commit, ETag=hashlib.sha1(body).hexdigest())

    do_HEAD = do_GET


@pytest.fixture
def revisions(monkeypatch, tmp_path):
    """Start the fake Hub for subprocesses to use, and yield its dict of folders by revision."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_XET": "1"}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        settings |= dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1")
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield server.revisions
        server.shutdown()


def test_each_revision_loads_with_its_own_thresholds(revisions, model, tmp_path):
    result = sparsecal.calibrate(model, tokens())
    for name, sparsity in (("main", 0.6), ("low", 0.2)):
        revisions[name] = sparsecal.export_hf(
            model, result.with_sparsity(sparsity), tmp_path / name
        )
    revisions["old"] = shutil.copytree(VERSION_1, tmp_path / "old")
    code = """
import json, transformers
def load(name, **options):
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(name, trust_remote_code=True, **options)
models = [load("me/private", revision=ref, token="made-up") for ref in ("old", "main", "low")]
models.append(load("me/open", revision="old"))
models.append(load("me/open", quantization_config=None))
import sparsecal
from sparsecal._hf.serialization.sparse_model import plan_in
models.append(sparsecal.load_model("me/open"))
print(json.dumps([plan_in(model).thresholds() for model in models]))
"""
    main, low = (result.with_sparsity(target).plan().thresholds() for target in (0.6, 0.2))
    old = sparsecal.Plan.from_dict(json.loads((VERSION_1 / "sparsecal.json").read_bytes())["plan"])
    thresholds = json.loads(python("-c", code).splitlines()[-1])
    assert thresholds == [old.thresholds(), main, low, old.thresholds(), main, main]


def test_the_licence_follows_the_revision_and_a_refusal_is_named(revisions, tmp_path):
    for name, scale in (("main", 0.1), ("v1", 0.2)):
        revisions[name] = chat_checkpoint(tmp_path / name, initializer_range=scale)
        (tmp_path / name / "LICENSE").write_text(name)
        (tmp_path / name / "README.md").write_text(f"---\nlicense: {name}\n---\n")
    code = """
import sys, warnings, huggingface_hub, torch, transformers, sparsecal
load = transformers.AutoModelForCausalLM.from_pretrained
models = {name: load("me/open", revision=name) for name in ("main", "v1")}
def export(model, name):
    result = sparsecal.calibrate(model, [torch.arange(9)[None]])
    sparsecal.export_hf(model, result, f"{sys.argv[1]}/{name}")
export(models["v1"], "pinned")
for name in ("me/gated", "me/forbidden"):
    try:
        sparsecal.load_model(name)
    except sparsecal.InputError as error:
        print(error)
huggingface_hub.constants.HF_HUB_OFFLINE = True
with warnings.catch_warnings(record=True) as caught:
    export(models["main"], "offline")
print(*(warning.message for warning in caught))
"""
    gated, forbidden, offline = python("-c", code, tmp_path).splitlines()[-3:]
    assert (
        "gated repo" in gated and "403" in forbidden and "licence could not be fetched" in offline
    )
    assert (tmp_path / "pinned/LICENSE").read_text() == "v1"
    assert "license: v1" in (tmp_path / "pinned/README.md").read_text()


def test_an_export_by_its_id_is_served_and_saved_with_its_tokenizer_and_licence(
    revisions, tmp_path
):
    (chat_checkpoint(tmp_path / "source") / "LICENSE").write_text("free")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "source")
    result = sparsecal.calibrate(model, tokens())
    revisions["main"] = sparsecal.export_hf(model, result, tmp_path / "out")
    code = """
import sys, sparsecal
from sparsecal._serve.model import locate, open_on_engine, open_tokenizer
sparsecal.load_model("me/open").save_pretrained(sys.argv[1])
folder = locate("me/open")
print(open_on_engine(folder, open_tokenizer(folder), None).end_tokens)
"""
    assert python("-c", code, tmp_path / "copy").splitlines()[-1] == "[2]"
    assert {"LICENSE", "tokenizer.json"} <= {entry.name for entry in (tmp_path / "copy").iterdir()}


def test_a_pushed_model_does_not_keep_the_scores_on_the_old_card(model, tmp_path, monkeypatch):
    folder = sparsecal.export_hf(model, sparsecal.calibrate(model, tokens()), tmp_path / "out")
    old = (folder / "README.md").read_text("utf-8") + "\n## Scores\n\n| KL | 0.0123 |\n"
    old += "\n## How it was chosen\n\n| int8 | 0.0123 |\n\n## My notes\n\nKeep these.\n"
    api, pushed = Mock(), {}

    def create_commit(operations, **_):
        pushed.update({op.path_in_repo: Path(op.path_or_fileobj).read_bytes() for op in operations})

    api.create_commit = create_commit
    monkeypatch.setattr("transformers.utils.hub.hf_api", lambda: api)
    monkeypatch.setattr(
        "transformers.utils.hub.create_and_tag_model_card", lambda *_, **__: ModelCard(old)
    )
    sparsecal.load_model(folder).push_to_hub("me/open")
    assert b"0.0123" not in pushed["README.md"] and b"Keep these." in pushed["README.md"]
    assert b"sparsecal.load_model" in pushed["README.md"] and "model.safetensors" in pushed


def test_a_run_is_of_the_revision_that_was_named_and_remembers_it(revisions, tmp_path):
    for name, scale in (("main", 0.1), ("step1000", 0.2)):
        revisions[name] = chat_checkpoint(tmp_path / name, initializer_range=scale)
    code = """
import sys, sparsecal
from sparsecal._cli import run_cli
def command(line):
    return run_cli([word.replace("DIR", sys.argv[1]) for word in line.split()])
small = "-n 2 --seq-len 32"
assert command(f"run -m me/open --revision step1000 -o DIR/hub {small}") == 0
assert command(f"run -m DIR/step1000 -o DIR/local {small}") == 0
assert command(f"run -m DIR/step1000 --revision main -o DIR/refused {small}") == 2
assert command(f"eval DIR/hub {small}") == command("export DIR/hub --format hf -o DIR/out") == 0
print(sparsecal.load_model(f"{sys.argv[1]}/hub").lm_head.weight.std().item())
"""
    assert float(python("-c", code, str(tmp_path)).splitlines()[-1]) == pytest.approx(0.2, abs=0.01)
    of_hub = sparsecal.load(tmp_path / "hub")
    assert of_hub.thresholds() == sparsecal.load(tmp_path / "local").thresholds()
    # An evaluation is stored only if it was of the run's own weights.
    assert of_hub.evaluation is not None
    assert sparsecal.load_model(tmp_path / "out").lm_head.weight.std().item() > 0.19
