"""Tests counting on an accelerator: always on a fake one, and on a real GPU where there is one."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from sparsecal import Calibrator
from sparsecal._calibration import bin_tables, observer
from sparsecal._calibration.count_device import count_torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class OnDevice(torch.Tensor):
    """A tensor in the CPU's memory that claims to be on an accelerator."""

    is_cpu = False
    device = torch.device("cpu", 0)


class OnSecondDevice(OnDevice):
    device = torch.device("cpu", 1)


class FakeAccelerator:
    """Patches bin_tables.py with streams that run all work at once, but fail on a possible race.

    Attributes:
        copies: The device index and the joined tables of each download.
        last_use: The last piece of work that touched a tensor, by the tensor's address.
        finished: The test sets this to let all downloads arrive.
        someone_waits: This is set once a thread waits for a download.
    """

    def __init__(self, monkeypatch):
        self.local, self.copies, self.last_use = threading.local(), [], {}
        self.finished, self.someone_waits = threading.Event(), threading.Event()
        self.defaults = [Stream(self, OnDevice.device), Stream(self, OnSecondDevice.device)]
        parts = {
            "accelerator": SimpleNamespace(
                current_stream=self.current, device_index=lambda _: nullcontext()
            ),
            "Stream": lambda device: Stream(self, device),
            "cat": self.cat,
            "long": torch.long,
            "_foreach_zero_": self.zero,
        }
        monkeypatch.setattr(bin_tables, "torch", SimpleNamespace(**parts))
        monkeypatch.setattr(bin_tables, "count_torch", self.count)
        for module in (observer, bin_tables):
            monkeypatch.setattr(module, "choose_count", lambda *_: self.count)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)

    def current(self, index):
        return getattr(self.local, "stream", None) or self.defaults[index]

    def use(self, tensors, stream):
        """Assert that all earlier work on the tensors is ordered before this stream's new work."""
        for tensor in tensors:
            assert self.last_use.get(tensor.data_ptr()) in {None, *stream.done}, "a race"
            stream.done.add(work := object())
            self.last_use[tensor.data_ptr()] = work

    def count(self, x, group, table):
        self.use([table], self.current(x.device.index))
        count_torch(x.as_subclass(torch.Tensor), group, table)

    def zero(self, tensors):
        self.use(tensors, self.local.stream)
        torch._foreach_zero_(tensors)

    def cat(self, tensors):
        joined, source_stream = torch.cat(tensors), self.local.stream
        self.copies.append((source_stream.device.index, joined))
        self.use([*tensors, joined], source_stream)

        def to(_, non_blocking):
            assert non_blocking and self.local.stream is not source_stream
            self.use([joined], self.local.stream)
            return joined

        return SimpleNamespace(to=to, record_stream=lambda _: None)

    def wait(self):
        self.someone_waits.set()
        assert self.finished.wait(20)


class Stream:
    """A fake `torch.Stream`. `done` holds the work that is sure to end before its next work."""

    stream_id = 0

    def __init__(self, fake, device):
        self.fake, self.device = fake, device
        self.done = set()

    def wait_stream(self, other):
        self.done |= other.done

    def record_event(self):
        return SimpleNamespace(query=self.fake.finished.is_set, synchronize=self.fake.wait)

    def __enter__(self):
        self.previous = getattr(self.fake.local, "stream", None)
        self.fake.local.stream = self

    def __exit__(self, *_):
        self.fake.local.stream = self.previous


class Layers(nn.ModuleList):
    """Four layers that each get an input of their own, and compute nothing."""

    def __init__(self):
        super().__init__(nn.Linear(8, 8) for _ in range(4))
        for layer in self:
            layer.forward = lambda x: x

    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def steps(count):
    """Return the four inputs of each step. A layer's dtype changes from one step to the next."""
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    return [
        [torch.randn(300, 8).to(dtypes[(step + layer) % 3]) for layer in range(4)]
        for step in range(count)
    ]


def state(calibrator):
    """Return the histograms of each layer, of all data and of its first half, as plain lists."""
    calibrator.flush()
    return [
        (histogram.keys.tolist(), histogram.counts.tolist(), histogram.max)
        for record in calibrator._stream.observer.snapshot().records
        for histogram in (record.seen, record.half)
    ]


def state_after(model, batches):
    with Calibrator(model) as calibrator:
        for inputs in batches:
            model(inputs)
        return state(calibrator)


def spread(inputs):
    """Put the first two inputs on a fake device, the third on another, and the last on the CPU."""
    classes = OnDevice, OnDevice, OnSecondDevice, torch.Tensor
    return [x.as_subclass(cls) for x, cls in zip(inputs, classes, strict=True)]


@pytest.fixture
def fake(monkeypatch):
    return FakeAccelerator(monkeypatch)


