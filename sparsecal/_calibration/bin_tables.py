"""The live tables that hooks count into, and how their counts get out.

There is one object for each device. The observer's lock guards every call of their methods.
"""

import threading
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsecal._calibration.bins import LAYOUTS, PEAK, TableReader, new_table
from sparsecal._calibration.count_channels import add_channels_on_cpu, add_channels_on_device
from sparsecal._calibration.count_cpu import CpuCount
from sparsecal._calibration.count_device import choose_count, count_torch
from sparsecal._calibration.totals import Extras, Histograms, Statistics, add_histograms
from sparsecal._errors import InputError
from sparsecal._run.channels import FINITE, STATISTICS, ChannelStats
from sparsecal._run.histogram import EMPTY

# A site's layers, by their places in the observer's list. A layer that is skipped has -1.
Places = tuple[int, ...]
_CPU = torch.device("cpu")
_SLAB_ROWS = 64
_CHANNELS = torch.float64  # the dtype of a table of channels. No histogram is kept for this dtype
_thread = threading.local()


@contextmanager
def in_background() -> Iterator[None]:
    """For a thread that cannot know whether the user's is capturing a CUDA graph.

    Waiting for a whole device would spoil that capture, so tables that a graph counts into are
    left for the user's thread to empty.
    """
    _thread.is_background = True
    try:
        yield
    finally:
        _thread.is_background = False


def _set_addresses(addresses: np.ndarray, places: Places, table: Tensor, start: int) -> None:
    """Note where each layer's row lies, for a table that begins at the address `start`."""
    for row, place in enumerate(places):
        if place >= 0:
            addresses[place] = start + 8 * table.shape[1] * row


def _statistics(
    layers: int, by_dtype: list[Histograms], channel_tables: Mapping[Places, np.ndarray]
) -> Statistics:
    """Join one device's tables. A table of channels is [a site's layers, STATISTICS, inputs]."""
    histograms = reduce(add_histograms, by_dtype) if by_dtype else [EMPTY] * layers
    channels = {
        place: ChannelStats(statistics.copy())
        for places, table in channel_tables.items()
        for place, statistics in zip(places, table, strict=True)
        if place >= 0 and statistics[FINITE].any()
    }
    return Statistics(histograms, Extras(np.array([seen.max for seen in histograms]), channels))


class _HostDtype:
    """The CPU's tables for one dtype."""

    def __init__(self, layers: int, dtype: torch.dtype) -> None:
        self.dtype, self.count, self.reader = dtype, CpuCount(dtype), TableReader(layers, dtype)
        self.addresses = np.zeros(layers, np.int64)  # of each layer's row; 0 for none
        self.tables: dict[Places, Tensor] = {}
        self._slabs: list[Tensor] = []
        self._used = 0  # rows of the last slab

    def reset_peaks(self) -> None:
        for slab in self._slabs:
            peaks = slab.numpy()[:, PEAK]
            peaks[peaks != 0] = 0  # Writing to a page makes it take memory, so unused rows stay.

    def new_table(self, places: Places) -> Tensor:
        # Tables are cut from slabs, since mapping memory costs as much as a count.
        if not self._slabs or self._used + len(places) > len(self._slabs[-1]):
            rows = max(len(places), min(len(self.addresses), _SLAB_ROWS))
            self._slabs.append(new_table(rows, self.dtype, _CPU))
            self._used = 0
        self._used += len(places)
        table = self._slabs[-1][self._used - len(places) : self._used]
        _set_addresses(self.addresses, places, table, table.data_ptr())
        self.tables[places] = table
        return table


