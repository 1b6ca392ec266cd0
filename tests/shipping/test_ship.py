"""`ship`, with a clock that is made up, so that the choice can be foretold."""

import copy
import json
import math
import random
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from chats import chat_checkpoint, turn, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from support import padded, tiny, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparsecal
from sparsecal import InputError
from sparsecal._hf.quantization import upcast
from sparsecal._hf.quantization.quantize_model import quantized_copy, size_of
from sparsecal._hf.quantization.selection import QuantizationSpec
from sparsecal._model.batches import silent
from sparsecal._run.budget import Budget, search
from sparsecal._run.result import run_of
from sparsecal._shipping import (
    benchmark,
    candidates,
    forecast,
    generation,
    scorer,
    ship,
    spill,
    splits,
)

SECRET = "<script>alert('tide')</script>"

pytestmark = pytest.mark.filterwarnings("ignore::sparsecal.SparsecalWarning")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return chat_checkpoint(tmp_path_factory.mktemp("source"), initializer_range=0.15)


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr(generation, "ANSWER_TOKENS", 6)
    monkeypatch.setattr(benchmark, "_MOST_ROUNDS", 1)
    monkeypatch.setattr(splits, "OWN_REPLY_TOKENS", 6)


def set_clock(monkeypatch, fastest):
    """The first candidate within the budget that is at least of that number is the fastest."""

    def made_up(_, models, found, *__):
        best = next(at for at, each in enumerate(found) if at >= fastest and each.is_within)
        return [
            benchmark.Speed(99.0 if at == best else 1.0, 0.1) for at in range(-1, len(models))
        ], best

    monkeypatch.setattr(benchmark, "time_candidates", made_up)


def data(seed=1):
    return tokens(6, size=4, length=40, seed=seed)


@pytest.fixture
def chats(tmp_path):
    rows = [
        [turn("user", f"{SECRET} {at}?"), turn("assistant", f"At {at * 37} past noon, or {at}.")]
        for at in range(12)
    ]
    return write_jsonl(tmp_path / "chats.jsonl", [{"messages": row} for row in rows])


def test_the_folder_keeps_to_the_budget_on_unseen_data(source, tmp_path, monkeypatch):
    set_clock(monkeypatch, fastest=1)
    model = AutoModelForCausalLM.from_pretrained(source)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    frame = sparsecal.ship(model, data(), tmp_path / "out", max_kl=0.01)
    assert frame["weights"].tolist()[:4] == ["original", "int4+4", "int4+4", "int4+"]
    assert frame["within_budget"].tolist()[:4] == [True, True, True, False]
    chosen, loaded = frame.query("chosen").iloc[0], sparsecal.load_model(tmp_path / "out")
    assert chosen["weights"] == "int4+4" and chosen["kl"] + chosen["kl_stderr"] <= 0.01
    unseen = sparsecal.evaluate(loaded, None, tokens(20, 4, 40, seed=9), reference=model)
    assert 0.004 < unseen.kl <= 0.01 and unseen.weights == "int4+4"
    assert unseen.sparsity == pytest.approx(chosen["sparsity"], abs=0.02)
    assert chosen["bytes"] == pytest.approx(size_of(loaded), rel=0.01)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)


def test_a_candidate_that_is_over_the_budget_is_passed_over(source, tmp_path):
    frame = sparsecal.ship(source, data(), tmp_path / "out", 0.01, weights=["int4", "unrounded"])
    assert frame.query("chosen")["weights"].item() == "unrounded"
    assert sparsecal.load_model(tmp_path / "out").lm_head.weight is not None


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, _):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_command_its_card_and_its_page(source, chats, tmp_path, cli):
    status, out, err = cli("ship", "-m", source, "-d", chats, "-o", tmp_path / "out")
    assert status == 0 and "too few tokens" in err and "searching: int4+4" in err, err
    card, lines = (tmp_path / "out/README.md").read_text("utf-8"), out.splitlines()
    rows = lines[: lines.index("")]
    kept = [" ".join(line.replace("|", " ").split()) for line in card.splitlines()]
    assert len(rows) > 4 and all(" ".join(row.split()) in kept for row in rows)
    (path,) = tmp_path.glob("sparsecal-runs/*/ship-out.html")
    page = Page(path.read_text("utf-8"))
    assert str(path) in out and "script" not in page.tags and page.tags.count("img") == 1
    assert page.text.count(SECRET) == 4 and "past noon" not in page.text
    assert page.text.count("original: 6 tokens, cut off") == 4
    for file in (tmp_path / "out").iterdir():
        assert b"chats.jsonl" not in file.read_bytes()
        assert b"alert" not in file.read_bytes() and str(tmp_path).encode() not in file.read_bytes()


