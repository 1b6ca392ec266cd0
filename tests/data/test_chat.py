"""Tests that a chat's window is what the model would see, and that its labels are the replies."""

import json
import math
import tracemalloc

import pytest
import torch
from chats import BOS, TEMPLATE, chat_tokenizer, draw, rows, turn, write_jsonl
from support import counts, tiny

import sparsecal
from sparsecal import InputError, SparsecalWarning
from sparsecal._data import CALIBRATION_TEXT, encode_prompt

# The first reply is hard to locate, since it also occurs in the question and is a role's name.
TALK = [turn("user", "Say user."), turn("assistant", "user"), turn("user", "When?")]
TALK.append(turn("assistant", "At noon."))
REPLIES = "user<end>At noon.<end>"


def each_turn(body):
    """Return a chat template that renders `body` for each message `m`."""
    return "{% for m in messages %}" + body + "{% endfor %}"


def chats(count):
    """Return distinct chats of one question and one reply, with varying lengths."""
    return [
        [turn("user", f"Tide {n}?"), turn("assistant", "At noon. " * (n % 5 + 1))]
        for n in range(count)
    ]


def chat_file(folder, conversations):
    """Write chats in the `messages` layout, and return the file's path."""
    return write_jsonl(folder / "chats.jsonl", [{"messages": chat} for chat in conversations])


@pytest.mark.parametrize("sampling", ["first", "even", "random"])
def test_each_window_is_one_chat_from_its_start(tmp_path, sampling):
    tokenizer = chat_tokenizer()
    whole = [tokenizer.apply_chat_template(chat)["input_ids"] for chat in chats(40)]
    windows = draw(tokenizer, chat_file(tmp_path, chats(40)), 32, 20, sampling)
    chosen = {[ids[:32] for ids in whole].index(row) for row in rows(windows.ids)}
    assert len(chosen) == 20
    assert windows.cut == sum(len(whole[index]) > 32 for index in chosen) > 0


def test_short_chats_fill_the_default_amount_of_text(tmp_path):
    windows = draw(chat_tokenizer(), chat_file(tmp_path, chats(300)), 128, None, "random")
    assert sum(map(len, rows(windows.ids))) == pytest.approx(16 * 128, rel=0.15)


def test_a_chat_log_is_never_held_whole(tmp_path):
    tokenizer, path = chat_tokenizer(), chat_file(tmp_path, [[turn("user", "a" * 2000)]] * 5000)
    # The first call compiles the template, which must not count towards the memory.
    draw(tokenizer, path, count=1)
    tracemalloc.start()
    try:
        with pytest.warns(SparsecalWarning, match="same shared prefix"):
            draw(tokenizer, path, count=4, sampling="even")
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("by_tokenizer", [False, True])
@pytest.mark.parametrize("by_template", [False, True])
def test_a_window_opens_with_one_bos_whoever_adds_it(tmp_path, by_tokenizer, by_template):
    template = TEMPLATE if by_template else TEMPLATE.removeprefix("{{ bos_token }}")
    tokenizer = chat_tokenizer(template, by_tokenizer)
    sequences = [encode_prompt(tokenizer, "Hello")]
    for path in (CALIBRATION_TEXT, chat_file(tmp_path, chats(4))):
        sequences += rows(draw(tokenizer, path, 32, 4, "random").ids)
    expected = [0] if by_tokenizer or by_template else []
    assert all([i for i, token in enumerate(ids) if token == BOS] == expected for ids in sequences)


def test_a_bos_that_opens_every_turn_is_not_put_before_prose():
    tokenizer = chat_tokenizer(each_turn("<turn>{{ m.content }}<end>"), bos="<turn>")
    assert tokenizer.bos_token_id not in draw(tokenizer, CALIBRATION_TEXT, 32, 4).ids


