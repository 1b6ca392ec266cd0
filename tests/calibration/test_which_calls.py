"""Tests which forward calls a Calibrator counts, and how it follows a model that changes."""

import collections
import contextlib
import copy
import gc
import random
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_close, assert_same, counts, hook_count, mlp, padded, tiny, tokens
from torch import nn
from torch.func import functional_call, grad, jacfwd, jvp, vmap
from torch.optim.optimizer import _global_optimizer_post_hooks

import sparsecal
from sparsecal import Calibrator, InputError, SparsecalWarning, calibrate, load

pytestmark = pytest.mark.filterwarnings("ignore:the activations have drifted")
ROWS = 20


def batches(count):
    generator = torch.Generator().manual_seed(0)
    return list(torch.randn(count, ROWS, 16, generator=generator))


def calls_counted(result, layer="0"):
    """Return how many of the batches above a layer with 16 inputs has counted."""
    return counts(result)[layer] / (ROWS * 16)


def by_hand(model):
    """Take a step of gradient descent without an optimizer."""
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad
    model.zero_grad()


def by_optimizer(optimizer):
    return lambda _: (optimizer.step(), optimizer.zero_grad())


@pytest.mark.parametrize("update", ["fused", "by hand"])
def test_a_model_that_trains_is_followed_unasked_also_in_its_files(update, tmp_path):
    model = mlp()
    fused = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    step = by_hand if update == "by hand" else by_optimizer(fused)
    default, pooled = Calibrator(model, output=tmp_path), Calibrator(model, recent=None)
    with default, pooled, Calibrator(model, recent=200) as asked:
        for x in batches(300):
            (model(x) - 5).square().mean().backward()
            step(model)
        # The background thread updates in this way, which unlike `flush` reads no weights.
        default._stream.update(force_state=True)
        assert calls_counted(load(tmp_path)) == 200
    assert_same(default.result(), asked.result())
    assert calls_counted(pooled.result()) == 300
    assert not _global_optimizer_post_hooks


def test_all_calls_are_pooled_while_the_weights_stay():
    model, other = mlp(), mlp()
    optimizer = torch.optim.SGD(other.parameters(), 0.1)
    with Calibrator(model) as calibrator:
        for x in batches(300):
            (model(x) + other(x)).sum().backward()  # Gradients alone change no weight.
            optimizer.step()
        assert_same(calibrator.result(), calibrate(model, batches(300)))
        state = calibrator.state_dict()
        model.load_state_dict(mlp(seed=1).state_dict())
        assert calls_counted(calibrator.result()) == 200
    # The window of the last calls comes through a checkpoint too.
    with Calibrator(model := mlp()) as resumed:
        resumed.load_state_dict(state)
        assert calls_counted(resumed.result()) == 300
        model.load_state_dict(mlp(seed=1).state_dict())
        assert calls_counted(resumed.result()) == 200


def test_sampled_tokens_do_not_push_the_training_out():
    model = mlp()
    with pytest.warns(SparsecalWarning, match="pooled"), Calibrator(model, recent=16) as calibrator:
        for x in batches(8):
            model(x).sum().backward()
        with torch.no_grad():
            for _ in range(2 * ROWS):
                model(torch.ones(1, 16))
        assert calls_counted(calibrator.result()) == 8 + 2


def test_sparsecals_own_calls_are_not_counted(tmp_path):
    model = tiny("llama")
    with Calibrator(model) as calibrator:
        model(tokens()[0])
        before = calibrator.result()
        sparsecal.evaluate(model, before, tokens(seed=2))
        sparsecal.sweep(model, before, tokens(seed=2), [0.9])
        sparsecal.firing_rates(model, before, tokens(seed=2))
        assert counts(calibrate(model, tokens(2), refine=True))["lm_head"] == 2 * 2 * 23 * 32
    assert_same(calibrator.result(), before)
    assert "masks" not in repr(calibrator.result())