def test_answers_in_a_batch_are_those_given_alone_and_stop_at_their_end():
    model = tiny("llama", eos_token_id=None)
    prompts = [tokens(1, 1, size, size)[0] for size in (3, 9, 5)]
    alone = [model.generate(each, max_new_tokens=6)[0, -6:].tolist() for each in prompts]
    model.generation_config.eos_token_id = [alone[0][1], alone[2][5]]
    expected = [(alone[0][:2], True), (alone[1], False), (alone[2], True)]
    assert generation.answers_of(model, prompts, None, silent) == [
        (" ".join(map(str, ids)), len(ids), has_ended) for ids, has_ended in expected
    ]


def test_only_replies_are_scored_and_no_sequence_is_in_two_parts():
    rows = [torch.arange(3 + at, 13 + 2 * at) for at in range(9)]
    batch = padded(rows + rows[:4], "left")
    batch["labels"] = batch["input_ids"].where(torch.arange(18) >= 15, -100)
    found = splits.divide(model := tiny("llama"), [batch], 10_000, own_replies=False)
    with pytest.warns(sparsecal.SparsecalWarning, match=r"has 12 to score in 4 sequences"):
        splits.warn_if_few(model, found)
    every = [own for part in found for own in part]
    assert sorted(own["input_ids"][0].tolist() for own in every) == [row.tolist() for row in rows]
    assert all(splits.prompt_of(model, own).equal(own["input_ids"][:, :-3]) for own in every)


def test_ctrl_c_and_a_second_budget_repeat_no_work(source, tmp_path, monkeypatch):
    done, real = [], scorer.Scorer._pass

    def counted(self, model, target, batches, label):
        if len(done) >= 2 and not (tmp_path / "pressed").exists():
            (tmp_path / "pressed").touch()
            raise KeyboardInterrupt
        done.append((target, splits.digest(batches)))
        return real(self, model, target, batches, label)

    monkeypatch.setattr(scorer.Scorer, "_pass", counted)
    with pytest.raises(KeyboardInterrupt):
        sparsecal.ship(source, data(), tmp_path / "a", 0.01, weights="int8")
    assert not (tmp_path / "a").exists()
    monkeypatch.setattr(ship, "calibrate_run", None)
    tight = sparsecal.ship(source, data(), tmp_path / "a", 0.01, weights="int8")
    loose = sparsecal.ship(source, data(), tmp_path / "b", 0.05, weights="int8")
    assert len(done) == len(set(done)) and tight["target"].max() < loose["target"].max()
    assert sparsecal.load(loose.attrs["run"]).coverage == 1
    with pytest.raises(InputError, match="another model or data"):
        sparsecal.ship(source, data(2), tmp_path / "c", run=loose.attrs["run"])


