"""Tests data as other tools save it: frames, printed arrays, links and chats already rendered."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
from chats import BOS, TEMPLATE, chat_tokenizer, draw, rows, turn, write_jsonl

from sparsecal import InputError, SparsecalWarning

PAIRS = [{"instruction": f"When is tide {n}?", "output": f"At {n}, it's high."} for n in range(4)]
CHATS = [[turn("user", pair["instruction"]), turn("assistant", pair["output"])] for pair in PAIRS]


def tokens_of(tokenizer, chats):
    """Return the ids that transformers itself gives each chat."""
    return [tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats]


@pytest.mark.parametrize("index", [None, list("abcd")], ids=["numbered", "named"])
@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "list"])
def test_a_frame_gives_its_rows(orient, suffix, index, tmp_path):
    frame, path = pd.DataFrame(PAIRS, index), tmp_path / f"frame{suffix}"
    as_lists = json.dumps(frame.to_dict("list"))
    path.write_text(as_lists if orient == "list" else frame.to_json(orient=orient))
    assert rows(draw(tokenizer := chat_tokenizer(), path).ids) == tokens_of(tokenizer, CHATS)


def test_a_frame_whose_empty_cells_are_left_out_gives_its_rows(tmp_path):
    columns = {"source": {"1": "a"}} | json.loads(pd.DataFrame(PAIRS).to_json())
    (path := tmp_path / "frame.json").write_text(json.dumps(columns))
    drawn = rows(draw(tokenizer := chat_tokenizer(), path).ids)
    assert sorted(drawn) == sorted(tokens_of(tokenizer, CHATS))


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": CHATS[0][:1], "chosen": CHATS[0][1:]},
        {"prompt": CHATS[0][0], "chosen": CHATS[0][1]},
        {"body": {"messages": CHATS[0]}},
    ],
)
def test_a_lone_record_is_not_a_frame(record, tmp_path):
    path, tokenizer = write_jsonl(tmp_path / "one.json", [record]), chat_tokenizer()
    assert rows(draw(tokenizer, path).ids) == tokens_of(tokenizer, CHATS[:1])


def as_arrays(value):
    """Convert every list to a numpy array, as pandas does when it reads a column from Arrow."""
    if isinstance(value, list):
        is_flat = all(isinstance(item, int) for item in value)
        return np.array([as_arrays(item) for item in value], None if is_flat else object)
    return {key: as_arrays(item) for key, item in value.items()} if type(value) is dict else value


CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
PRINTED = {
    "chats": [{"prompt": [turn("system", "Be brief."), c[0]], "chosen": c[1:]} for c in CHATS],
    "nested": [{"messages": [c[0], c[1] | {"tool_calls": [CALL, CALL]}]} for c in CHATS],
    "steps": [{"prompt": "When?", "completions": ["It's noon.", "So now."]}],
    "ids": [{"input_ids": [BOS, *range(5, 90)], "attention_mask": [1] * 80 + [0] * 6}],
}


@pytest.mark.parametrize("name", PRINTED)
def test_arrays_printed_into_a_table_give_the_rows(name, tmp_path):
    pd.DataFrame(map(as_arrays, PRINTED[name])).to_csv(table := tmp_path / "a.csv", index=False)
    lines, tokenizer = write_jsonl(tmp_path / "a.jsonl", PRINTED[name]), chat_tokenizer()
    assert rows(draw(tokenizer, table).ids) == rows(draw(tokenizer, lines).ids)


def test_an_array_that_numpy_shortened_is_refused(tmp_path):
    pd.DataFrame({"input_ids": [np.arange(1200) % 200]}).to_csv(table := tmp_path / "a.csv")
    with pytest.raises(InputError, match=r"line 2: numpy left out .* 'input_ids'"):
        draw(chat_tokenizer(), table)


@pytest.mark.parametrize("reply", ["[1 2 3]", "['a', 'b']", "[[Hull]] is a port.", '["Hull" said'])
def test_a_reply_in_brackets_stays_as_it_is(reply, tmp_path):
    pd.DataFrame([{"question": "Which?", "answer": reply}]).to_csv(table := tmp_path / "a.csv")
    chat, tokenizer = [turn("user", "Which?"), turn("assistant", reply)], chat_tokenizer()
    assert rows(draw(tokenizer, table).ids) == tokens_of(tokenizer, [chat])


def test_a_linked_folder_is_read_once_and_a_broken_link_is_named(tmp_path):
    for name, chats in (("near", CHATS[:1]), ("far", CHATS[1:])):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "a.jsonl", [{"messages": chat} for chat in chats])
    for link, target in (("near/b", "far"), ("near/c", "far"), ("far/back", "near")):
        (tmp_path / link).symlink_to(tmp_path / target, target_is_directory=True)
    tokenizer = chat_tokenizer()
    assert rows(draw(tokenizer, tmp_path / "near").ids) == tokens_of(tokenizer, CHATS)
    (tmp_path / "near" / "gone").symlink_to(tmp_path / "nowhere")
    with pytest.raises(InputError, match="gone is a link"):
        draw(tokenizer, tmp_path / "near")


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("{{ bos_token }}", "")])
def test_templated_text_gives_the_windows_and_replies_of_its_messages(template, adds_bos, tmp_path):
    tokenizer, chats = chat_tokenizer(template, adds_bos), [*CHATS, CHATS[0] + CHATS[1]]
    texts = [{"text": tokenizer.apply_chat_template(chat, tokenize=False)} for chat in chats]
    got, expected = (
        draw(tokenizer, write_jsonl(tmp_path / "a.jsonl", records), assistant_only=True)
        for records in (texts, [{"messages": chat} for chat in chats])
    )
    assert np.array_equal(got.ids, expected.ids) and np.array_equal(got.labels, expected.labels)


# The first template drops the reasoning. The second also opens the tag in its generation prompt.
DROPS = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
OPENS = DROPS.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
THOUGHT = "<think>\nThe moon.\n</think>\n\n"


@pytest.mark.parametrize("template", [DROPS, OPENS], ids=["plain", "opens the tag"])
@pytest.mark.parametrize(
    "reply",
    [turn("assistant", THOUGHT + "Noon."), turn("assistant", "Noon.", reasoning="The moon.")],
    ids=["inline", "apart"],
)
def test_the_last_reply_keeps_its_reasoning(template, reply, tmp_path):
    history = [turn("user", "A?"), turn("assistant", "<think>Hm.</think>B."), turn("user", "When?")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [*history, reply]}])
    windows = draw(tokenizer := chat_tokenizer(template), path, assistant_only=True)
    assert tokenizer.decode(rows(windows.ids)[0]) == (
        "<bos><turn>user\nA?<end>\n<turn>assistant\nB.<end>\n<turn>user\nWhen?<end>\n"
        f"<turn>assistant\n{THOUGHT}Noon.<end>\n"
    )
    decoded = THOUGHT.removeprefix("<think>\n" if template is OPENS else "")
    assert tokenizer.decode(rows(windows.labels)[0]) == f"B.<end>{decoded}Noon.<end>"


def test_reasoning_under_another_name_is_found_and_dropping_it_gives_a_warning(tmp_path):
    chat = [turn("user", "When?"), turn("assistant", "Noon.", reasoning_content="The moon.")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}])
    tokenizer = chat_tokenizer(TEMPLATE.replace("{{ m.content", "{{ m.thinking }}{{ m.content"))
    assert "The moon.Noon." in tokenizer.decode(draw(tokenizer, path).ids[0])
    with pytest.warns(SparsecalWarning, match="no place for the replies' reasoning"):
        draw(chat_tokenizer(), path)


def test_a_template_that_writes_the_date_gives_the_same_tokens_every_day(tmp_path, monkeypatch):
    from transformers.utils import chat_template_utils

    tokenizer = chat_tokenizer("{{ strftime_now('%d %B %Y') }}" + TEMPLATE)
    path, windows, by_transformers = write_jsonl(tmp_path / "a.jsonl", PAIRS), [], []
    for day in (14, 15):
        now = staticmethod(lambda day=day: datetime.datetime(2031, 3, day))
        monkeypatch.setattr(chat_template_utils, "datetime", type("Clock", (), {"now": now}))
        windows.append(rows(draw(tokenizer, path).ids))
        by_transformers.append(tokens_of(tokenizer, CHATS))
    assert by_transformers[0] != by_transformers[1] and windows[0] == windows[1]
