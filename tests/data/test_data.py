"""Tests the windows of every file format against tokenizing the whole text at once."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys
import tracemalloc
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from sparsecal import InputError, SparsecalWarning
from sparsecal._data import CALIBRATION_TEXT, SCORING_TEXT, Source, draw_windows, formats

PROSE = CALIBRATION_TEXT.read_text(encoding="utf-8")
RECORDS = [paragraph.strip() for paragraph in PROSE.split("\n\n") if paragraph.strip()]
PACKED = "\n\n".join(RECORDS)
BOS, EOS = 0, 1
TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"


def train(style="bytes", wrap="$A"):
    """Train a small tokenizer. `wrap` says which special tokens it puts around a text `$A`."""
    core = Tokenizer(models.BPE())
    if style == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        # As in Llama 2, every text gains a leading space mark.
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        core.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    specials = ["<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=specials, show_progress=False)
    core.train_from_iterator([PROSE], trainer)
    core.post_processor = processors.TemplateProcessing(
        single=wrap, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.fixture(scope="module")
def tokenizer():
    return train()


def consecutive(tokenizer, text, length):
    """Tokenize a text at once, and cut it into windows [windows, length]."""
    ids = tokenizer(text, add_special_tokens=False).input_ids
    return np.array(ids[: len(ids) // length * length]).reshape(-1, length)


def write(path, content):
    """Write text or bytes, compressed if the path ends in .gz, and return the path."""
    path.parent.mkdir(exist_ok=True)
    data = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def sample(tokenizer, *paths, count=10**6, length=32, sampling="first", seed=0, **options):
    """Return the ids of the windows that are drawn from some paths. `options` go to `Source`."""
    source = Source(paths, **options)
    drawing = {"count": count, "length": length, "sampling": sampling, "seed": seed}
    return draw_windows(source, tokenizer, **drawing).ids


def table(header=("id", "text"), delimiter=",", records=RECORDS):
    """Return the records as CSV text. With two columns, the first one numbers the rows."""
    out = io.StringIO()
    rows = [(number, text)[-len(header) :] for number, text in enumerate(records)]
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def json_lines(values, key="text"):
    return "".join(json.dumps({"id": 7, key: value}) + "\n" for value in values)


def parquet(values, key="text"):
    out = io.BytesIO()
    pq.write_table(pa.table({key: values}), out, row_group_size=50)
    return out.getvalue()


@pytest.mark.parametrize("style", ["bytes", "marks"])
@pytest.mark.parametrize("length", [1, 7, 512])
def test_first_windows_equal_tokenizing_at_once(style, length):
    tokenizer = train(style)
    expected = consecutive(tokenizer, PROSE, length)
    windows = sample(tokenizer, CALIBRATION_TEXT, length=length)
    assert windows.dtype == np.int64
    assert np.array_equal(windows, expected)
    assert np.array_equal(sample(tokenizer, CALIBRATION_TEXT, length=length, count=3), expected[:3])


@pytest.mark.parametrize("count", [1, 2, 16, 31, 10**4])
def test_even_windows_follow_linspace(tokenizer, count):
    rows = consecutive(tokenizer, PROSE, 100)
    picks = torch.linspace(0, len(rows) - 1, min(count, len(rows))).long().numpy()
    windows = sample(tokenizer, CALIBRATION_TEXT, count=count, length=100, sampling="even")
    assert np.array_equal(windows, rows[picks])


class NumberTokenizer:
    """A tokenizer that reads "17 18 19" as [17, 18, 19], so a window shows where it came from.

    Attributes:
        seen: The number of characters that it has tokenized.
    """

    seen = 0

    def __call__(self, text, **options):
        self.seen += len(text)
        return {"input_ids": [-1 if word == "a" else int(word) for word in text.split()]}


def numbers(path, total, gap=" "):
    """Write the numbers below `total` as a text file, and return its path."""
    return write(path / "numbers.txt", gap.join(map(str, range(total))))


@pytest.mark.parametrize("seed", range(30))
def test_random_windows_are_whole_apart_and_as_many_as_fit(tmp_path, seed):
    rng = random.Random(seed)
    length, count = rng.choice([1, 5, 64, 300]), rng.choice([1, 4, 20, 200])
    total = rng.randint(length, rng.choice([1_000, 30_000]))
    path = numbers(tmp_path, total, gap=rng.choice([" ", "\n", " " * 30]))
    windows = sample(
        NumberTokenizer(), path, count=count, length=length, sampling="random", seed=seed
    )
    assert windows.shape == (min(count, total // length), length)
    assert (np.diff(windows) == 1).all()
    assert len(np.unique(windows)) == windows.size


def test_random_windows_are_seeded_spread_and_cheap(tmp_path):
    path, counter = numbers(tmp_path, 10**6), NumberTokenizer()
    first, again, other = (
        sample(counter, path, count=100, sampling="random", seed=seed) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert np.bincount(first[:, 0] // 250_000, minlength=4).min() >= 12
    assert counter.seen / 3 < path.stat().st_size / 10


def test_text_without_spaces_loses_nothing(tmp_path):
    text = "".join(random.Random(0).choices("茶水山人", k=30_000))

    def characters(text, **options):
        return {"input_ids": list(map(ord, text))}

    windows = sample(characters, write(tmp_path / "a.txt", text), length=100)
    assert "".join(map(chr, windows.flat)) == text


@pytest.mark.parametrize(
    ("wrap", "prefix", "suffix"),
    [("<s> $A", [BOS], []), ("$A </s>", [], [EOS]), ("<s> $A </s>", [BOS], [EOS])],
)
def test_special_tokens_surround_each_window(wrap, prefix, suffix):
    tokenizer = train(wrap=wrap)
    bodies = consecutive(tokenizer, PROSE, 32 - len(prefix + suffix)).tolist()
    expected = [prefix + body + suffix for body in bodies]
    assert sample(tokenizer, CALIBRATION_TEXT).tolist() == expected
    with pytest.raises(InputError, match="--seq-len must be at least"):
        sample(tokenizer, CALIBRATION_TEXT, length=len(prefix + suffix))


CONTAINERS = {
    "plain.txt": PACKED,
    "windows.MD": "\ufeff" + PACKED.replace("\n", "\r\n"),
    "plain.txt.gz": PACKED,
    "plain.jsonl": json_lines(RECORDS),
    "blanks.jsonl.gz": "\n" + json_lines([None, "", " \n", *RECORDS], key="Text") + " \n",
    "escaped.jsonl": json_lines(record.replace("\n", "\r\n") for record in RECORDS),
    "array.json": "\ufeff" + json.dumps([{"a": [{}], "text": r} for r in RECORDS], indent=1),
    "strings.json.gz": json.dumps(RECORDS),
    "lines.json": json_lines(RECORDS),
    "plain.csv": table(),
    "windows.csv": "\ufeff" + table(("id", " TEXT ")).replace("\n", "\r\n"),
    "titled.csv": "Export;\n;\n\n" + table(delimiter=";") + ";\n\n",
    "titled_text.csv": "Text\n\n" + table(),
    "one_column.csv": table(("text",)),
    "one_column_of_semicolons.csv": "Export\n" + table(("text",), ";"),
    "joined.csv.gz": table(records=RECORDS[:9]) + table(records=RECORDS[9:]),
    "plain.tsv": table(delimiter="\t"),
    "plain.parquet": parquet([None, *RECORDS]),
    "plain.parquet.gz": parquet(RECORDS),
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_every_container_gives_the_same_windows(tokenizer, tmp_path, name):
    path, plain = write(tmp_path / name, CONTAINERS[name]), write(tmp_path / "a.txt", PACKED)
    assert np.array_equal(sample(tokenizer, path), consecutive(tokenizer, PACKED, 32))
    drawn = [sample(tokenizer, file, count=5, sampling="random") for file in (path, plain)]
    assert np.array_equal(*drawn)


def test_text_column_and_encoding(tokenizer, tmp_path):
    path = write(tmp_path / "a.csv", table(("text", "Body")).encode("utf-16"))
    windows = sample(tokenizer, path, text_column="body", encoding="utf-16")
    assert np.array_equal(windows, consecutive(tokenizer, PACKED, 32))


def test_a_folder_gives_each_visible_file_once(tokenizer, tmp_path):
    write(tmp_path / "b" / "c.jsonl", json_lines(RECORDS[1:]))
    first = write(tmp_path / "a.txt", RECORDS[0])
    write(tmp_path / ".git" / "hidden.txt", "never read")
    write(tmp_path / "photo.png", b"\x89PNG")
    with pytest.warns(SparsecalWarning, match=r"unknown type: photo\.png$"):
        windows = sample(tokenizer, tmp_path, first)
    assert np.array_equal(windows, consecutive(tokenizer, PACKED, 32))


CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in pairwise(record[:60] for record in RECORDS)
]
IN_PARTS = [[m | {"content": [{"type": "text", "text": m["content"]}]} for m in c] for c in CHATS]
CHAT_CONTAINERS = {
    "a.jsonl": json_lines(CHATS, "messages"),
    "parts.jsonl": json_lines(IN_PARTS, "messages"),
    "bare.json": json.dumps(CHATS),
    "a.csv": table(("id", "messages"), records=map(json.dumps, CHATS)),
    "a.parquet": parquet(CHATS, "messages"),
}


@pytest.mark.parametrize("name", CHAT_CONTAINERS)
def test_chats_go_through_the_template(tmp_path, name):
    tokenizer = train(wrap="<s> $A")
    tokenizer.chat_template = TEMPLATE
    texts = ["".join(f"{m['role']}: {m['content']}</s>" for m in chat) for chat in CHATS]
    windows = sample(tokenizer, write(tmp_path / name, CHAT_CONTAINERS[name]))
    assert (windows[:, 0] == BOS).all()
    assert [row[row >= 0].tolist() for row in windows] == [
        tokenizer(text).input_ids[:32] for text in texts
    ]


def test_special_tokens_inside_a_chat_are_not_doubled(tmp_path):
    tokenizer = train(wrap="<s> $A </s>")
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    windows = sample(tokenizer, write(tmp_path / "a.json", json.dumps(CHATS)), length=8)
    assert (windows[:, 2:-2] == BOS).any()
    assert (windows[:, 1] != BOS).all()
    assert (windows[:, -2] != EOS).all()


BAD_FILES = [
    ("a.txt", "", "holds 0 tokens.*empty"),
    ("a.txt", "a a a", r"a\.txt holds 3 tokens.* 32.*--seq-len"),
    ("a.txt", "café au lait".encode("cp1252"), "not UTF-8.*--encoding"),
    ("a.txt", "plain words".encode("utf-16-le"), "NUL.*--encoding"),
    ("a.json", '["café"]'.encode("cp1252"), "not UTF-8.*--encoding"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": \n', r"a\.jsonl, line 3: not valid JSON"),
    ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: no 'text'.*'body'.*--text-column"),
    ("a.jsonl", '{"TEXT": "a", "Text": "b"}', "line 1: more than one"),
    ("a.jsonl", '{"text": 0}', "line 1: expected text.*found 0"),
    ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*surrogate"),
    ("a.jsonl", '[\n{"text": "a"}\n]', r"line 1: .*name the file \.json"),
    ("a.jsonl", "[" * 10**5, "line 1: not valid JSON"),
    ("a.jsonl", '{"messages": [{"from": "human"}]}', "line 1: .*'role'"),
    ("a.jsonl", '{"messages": [{"role": "user", "text": "a"}]}', "line 1: .*'content'"),
    ("a.jsonl", json_lines(CHATS, "messages"), "line 1: .*no chat template"),
    ("a.json", '[\n"a",\n"b"\n"c"]', "line 4: not valid JSON"),
    ("a.json", '[\n"a",\n{"text": "b"', "line 3: not valid JSON"),
    ("a.json", '[\n"a",\n{\n"body": 1}]', "line 3: no 'text'"),
    ("a.json", '["\\udc00"]', "line 1: not valid JSON"),
    ("a.json", '[{"id": 1' + "0" * 5000 + "}]", "line 1: "),
    ("a.json", '```json\n["a"]\n```', "line 1: not valid JSON.*at '```json"),
    ("a.json", '["a\\ud83d b"]', "line 1: .*half of a"),
    ("a.csv", "", "0 tokens.*it is empty"),
    ("a.json", "[" * 10**5, "line 1: nested deeper"),
    ("a.csv", "Title\nid;body\n1;text\n", "line 2: no 'text'.*'id', 'body'"),
    ("a.csv", "text,text\na,b\n", "line 1: more than one"),
    ("a.csv", 'id,text\n1,"a\nb"\n2,well, no\n', "line 4: the header has 2 cells and this row 3"),
    ("a.csv", "id,text\n1,broken\nline\n", "line 3: the header has 2 cells and this row 1"),
    ("a.csv", 'id,text\n1,a\n2,"open\n3,b\n', "line 3: .*quote"),
    ("a.parquet", b"not parquet", r"cannot read .*a\.parquet"),
    ("a.parquet", parquet(["a"], "body"), "no 'text'.*'body'"),
    ("a.parquet", parquet([1.5]), "row 1: expected text"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES, ids=[c[2] for c in BAD_FILES])
def test_a_bad_file_gets_one_clear_line(tokenizer, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        sample(tokenizer, write(tmp_path / name, content))
    assert "\n" not in str(caught.value)


def test_a_cut_off_archive_is_refused(tokenizer, tmp_path):
    path = write(tmp_path / "a.txt.gz", PROSE)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cannot read .*a\.txt\.gz"):
        sample(tokenizer, path)


@pytest.mark.parametrize(
    ("name", "head", "filler"),
    [("a.jsonl", '"a"\n"', "a"), ("a.csv", "text\n", "a"), ("a.json", '[\n"', "a"),
     ("a.json", '\n{"text": [', "1, ")],
)  # fmt: skip
def test_a_record_past_the_limit_is_refused(tokenizer, tmp_path, monkeypatch, name, head, filler):
    monkeypatch.setattr(formats, "MAX_RECORD", 100_000)
    with pytest.raises(InputError, match=r"line 2: .*limit of 100,000"):
        sample(tokenizer, write(tmp_path / name, head + filler * 200_000))


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([], {}, "either --data or --dataset$"),
        (["a.txt"], {"dataset": "x"}, "not both"),
        (["a.txt"], {"split": "test"}, "need --dataset"),
        ([], {"dataset": "x", "encoding": "cp1252"}, "--encoding applies only"),
        (["a.txt"], {"encoding": "klingon"}, "not a known text encoding"),
        (["a.txt"], {"encoding": "base64"}, "not a known text encoding"),
        (["a.txt"], {"text_column": "body"}, "does not apply to plain text"),
        (["b.txt"], {}, "no such file"),
        (["empty/a.docx"], {}, "unknown type"),
        (["empty"], {}, "holds no data file"),
        (["a.parquet"], {}, r"\[parquet\] extra"),
        ([], {"dataset": "x"}, r"\[datasets\] extra"),
    ],
)
def test_check_refuses_without_reading(tmp_path, monkeypatch, paths, options, message):
    for name in ("a.txt", "a.parquet", "empty/a.docx"):
        write(tmp_path / name, "")
    for module in ("datasets", "pyarrow.parquet"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=message):
        Source(tuple(tmp_path / path for path in paths), **options).check()


def test_descriptions_hold_no_absolute_path(tmp_path):
    assert Source((CALIBRATION_TEXT,)).describe() == "bundled calibration text"
    assert Source((SCORING_TEXT, tmp_path / "a.csv")).describe() == "bundled scoring text, a.csv"
    assert Source(dataset="org/set", config="en", split="test").describe() == "org/set (en, test)"
    assert Source(dataset=str(tmp_path)).describe() == tmp_path.name


def test_local_datasets(tokenizer, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder, saved = tmp_path / "set", tmp_path / "saved"
    write(folder / "a.jsonl", json_lines(RECORDS))
    write(folder / "b.jsonl", json_lines(RECORDS[::-1]))
    files = [{"split": "train", "path": "a.jsonl"}, {"split": "test", "path": "b.jsonl"}]
    card = {"configs": [{"config_name": "en", "data_files": files}]}
    write(folder / "README.md", f"---\n{json.dumps(card)}\n---\n")
    datasets.Dataset.from_dict({"Text": RECORDS}).save_to_disk(saved)

    for options, records in [
        ({"dataset": str(saved)}, RECORDS),
        ({"dataset": str(folder), "config": "en"}, RECORDS),
        ({"dataset": str(folder), "config": "en", "split": "test"}, RECORDS[::-1]),
    ]:
        expected = consecutive(tokenizer, "\n\n".join(records), 32)
        assert np.array_equal(sample(tokenizer, **options), expected)
    with pytest.raises(InputError, match="no split 'dev': --split takes train, test"):
        sample(tokenizer, dataset=str(folder), split="dev")
    with pytest.raises(InputError, match=r"cannot read the dataset.*'fr'"):
        sample(tokenizer, dataset=str(folder), config="fr")


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.jsonl.gz", "a.csv"])
def test_a_file_is_never_held_whole(tmp_path, name):
    # These records add up to 10 MB.
    records = ["1234567 " * 250] * 5000
    content = {
        "a.txt": "".join(records),
        "a.json": json.dumps(records),
        "a.jsonl.gz": json_lines(records),
        "a.csv": table(records=records),
    }
    path = write(tmp_path / name, content[name])
    tracemalloc.start()
    try:
        sample(NumberTokenizer(), path, count=4, sampling="random")
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_the_bundled_texts_share_no_sentence():
    both = PROSE + SCORING_TEXT.read_text(encoding="utf-8")
    sentences = [s for line in both.splitlines() for s in line.split(". ") if len(s) > 30]
    assert len(set(sentences)) == len(sentences) > 400


def test_importing_loads_no_heavy_library():
    code = "import sys, sparsecal._data; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert not {b"torch", b"transformers", b"pandas", b"pyarrow"} & set(loaded.split())