class TestOnFakeDevices:
    def test_two_devices_and_changing_streams_give_the_counts_of_the_cpu(self, fake):
        model, batches = Layers(), steps(13)
        fake.finished.set()
        with Calibrator(model) as calibrator:
            for step, inputs in enumerate(batches):
                with Stream(fake, OnDevice.device) if step % 3 == 1 else nullcontext():
                    model(spread(inputs))
            histograms = state(calibrator)
        assert histograms == state_after(
            model, batches
        )  # This compares the halves of the data too.

    def test_an_update_is_one_copy_for_each_device(self, fake):
        model = Layers()
        fake.finished.set()
        with Calibrator(model) as calibrator:
            for x, layer in zip(spread(steps(1)[0]), model, strict=True):
                layer(x)
            calibrator.flush()
            calibrator.flush()  # There is nothing new to copy.
            assert [index for index, _ in fake.copies] == [0, 1]

    def test_the_model_runs_on_while_a_reader_waits_for_the_device(self, fake):
        model, batches = Layers(), steps(9)
        with Calibrator(model) as calibrator, ThreadPoolExecutor(1) as reader:
            for inputs in batches[:5]:
                model(spread(inputs))
            assert not fake.someone_waits.is_set()
            reading = reader.submit(calibrator.flush)
            assert fake.someone_waits.wait(20)
            for inputs in batches[5:]:
                model(spread(inputs))
            assert not reading.done()
            fake.finished.set()
            reading.result()
            histograms = state(calibrator)
        assert histograms == state_after(model, batches)

    def test_the_background_thread_never_waits_for_a_device_with_a_graph(
        self, fake, tmp_path, monkeypatch
    ):
        model, batches, waits = Layers(), steps(2), []
        fake.finished.set()
        bin_tables.torch.accelerator.synchronize = lambda _: waits.append(
            threading.current_thread()
        )
        with Calibrator(model, output=tmp_path) as calibrator, ThreadPoolExecutor(1) as thread:
            model(spread(batches[0]))
            for tables in calibrator._stream.observer._devices.values():
                tables._is_in_a_graph = True
            # This call of the model ends inside the capture.
            with monkeypatch.context() as capture:
                capture.setattr(bin_tables.DeviceTables, "_is_capturing", lambda _: True)
                model(spread(batches[0]))
            thread.submit(calibrator._stream._tick).result()
            assert not waits
            calibrator.flush()
            assert set(waits) == {threading.current_thread()}
            assert calibrator.result().to_frame()["count"].tolist() == [2 * 2400] * 4

    def test_an_error_in_the_background_is_reported_once_and_the_files_catch_up(self, tmp_path):
        model = Layers()
        with Calibrator(model, output=tmp_path) as calibrator:
            stream = calibrator._stream
            with stream._lock:  # The lock keeps the real background thread out.
                model(steps(1)[0])
                stream._snapshot = lambda: 1 / 0
                with pytest.warns(UserWarning, match="could not be updated") as warned:
                    stream._tick(), stream._tick()
                del stream._snapshot
                stream._tick()
            assert len(warned) == 1 and (tmp_path / "thresholds.json").exists()

    def test_a_device_that_cannot_count_copies_its_inputs_to_the_cpu(self, monkeypatch):
        """MPS is such a device. No stream may be touched, since waiting for one raises there."""
        monkeypatch.setattr(observer, "choose_count", lambda *_: None)
        monkeypatch.setattr(observer, "DeviceTables", None)
        model, batches = Layers(), steps(3)
        with Calibrator(model) as calibrator:
            for inputs in batches:
                model(spread(inputs))
            histograms = state(calibrator)
        assert histograms == state_after(model, batches)


@needs_cuda
class TestOnAGpu:
    def test_any_device_stream_and_thread_with_no_wait(self):
        model, batches = Layers(), steps(13)
        moved = [
            [x.to(f"cuda:{i % torch.cuda.device_count()}") for i, x in enumerate(inputs)]
            for inputs in batches
        ]
        state_after(model, moved[:3])  # The first use of a device and dtype does wait.
        with Calibrator(model) as calibrator:
            torch.cuda.set_sync_debug_mode("error")
            try:
                for step, inputs in enumerate(moved):
                    if step % 3 == 0:
                        with ThreadPoolExecutor(1) as thread:
                            thread.submit(model, inputs).result()
                    else:
                        with torch.cuda.stream(torch.cuda.Stream() if step % 3 == 1 else None):
                            model(inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            histograms = state(calibrator)
        assert histograms == state_after(model, batches)

    def test_under_torch_compile(self):
        model, x = nn.Sequential(nn.Linear(64, 8)), torch.randn(300, 64)
        with Calibrator(on_gpu := copy.deepcopy(model).cuda()) as compiled:
            torch.compile(on_gpu, fullgraph=True)(x.cuda())
        with Calibrator(model) as plain:
            model(x)
        assert compiled.result().thresholds() == plain.result().thresholds()

    @torch.no_grad()
    def test_replays_of_a_cuda_graph_are_counted(self):
        model, x = nn.Sequential(nn.Linear(64, 8)).cuda(), torch.ones(300, 64, device="cuda")
        with Calibrator(model) as calibrator:
            model(x)
            calibrator.flush()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                model[0](x)
            x.fill_(3)
            graph.replay()
            graph.replay()
            assert calibrator.result().thresholds() == {"0": 3}

    @torch.no_grad()
    def test_the_files_are_updated_in_the_middle_of_a_capture(self, tmp_path):
        model, x = nn.Sequential(nn.Linear(64, 8)).cuda(), torch.ones(300, 64, device="cuda")
        with Calibrator(model, output=tmp_path) as calibrator, ThreadPoolExecutor(1) as thread:
            model(x)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                for _ in range(2):
                    thread.submit(calibrator._stream._tick).result()
                    model(x)
            graph.replay()
            assert calibrator.result().to_frame()["count"].tolist() == [3 * x.numel()]
