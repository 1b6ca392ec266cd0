"""`ship`, with a clock that is made up, so that the choice can be foretold."""

import json
import math
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from chats import chat_checkpoint, turn, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from support import padded, tiny, tokens
from transformers import AutoModelForCausalLM

import sparsecal
from sparsecal import InputError
from sparsecal._hf import widening
from sparsecal._hf.rounding import rounded_copy, size_of
from sparsecal._run.scores import Budget, search
from sparsecal._shipping import candidates, race
from sparsecal._shipping import candidates as parts
from sparsecal._shipping import ship as stages

SECRET = "<script>alert('tide')</script>"

pytestmark = pytest.mark.filterwarnings("ignore::sparsecal.SparsecalWarning")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return chat_checkpoint(tmp_path_factory.mktemp("source"), initializer_range=0.15)


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr(race, "ANSWER_TOKENS", 6)
    monkeypatch.setattr(race, "_ROUNDS", 1)


def set_clock(monkeypatch, fastest):
    """The candidate of that number is the fastest, and after it the last."""

    def speeds_of(models, *_):
        return [race.Speed(99.0 if at == fastest else 1.0 + at, 0.1) for at in range(len(models))]

    monkeypatch.setattr(stages, "speeds_of", speeds_of)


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
    set_clock(monkeypatch, fastest=2)
    model = AutoModelForCausalLM.from_pretrained(source)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    frame = sparsecal.ship(model, data(), tmp_path / "out", max_kl=0.01)
    assert frame["weights"].tolist() == ["original", "int8", "int8", "int4", "int4+4", "int4+4"]
    assert frame["within_budget"].tolist() == [True, True, True, False, True, True]
    chosen, loaded = frame.query("chosen").iloc[0], sparsecal.load_model(tmp_path / "out")
    assert chosen["weights"] == "int8" and chosen["kl"] + chosen["kl_stderr"] <= 0.01
    unseen = sparsecal.evaluate(loaded, None, tokens(20, 4, 40, seed=9), reference=model)
    assert 0.004 < unseen.kl <= 0.01 and unseen.weights == "int8"
    assert unseen.sparsity == pytest.approx(chosen["sparsity"], abs=0.02)
    assert chosen["bytes"] == pytest.approx(size_of(loaded), rel=0.01)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)


def test_a_faster_candidate_that_is_over_the_budget_is_passed_over(source, tmp_path, monkeypatch):
    set_clock(monkeypatch, fastest=1)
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
    assert status == 0 and "too few tokens" in err and "searching: int8" in err, err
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
    assert race.answers_of(model, prompts, None) == [
        (" ".join(map(str, ids)), len(ids), has_ended) for ids, has_ended in expected
    ]


def test_only_replies_are_scored_and_no_sequence_is_in_two_parts():
    rows = [torch.arange(3 + at, 13 + 2 * at) for at in range(9)]
    batch = padded(rows + rows[:4], "left")
    batch["labels"] = batch["input_ids"].where(torch.arange(18) >= 15, -100)
    with pytest.warns(sparsecal.SparsecalWarning, match=r"has 9 to score in 3 sequences"):
        found = parts.divide(model := tiny("llama"), [batch], 10_000)
    every = [own for part in found for own in part]
    assert sorted(own["input_ids"][0].tolist() for own in every) == [row.tolist() for row in rows]
    assert all(parts.prompt_of(model, own).equal(own["input_ids"][:, :-3]) for own in every)


def test_ctrl_c_and_a_second_budget_repeat_no_work(source, tmp_path, monkeypatch):
    done, real = [], candidates.score_runs

    def counted(model, runs, batches, **options):
        if len(done) == 3 and not (tmp_path / "pressed").exists():
            (tmp_path / "pressed").touch()
            raise KeyboardInterrupt
        done.append((runs[0].settings.sparsity, parts.digest(batches)))
        return real(model, runs, batches, **options)

    monkeypatch.setattr(candidates, "score_runs", counted)
    with pytest.raises(KeyboardInterrupt):
        sparsecal.ship(source, data(), tmp_path / "a", 0.01, weights="int8")
    assert not (tmp_path / "a").exists()
    monkeypatch.setattr(stages, "calibrate_run", None)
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
def test_a_cpu_without_bf16_multiplies_in_fp32_both_ways(family, tmp_path, monkeypatch):
    shapes, product = set(), widening.widened_product

    def noted(x, rows, *bias):
        shapes.add(tuple(rows.shape))
        return product(x, rows, *bias)

    monkeypatch.setattr(widening, "widened_product", noted)
    model, found = tiny(family).bfloat16(), []
    for is_slow in (False, True):
        monkeypatch.setattr(widening, "is_emulated", lambda _, is_slow=is_slow: is_slow)
        frame = sparsecal.ship(model, data(), tmp_path / str(is_slow) / "out", 1, weights="int8")
        found.append(sparsecal.load(frame.attrs["run"]).to_frame().dropna(subset="sensitivity"))
        assert bool(shapes) == is_slow
    weights = {each.shape[-2:] for each in model.parameters() if each.dim() > 1}
    assert shapes >= {own[::step] for own in weights if max(own) < 256 for step in (1, -1)}
    ratios = found[1]["sensitivity"] / found[0]["sensitivity"]
    assert ratios.between(0.8, 1.25).all()


def test_of_two_that_are_as_fast_it_takes_the_one_that_loses_less():
    scores = (sparsecal.Evaluation(sparsity=0, kl=kl) for kl in (0.001, 0.002, 0.02))
    found = [candidates.Candidate("int8", 0, each, True) for each in scores]
    assert [stages._fastest(found, [50, 99, last]) for last in (100, 110)] == [1, 2]


def test_a_calibration_that_was_interrupted_goes_on(source, tmp_path, monkeypatch):
    def press(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sparsecal._tuning.allocate.measure_sensitivities", press)
        sparsecal.ship(source, data(), tmp_path / "out", weights="int8")
    frame = sparsecal.ship(source, data(), tmp_path / "out", weights="int8")
    assert sparsecal.load(frame.attrs["run"]).to_frame()["sensitivity"].notna().any()


def test_a_choice_that_the_other_part_does_not_bear_out_is_lowered(tmp_path):
    scorer = candidates.Scorer(None, None, tmp_path, None, None)

    def score(_, __, part, target):
        kl = target**2 * (2 if part == "confirmation" else 1)
        return sparsecal.Evaluation(sparsity=target, kl=kl, kl_stderr=kl / 10)

    scorer.score = score
    assert scorer.candidates(None, "int8", Budget(0.1))[1].target == 0.21  # 2.2 t**2 <= 0.1


def test_when_nothing_fits_it_names_the_closest_and_writes_no_folder(source, chats, tmp_path, cli):
    status, _, err = cli("ship", "-m", source, "-d", chats, "-o", tmp_path / "o", "--max-kl", 1e-9)
    assert status == 2 and "The closest is int4+4 with nothing masked, at " in err
    assert not (tmp_path / "o").exists()


def test_max_memory_and_the_bundled_text(source, tmp_path, cli):
    model = AutoModelForCausalLM.from_pretrained(source)
    size = size_of(rounded_copy(model, "int4"))
    flags = "--max-kl", 1, "--tokens", 1, "--seq-len", 32, "--json", "--max-memory", size
    status, out, err = cli("ship", "-m", source, "-o", tmp_path / "out", *flags)
    assert status == 0 and "bundled text" in err and "too large: int8 takes" in err
    found = json.loads(out)
    assert {row["weights"] for row in found["rows"]} == {"original", "int4"}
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
