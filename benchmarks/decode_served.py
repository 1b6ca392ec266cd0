"""`transformers serve` against `generate()` in a script, on one exported chat model.

python benchmarks/decode_served.py FOLDER
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from contextlib import suppress
from statistics import median
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

from common import cpu_name, decode, ratio
from transformers import AutoTokenizer

import sparsecal

CHAT = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
TOKENS = 96


def served(folder, port):
    """Tokens a second after the first, as a streaming client sees them."""
    body = {"model": folder, "messages": CHAT, "max_tokens": TOKENS, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    address, kind = f"http://127.0.0.1:{port}/v1/chat/completions", "application/json"
    request = Request(address, json.dumps(body).encode(), {"Content-Type": kind})
    times, tokens = [], None
    for line in build_opener(ProxyHandler({})).open(request):
        if line.startswith(b"data: {"):
            chunk = json.loads(line.removeprefix(b"data: "))
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            if any(choice["delta"].get("content") for choice in chunk["choices"]):
                times.append(time.perf_counter())
    return (tokens - 1) / (times[-1] - times[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    model = sparsecal.load_model(flags.folder, device="cpu")
    tokenizer = AutoTokenizer.from_pretrained(flags.folder)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", flags.folder]
    command += ["--trust-remote-code", "--device", "cpu", "--host", "127.0.0.1", f"--port={port}"]
    contenders = {
        "served": lambda: served(flags.folder, port),
        "script": lambda: decode(model, prompt["input_ids"], TOKENS)[0],
    }
    speeds, server = {name: [] for name in contenders}, subprocess.Popen(command)
    try:
        contenders["script"]()
        while server.poll() is None:
            with suppress(URLError):  # it is not listening yet
                contenders["served"]()
                break
            time.sleep(1)
        for turn in range(flags.rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                time.sleep(0.3)  # the other's threads spin for a while
                speeds[name].append(contenders[name]())
    finally:
        server.terminate()
        server.wait()
    print(f"{cpu_name()}: {median(speeds['script']):.1f} tokens a second in a script")
    print(f"served: {ratio(speeds['served'], speeds['script'])} of that")


if __name__ == "__main__":
    main()