def test_a_change_to_one_weight_takes_a_new_run_and_no_generation_setting_breaks_it(tmp_path):
    model = tiny("llama")
    settings = {"max_time": 1e-9, "forced_eos_token_id": 2}
    model.generation_config.update(exponential_decay_length_penalty=(99, 1.1), **settings)
    first = sparsecal.ship(model, data(), tmp_path / "a", weights="int8")
    model.lm_head.weight.data[41, 7] += 1
    second = sparsecal.ship(model, data(), tmp_path / "b", weights="int8")
    assert first.attrs["run"] != second.attrs["run"]


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral"])
def test_a_cpu_without_bf16_takes_our_product_both_ways(family, monkeypatch):
    shapes, product = set(), upcast.fast_matmul

    def noted(x, rows, *bias):
        shapes.add(tuple(rows.shape))
        return product(x, rows, *bias)

    monkeypatch.setattr(upcast, "fast_matmul", noted)
    monkeypatch.setattr(upcast, "is_emulated", lambda _: True)
    model, ids = tiny(family, initializer_range=0.05).bfloat16(), tokens(1)[0]

    def logits_and_gradient(own):
        x = own.get_input_embeddings()(ids).detach().requires_grad_()
        logits = own(inputs_embeds=x).logits.float()
        return logits, torch.autograd.grad(logits.logsumexp(-1).sum(), x)[0].float()

    expected = logits_and_gradient(copy.deepcopy(model).float())
    with upcast.upcasting(model):
        for got, wanted in zip(logits_and_gradient(model), expected, strict=True):
            assert ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.02
    weights = {each.shape[-2:] for each in model.parameters() if each.dim() > 1}
    assert shapes >= {own[::step] for own in weights if max(own) < 100 for step in (1, -1)}


@pytest.mark.parametrize("count", range(1, 7))
def test_a_few_tokens_give_the_dense_product_too(count):
    x, weight, bias = (torch.randn(*shape).bfloat16() for shape in ((count, 77), (45, 77), (45,)))
    expected = x.double() @ weight.double().T + bias
    assert (upcast.fast_matmul(x, weight.T, bias) - expected).norm() < 4e-3 * expected.norm()


def rivals(*bits):
    scores = (sparsecal.Evaluation(sparsity=0, kl=at, bits_read=n) for at, n in enumerate(bits))
    return [candidates.Candidate("int8", 0, each, True) for each in scores]


def test_quality_is_given_up_only_for_fewer_bytes_and_a_clear_gain():
    steady, noisy = [100, 101, 99, 100], [60, 190, 80, 170]
    faster = [1.2 * each for each in steady]
    assert benchmark._winner(found := rivals(8, 6), [steady, faster]) == (1, None)
    assert benchmark._winner(found, [steady, [101, 102, 100, 101]]) == (0, None)
    assert benchmark._winner(found, [steady, noisy]) == (0, found[1])
    assert benchmark._winner(rivals(6, 8), [steady, faster]) == (0, None)


@pytest.mark.parametrize(("gain", "wins"), [(1.0, range(2)), (1.5, [20])])
def test_a_busy_machine_is_timed_until_the_choice_is_clear(gain, wins, monkeypatch):
    chance, load, now = random.Random(0), [1.0], [0.0]

    def generate(speed, _, tokens, streamer, **__):
        for _ in range(tokens + 1):
            load[0] = chance.uniform(1, 3) if chance.random() < 1 / 30 else load[0]
            now[0] += load[0] / speed
            streamer._times.append(now[0])

    monkeypatch.setattr(benchmark, "greedy_tokens", generate)
    monkeypatch.setattr(benchmark, "tokens_that_fit", lambda *given: given[-1])
    monkeypatch.setattr(benchmark, "_MOST_ROUNDS", 30)
    winners = [
        benchmark.time_candidates(1, [9, 9 * gain], rivals(8, 6), tokens(), silent)[1]
        for _ in range(20)
    ]
    assert sum(winners) in wins


