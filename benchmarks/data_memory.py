"""Measures the peak memory and the time of sampling windows from a data file, for each format.

    python benchmarks/data_memory.py [--megabytes 500] [--formats txt json ...]

It compares a small file with a large one. Each measurement runs in a fresh process, which imports
the same libraries and loads the same tokenizer. The files are written to the temporary folder, one
at a time. This works only on Linux.
"""

import argparse
import csv
import gzip
import io
import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from sparsecal._data import CALIBRATION_TEXT, Source, draw_windows
from sparsecal._data.formats import suffix_of

FORMATS = ("txt", "jsonl", "jsonl.gz", "jsonl.zst", "json", "csv", "parquet", "chats.jsonl")
SMALL_MB = 2


def write(path: Path, megabytes: int) -> None:
    """Write a file of about this size, by repeating the bundled text.

    Records have 1,000 characters. A .txt or .json file is one single line.
    """
    # pyarrow is imported here, so that the measured processes do not load it.
    import pyarrow as pa
    import pyarrow.parquet as pq

    text = CALIBRATION_TEXT.read_text(encoding="utf-8")
    records = [text[start : start + 1000] for start in range(0, len(text), 1000)]
    repeats = megabytes * 10**6 // len(text.encode())
    if path.suffix == ".parquet":
        # This is the hardest layout: one row group, with no dictionary and no compression.
        table = pa.table({"text": pa.chunked_array([pa.array(records)] * repeats)})
        pq.write_table(table, path, len(table), use_dictionary=False, compression="none")
        return
    objects = [json.dumps({"text": record}, ensure_ascii=False) for record in records]
    if ".chats" in path.suffixes:
        pairs = ({"prompt": record[:200], "completion": record[200:].strip()} for record in records)
        objects = [json.dumps(pair, ensure_ascii=False) for pair in pairs]
    cells = io.StringIO()
    csv.writer(cells).writerows([record] for record in records)
    head, body, tail = {
        ".txt": ("", text.replace("\n", " "), ""),
        ".jsonl": ("", "\n".join(objects) + "\n", ""),
        ".json": ("[", ",".join(objects) + ",", objects[0] + "]"),
        ".csv": ("text\n", cells.getvalue(), ""),
    }[suffix_of(path)]
    # Compressed pieces can be concatenated.
    compress = {".gz": gzip.compress, ".zst": pa.Codec("zstd").compress}.get(path.suffix, bytes)
    with path.open("wb") as file:
        file.writelines(
            [compress(head.encode()), *[compress(body.encode())] * repeats, compress(tail.encode())]
        )


def measure(path: Path, model: str, sampling: str) -> tuple[float, float]:
    """Sample windows, and return this process's peak resident megabytes and the seconds taken."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    start = time.perf_counter()
    windows = draw_windows(Source((path,)), tokenizer, count=64, length=512, sampling=sampling).ids
    seconds = time.perf_counter() - start
    assert len(windows) == 64
    # ru_maxrss would be wrong here, since a child process inherits it from its parent.
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(peak[1]) * 1024 / 1e6, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--sampling", choices=("random", "even", "first"), default="random")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    print(f"| format | peak at {SMALL_MB} MB | peak at {args.megabytes:,} MB | ratio | seconds |")
    print("|---|---|---|---|---|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in args.formats:
            results = []
            for megabytes in (SMALL_MB, args.megabytes):
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, f"data.{name}")
                    write(path, megabytes)
                    results.append(pool.submit(measure, path, args.model, args.sampling).result())
            (small, _), (large, seconds) = results
            cells = f"{small:.0f} MB | {large:.0f} MB | {large / small:.2f} | {seconds:.0f}"
            print(f"| .{name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
