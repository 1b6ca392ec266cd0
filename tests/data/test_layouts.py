"""Tests that every layout of a chat gives the tokens that transformers gives its `messages`."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import chat_tokenizer, draw, rows, turn, write_jsonl

from sparsecal import InputError, SparsecalWarning
from sparsecal._data import Source, draw_windows, formats

Q, A, S = "When is high tide?\nIn Hull.", "At noon.", "Be brief."
ASKED, SAID, SYSTEM = turn("user", Q), turn("assistant", A), turn("system", S)
SHAREGPT = [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]
ALPACA = {"instruction": "When is high tide?", "input": "In Hull."}
COMPLETION = {"object": "chat.completion", "choices": [{"message": SAID | {"refusal": None}}]}
OUTPUT = [turn("assistant", [{"type": "output_text", "text": A}], type="message")]
RESPONSE = {"object": "response", "output": OUTPUT, "text": {"format": {"type": "text"}}}
WORSE = turn("assistant", "Never.")

ONE_TURN = {
    "messages": {"messages": [ASKED, SAID], "text": None},
    "sharegpt": {"conversations": SHAREGPT},
    "pygmalion": {"conversations": [{"role": "user", "value": Q}, {"role": "model", "value": A}]},
    "lmsys": {"conversation": [turn("User", Q), turn("Assistant", A)], "model": "x"},
    "parts": {"messages": [m | {"content": [{"text": m["content"]}]} for m in (ASKED, SAID)]},
    "alpaca": ALPACA | {"output": A, "system": "", "history": []},
    "oasst": {"INSTRUCTION": Q, "RESPONSE": A},
    "question": {"question": Q, "category": "sea", "answer": A},
    "context": {"context": "When is high tide?", "question": "In Hull.", "answer": A},
    "summary": {"article": Q, "summary": A},
    "camel": {"message_1": Q, "message_2": A},
    "input": {"input": Q, "output": A},
    "completion": {"prompt": Q, "completion": A, "label": True},
    "stepwise": {"prompt": Q, "completions": [A], "labels": [True]},
    "turns": {"prompt": [ASKED], "completion": [SAID]},
    "preference": {"prompt": Q, "chosen": A, "rejected": "Never."},
    "preference_turns": {"prompt": [ASKED], "chosen": [SAID], "rejected": [WORSE]},
    "implicit": {"chosen": [ASKED, SAID], "rejected": [ASKED, WORSE]},
    "repeated": {"prompt": Q, "chosen": [ASKED, SAID], "rejected": [ASKED, WORSE]},
    "ultrafeedback": {"prompt": Q, "chosen": [ASKED, SAID], "messages": [ASKED, SAID]},
    "argilla": {"instruction": Q, "chosen_response": A, "rejected_response": "Never."},
    "nectar": {"prompt": Q, "answers": [{"answer": "No.", "rank": 2}, {"answer": A, "rank": 1}]},
    "sharegpt_preference": {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1]},
    "openai_preference": {"input": {"messages": [ASKED]}, "preferred_output": [SAID]},
    "log": {"request": {"model": "x", "messages": [ASKED]}, "response": COMPLETION},
    "flat_log": {"messages": [ASKED], **COMPLETION},
    "ollama": {"request": {"messages": [ASKED]}, "response": {"message": SAID}},
    "batch": {"body": {"messages": [ASKED]}, "response": {"status_code": 200, "body": COMPLETION}},
    "batch_input": {"custom_id": "1", "url": "/v1/chat", "body": {"messages": [ASKED, SAID]}},
    "legacy": {"request": {"prompt": Q}, "response": {"choices": [{"text": A}]}},
    "responses": {"request": {"model": "x", "input": Q}, "response": RESPONSE},
    "responses_flat": {"input": [turn("user", [{"type": "input_text", "text": Q}])], **RESPONSE},
}  # fmt: skip
TWO_TURNS = {
    "alpaca": ALPACA | {"output": A, "system": S, "history": [[Q, A]]},
    "sharegpt": {"conversations": SHAREGPT * 2, "system": S},
    "developer": {"messages": [turn("developer", S), ASKED, SAID, ASKED, SAID]},
    "responses": {"instructions": S, "input": [ASKED, SAID, ASKED], "output": OUTPUT},
}

FUNCTION = {"name": "tides", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "tides", "arguments": {"port": "Hull"}}
SENT = CALL | {"arguments": '{"port": "Hull"}'}
USE = [ASKED, turn("assistant", "", tool_calls=[{"function": CALL}]), turn("tool", "12"), SAID]
CALLED = turn("assistant", None, tool_calls=[{"id": "c", "type": "function", "function": SENT}])
CALLED_ONCE = turn("assistant", None, function_call=SENT)
WITH_TOOLS = {
    "trl": {"messages": USE, "tools": TOOLS},
    "openai": {"messages": [ASKED, CALLED, turn("tool", "12"), SAID], "tools": json.dumps(TOOLS)},
    "functions": {
        "messages": [ASKED, CALLED_ONCE, turn("function", "12"), SAID],
        "functions": [FUNCTION],
    },
    "llama_factory": {
        "conversations": [
            SHAREGPT[0],
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": "12"},
            SHAREGPT[1],
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "responses": {
        "input": [
            ASKED,
            {"type": "function_call", "call_id": "c", **SENT},
            {"type": "function_call_output", "call_id": "c", "output": "12"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "output": OUTPUT,
    },
}  # fmt: skip
# Each case has the records in all layouts, and the messages and tools that they all stand for.
CASES = {
    "one": (ONE_TURN, [ASKED, SAID], None),
    "two": (TWO_TURNS, [SYSTEM, ASKED, SAID, ASKED, SAID], None),
    "tools": (WITH_TOOLS, USE, TOOLS),
}
LAYOUTS = [(case, name) for case, (records, *_) in CASES.items() for name in records]


@pytest.fixture(scope="module")
def tokenizer():
    return chat_tokenizer()


@pytest.fixture
def file(tmp_path):
    """Provide a function that writes its arguments as JSON lines, and returns the path."""
    return lambda *records: write_jsonl(tmp_path / "a.jsonl", records)


def templated(tokenizer, messages, tools=None):
    """Return the ids that transformers itself gives a chat."""
    return tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]


def texts(tokenizer, windows):
    return [tokenizer.decode(row) for row in rows(windows.ids)]


def write_csv(path, record, spell):
    """Write a table of one record. `spell` converts a list or a dict to the text of its cell."""
    with path.open("w", newline="") as out:
        cells = [spell(v) if isinstance(v, list | dict) else v for v in record.values()]
        csv.writer(out).writerows([record, cells])


@pytest.mark.filterwarnings("error::sparsecal.SparsecalWarning")
@pytest.mark.parametrize(("case", "name"), LAYOUTS)
def test_the_same_chat_gives_the_same_window(tokenizer, tmp_path, case, name):
    records, messages, tools = CASES[case]
    record = records[name]
    write_jsonl(tmp_path / "a.jsonl", [record])
    (tmp_path / "b.json").write_text(json.dumps([record], indent=2))
    # In a table, a column named "body" would hold prose.
    if "body" not in record:
        write_csv(tmp_path / "c.csv", record, lambda value: json.dumps(value, indent=1))
        write_csv(tmp_path / "d.csv", record, repr)
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "e.parquet")
    for path in sorted(tmp_path.iterdir()):
        assert rows(draw(tokenizer, path).ids) == [templated(tokenizer, messages, tools)], path.name


def test_the_layout_is_named(tokenizer, file):
    windows = draw(tokenizer, file(ONE_TURN["alpaca"], ONE_TURN["sharegpt_preference"]))
    assert windows.layout == (
        "Alpaca (input, instruction, output); conversations (chosen, conversations)"
    )


@pytest.mark.parametrize("named", ["Ask,Say", ["ask", "say"]])
def test_columns_can_be_named(tokenizer, file, named):
    windows = draw(tokenizer, file({"ask": Q, "say": A, "text": "no"}), text_column=named)
    assert rows(windows.ids) == [templated(tokenizer, [ASKED, SAID])]


def test_text_that_is_already_formatted_stays_as_it_is(tokenizer, file):
    segments = [{"label": False, "text": "<bos>The sky is"}, {"label": True, "text": " blue."}]
    path = file({"prompt": "The sky is", "completion": " blue."}, {"segments": segments})
    windows = draw(tokenizer, path, assistant_only=True)
    assert texts(tokenizer, windows) == ["<bos>The sky is blue."] * 2
    assert [tokenizer.decode(row) for row in rows(windows.labels)] == [" blue."] * 2


def test_a_stray_space_does_not_make_a_question_a_text_to_continue(tokenizer, file):
    windows = draw(tokenizer, file({"prompt": "Why? ", "completion": A}))
    assert rows(windows.ids) == [templated(tokenizer, [turn("user", "Why? "), SAID])]


def test_a_base_model_reads_questions_and_answers_as_text(file):
    tokenizer = chat_tokenizer(template=None)
    with pytest.warns(SparsecalWarning, match="no chat template"):
        windows = draw(tokenizer, file(ONE_TURN["alpaca"]))
    assert texts(tokenizer, windows) == [f"{Q}\n\n{A}"]


def test_a_batchs_output_gives_its_replies_and_skips_failures(tokenizer, file):
    failed = {"custom_id": "2", "response": None, "error": {"code": "expired"}}
    refused = {"response": {"status_code": 400, "body": {"error": {"message": "no"}}}}
    path = file({"response": {"body": COMPLETION}, "error": None}, failed, refused)
    assert texts(tokenizer, draw(tokenizer, path)) == [f"<bos>{A}"]


def test_a_reply_of_json_is_text(tokenizer, file):
    replies = ['{"model": "T", "error": 1}', '[{"role": "cook", "content": "soup"}]', "[1, 2]"]
    records = [{"prompt": Q, key: reply} for reply in replies for key in ("response", "output")]
    expected = [templated(tokenizer, [ASKED, turn("assistant", r)]) for r in replies for _ in "ab"]
    assert rows(draw(tokenizer, file(*records)).ids) == expected


def test_what_is_not_text_is_left_out_with_one_warning(tokenizer, file):
    parts = [{"type": "image_url", "image_url": {"url": "x"}}, {"type": "text", "text": Q}]
    pictured = {"messages": [turn("user", "<image>" + Q), SAID], "images": ["a.png"]}
    with pytest.warns(SparsecalWarning, match="not text: image_url, images$") as caught:
        windows = draw(tokenizer, file(*[{"messages": [turn("user", parts), SAID]}, pictured] * 2))
    assert len(caught) == 1
    assert rows(windows.ids) == [templated(tokenizer, [ASKED, SAID])] * 4


def test_a_template_that_drops_tools_is_reported(file):
    tokenizer = chat_tokenizer("{% for m in messages %}{{ m.content }}<end>{% endfor %}")
    with pytest.warns(SparsecalWarning) as caught:
        draw(tokenizer, file(WITH_TOOLS["trl"]))
    assert [str(w.message).split("leaves out ")[1] for w in caught] == [
        "the tool calls",
        "the tools",
    ]


def test_rows_of_ids_are_windows_without_their_padding(tokenizer, file):
    padded = {
        "input_ids": [9, 0, 7, 8],
        "attention_mask": [0, 1, 1, 1],
        "labels": [9, -100, -100, 8],
    }
    path = file(padded, {"input_ids": [0, 3, 4, 5, 6], "completion_mask": [0, 0, 1, 1, 1]})
    assert rows(draw(tokenizer, path, length=4).ids) == [[0, 7, 8], [0, 3, 4, 5]]
    assert rows(draw(tokenizer, path, length=4, assistant_only=True).labels) == [[8], [4, 5]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [0, 300]}, "id 300 is outside the model's vocabulary"),
        ({"input_ids": [0, -100]}, "id -100 is outside"),
        ({"input_ids": [0, 10**30]}, "is outside"),
        ({"input_ids": [0, 1.5]}, "whole numbers"),
        ({"input_ids": [0, 1], "attention_mask": [1]}, "attention_mask"),
        ({"question": Q, "best": A}, "no 'text'.*'best'.*--text-column"),
        ({"messages": '[ {"role": "user", "content": "cut'}, "not valid JSON"),
        ({"messages": [ASKED, turn("assistant", "", tool_calls=[{}])]}, "tool call needs a 'name'"),
        (ALPACA | {"output": A, "history": [[Q]]}, "'history' must hold"),
        ({"choices": [{"delta": {"content": "a"}}]}, "streamed"),
    ],
)
def test_a_bad_record_is_named(tokenizer, file, record, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2: .*{message}"):
        draw(tokenizer, file(ONE_TURN["alpaca"], record))


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e9999999999999999999999"])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_odd_numbers_in_unused_fields_do_no_harm(tokenizer, tmp_path, name, number):
    (tmp_path / name).write_text(f'{{"prompt": "a", "completion": " b", "score": {number}}}')
    assert texts(tokenizer, draw(tokenizer, tmp_path / name)) == ["<bos>a b"]


@pytest.mark.parametrize("size", [1, 7, 64])
def test_json_is_read_alike_wherever_a_read_ends(tmp_path, monkeypatch, size):
    values = [{"text": "é😀\n" * n, "x": [-1.5e-7, True, None, -float("inf")]} for n in range(20)]
    (tmp_path / "a.json").write_text(json.dumps(values, indent=1))
    monkeypatch.setattr(formats, "READ_SIZE", size)
    assert [value for _, value in formats.read_records(tmp_path / "a.json", None, ())] == values


def test_a_row_of_many_short_lines_meets_the_limit(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_RECORD", 1000)
    (tmp_path / "a.csv").write_text("id,text\n1," + '"ab\n",' * 1000)
    with pytest.raises(InputError, match=r"line 2: .*limit of 1,000"):
        draw(tokenizer, tmp_path / "a.csv")


NUMBERED = [{"input_ids": [0, number]} for number in range(100)]


def numbers(tokenizer, source):
    """Return the numbers of the rows of `NUMBERED` that a source gives, in order."""
    windows = draw_windows(source, tokenizer, count=10**20, length=8, sampling="first")
    return windows.ids[:, 1].tolist()


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """Provide the `datasets` library, offline and with a temporary cache."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    return datasets


