"""Compares `sparsecal serve` with llama.cpp's server, using the same client and conversations.

python benchmarks/serving.py FOLDER MODEL.gguf --llama-server PATH

decode_frontier.py leaves both an export and a GGUF file in its WORK folder. The servers run in
alternation, and the idle one is stopped by a signal, so that its threads do not spin. With
--requests, the script then tracks our server's memory over that many more requests. It needs Linux.
"""

import argparse
import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

TEXT = (Path(__file__).parents[1] / "calibration_data/texts/calibration.txt").read_text("utf-8")
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.05, "seed": 1}


class Server:
    """A server process on a free local port. Creating one waits for its first answer."""

    def __init__(self, command):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        start, quiet = time.perf_counter(), dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        self.process = subprocess.Popen([*command, "--port", str(self.port)], **quiet)
        while self.process.poll() is None:
            with suppress(OSError):  # The server is not ready yet.
                self.ask([user("Hello.")], 1)
                break
            time.sleep(0.02)
        self.seconds_to_start = time.perf_counter() - start

    def ask(self, messages, tokens, **options):
        """Stream one answer, and return (seconds to first token, tokens per second, text)."""
        # SmolLM2's end tokens are banned, so that every answer has the same length.
        body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "stream": True}
        body |= {"logit_bias": {"0": -100, "2": -100}} | options
        start, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        if (response := connection.getresponse()).status != 200:
            raise OSError(response.read())
        times, text = [], ""
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            for choice in json.loads(line.removeprefix(b"data: "))["choices"]:
                if piece := choice["delta"].get("content"):
                    times.append(time.perf_counter())
                    text += piece
        connection.close()
        times = times or [time.perf_counter()]
        return times[0] - start, (tokens - 1) / (times[-1] - times[0] or 1), text

    def megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6


def user(text):
    return {"role": "user", "content": text}


def one_round(server, number, history, tokens):
    """Measure one server once, and return {figure: value}. This adds two turns to `history`."""
    question, figures = [user(f"Write story number {number} about a lighthouse keeper.")], {}
    figures["first token, s"], figures["greedy, tokens/s"], _ = server.ask(question, tokens)
    figures["sampled, tokens/s"] = server.ask(question, tokens, **SAMPLED)[1]
    start = time.perf_counter()
    questions = [[user(f"{number}.{client}: {question[0]['content']}")] for client in range(4)]
    with ThreadPoolExecutor(4) as pool:
        waits = list(pool.map(lambda messages: server.ask(messages, tokens)[0], questions))
    figures["four clients, tokens/s"] = 4 * tokens / (time.perf_counter() - start)
    figures["four clients, worst first token, s"] = max(waits)
    # The first turn brings the conversation back into the cache, and only the second one counts.
    for is_timed in (False, True):
        history.append(user(f"Tell me more about point {number}."))
        wait, _, text = server.ask(history, 24)
        history.append({"role": "assistant", "content": text})
        if is_timed:
            figures["a later turn's first token, s"] = wait
        else:
            time.sleep(1.0)  # A person would read or type for a while.
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("gguf")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--requests", type=int, default=0)
    flags = parser.parse_args()
    common_flags = ["--threads", flags.threads, "--parallel", "4", "--host", "127.0.0.1"]
    commands = {
        "sparsecal": [sys.executable, "-m", "sparsecal", "serve", flags.folder, "--context=2048"],
        "llama.cpp": [
            flags.llama_server,
            "-m",
            flags.gguf,
            "--ctx-size",
            "8192",
            "--threads-batch",
            flags.threads,
        ],
    }
    servers, figures = {}, defaultdict(lambda: defaultdict(list))
    histories = {
        name: [user(TEXT[:4400]), {"role": "assistant", "content": "I see."}] for name in commands
    }
    try:
        for name, command in commands.items():
            servers[name] = server = Server(command + common_flags)
            figures["start, to the first answer, s"][name].append(server.seconds_to_start)
            figures["memory at the start, MB"][name].append(server.megabytes())
            server.process.send_signal(signal.SIGSTOP)
        for number in range(flags.rounds):
            for name in list(servers)[:: -1 if number % 2 else 1]:
                servers[name].process.send_signal(signal.SIGCONT)
                measured = one_round(servers[name], number, histories[name], flags.tokens)
                for figure, value in measured.items():
                    figures[figure][name].append(value)
                servers[name].process.send_signal(signal.SIGSTOP)
        for name, server in servers.items():
            figures["memory at the end, MB"][name].append(server.megabytes())
        print("", *servers, "ratio", sep=" | ")
        for figure, by_server in figures.items():
            ours, theirs = by_server.values()
            ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
            print(f"{figure} | {median(ours):.4g} | {median(theirs):.4g} | {ratio:.2f}", flush=True)
        servers["sparsecal"].process.send_signal(signal.SIGCONT)
        for number in range(1, flags.requests + 1):
            servers["sparsecal"].ask([user(f"{number}?")], 2, **SAMPLED)
            if number % (flags.requests // 5) == 0:
                print(f"after {number} more: {servers['sparsecal'].megabytes():.0f} MB")
    finally:
        for server in servers.values():
            server.process.kill()


if __name__ == "__main__":
    main()