class Noisy(nn.Module):
    """A model with dropout in the given form, which keeps state as some recurrent models do."""

    def __init__(self, form):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third = (nn.Linear(16, 16) for _ in range(3))
        self.drop = nn.Dropout(0.5, inplace=form == "in place") if form != "function" else None
        self.register_buffer("calls", torch.zeros(()))
        self.draws = []

    def forward(self, x):
        self.calls += 1
        self.draws.append((random.random(), torch.rand(()).item()))
        x = self.first(x.mul_(2))
        x = self.drop(x) if self.drop else nn.functional.dropout(x, 0.5, self.training)
        return self.third(self.second(x).tanh())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", ["module", "in place", "function"])
@pytest.mark.parametrize("is_a_part", [False, True])
def test_thresholds_under_dropout_are_those_of_eval_mode(form, is_a_part):
    called = Noisy(form)
    model = nn.ModuleDict({"net": called}) if is_a_part else called
    with Calibrator(model) as calibrator:
        for x in batches(8):
            called(x).sum().backward()
    expected = calibrate(called, batches(8)).thresholds()
    assert list(calibrator.result().thresholds().values()) == list(expected.values())


def test_repeating_a_call_without_dropout_changes_nothing_in_the_training():
    def train(is_calibrated):
        model = Noisy("module")
        random.seed(0)
        calibrator = Calibrator(model) if is_calibrated else None
        for x in batches(60):
            with torch.autocast("cpu", torch.bfloat16):
                model(x).sum().backward()
        return calibrator, (model.calls, model.draws, [p.grad for p in model.parameters()])

    (calibrator, watched), (_, plain) = train(True), train(False)
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    # The sample has the first 32 calls, and then about one call in seven.
    assert calls_counted(calibrator.result(), "first") == 32 + 4


class Momentum(nn.Module):
    """A model that changes its state in each of the ways that MoCo and its relatives do."""

    def __init__(self):
        super().__init__()
        self.online, self.target = Noisy("module"), mlp().requires_grad_(False)
        self.register_buffer("queue", torch.zeros(1 << 17))
        self.generator, self.history = torch.Generator().manual_seed(0), collections.deque()

    def forward(self, x):
        self.target[0].weight.data = 0.9 * self.target[0].weight.data
        self.target[2].weight.data.mul_(0.9)
        torch._foreach_add_([self.queue[:4]], 1)
        self.history.append(torch.rand((), generator=self.generator))
        return self.online(x).sum() + self.target(x).sum()


def test_a_repeat_leaves_weights_buffers_and_generators_as_they_were():
    def train(is_calibrated):
        model = Momentum()
        with Calibrator(model) if is_calibrated else contextlib.nullcontext():
            losses = [model(x) for x in batches(16)]
        return losses, model.state_dict(), list(model.history)

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@pytest.mark.parametrize("form", ["helper", "raised later"])
def test_dropout_is_found_outside_forward_and_when_it_is_turned_on_later(form):
    class Net(nn.Sequential):
        drop_path = 0.0

        @torch.autocast("cpu", enabled=False)
        def forward(self, x):
            return self[2](self.encode(x))

        def encode(self, x):
            return self[1](self[0](x))

    class WithHelper(Net):
        def encode(self, x):
            return nn.functional.dropout(self[0](x), 0.5, self.training)

    model = (WithHelper if form == "helper" else Net)(mlp()[0], nn.Dropout(0.0), mlp()[2])
    with Calibrator(model) as calibrator:
        model[1].p = 0.5 if form == "raised later" else 0.0
        for x in batches(16):
            model(x)
    assert_same(calibrator.result(), calibrate(model, batches(16)))


@pytest.mark.filterwarnings("ignore:training and evaluation", "ignore:two halves")
@pytest.mark.parametrize("recent", [200, None])
def test_the_sample_of_calls_covers_a_cycle_of_batches_and_validation_evenly(recent):
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, 16))
    with Calibrator(model, recent=recent) as calibrator:
        for step in range(420):  # Each batch is one value, and the seventh is for validation.
            model.train(step % 7 < 6)(torch.full((ROWS, 16), 1.0 + step % 7))
    calls = calibrator.result().histogram("0")["count"] / (ROWS * 16)
    assert len(calls) == 7 and (calls.between(1, 8) if recent else calls == 60).all()


def test_a_mask_that_no_hook_can_see_is_warned_of():
    model, batch = tiny("bert"), padded([tokens()[0][0], tokens()[1][0, :5]])
    with Calibrator(model.base_model) as calibrator:
        model.base_model.forward(**batch)
    assert any("padding was counted" in text for text in calibrator.result().warnings)


