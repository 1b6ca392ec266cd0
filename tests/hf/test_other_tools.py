"""Tests an exported folder in other processes and in other people's tools."""

import copy
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from chats import turn, write_jsonl
from transformers import AutoTokenizer, PreTrainedModel

import sparsecal

CHAT = [turn("user", "When is high tide?")]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def python(*arguments):
    """Run Python in a new process, require that it succeeds, and return its output."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def log_of_paths(folder):
    """Make any process that loads the folder write each `generate`'s path to the file returned."""
    log = folder.with_name("paths.txt")
    with (folder / "configuration_sparsecal.py").open("a") as code:
        code.write(f"""
import functools, sparsecal, transformers
@functools.wraps(generate := transformers.GenerationMixin.generate)
def logged(model, *args, **kwargs):
    output = generate(model, *args, **kwargs)
    with open({str(log)!r}, "a") as log:
        print(sparsecal.decoding(model).path, file=log)
    return output
transformers.GenerationMixin.generate = logged
""")
    return log


def reply(model, folder):
    """Return a model's greedy reply to `CHAT`, with the tokenizer in `folder`."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=12, do_sample=False)
    text = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    # With fewer distinct characters, two models could agree by chance.
    assert len(set(text)) > 3
    return text


@pytest.mark.parametrize("weights", [None, "int4"])
def test_from_pretrained_and_pipeline(exported, model, weights):
    folder = exported(weights).with_name("saved")
    loaded = copy.deepcopy(sparsecal.load_model(folder.with_name("moved")))
    PreTrainedModel.save_pretrained(loaded, folder)
    code = f"""
import json, sys, sparsecal, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
piped = transformers.pipeline("text-generation", sys.argv[1], trust_remote_code=True)
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=True)
from_model = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
chats = [pipe({CHAT}, max_new_tokens=12, do_sample=False)[0] for pipe in (piped, from_model)]
replies = [chat["generated_text"][-1]["content"] for chat in chats]
print(json.dumps([replies, *(sparsecal.decoding(loaded).path for loaded in (piped.model, model))]))
"""
    expected = reply(sparsecal.load_model(folder, device="cpu"), folder)
    reported = json.loads(python("-c", code, folder).splitlines()[-1])
    assert reported == [[expected] * 2, "fused step", "fused step"]
    assert expected != reply(model, folder)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_it_never_loads_as_a_dense_model(exported, weights):
    code = """
import sys
# This makes sparsecal look as if it were not installed.
sys.modules["sparsecal"] = None
from transformers import AutoModelForCausalLM, LlamaForCausalLM, pipeline
# A converter that goes by `architectures` reads a config like this.
def sizes_alone(folder):
    config = LlamaForCausalLM.config_class.from_pretrained(folder)
    del config.quantization_config, config.transformers_weights
    return config
for load in (
    AutoModelForCausalLM.from_pretrained,
    lambda folder: AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False),
    lambda folder: AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True),
    lambda folder: pipeline("text-generation", folder),
    LlamaForCausalLM.from_pretrained,
    lambda folder: LlamaForCausalLM.from_pretrained(folder, config=sizes_alone(folder)),
):
    try:
        load(sys.argv[1])
    except Exception as error:
        print("\\nrefused:", repr(error))
"""
    lines = python("-c", code, exported(weights)).splitlines()
    refusals = [line for line in lines if line.startswith("refused")]
    assert len(refusals) == 6 and "mismatched" in refusals.pop()
    assert all("trust_remote_code" in line or "sparsecal" in line for line in refusals)


def test_transformers_serve(exported, tmp_path):
    folder = exported("int4")
    paths = log_of_paths(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--trust-remote-code", "--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, *flags]
    body = {"model": str(folder), "messages": CHAT, "max_tokens": 12, "temperature": 0}
    request = Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    answer, deadline = None, time.monotonic() + 240
    with (log := tmp_path / "log").open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ)
    try:
        while answer is None and server.poll() is None and time.monotonic() < deadline:
            time.sleep(0.5)
            # The server may not be listening yet.
            with suppress(URLError):
                answer = json.load(build_opener(ProxyHandler({})).open(request, timeout=240))
    finally:
        server.kill()
        server.wait()
    assert answer, log.read_text()
    expected = reply(sparsecal.load_model(folder), folder)
    assert answer["choices"][0]["message"]["content"].strip() == expected.strip()
    assert set(paths.read_text().splitlines()) == {"fused step"}


@torch.no_grad()
def test_lm_eval(exported, tmp_path):
    folder, question, answer = exported("int8"), "When is high tide?", " At noon."
    data = write_jsonl(tmp_path / "tides.jsonl", [{"question": question, "answer": answer}] * 2)
    task = {
        "task": "tides",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "perplexity"}],
    }
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "tides.yaml").write_text(json.dumps(task))
    written = {"task": "written", "output_type": "generate_until"}
    written |= {"generation_kwargs": {"until": ["zzz"], "max_gen_toks": 6}}
    written |= {"metric_list": [{"metric": "exact_match"}]}
    (tasks / "written.yaml").write_text(json.dumps(task | written))
    paths = log_of_paths(folder)
    python(
        *("-m", "lm_eval", "--model", "hf", "--device", "cpu", "--tasks", "tides,written"),
        *("--include_path", tasks),
        *("--model_args", f"pretrained={folder},trust_remote_code=True"),
        *("--output_path", tmp_path / "scores"),
    )
    (scores,) = (tmp_path / "scores").rglob("results*.json")
    reported = json.loads(scores.read_bytes())["results"]["tides"]["perplexity,none"]

    assert paths.read_text().splitlines() == ["fused step"] * 2
    model = sparsecal.load_model(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    ids, start = torch.tensor(tokenizer.encode(question + answer)), len(tokenizer.encode(question))
    logits = model(ids[None]).logits[0, start - 1 : -1]
    loss = torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum")
    assert reported == pytest.approx(loss.exp().item(), rel=1e-3)
