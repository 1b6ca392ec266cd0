"""`ship` and its stages. A fake clock times the candidates, so that the choice is predictable."""

import copy
import itertools
import json
import math
import random
import warnings
from html.parser import HTMLParser
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from chats import chat_checkpoint, turn, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from support import padded, tiny, tokens
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import sparsecal
from sparsecal import InputError
from sparsecal._hf.quantization import upcast
from sparsecal._hf.quantization.quantize_model import quantized_copy, weight_bytes
from sparsecal._hf.quantization.selection import QuantizationSpec
from sparsecal._model.batches import silent
from sparsecal._run.budget import Budget, search
from sparsecal._run.result import run_of
from sparsecal._shipping import benchmark, forecast, generation, ship, spill, splits
from sparsecal._shipping.candidates import Candidate, find_candidates
from sparsecal._shipping.scorer import Scorer

# This stands for a user's private text, which must neither run on the page nor reach the export.
SECRET = "<script>alert('tide')</script>"

# The tests use little data, some of their models have no tokenizer, and Mamba's mixer has weights
# that can be neither masked nor quantized. Any other warning from sparsecal fails a test.
pytestmark = [
    pytest.mark.filterwarnings(
        "error::sparsecal.SparsecalWarning",
        "ignore:too few tokens",
        "ignore:no tokenizer",
        r"ignore:.*backbone\.layers\.0\.mixer",
    ),
    pytest.mark.usefixtures("steady_clock"),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Save a tiny chat model whose weights are large enough for masks to change its KL."""
    return chat_checkpoint(tmp_path_factory.mktemp("source"), initializer_range=0.15)


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr(generation, "ANSWER_TOKENS", 6)
    monkeypatch.setattr(splits, "OWN_REPLY_TOKENS", 6)


class FakeClock:
    """A clock that advances by the time of one token whenever it is read.

    Attributes:
        speed: The tokens per second of the model that is running.
        loads: For each reading, the factor by which other programs slow the machine down.
    """

    def __init__(self, loads=None):
        self.now, self.speed, self.loads = 0.0, 1.0, loads or itertools.repeat(1.0)

    def __call__(self):
        self.now += next(self.loads) / self.speed
        return self.now


class PacedModel:
    """Wraps a model, and sets a `FakeClock` to the next of `speeds` for each call of `generate`."""

    def __init__(self, model, clock, speeds):
        self.wrapped, self.clock, self.speeds = model, clock, itertools.cycle(speeds)

    def __getattr__(self, name):
        return getattr(self.wrapped, name)

    def generate(self, *args, **kwargs):
        self.clock.speed = next(self.speeds)
        return self.wrapped.generate(*args, **kwargs)


class StubModel(torch.nn.Module):
    """A model whose `generate` only reports its prompt and each new token to the streamer."""

    device, config = torch.device("cpu"), LlamaConfig()

    def generate(self, ids, max_new_tokens, streamer, **_):
        for _ in range(1 + max_new_tokens):
            streamer.put(ids)
        return ids


def set_speeds(monkeypatch, speed_of):
    """Make `ship` measure `speed_of(candidate)` tokens per second for each candidate.

    The candidates really decode, and the real benchmark chooses. The original is not run.
    """
    time_candidates = benchmark.time_candidates

    def time_with_fake_clock(_, models, candidates, *args):
        clock = FakeClock()
        paced = [
            PacedModel(model, clock, [speed_of(candidate)])
            for model, candidate in zip(models, candidates, strict=True)
        ]
        original = PacedModel(StubModel(), clock, [1])
        return time_candidates(original, paced, candidates, *args, clock=clock)

    monkeypatch.setattr(benchmark, "time_candidates", time_with_fake_clock)


def masked_int4_4_is_fastest(candidate):
    return 99 if candidate.scheme == "int4+4" and candidate.target else 10


def data(seed=1):
    return tokens(6, size=4, length=40, seed=seed)


@pytest.fixture
def chats(tmp_path):
    """Write twelve short chats whose questions hold `SECRET`, and return the file."""
    rows = [
        [turn("user", f"{SECRET} {n}?"), turn("assistant", f"At {n * 37} past noon, or {n}.")]
        for n in range(12)
    ]
    return write_jsonl(tmp_path / "chats.jsonl", [{"messages": row} for row in rows])


def test_the_folder_keeps_to_the_budget_on_unseen_data(source, tmp_path, monkeypatch):
    set_speeds(monkeypatch, masked_int4_4_is_fastest)
    model = AutoModelForCausalLM.from_pretrained(source)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    frame = sparsecal.ship(model, data(), tmp_path / "out", max_kl=0.01)
    assert frame["weights"].tolist()[:4] == ["original", "int4+4", "int4+4", "int4+"]
    assert frame["within_budget"].tolist()[:4] == [True, True, True, False]
    chosen, loaded = frame.query("chosen").iloc[0], sparsecal.load_model(tmp_path / "out")
    assert chosen["weights"] == "int4+4" and chosen["kl"] + chosen["kl_stderr"] <= 0.01
    unseen = sparsecal.evaluate(loaded, None, tokens(20, 4, 40, seed=9), reference=model)
    assert 0.004 < unseen.kl <= 0.01 and unseen.weights == "int4+4"
    assert unseen.sparsity == pytest.approx(chosen["sparsity"], abs=0.02)
    assert chosen["bytes"] == pytest.approx(weight_bytes(loaded), rel=0.01)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("masked_speed", [10, 15])
def test_the_timing_decides_which_candidate_is_exported(
    masked_speed, source, tmp_path, monkeypatch
):
    set_speeds(monkeypatch, lambda candidate: masked_speed if candidate.target else 10)
    frame = sparsecal.ship(source, data(), tmp_path / "out", 0.05, weights="int8")
    assert frame["tokens_per_second"].tolist() == pytest.approx([1, 10, masked_speed])
    masks_pay_off = masked_speed > 10
    assert frame["chosen"].tolist() == [False, not masks_pay_off, masks_pay_off]
    exported = sparsecal.load_model(tmp_path / "out")
    original = AutoModelForCausalLM.from_pretrained(source)
    scores = sparsecal.evaluate(exported, None, data(), reference=original)
    assert (scores.sparsity > 0.1) == masks_pay_off


def test_a_candidate_that_is_over_the_budget_is_passed_over(source, tmp_path, monkeypatch):
    set_speeds(monkeypatch, lambda candidate: 99 if candidate.scheme == "int4" else 10)
    frame = sparsecal.ship(source, data(), tmp_path / "out", 0.01, weights=["int4", "unrounded"])
    assert frame.query("chosen")["weights"].item() == "unrounded"
    assert sparsecal.load_model(tmp_path / "out").lm_head.weight is not None


class Page(HTMLParser):
    """The tags and the visible text of an HTML page."""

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
    card_rows = [" ".join(line.replace("|", " ").split()) for line in card.splitlines()]
    assert len(rows) > 4 and all(" ".join(row.split()) in card_rows for row in rows)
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
    alone = [model.generate(prompt, max_new_tokens=6)[0, -6:].tolist() for prompt in prompts]
    model.generation_config.eos_token_id = [alone[0][1], alone[2][5]]
    expected = [(alone[0][:2], True), (alone[1], False), (alone[2], True)]
    assert generation.generate_answers(model, prompts, None, silent) == [
        (" ".join(map(str, ids)), len(ids), has_ended) for ids, has_ended in expected
    ]


def test_only_replies_are_scored_and_no_sequence_is_in_two_splits():
    rows = [torch.arange(3 + n, 13 + 2 * n) for n in range(9)]
    batch = padded(rows + rows[:4], "left")
    batch["labels"] = batch["input_ids"].where(torch.arange(18) >= 15, -100)
    divided = splits.split_data(model := tiny("llama"), [batch], 10_000, own_replies=False)
    with pytest.warns(sparsecal.SparsecalWarning, match=r"has 12 to score in 4 sequences"):
        splits.warn_if_too_few_tokens(model, divided)
    samples = [sample for split in divided for sample in split]
    drawn = sorted(sample["input_ids"][0].tolist() for sample in samples)
    assert drawn == [row.tolist() for row in rows]
    for sample in samples:
        assert splits.prompt_of(model, sample).equal(sample["input_ids"][:, :-3])


def test_ctrl_c_and_a_second_budget_repeat_no_work(source, tmp_path, monkeypatch):
    # Each scoring shows a progress bar, whose label names its split, scheme and target.
    scorings, was_pressed = [], False

    def press_ctrl_c_at_the_third_scoring(items, label):
        nonlocal was_pressed
        if label.startswith(("searching", "confirming")):
            if len(scorings) == 2 and not was_pressed:
                was_pressed = True
                raise KeyboardInterrupt
            scorings.append(label)
        return items

    monkeypatch.setattr(ship, "progress_with_trim", press_ctrl_c_at_the_third_scoring)
    with pytest.raises(KeyboardInterrupt):
        sparsecal.ship(source, data(), tmp_path / "a", 0.01, weights="int8")
    assert not (tmp_path / "a").exists()
    monkeypatch.setattr(ship, "calibrate_run", None)
    tight = sparsecal.ship(source, data(), tmp_path / "a", 0.01, weights="int8")
    loose = sparsecal.ship(source, data(), tmp_path / "b", 0.05, weights="int8")
    assert len(scorings) == len(set(scorings)) and tight["target"].max() < loose["target"].max()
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
def test_a_cpu_without_bf16_uses_our_matmul_forward_and_backward(family, monkeypatch):
    shapes, matmul = set(), upcast.fast_matmul

    def record_shape(x, rows, *bias):
        shapes.add(tuple(rows.shape))
        return matmul(x, rows, *bias)

    monkeypatch.setattr(upcast, "fast_matmul", record_shape)
    monkeypatch.setattr(upcast, "is_emulated", lambda _: True)
    model, ids = tiny(family, initializer_range=0.05).bfloat16(), tokens(1)[0]

    def logits_and_gradient(network):
        x = network.get_input_embeddings()(ids).detach().requires_grad_()
        logits = network(inputs_embeds=x).logits.float()
        return logits, torch.autograd.grad(logits.logsumexp(-1).sum(), x)[0].float()

    expected = logits_and_gradient(copy.deepcopy(model).float())
    with upcast.upcasting(model):
        for got, wanted in zip(logits_and_gradient(model), expected, strict=True):
            assert ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.02
    matrices = {weight.shape[-2:] for weight in model.parameters() if weight.dim() > 1}
    assert shapes >= {shape[::step] for shape in matrices if max(shape) < 100 for step in (1, -1)}


@pytest.mark.parametrize("count", range(1, 7))
def test_a_few_tokens_give_the_result_of_a_dense_matmul_too(count):
    x, weight, bias = (torch.randn(*shape).bfloat16() for shape in ((count, 77), (45, 77), (45,)))
    expected = x.double() @ weight.double().T + bias
    assert (upcast.fast_matmul(x, weight.T, bias) - expected).norm() < 4e-3 * expected.norm()


def candidates_that_read(*bits):
    """Return candidates within the budget that read these bits per weight, by rising KL."""
    scores = (sparsecal.Evaluation(sparsity=0, kl=kl, bits_read=n) for kl, n in enumerate(bits))
    return [Candidate("int8", 0, evaluation, True) for evaluation in scores]


def choose(candidates, speeds, clock, sizes=None):
    """Time stub models that have these speeds in turn, and return the index of the winner."""
    original, *models = (PacedModel(StubModel(), clock, cycle) for cycle in [[1], *speeds])
    arguments = candidates, sizes or {"int8": 1}, tokens(), silent
    return benchmark.time_candidates(original, models, *arguments, clock=clock)[1]


@pytest.mark.parametrize(("speed", "winner"), [(96, 3), (110, 3), (94, 1)])
def test_the_smaller_scheme_wins_if_it_is_within_5_percent_in_speed(speed, winner):
    schemes, sizes = ["int4+4"] * 2 + ["int4+"] * 2, {"int4+4": 900, "int4+": 500}
    pairs = zip(candidates_that_read(9, 3.4, 5, 3.5), schemes, strict=True)
    candidates = [candidate._replace(scheme=scheme) for candidate, scheme in pairs]
    assert choose(candidates, [[50], [100], [70], [speed]], FakeClock(), sizes) == winner


def test_quality_is_given_up_only_for_fewer_bytes_and_a_clear_gain():
    steady, noisy, clock = [100, 101, 99, 100], [60, 190, 80, 170], FakeClock()
    faster = [1.2 * speed for speed in steady]
    assert choose(candidates_that_read(8, 6), [steady, faster], clock) == 1
    assert choose(candidates_that_read(8, 6), [steady, [101, 102, 100, 101]], clock) == 0
    assert choose(candidates_that_read(6, 8), [steady, faster], clock) == 0
    with pytest.warns(sparsecal.SparsecalWarning, match="too noisy to tell if int8 at 0.00"):
        assert choose(candidates_that_read(8, 6), [steady, noisy], clock) == 0


@pytest.mark.parametrize(("gain", "wins"), [(1.0, range(2)), (1.5, [20])])
def test_a_busy_machine_is_timed_until_the_choice_is_clear(gain, wins):
    def random_load(generator):
        """Yield a slowdown for each token, which jumps about once in 30 tokens."""
        load = 1.0
        while True:
            if generator.random() < 1 / 30:
                load = generator.uniform(1, 3)
            yield load

    clock = FakeClock(random_load(random.Random(0)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the timings are too noisy")
        winners = [choose(candidates_that_read(8, 6), [[9], [9 * gain]], clock) for _ in range(20)]
    assert sum(winners) in wins


def test_a_calibration_that_was_interrupted_goes_on(source, tmp_path, monkeypatch):
    def press_ctrl_c(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sparsecal._tuning.allocate.measure_sensitivities", press_ctrl_c)
        sparsecal.ship(source, data(), tmp_path / "out", weights="int8")
    frame = sparsecal.ship(source, data(), tmp_path / "out", weights="int8")
    assert sparsecal.load(frame.attrs["run"]).to_frame()["sensitivity"].notna().any()


@given(st.floats(0.05, 5), st.floats(0, 0.02), st.floats(2, 5), st.sampled_from([1, 2]))
def test_a_few_scores_find_the_target_and_the_confirmation_split_has_the_last_word(
    scale, floor, power, harder
):
    asked = []

    def kl_of(target, split):
        return floor + scale * target**power * (harder if split == "confirmation" else 1)

    def score(split, target):
        asked.append(target)
        return sparsecal.Evaluation(sparsity=target, kl=kl_of(target, split))

    target = find_candidates("int8", score, Budget(0.03))[-1].target
    best = (
        max(percent for percent in range(96) if kl_of(percent / 100, "confirmation") <= 0.03) / 100
    )
    assert 0.85 * best - 0.01 <= target <= best and len(asked) <= 12


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "mamba"])
@pytest.mark.parametrize("has_labels", [False, True])
def test_prefilling_a_shared_prefix_once_gives_the_scores_of_evaluate(family, has_labels, tmp_path):
    model = tiny(family, **{"sliding_window": 9} if family == "mistral" else {})
    result = sparsecal.calibrate(model, tokens())
    is_reply = torch.arange(24) % 12 >= 7
    batches = [{"input_ids": ids} for ids in tokens(5, 1, seed=3)]
    if has_labels:
        for batch in batches:
            # The first five tokens stand for a system prompt.
            batch["input_ids"][:, :5] = batches[0]["input_ids"][:, :5]
            batch["labels"] = batch["input_ids"].where(is_reply, -100)
    scorer = Scorer(model, run_of(result), tmp_path, splits.Splits([], batches, []), silent)
    for target in (0.1, 0.4):
        got = scorer.scores(quantized_copy(model, "int4+4"), "", "search", target)
        expected = sparsecal.evaluate(model, scorer.plan(target), batches, weights="int4+4")
        for name in ("kl", "kl_p99", "tokens", "sparsity", "bits_read", "perplexity"):
            assert getattr(got, name) == pytest.approx(getattr(expected, name), rel=5e-3), name


def test_activations_in_a_file_give_the_same_sensitivities(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_MIN_SPILLED_BYTES", 1)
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


def test_the_forecast_follows_the_amount_of_work_and_the_machines_speed(tmp_path, monkeypatch):
    model, batches = tiny("llama"), tokens(25, size=4, length=40)

    def seconds(forward_seconds=1, tokens=1000, weights="int8"):
        # The forecast reads the clock before and after a forward call on one sequence.
        monkeypatch.setattr(forecast, "perf_counter", itertools.count(0, forward_seconds).__next__)
        options = {"tokens": tokens, "weights": weights, "dry_run": True}
        return sparsecal.ship(model, batches, tmp_path / "out", **options).attrs["seconds"]

    usual = seconds()
    assert seconds(forward_seconds=2) == pytest.approx(2 * usual)
    assert seconds(weights=["int8", "int4"]) > usual
    # Each further token takes the time of a few forward calls on it, and a call has 40 tokens.
    for more_tokens in (1000, 2000):
        calls_per_token = 40 * (seconds(tokens=1000 + more_tokens) - usual) / more_tokens
        assert 3 < calls_per_token < 8
    # A later call reuses the calibration.
    sparsecal.ship(model, batches, tmp_path / "earlier", tokens=1000, weights="int8")
    assert seconds() < usual


def test_the_replies_of_long_chats_are_scored(tmp_path, cli):
    source = chat_checkpoint(tmp_path / "model", max_position_embeddings=1024)
    rows = [[turn("user", f"{n} " + "~ " * 300), turn("assistant", "Yes.")] for n in range(6)]
    chats = write_jsonl(tmp_path / "long.jsonl", [{"messages": row} for row in rows])
    command = "ship", "-m", source, "-d", chats, "--weights", "int8", "--max-kl", 1, "-o"
    assert cli(*command, tmp_path / "out")[0] == 0
    stored = json.loads(next(tmp_path.glob("*/*/scores_of_ship.json")).read_text())
    # Each split has two replies.
    assert all(8 <= scores["tokens"] <= 12 for scores in stored.values())
    status, _, err = cli(*command, tmp_path / "cut", "--seq-len", 512)
    assert status == 2 and "no reply within their first 512 tokens" in err


@pytest.mark.parametrize("has_replies", [False, True])
def test_own_replies_are_the_originals_and_are_written_once(
    has_replies, source, chats, tmp_path, cli, monkeypatch
):
    questions = [json.loads(line)["messages"][:1] for line in chats.read_text().splitlines()]
    if not has_replies:
        write_jsonl(chats, [{"messages": question} for question in questions])
    command = ["ship", "-m", source, "-d", chats, "--weights", "int8", "--max-kl", 1]
    if has_replies:
        command.append("--own-replies")
    status, _, err = cli(*command, "-o", tmp_path / "a")
    assert status == 0 and "writes its own replies to 12 prompts" in err, err
    model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": False}
    prompts = [tokenizer.apply_chat_template(question, **options) for question in questions]
    expected = [model.generate(p, max_new_tokens=6)[0, p.shape[1] :].tolist() for p in prompts]
    (replies,) = json.loads(next(tmp_path.glob("*/*/replies.json")).read_text()).values()
    assert sorted(replies) == sorted(expected)
    status, _, err = cli(*command, "-o", tmp_path / "b")
    assert status == 0 and "own replies" not in err


def test_a_copy_on_the_offered_device_does_the_work_in_place_of_the_original(
    source, tmp_path, device, monkeypatch
):
    """On a machine without a GPU, the CPU is the device that is offered."""
    set_speeds(monkeypatch, masked_int4_4_is_fastest)
    model, calls = AutoModelForCausalLM.from_pretrained(source), []
    monkeypatch.setattr(ship, "gpu_with_room", lambda _: device)
    model.register_forward_pre_hook(lambda module, _: calls.append(module))
    frame = sparsecal.ship(
        model, data(), tmp_path / "out", 0.05, weights="int4+4", unrounded="*head"
    )
    assert calls and model not in calls and model.device.type == "cpu" and frame["chosen"].iloc[2]
    assert sparsecal.load_model(tmp_path / "out").lm_head.weight.is_cpu


def test_when_nothing_fits_it_names_the_closest_and_writes_no_folder(source, chats, tmp_path, cli):
    status, _, err = cli("ship", "-m", source, "-d", chats, "-o", tmp_path / "o", "--max-kl", 1e-9)
    assert status == 2 and "The closest is int4+4 with nothing masked, at " in err
    assert not (tmp_path / "o").exists()


def test_max_memory_and_the_bundled_text(source, tmp_path, cli):
    model = AutoModelForCausalLM.from_pretrained(source)
    size = weight_bytes(model, QuantizationSpec("int4+"))
    flags = "--max-kl", 1, "--tokens", 1, "--seq-len", 32, "--json", "--max-memory", size
    status, out, err = cli("ship", "-m", source, "-o", tmp_path / "out", *flags)
    assert status == 0 and "bundled text" in err and "too large: int4+4 takes" in err
    printed = json.loads(out)
    assert {row["weights"] for row in printed["rows"]} == {"original", "int4+"}
    assert Path(printed["page"]).exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"max_kl": 0}, "above 0"),
        ({"max_kl": math.nan}, "above 0"),
        ({"weights": "int3"}, "not 'int3'"),
        ({"max_memory": "lots"}, "such as 8GB"),
        ({"max_memory": 10}, "no scheme fits"),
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

    result = search(score, Budget(limit))
    targets = [percent / 100 for percent in range(1, 96)]
    assert result.best == max((t for t in targets if score(t).kl <= limit), default=0)
    assert len(result.tried) <= 12
