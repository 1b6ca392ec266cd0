"""Exported folders behind a stand-in for the Hub, on this machine's loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import pytest
from support import tokens
from test_other_tools import python

import sparsecal

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "export_v1" / "plain"


class Hub(BaseHTTPRequestHandler):
    """`server.revisions` is {name: folder}. Only me/open is served without a token."""

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(key.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_GET(self):
        path = urlparse(self.path).path
        _, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        if name != "open" and self.headers.get("Authorization") != "Bearer made-up":
            return self.answer(401, X_Error_Code="RepoNotFound")
        kind, wanted, *file = rest if rest[1:] else ["revision", "main"]
        commits = {each: hashlib.sha1(each.encode()).hexdigest() for each in self.server.revisions}
        revision = next(each for each, commit in commits.items() if wanted in (each, commit))
        folder, commit = self.server.revisions[revision], commits[revision]
        if path.startswith("/api"):
            files = [{"rfilename": each.name} for each in folder.iterdir()]
            about = {"id": name, "sha": commit, "siblings": files}
            return self.answer(200, json.dumps([] if kind == "tree" else about).encode())
        if not folder.joinpath(*file).is_file():
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        body = folder.joinpath(*file).read_bytes()
        return self.answer(200, body, X_Repo_Commit=commit, ETag=hashlib.sha1(body).hexdigest())

    do_HEAD = do_GET


@pytest.fixture
def revisions(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
        settings |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_XET": "1"}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        for name, value in (
            settings | dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1")
        ).items():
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
models = [load("me/private", revision=each, token="made-up") for each in ("old", "main", "low")]
models.append(load("me/open", revision="old"))
models.append(load("me/open", quantization_config=None))
import sparsecal
from sparsecal._hf.loaded import plan_in
models.append(sparsecal.load_model("me/open"))
print(json.dumps([plan_in(each).thresholds() for each in models]))
"""
    main, low = (result.with_sparsity(each).plan().thresholds() for each in (0.6, 0.2))
    old = sparsecal.Plan.from_dict(json.loads((VERSION_1 / "sparsecal.json").read_bytes())["plan"])
    found = json.loads(python("-c", code).splitlines()[-1])
    assert found == [old.thresholds(), main, low, old.thresholds(), main, main]