def test_a_transformers_model_with_dropout_and_padding():
    model, batch = tiny("gpt2"), padded([tokens()[0][0], tokens()[1][0, :5]])
    with Calibrator(model.train()) as first, Calibrator(model) as second:
        model(**batch).logits.sum().backward()
    for calibrator in (first, second):
        assert_same(calibrator.result(), calibrate(model, [batch]))


@pytest.mark.parametrize("why", ["compiled", "layers alone", "fails in eval mode"])
def test_dropout_that_cannot_be_turned_off_is_warned_of(why):
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, 16))
    call = {
        "compiled": torch.compile(model, backend="eager", fullgraph=True),
        "layers alone": lambda x: model[2](model[1](model[0](x))),
    }.get(why, model)

    def require_training_mode(layer, _):
        if not layer.training:
            raise RuntimeError("this layer runs only in training mode")

    if why == "fails in eval mode":
        model[0].register_forward_pre_hook(require_training_mode, prepend=True)
    with pytest.warns(SparsecalWarning, match="dropout"), Calibrator(model) as calibrator:
        for x in batches(3):
            call(x)
        assert calls_counted(calibrator.result(), "2") == 3


def test_calibrate_starts_from_the_dense_model(tmp_path):
    model = tiny("llama")
    dense = calibrate(model, tokens())
    with sparsecal.sparsify(model, dense), pytest.raises(InputError, match="remove the masks"):
        calibrate(model, tokens())
    with pytest.warns(SparsecalWarning, match="no tokenizer"):
        loaded = sparsecal.load_model(sparsecal.export_hf(model, dense, tmp_path), device="cpu")
    masked_logits = loaded(tokens()[0]).logits
    assert_close(calibrate(loaded, tokens()), dense)
    assert torch.equal(loaded(tokens()[0]).logits, masked_logits)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_run_that_was_counted_under_masks_says_so(family, tmp_path):
    model = tiny(family)
    dense = calibrate(model, tokens())
    with sparsecal.sparsify(model, dense), Calibrator(model, output=tmp_path):
        model(tokens()[0])
    assert any("masks on" in text for text in load(tmp_path).warnings)
    with pytest.raises(InputError, match="under_masks"):
        dense.merge(load(tmp_path))


def test_masks_are_noticed_on_layers_that_are_not_counted():
    model = mlp()
    plan = calibrate(model, batches(1)).plan(include="0")
    with sparsecal.sparsify(model, plan), Calibrator(model, exclude="0") as calibrator:
        model(batches(1)[0])
    assert any("masks on" in text for text in calibrator.result().warnings)


def test_a_forward_that_returns_none_is_a_step_and_one_that_raises_is_not():
    def forward(x):
        model[0](x)

    model = mlp()
    model.register_forward_hook(lambda *_: None)
    model.forward = forward
    with Calibrator(model, recent=2, include="0") as calibrator:
        for x in batches(5):
            assert model(x) is None
        with pytest.raises(RuntimeError):
            model(torch.ones(ROWS, 3)[:0])
    assert calls_counted(calibrator.result()) == 2
    assert calibrator.result().history()["step"].max() == 5


@pytest.mark.parametrize("compiled", [False, True])
def test_layers_that_are_replaced_or_added_are_counted(compiled, tmp_path):
    model, (before, after) = mlp(), batches(2)
    call = torch.compile(model, backend="eager", fullgraph=True) if compiled else model
    with Calibrator(model, output=tmp_path, channels=True):
        call(before)
        old, model[0], model[2] = model[0], nn.Linear(16, 12), nn.Linear(12, 4)
        model.append(nn.Linear(4, 2))
        call(after)
    assert hook_count(model) == hook_count(old) == 0
    result = load(tmp_path)
    assert counts(result) == {"0": 2 * ROWS * 16, "2": ROWS * 12, "3": ROWS * 4}
    assert result.thresholds()["3"] == calibrate(model, [after]).thresholds()["3"]
    assert result.channels("0")["max"].tolist() == torch.cat([before, after]).abs().amax(0).tolist()
    sparsecal.sparsify(model, result).remove()  # This would raise if the run had the old shapes.


