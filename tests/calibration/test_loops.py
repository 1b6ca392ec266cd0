"""Tests the Calibrator inside the kinds of training loops that users have."""

import copy
import gc
import io
import threading

import pytest
import torch
from support import assert_close, assert_same, counts, hook_count, mlp, padded, tiny, tokens
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import sparsecal
from sparsecal import Calibrator, InputError, calibrate, load


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_once(family, reentrant):
    model, batches = tiny(family), tokens()
    expected = calibrate(model, batches)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    with Calibrator(model) as calibrator:
        for ids in batches:
            model(ids, labels=ids).loss.backward()
    assert_close(calibrator.result(), expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_hooks_added_after_compiling_count_under_fullgraph(backend):
    model, batches = mlp(), list(torch.randn(3, 20, 16))
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    compiled(batches[0])
    with Calibrator(compiled) as calibrator:
        for x in batches:
            compiled(x).sum().backward()
    compiled(batches[0])
    assert_close(calibrator.result(), calibrate(model, batches))


def test_a_compiled_model_with_padding_and_checkpointing():
    model = tiny(
        "gpt2", num_hidden_layers=1, use_cache=False, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0
    )
    batch = padded([tokens()[0][0], tokens()[1][0, :5]])
    expected = calibrate(model, [batch])
    model.train().gradient_checkpointing_enable()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with Calibrator(compiled) as calibrator:
        compiled(**batch).logits.sum().backward()
    assert_close(calibrator.result(), expected)


def test_wrappers_leave_no_trace_in_names():
    model = mlp()
    model[0] = checkpoint_wrapper(model[0])
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    x = torch.randn(5, 16)
    assert counts(calibrate(wrapped, [x])) == {"0": 80, "2": 120}


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_copies_are_inert(family):
    model, ids = tiny(family), tokens()[0]
    expected, logits = calibrate(model, [ids]), model(ids, output_hidden_states=False).logits
    with Calibrator(model) as calibrator:
        model(ids)
        torch.save(model, saved := io.BytesIO())
        saved.seek(0)
        for model_copy in (copy.deepcopy(model), torch.load(saved, weights_only=False)):
            assert torch.equal(model_copy(ids).logits, logits)
    assert_same(calibrator.result(), expected)


def test_any_mix_of_grad_modes():
    model, x = mlp(), torch.randn(10, 16)
    with torch.inference_mode():
        calibrator = Calibrator(model)
        model(x)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            model(x)
    assert_same(calibrator.result(), calibrate(model, [x] * 4))


def test_a_shared_input_that_changes_between_layers():
    model, x = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), torch.ones(3, 4)
    with Calibrator(model) as calibrator:
        model[0](x)
        x.numpy()[:] = 8  # The tensor's version counter does not see this write.
        model[1](x)
    assert calibrator.result().thresholds() == {"0": 1, "1": 8}


def test_two_threads_with_their_own_masks(tmp_path):
    model, ids = tiny("llama"), tokens()[0]
    batches = [padded([ids[0], ids[1, :length]]) for length in (3, 17)]
    with Calibrator(model, output=tmp_path) as calibrator:
        threads = [
            threading.Thread(target=lambda b=batch: [model(**b) for _ in range(20)])
            for batch in batches
        ]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            calibrator.flush()
    assert_same(load(tmp_path), calibrate(model, batches * 20))


@pytest.mark.parametrize("folder", [None, "same", "new"])
def test_a_cell_run_twice_leaves_one_set_of_hooks(folder, tmp_path):
    model, x, hooks = mlp(), torch.randn(5, 16), []
    for attempt in range(3):
        output = {None: None, "same": tmp_path / "same", "new": tmp_path / str(attempt)}[folder]
        calibrator = Calibrator(model, output=output, overwrite=True)
        model(x)
        hooks.append(hook_count(model))
    calibrator.close()
    assert len(set(hooks)) == 1 and hook_count(model) == 0
    assert counts(calibrator.result())["0"] == 80