def test_zstandard(tokenizer, tmp_path, datasets):
    (tmp_path / "set").mkdir()
    path = tmp_path / "set" / "val.jsonl.zst"
    with pa.CompressedOutputStream(str(path), "zstd") as out:
        out.write(write_jsonl(tmp_path / "a.jsonl", NUMBERED).read_bytes())
    for source in (Source((path,)), Source(dataset=str(path.parent))):
        assert numbers(tokenizer, source) == list(range(100))
    for damaged in (path.read_bytes()[:-9], b"not zstandard"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"cannot read .*val\.jsonl\.zst"):
            numbers(tokenizer, Source((path,)))


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train[:30]", range(30)),
        ("train[95:1000]", range(95, 100)),
        ("train[-3:]", range(97, 100)),
        ("train[10%:20%]", range(10, 20)),
        ("train[:2] + train[5:7]", [0, 1, 5, 6]),
    ],
)
def test_slices_of_streamed_and_saved_datasets(tokenizer, tmp_path, datasets, split, expected):
    (tmp_path / "set").mkdir()
    write_jsonl(tmp_path / "set" / "train.jsonl", NUMBERED)
    rows = datasets.Dataset.from_list(NUMBERED).with_format("numpy")
    datasets.DatasetDict(train=rows, test=rows.select([0])).save_to_disk(tmp_path / "saved")
    for source in (
        Source(dataset=str(tmp_path / "set"), split=split),
        Source(dataset=str(tmp_path / "saved"), split=split),
        Source((tmp_path / "saved",), split=split),
    ):
        assert numbers(tokenizer, source) == list(expected)
    with pytest.raises(InputError, match="--split takes a slice"):
        numbers(tokenizer, Source(dataset=str(tmp_path / "saved"), split="train[::2]"))


def test_saved_chats_and_arrow_files(tokenizer, tmp_path, datasets):
    datasets.Dataset.from_list([WITH_TOOLS["trl"]]).save_to_disk(tmp_path / "saved")
    table = pa.Table.from_pylist([WITH_TOOLS["trl"]])
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as out:
        out.write_table(table)
    for path in (tmp_path / "saved", *(tmp_path / "saved").glob("*.arrow"), tmp_path / "a.arrow"):
        assert rows(draw(tokenizer, path).ids) == [templated(tokenizer, USE, TOOLS)]