class HostTables:
    """The tables in the CPU's memory."""

    def __init__(self, layers: int) -> None:
        self._layers = layers
        self._by_dtype: dict[torch.dtype, _HostDtype] = {}
        self._channels: dict[Places, np.ndarray] = {}
        self._has_counts = False

    def add(self, places: Places, x: Tensor, group: Tensor | None) -> None:
        if (own := self._by_dtype.get(x.dtype)) is None:
            own = self._by_dtype[x.dtype] = _HostDtype(self._layers, x.dtype)
        if (table := own.tables.get(places)) is None:
            table = own.new_table(places)
        self._has_counts = True
        own.count(x, group, table)

    def add_channels(self, places: Places, x: Tensor, group: Tensor | None) -> None:
        if places not in self._channels:
            self._channels[places] = np.zeros((len(places), STATISTICS, x.shape[-1]))
        self._has_counts = True
        add_channels_on_cpu(x, group, self._channels[places])

    def read_into(self, readings: MutableMapping[Hashable, Any]) -> None:
        """If anything has been counted, add a reading, and reset the max values and channels."""
        if not self._has_counts:
            return
        by_dtype: list[Histograms] = [t.reader.read(t.addresses) for t in self._by_dtype.values()]
        reading = _statistics(self._layers, by_dtype, self._channels)
        # No Ctrl-C can come between the parts of one assignment, so no channel is taken twice.
        readings[_CPU], self._channels, self._has_counts = reading, {}, False
        for tables in self._by_dtype.values():
            tables.reset_peaks()


class Download(NamedTuple):
    """A device's tables on their way to the host."""

    device: torch.device
    arrived: torch.Event
    memory: Tensor  # the tables, end to end
    offsets: dict[torch.dtype, np.ndarray]  # of each layer's row in bytes, plus 1; 0 for none
    channels: dict[Places, slice]  # where each table of channels lies in `memory`
    readers: dict[torch.dtype, TableReader]
    layers: int

    def has_arrived(self) -> bool:
        with torch.accelerator.device_index(self.device.index):
            return self.arrived.query()

    def wait(self) -> Statistics:
        with torch.accelerator.device_index(self.device.index):
            self.arrived.synchronize()
        by_dtype: list[Histograms] = [
            self.readers[dtype].read(np.where(offsets, offsets - 1 + self.memory.data_ptr(), 0))
            for dtype, offsets in self.offsets.items()
        ]
        values = self.memory.numpy().view(np.float64)
        channel_tables = {
            places: values[span].reshape(len(places), STATISTICS, -1)
            for places, span in self.channels.items()
        }
        return _statistics(self.layers, by_dtype, channel_tables)


