"""The server's parts, against transformers where it has the like."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from chats import chat_tokenizer, turn
from hypothesis import given
from hypothesis import strategies as st

from sparsecal._serve.answer import Answer
from sparsecal._serve.conversations import Conversations
from sparsecal._serve.grammar import Grammars
from sparsecal._serve.model import Model
from sparsecal._serve.requests import BadOption, ChatRequest
from sparsecal._serve.sampling import Sampler, Sampling
from sparsecal._serve.text import Decoding, Text

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's <weather> in °C", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "id": "a" * 9,
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Å"}},
}
CHATS = [
    [turn("user", " Héllo,\n\n 世界 🦀 12345 ")],
    [turn("system", "Be brief."), turn("user", "a"), turn("assistant", "b"), turn("user", "c")],
    [turn("user", "Warm?"), turn("assistant", "", tool_calls=[CALL]), turn("tool", "12")],
]
PUBLISHED = [
    *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")),
    "HuggingFaceTB/SmolLM3-3B",
    "allenai/OLMo-2-0425-1B-Instruct",
    "ibm-granite/granite-3.3-2b-instruct",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
]


@pytest.mark.parametrize("name", ["two templates", *PUBLISHED])
def test_a_prompt_has_the_tokens_that_transformers_gives(name, tmp_path):
    if name in PUBLISHED:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except OSError:
            pytest.skip("the Hub does not give it")
    else:
        tokenizer = chat_tokenizer(adds_bos=True)
        tokenizer.chat_template = {
            "default": tokenizer.chat_template,
            "tool_use": "{{ tools|tojson(indent=1) }}",
        }
    tokenizer.save_pretrained(tmp_path)
    text = Text(tmp_path)
    for chat in CHATS:
        for tools in (None, TOOLS):
            for variables in ({}, {"enable_thinking": False, "thinking": True}):
                options = {"add_generation_prompt": True, "return_dict": False} | variables
                expected = tokenizer.apply_chat_template(chat, tools, **options)
                assert text.encode(text.render(chat, tools, variables)) == expected
    plain = CHATS[0][0]["content"]
    ids = text.encode(plain, with_special=True)
    assert ids == tokenizer(plain).input_ids
    decoding = Decoding(text.decode)
    pieces = [decoding.add(token) for token in (*ids, None)]
    assert "".join(pieces) == plain and not any("\ufffd" in each for each in pieces)


@given(
    st.sampled_from([0.3, 1.0, 1.9]),
    st.sampled_from([0, 1, 40, 3000, 9999]),
    st.sampled_from([1.0, 0.999, 0.9, 0.2]),
    st.sampled_from([0.0, 0.05]),
    st.integers(0, 9),
)
def test_the_chances_are_those_of_transformers(temperature, top_k, top_p, min_p, seed):
    logits = torch.randn(1, 5000, generator=torch.Generator().manual_seed(seed)) * 3
    prompt, steps = logits.topk(9).indices, [transformers.RepetitionPenaltyLogitsProcessor(1.3)]
    steps += [transformers.TemperatureLogitsWarper(temperature)]
    steps += [transformers.TopKLogitsWarper(top_k)] if top_k else []
    steps += [transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p)]
    expected = transformers.LogitsProcessorList(steps)(prompt, logits.double()).softmax(-1)[0]
    sampler = Sampler(Sampling(temperature, top_k, top_p, min_p, 1.3), prompt[0].tolist())
    scores = sampler._penalised(logits[0].numpy())
    tokens, kept = sampler.chances(scores, float(scores.max()))
    weights = kept if tokens is None else np.bincount(tokens, kept, 5000)
    assert np.abs(weights / weights.sum() - expected.numpy()).sum() < 1e-4


@pytest.mark.parametrize("top_k", [0, 5])
def test_draws_follow_the_chances(top_k):
    logits = np.full(1000, -np.inf, np.float32)
    logits[places := [0, 255, 256, 700, 999]] = np.log(chances := [0.1, 0.4, 0.05, 0.25, 0.2])
    sampler = Sampler(Sampling(top_k=top_k, seed=0), [])
    counts = np.bincount([sampler.choose(logits) for _ in range(5000)])
    assert counts[places].sum() == 5000 and counts[places] / 5000 == pytest.approx(
        chances, abs=0.02
    )
    with pytest.raises(ArithmeticError):
        sampler.choose(logits + np.nan)


def test_openais_penalties_count_only_the_answer():
    def chosen(**penalty):
        sampler = Sampler(Sampling(0, **penalty), [0] * 9)
        return [sampler.choose(np.float32([2.5, 0, 2.4])) for _ in range(7)]

    assert chosen(presence_penalty=1) == [0, 2, 0, 0, 0, 0, 0]
    assert chosen(frequency_penalty=1) == [0, 2, 0, 2, 0, 2, 1]


def model_in(folder, generation=None, **template):
    tokenizer = chat_tokenizer(**template)
    tokenizer.add_tokens(["<|tool_call|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    sizes = SimpleNamespace(vocabulary=len(tokenizer), head=SimpleNamespace(outputs=len(tokenizer)))
    return Model(SimpleNamespace(decoder=sizes), Text(folder), [2], generation or {})


def question_of(model, **fields):
    request = ChatRequest.model_validate({"messages": CHATS[0]} | fields)
    return request.question(model, Grammars(model), 1000)


JSON = json.dumps(CALL["function"], ensure_ascii=False)


@pytest.mark.parametrize(
    ("written", "shown", "calls"),
    [
        (f"Wait.<tool_call>\n{JSON}\n</tool_call>", "Wait.", True),
        (f"<|tool_call|>[{JSON}]", "", True),
        (JSON, "", True),
        ('{"name": "weathervane"} <tool', None, False),
        (f"Say {JSON}", None, False),
    ],
)
def test_a_call_that_the_model_begins_is_read_in_its_own_form(written, shown, calls, tmp_path):
    model = model_in(tmp_path)
    answer, pieces = Answer(model, question_of(model, tools=TOOLS)), []
    for token in [*model.text.encode(written), 2]:
        pieces.append(answer.add(np.eye(model.engine.decoder.vocabulary, dtype=np.float32)[token]))
        if pieces[-1].finish:
            break
    assert "".join(each.text for each in pieces) == (written if shown is None else shown)
    assert pieces[-1].call == (("weather", '{"city": "Å"}') if calls else None)
    assert pieces[-1].finish == ("tool_calls" if calls else "stop")


def test_tools_that_the_template_hides_cannot_be_left_to_the_model(tmp_path):
    model = model_in(tmp_path, template="{{ messages[0].content }}")
    with pytest.raises(BadOption, match="does not show it any tools"):
        question_of(model, tools=TOOLS)
    assert question_of(model, tools=TOOLS, tool_choice="required").matcher


def test_defaults_come_from_the_generation_config(tmp_path):
    stated = {
        "temperature": 0.6,
        "top_p": 0.9,
        "max_new_tokens": 7,
        "stop_strings": "x",
        "typical_p": 0.5,
    }
    greedy, sampled = (model_in(tmp_path, stated | {"do_sample": on}) for on in (False, True))
    assert question_of(sampled)[1:4] == (Sampling(0.6, top_p=0.9), 7, ["x"])
    assert question_of(greedy).sampling.temperature == 0
    assert question_of(greedy, top_k=5).sampling == Sampling(0.6, 5, 0.9)
    assert sampled.ignored == ["typical_p"]


class Cache:
    def __init__(self, tokens=0):
        self.tokens = self.capacity = tokens

    def trim(self, tokens):
        self.tokens = min(tokens, self.tokens)

    def copy(self, tokens):
        return Cache(tokens)


def test_only_what_was_passed_as_a_prompt_is_reused_and_memory_is_bounded():
    kept = Conversations(SimpleNamespace(new_cache=Cache), most=3, most_tokens=100)

    def answer(prompt, reply):
        shared = (own := kept.open(prompt, [])).cache.tokens
        own.cache = Cache(len(prompt + reply))
        kept.keep(own, reply)
        kept.make_room([])
        return shared

    first = list(range(30))
    assert answer(first, [7, 7]) == 0 and kept.unfinished().waiting == [7, 7]
    assert answer([*first, 7, 7, 8], [9]) == 30  # the reply had not been passed again
    kept.unfinished().cache.tokens += 1
    assert answer([*first[:10], *[99] * 20], [1]) == 10
    assert answer([*first, 7, 7, 8, 9, 5], [1]) == 34  # the branch has left it whole
    assert answer([50] * 90, [1]) == 0 and answer(first, [1]) == 0