TEMPLATES = {
    "chatml": (TEMPLATE, REPLIES),
    "last_turn_differs": (
        each_turn(
            "<turn>{{ m.role }}\n{% if loop.last %}[think]\n{% endif %}{{ m.content|trim }}<end>\n"
        ),
        REPLIES,
    ),
    "closes_the_chat": (each_turn("<turn>{{ m.content }}<end>") + "<bos>", REPLIES),
    "llama2": (
        each_turn(
            "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
            "{% else %}\n\n{{ m.content }} <end>{% endif %}"
        ),
        "user <end>At noon. <end>",
    ),
    "only_parts": (
        each_turn("<turn>{% for part in m.content %}{{ part.text }}{% endfor %}<end>"),
        REPLIES,
    ),
    "marked": (
        each_turn(
            "<turn>{% if m.role == 'user' %}{{ m.content }}"
            "{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<end>"
        ),
        "userAt noon.",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_labels_are_the_replies(tmp_path, name):
    template, expected = TEMPLATES[name]
    tokenizer = chat_tokenizer(template, adds_bos=True)
    windows = draw(tokenizer, chat_file(tmp_path, [TALK]), assistant_only=True)
    assert tokenizer.decode(rows(windows.labels)[0]) == expected
    assert ((windows.labels == windows.ids) | (windows.labels == -100)).all()
    assert "Say user." in tokenizer.decode(windows.ids[0][windows.labels[0] == -100])


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_tool_call_is_a_reply_and_its_result_is_not(tmp_path, is_strict):
    check = "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no') }}"
    guard = each_turn(check + "{% endif %}") if is_strict else ""
    tokenizer = chat_tokenizer(guard + TEMPLATE)
    call = {"function": {"name": "tides", "arguments": {"port": "Hull"}}}
    chat = [TALK[0], turn("assistant", None, tool_calls=[call]), turn("tool", "12"), TALK[3]]
    windows = draw(tokenizer, chat_file(tmp_path, [chat]), assistant_only=True)
    assert tokenizer.decode(rows(windows.labels)[0]) == "call tides port=Hull<end>At noon.<end>"


def test_assistant_only_says_what_it_cannot_score(tmp_path):
    tokenizer, late = chat_tokenizer(), [turn("user", "x" * 200), TALK[3]]
    with pytest.warns(SparsecalWarning, match="left out 1 of 2 chats"):
        path = chat_file(tmp_path, [late, TALK, TALK[:1]])
        assert len(draw(tokenizer, path, 64, assistant_only=True)) == 1
    for conversations, message in (([late], "longer --seq-len"), ([TALK[:1]], "holds none")):
        with pytest.raises(InputError, match=message):
            draw(tokenizer, chat_file(tmp_path, conversations), 64, assistant_only=True)
    with pytest.raises(InputError, match="--assistant-only needs chats"):
        draw(tokenizer, CALIBRATION_TEXT, assistant_only=True)


def test_a_prompt_goes_through_the_template():
    tokenizer = chat_tokenizer(adds_bos=True)
    text = tokenizer.decode(encode_prompt(tokenizer, "When?", chat=True))
    assert text == "<bos><turn>user\nWhen?<end>\n<turn>assistant\n"
    with pytest.raises(InputError, match="--chat needs a model with a chat template"):
        encode_prompt(chat_tokenizer(None), "When?", chat=True)
    with pytest.raises(InputError, match="not valid UTF-8"):
        encode_prompt(tokenizer, "a\udcff")


def test_commands_count_no_padding_and_score_the_replies(cli, tmp_path):
    model, tokenizer = tiny("llama", vocab_size=300), chat_tokenizer()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    run, data = tmp_path / "run", ("-d", chat_file(tmp_path, chats(6)), "--batch-size", 4)
    status, _, err = cli("run", "-m", tmp_path / "model", "-o", run, *data)
    assert status == 0 and "layout: conversations (messages)" in err

    whole = [torch.tensor(tokenizer.apply_chat_template(c)["input_ids"]) for c in chats(6)]
    expected = sparsecal.calibrate(model, [ids[None] for ids in whole], sparsity=0.5)
    assert counts(sparsecal.load(run)) == counts(expected)

    losses = []
    for chat, ids in zip(chats(6), whole, strict=True):
        start = len(
            tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        )
        end = ids.tolist().index(tokenizer.convert_tokens_to_ids("<end>"), start) + 1
        logits = model(ids[None]).logits[0, start - 1 : end - 1]
        losses += torch.nn.functional.cross_entropy(
            logits, ids[start:end], reduction="none"
        ).tolist()
    _, out, err = cli("eval", run, *data, "--assistant-only", "--json")
    score_targets = json.loads(cli("sweep", run, *data, "--assistant-only", "-s", 0.5, "--json")[1])
    assert "calibrated on" in err
    for scores in (
        json.loads(out),
        score_targets["rows"][0],
        json.loads((run / "eval.json").read_text())["scores"],
    ):
        assert scores["data"] == "chats.jsonl, replies only"
        perplexity = math.exp(sum(losses) / len(losses))
        assert scores["dense_perplexity"] == pytest.approx(perplexity, rel=1e-4)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_tools_result_is_not_a_reply_wherever_the_template_puts_it(is_inside, tmp_path):
    inside = (
        "{% for m in messages if m.role != 'tool' %}<turn>{{ m.role }} "
        "{% for c in m.tool_calls or [] %}call {{ c.function.name }}"
        "{% for r in messages if r.role == 'tool' %}[{{ r.content }}]{% endfor %}{% endfor %}"
        "{{ m.content }}<end>{% endfor %}"
    )
    tokenizer = chat_tokenizer(inside) if is_inside else chat_tokenizer()
    call = {"type": "function", "function": {"name": "tides", "arguments": {}}}
    chat = [turn("user", "When?"), turn("assistant", "Wait.", tool_calls=[call])]
    chat += [turn("tool", "XXX"), turn("tool", "YYY"), turn("assistant", "Soon.")]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}])
    (scored,) = rows(draw(tokenizer, path, assistant_only=True).labels)
    first = "call tidesWait." if is_inside else "Wait.call tides"
    assert tokenizer.decode(scored) == f"{first}<end>Soon.<end>"


def test_a_rows_template_variables_come_before_those_of_the_flag(tmp_path, cli):
    tokenizer = chat_tokenizer("{{ mood }} {{ messages[0].content }}")
    chat = {"messages": [turn("user", "tide")]}
    options = [{"mood": "calm"}, '{"mood": "wild"}', {"mood": None}, None]
    path = write_jsonl(tmp_path / "a.jsonl", [chat | {"Chat template kwargs": x} for x in options])
    windows = draw(tokenizer, path, template_options={"mood": "flat"})
    moods = [tokenizer.decode(ids).split()[0] for ids in rows(windows.ids)]
    assert moods == ["calm", "wild", "flat", "flat"]
    for bad, cause in (({"chat_template": "x"}, "not chat_template"), ([1], "JSON object")):
        with pytest.raises(InputError, match=cause):
            draw(tokenizer, write_jsonl(path, [chat | {"chat_template_kwargs": bad}]))
    assert "give JSON" in cli("run", "--chat-template-kwargs", "mood=calm")[2]