def test_a_calibration_that_was_interrupted_goes_on(source, tmp_path, monkeypatch):
    def press(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sparsecal._tuning.allocate.measure_sensitivities", press)
        sparsecal.ship(source, data(), tmp_path / "out", weights="int8")
    frame = sparsecal.ship(source, data(), tmp_path / "out", weights="int8")
    assert sparsecal.load(frame.attrs["run"]).to_frame()["sensitivity"].notna().any()


@given(st.floats(0.05, 5), st.floats(0, 0.02), st.floats(2, 5), st.sampled_from([1, 2]))
def test_a_few_scores_find_the_target_and_the_other_part_has_the_last_word(
    scale, floor, power, harder
):
    asked = []

    def kl_of(target, part):
        return floor + scale * target**power * (harder if part == "confirmation" else 1)

    def scores(part, target):
        asked.append(target)
        return sparsecal.Evaluation(sparsity=target, kl=kl_of(target, part))

    target = candidates.candidates("int8", scores, Budget(0.03))[-1].target
    best = max(at for at in range(96) if kl_of(at / 100, "confirmation") <= 0.03) / 100
    assert 0.85 * best - 0.01 <= target <= best and len(asked) <= 12


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "mamba"])
@pytest.mark.parametrize("has_labels", [False, True])
def test_sharing_the_prompts_pass_gives_the_scores_of_evaluate(family, has_labels, tmp_path):
    model = tiny(family, **{"sliding_window": 9} if family == "mistral" else {})
    result = sparsecal.calibrate(model, tokens())
    is_reply = torch.arange(24) % 12 >= 7
    batches = [{"input_ids": ids} for ids in tokens(5, 1, seed=3)]
    for own in batches if has_labels else ():
        own["input_ids"][:, :5] = batches[0]["input_ids"][:, :5]  # as a system prompt
        own["labels"] = own["input_ids"].where(is_reply, -100)
    ours = scorer.Scorer(model, run_of(result), tmp_path, splits.Splits([], batches, []), silent)
    for target in (0.1, 0.4):
        got = ours.scores(quantized_copy(model, "int4+4"), "", "search", target)
        expected = sparsecal.evaluate(model, ours.plan(target), batches, weights="int4+4")
        for name in ("kl", "kl_p99", "tokens", "sparsity", "bits_read", "perplexity"):
            assert getattr(got, name) == pytest.approx(getattr(expected, name), rel=5e-3), name