class DeviceTables:
    """The tables on one accelerator. Nothing here makes the host wait.

    All work on them is queued on the stream that the model used last. When the model moves to
    another stream, that one first waits for the last, so no two streams touch a table at once.
    """

    def __init__(self, layers: int, device: torch.device) -> None:
        self._layers, self._device = layers, device
        self._tables: dict[tuple[Places, torch.dtype], Tensor] = {}
        self._flat: list[Tensor] = []
        self._offsets: dict[torch.dtype, np.ndarray] = {}
        self._channel_spans: dict[Places, slice] = {}
        self._readers = {dtype: TableReader(layers, dtype) for dtype in LAYOUTS}
        self._since_reading: list[Tensor] = []  # the views that each reading resets
        self._stream = torch.accelerator.current_stream(device.index)
        self._streams = {self._stream}
        self._side = torch.Stream(device)
        self._has_counts = self._is_in_a_graph = False

    def add(self, places: Places, x: Tensor, group: Tensor | None) -> None:
        # A subclass may have no memory of its own, and only torch's operations can read it.
        count = choose_count(self._device, x.dtype) if type(x) is Tensor else count_torch
        assert count is not None
        count(x, group, self._table_for(places, x.dtype, x.shape[-1]))

    def add_channels(self, places: Places, x: Tensor, group: Tensor | None) -> None:
        add_channels_on_device(x, group, self._table_for(places, _CHANNELS, x.shape[-1]))

    def _table_for(self, places: Places, dtype: torch.dtype, in_features: int) -> Tensor:
        """Return a table that is about to be added to, on the current stream."""
        stream = torch.accelerator.current_stream(self._device.index)
        if stream != self._stream or stream.stream_id:  # the default stream, 0, cannot be captured
            self._follow(stream)
        if (table := self._tables.get((places, dtype))) is None:
            table = self._new_table(places, dtype, in_features)
        self._has_counts = True
        return table

    def _is_capturing(self) -> bool:
        with torch.accelerator.device_index(self._device.index):
            return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _is_any_capturing(self) -> bool:
        """This thread's stream, or the one that the model used last."""
        is_own = self._is_capturing()
        with torch.accelerator.device_index(self._device.index), self._stream:
            return is_own or self._is_capturing()

    def _follow(self, stream: torch.Stream) -> None:
        if self._is_capturing():  # this stream only records, and must not wait for another
            self._is_in_a_graph = True
        elif stream != self._stream:
            stream.wait_stream(self._stream)
            if stream not in self._streams:  # so that no table's memory is reused too early
                for table in self._tables.values():
                    table.record_stream(stream)
                self._streams.add(stream)
            self._stream = stream

    def _new_table(self, places: Places, dtype: torch.dtype, in_features: int) -> Tensor:
        if self._is_capturing():  # each replay would zero the table again
            raise InputError("run the model once under the Calibrator before capturing a graph")
        if dtype == _CHANNELS:
            with torch.inference_mode(False):
                shape = len(places), STATISTICS, in_features
                table = torch.zeros(shape, dtype=dtype, device=self._device)
        else:
            table = new_table(len(places), dtype, self._device)
        for stream in self._streams:
            table.record_stream(stream)
        self._tables[places, dtype] = table
        return table

    def clear(self) -> None:
        """Zero the tables in place, since a captured graph may still count into them."""
        device = torch.accelerator.device_index(self._device.index)
        with device, self._apart_from_replays(), self._stream:
            for table in self._tables.values():
                table.zero_()

    def read_into(self, readings: MutableMapping[Hashable, Any]) -> None:
        """Queue one copy of all the tables to the host, and reset the max values and channels.

        The model's stream only copies them within the device, which takes microseconds. The slow
        way to the host is left to a stream on the side.
        """
        if not self._tables or not (self._has_counts or self._is_in_a_graph):
            return
        if getattr(_thread, "is_background", False):
            if self._is_in_a_graph:
                return
            if self._device.type == "cuda" and torch.version.hip is None:
                from sparsecal._calibration.count_cuda import ignore_captures

                ignore_captures()
        if self._is_any_capturing():  # the copy would become a part of the graph
            return
        if len(self._flat) != len(self._tables):
            self._lay_out()
        # `with stream` alone would leave this thread on device 0, and so open a context there.
        with torch.accelerator.device_index(self._device.index), self._apart_from_replays():
            with self._stream:
                joined = torch.cat(self._flat)
            self._side.wait_stream(self._stream)
            joined.record_stream(self._side)
            with self._side:
                memory = joined.to(_CPU, non_blocking=True)  # into pinned memory
            layout = self._offsets, self._channel_spans, self._readers, self._layers
            download = Download(self._device, self._side.record_event(), memory, *layout)
            with self._stream:
                try:
                    readings[self._device] = download
                finally:  # even after Ctrl-C, or the channels would be taken twice
                    torch._foreach_zero_(self._since_reading)
        self._has_counts = False

    @contextmanager
    def _apart_from_replays(self) -> Iterator[None]:
        """A captured graph counts on a stream that no hook gets to see, so wait for them all."""
        if self._is_in_a_graph:
            torch.accelerator.synchronize(self._device.index)
        yield
        if self._is_in_a_graph:
            torch.accelerator.synchronize(self._device.index)

    def _lay_out(self) -> None:
        """Work out where each table will lie once all are joined as int64."""
        dtypes = {dtype for _, dtype in self._tables} - {_CHANNELS}
        offsets = {dtype: np.zeros(self._layers, np.int64) for dtype in dtypes}
        channel_spans, start = {}, 0
        for (places, dtype), table in self._tables.items():
            if dtype == _CHANNELS:
                channel_spans[places] = slice(start, start + table.numel())
            else:
                _set_addresses(offsets[dtype], places, table, 1 + 8 * start)
            start += table.numel()
        self._offsets, self._channel_spans = offsets, channel_spans
        self._flat = [table.view(-1).view(torch.long) for table in self._tables.values()]
        self._since_reading = [
            table if dtype == _CHANNELS else table[:, PEAK]
            for (_, dtype), table in self._tables.items()
        ]