def test_two_calibrators_that_are_both_held_both_count():
    model = mlp()
    first, second = Calibrator(model), Calibrator(model)
    gc.collect()
    model(torch.randn(5, 16))
    assert counts(first.result()) == counts(second.result()) == {"0": 80, "2": 120}


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_exception_in_forward_leaves_no_stale_mask_or_hook(error):
    model, ids = tiny("llama"), tokens()[0]

    def fail(*_):
        raise error

    with Calibrator(model) as calibrator:
        handle = model.model.layers[0].register_forward_pre_hook(fail)
        with pytest.raises(error):
            model(**padded([ids[0], ids[1, :3]]))
        with pytest.raises(error):
            calibrate(model, [ids])
        handle.remove()
        model(ids)
    assert hook_count(model) == 0
    assert_same(calibrator.result(), calibrate(model, [ids]))


def test_pause_reset_and_drift():
    model, x = mlp(), torch.randn(100, 16)
    with Calibrator(model) as calibrator:
        model(x)
        calibrator.flush()
        with calibrator.paused():
            model(x * 1000)
        model(x * 4)
        calibrator.reset()
        model(x * 16)
    assert_same(calibrator.result(), calibrate(model, [x * 16]))
    history = calibrator.result().history().query("name == '0'")
    first = history["threshold"].iloc[0]
    assert list(history["step"]) == [1, 2, 3]
    assert list(history["interval_threshold"]) == [first, first * 4, first * 16]
    assert first < history["threshold"].iloc[1] < first * 4


def test_the_state_goes_into_a_checkpoint_and_comes_back(tmp_path):
    model, batches = mlp(), list(torch.randn(7, 10, 16))
    with Calibrator(model) as before:
        for x in batches[:3]:
            model(x)
    torch.save({"sparsecal": before.state_dict()}, tmp_path / "checkpoint.pt")
    state = torch.load(tmp_path / "checkpoint.pt", weights_only=True)["sparsecal"]
    with Calibrator(model) as after:
        after.load_state_dict(state)
        for x in batches[3:]:
            model(x)
    assert after.result().to_frame().equals(calibrate(model, batches).to_frame())
    with pytest.raises(InputError, match="another model"):
        Calibrator(tiny("llama")).load_state_dict(state)


def test_the_gap_tells_settled_from_drifting():
    model, batches = mlp(), list(torch.randn(8, 500, 16))
    assert calibrate(model, batches).to_frame()["gap"].max() < 0.01
    drifting = calibrate(model, [x * 2**step for step, x in enumerate(batches)])
    assert any("two halves" in text for text in drifting.warnings)


def test_the_trainer_callback_logs_skips_evaluation_and_resumes(tmp_path):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    logged = []

    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged.append(logs)

    data = [{"input_ids": ids[0], "labels": ids[0]} for ids in tokens(8)]

    def train(resume=None):
        arguments = TrainingArguments(
            tmp_path,
            max_steps=4,
            per_device_train_batch_size=2,
            logging_steps=2,
            save_steps=2,
            eval_strategy="steps",
            use_cpu=True,
            report_to=[],
        )
        trainer = Trainer(
            tiny("llama"), arguments, train_dataset=data, eval_dataset=data, callbacks=[Logger()]
        )
        callback = sparsecal.CalibrationCallback(trainer, output=tmp_path / "run")
        trainer.add_callback(callback)
        trainer.train(resume)
        assert hook_count(trainer.model) == 0
        return callback.result()

    whole = train()
    assert counts(whole)["lm_head"] == 8 * 24 * 32
    summaries = [logs for logs in logged if "sparsecal/max_value" in logs]
    assert len(summaries) == 2
    assert summaries[-1]["sparsecal/max_value"] == max(whole.max_values().values())
    history = (tmp_path / "run" / "history.jsonl").read_text()
    assert_close(train(str(tmp_path / "checkpoint-2")), whole)
    assert (tmp_path / "run" / "history.jsonl").read_text().startswith(history)
    assert len(load(tmp_path / "run").history()) > len(history.splitlines())
    assert counts(load(tmp_path / "run")) == counts(whole)
    calibrate(mlp(), [torch.randn(16)], output=tmp_path / "run", overwrite=True)
    with pytest.raises(InputError, match="already holds a run"):
        train(str(tmp_path / "checkpoint-2"))