def test_activations_in_a_file_give_the_same_sensitivities(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_LEAST_BYTES", 1)
    model, on_disk = tiny("llama"), Mock(wraps=spill.on_disk)
    monkeypatch.setattr(spill, "on_disk", on_disk)
    expected = sparsecal.calibrate(model, tokens(8), allocate="sensitivity")
    with spill.activations_spilled(model, tmp_path):
        got = sparsecal.calibrate(model, tokens(8), allocate="sensitivity")
    assert got.thresholds() == expected.thresholds()
    assert on_disk.called and not any(tmp_path.iterdir())


def test_it_says_what_it_needs_and_a_dry_run_stops_there(source, chats, tmp_path, cli, monkeypatch):
    command = "ship", "-m", source, "-d", chats, "-o", tmp_path / "out"
    status, out, err = cli(*command, "--dry-run", "--json")
    assert status == 0 and "should take about" in err and "MB of memory" in err
    assert json.loads(out)["seconds"] > 0 and list(tmp_path.iterdir()) == [chats]
    monkeypatch.setattr(forecast, "free_memory", lambda: 10**6)
    status, _, err = cli(*command)
    assert status == 2 and "1 MB is free" in err and list(tmp_path.iterdir()) == [chats]


def test_the_replies_of_long_chats_are_scored(tmp_path, cli):
    source = chat_checkpoint(tmp_path / "model", max_position_embeddings=1024)
    rows = [[turn("user", f"{at} " + "~ " * 300), turn("assistant", "Yes.")] for at in range(6)]
    chats = write_jsonl(tmp_path / "long.jsonl", [{"messages": row} for row in rows])
    command = "ship", "-m", source, "-d", chats, "--weights", "int8", "--max-kl", 1, "-o"
    assert cli(*command, tmp_path / "out")[0] == 0
    kept = json.loads(next(tmp_path.glob("*/*/scores_of_ship.json")).read_text())
    assert all(8 <= each["tokens"] <= 12 for each in kept.values())  # two replies in each part
    status, _, err = cli(*command, tmp_path / "cut", "--seq-len", 512)
    assert status == 2 and "no reply within their first 512 tokens" in err


@pytest.mark.parametrize("has_replies", [False, True])
def test_own_replies_are_the_originals_and_are_written_once(
    has_replies, source, chats, tmp_path, cli, monkeypatch
):
    questions = [json.loads(line)["messages"][:1] for line in chats.read_text().splitlines()]
    if not has_replies:
        write_jsonl(chats, [{"messages": each} for each in questions])
    command = ["ship", "-m", source, "-d", chats, "--weights", "int8", "--max-kl", 1]
    command += ["--own-replies"] * has_replies
    status, _, err = cli(*command, "-o", tmp_path / "a")
    assert status == 0 and "writes its own replies to 12 prompts" in err, err
    model, tokenizer = (
        each.from_pretrained(source) for each in (AutoModelForCausalLM, AutoTokenizer)
    )
    options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": False}
    prompts = [tokenizer.apply_chat_template(each, **options) for each in questions]
    expected = [model.generate(p, max_new_tokens=6)[0, p.shape[1] :].tolist() for p in prompts]
    (replies,) = json.loads(next(tmp_path.glob("*/*/replies.json")).read_text()).values()
    assert sorted(replies) == sorted(expected)
    status, _, err = cli(*command, "-o", tmp_path / "b")
    assert status == 0 and "own replies" not in err


def test_the_passes_run_on_a_copy_where_there_is_a_gpu(source, tmp_path, device, monkeypatch):
    set_clock(monkeypatch, fastest=1)
    model, calls = AutoModelForCausalLM.from_pretrained(source), []
    monkeypatch.setattr(ship, "gpu_with_room", lambda _: device)
    model.register_forward_pre_hook(lambda own, _: calls.append(own))
    frame = sparsecal.ship(
        model, data(), tmp_path / "out", 0.05, weights="int4+4", unrounded="*head"
    )
    assert model not in calls and model.device.type == "cpu" and frame["chosen"].iloc[2]
    assert sparsecal.load_model(tmp_path / "out").lm_head.weight.is_cpu


def test_when_nothing_fits_it_names_the_closest_and_writes_no_folder(source, chats, tmp_path, cli):
    status, _, err = cli("ship", "-m", source, "-d", chats, "-o", tmp_path / "o", "--max-kl", 1e-9)
    assert status == 2 and "The closest is int4+4 with nothing masked, at " in err
    assert not (tmp_path / "o").exists()


def test_max_memory_and_the_bundled_text(source, tmp_path, cli):
    model = AutoModelForCausalLM.from_pretrained(source)
    size = size_of(model, QuantizationSpec("int4+"))
    flags = "--max-kl", 1, "--tokens", 1, "--seq-len", 32, "--json", "--max-memory", size
    status, out, err = cli("ship", "-m", source, "-o", tmp_path / "out", *flags)
    assert status == 0 and "bundled text" in err and "too large: int4+4 takes" in err
    found = json.loads(out)
    assert {row["weights"] for row in found["rows"]} == {"original", "int4+"}
    assert Path(found["page"]).exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"max_kl": 0}, "above 0"),
        ({"max_kl": math.nan}, "above 0"),
        ({"weights": "int3"}, "not 'int3'"),
        ({"max_memory": "lots"}, "such as 8GB"),
        ({"max_memory": 10}, "no width fits"),
        ({"tokens": 10**9}, "up to 1,000,000"),
        ({"run": "out/run"}, "apart from the folder"),
        ({"run": "mine.txt"}, "no run"),
        ({"folder": "sparsecal-runs"}, "apart from the folder"),
        ({"folder": "mine.txt/out", "run": "run"}, "cannot write"),
        ({"folder": "."}, "no export"),
        ({"batches": tokens(1)}, "at least 6"),
        ({"batches": [torch.ones(2, 3)]}, "token ids"),
        ({"batches": None}, "give batches"),
        ({"model": lambda: tiny("bert")}, "causal language model"),
    ],
)
def test_bad_input_is_refused_before_any_work(changes, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.txt").touch()
    arguments = {"model": lambda: tiny("llama"), "batches": data(), "folder": "out"} | changes
    with pytest.raises(InputError, match=cause):
        sparsecal.ship(**arguments | {"model": arguments["model"]()})
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@given(st.floats(1e-4, 10), st.floats(0, 1e-2), st.floats(0.5, 6), st.floats(1e-3, 1))
def test_the_search_finds_what_trying_every_percent_does(scale, floor, power, limit):
    def score(target):
        return sparsecal.Evaluation(sparsity=target, kl=floor + scale * target**power)

    found = search(score, Budget(limit))
    assert found.best == max(at / 100 for at in range(96) if not at or score(at / 100).kl <= limit)
    assert len(found.tried) <= 12