def test_a_resized_vocabulary_keeps_its_padding_out_from_the_first_call():
    model, batch = tiny("llama"), padded([tokens()[0][0], tokens()[1][0, :5]])
    with Calibrator(model) as calibrator:
        model.lm_head = nn.Linear(32, 200)
        model(**batch)
    assert_same(calibrator.result(), calibrate(model, [batch]))


@pytest.mark.parametrize("transform", ["per sample", "grad", "jvp", "jacfwd", "last axis", "twice"])
def test_torch_func_gives_its_own_results_and_each_row_is_counted_once(transform):
    model, x = mlp(), batches(1)[0]
    weights = dict(model.named_parameters())

    def loss(weights, x):
        return functional_call(model, weights, (x,)).square().sum()

    run = {
        "per sample": lambda: vmap(grad(loss), (None, 0))(weights, x),
        "grad": lambda: grad(loss)(weights, x),
        "jvp": lambda: jvp(model, (x,), (x,)),
        "jacfwd": lambda: jacfwd(model)(x),
        "last axis": lambda: vmap(model, 1)(x.T.contiguous()),
        "twice": lambda: vmap(vmap(model))(x.view(4, 5, 16)),
    }[transform]
    with Calibrator(model, channels=True) as calibrator:
        watched = run()
    torch.testing.assert_close(watched, run(), rtol=0, atol=0)
    assert_close(calibrator.result(), calibrate(model, [x]))
    assert calibrator.result().channels("0")["max"].tolist() == x.abs().amax(0).tolist()


def test_padding_is_left_out_under_vmap():
    model, x = mlp(), batches(1)[0].view(2, 1, 10, 16)
    mask = torch.arange(10)[None] < 7
    with Calibrator(model) as calibrator, calibrator.attention_mask(mask):
        vmap(model)(x)
    assert_close(calibrator.result(), calibrate(model, [x[:, :, :7]]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("how", ["jit", "export", "strict export", "fx"])
def test_tracing_works_and_counts_nothing(how):
    model, (first, traced_on, last) = mlp(), batches(3)
    trace = {
        "jit": lambda: torch.jit.trace(model, traced_on),
        "export": lambda: torch.export.export(model, (traced_on,)).module(),
        "strict export": lambda: torch.export.export(model, (traced_on,), strict=True).module(),
        "fx": lambda: copy.deepcopy(torch.fx.symbolic_trace(model)),
    }[how]
    with Calibrator(model) as calibrator:
        model(first)
        graph = trace()
        torch.testing.assert_close(graph(last), model(last))
    assert_same(calibrator.result(), calibrate(model, [first, last]))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_state_goes_through_a_distributed_checkpoint(tmp_path):
    model = mlp()
    with Calibrator(model, recent=16, channels=True) as unbroken:
        for step, x in enumerate(batches(30)):
            if step == 21:
                dcp.save({"sparsecal": unbroken}, checkpoint_id=tmp_path)
            model(x)
    with Calibrator(model, recent=16, channels=True) as resumed:
        dcp.load({"sparsecal": resumed}, checkpoint_id=tmp_path)
        for x in batches(30)[21:]:
            model(x)
    assert_same(resumed.result(), unbroken.result())
    assert resumed.result().channels("2").equals(unbroken.result().channels("2"))


@pytest.mark.parametrize("is_held", [False, True])
def test_an_open_calibrator_does_not_keep_its_model_alive(is_held, tmp_path):
    model = mlp()
    calibrator = Calibrator(model, output=tmp_path)
    model(batches(1)[0]).sum().backward()
    layer, model = weakref.ref(model[0]), None
    if not is_held:
        calibrator = None
    gc.collect()
    assert layer() is None and not list(tmp_path.glob(".writer*"))
    assert not _global_optimizer_post_hooks
    assert_same(load(tmp_path), calibrate(mlp(), batches(1)))
    if is_held:
        assert_same(calibrator.result(), calibrate(mlp(), batches(1)))


def test_a_closed_calibrator_lets_go_of_its_model_at_once():
    with Calibrator(model := mlp()) as calibrator:
        model(batches(1)[0])
    layer = weakref.ref(model[0])
    gc.disable()
    try:
        del model
        assert layer() is None and calibrator.result().coverage == 1
    finally:
        gc.enable()
