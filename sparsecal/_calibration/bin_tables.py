"""The bin tables that hooks count into, and how they are read.

`HostTables` holds the tables in the CPU's memory, and a `DeviceTables` holds those of one
accelerator. Both have the same three methods:

    add           Count an input into the hook point's table of bins, which bins.py describes.
    add_channels  Add an input to the hook point's table of channel statistics.
    read_into     Take a reading of all tables.

A table is made at its first use, for one hook point and one dtype. A reading leaves the bins as
they are, and resets the max values and the channel statistics. The observer's lock guards every
call of these methods. In this file, a stream is a device's queue of work, such as a CUDA stream.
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

# The index of each of a hook point's layers in the observer's list, or -1 for a skipped layer. It
# is also the key of the hook point's table, which has a row for each of these layers.
LayerIndices = tuple[int, ...]
_CPU = torch.device("cpu")
# Mapping memory costs as much as counting an input, so the CPU maps up to this many rows at once.
_SLAB_ROWS = 64
# No input is counted in this dtype, so it also serves to tell a table of channels from one of bins.
_CHANNELS_DTYPE = torch.float64
_thread = threading.local()


@contextmanager
def in_background() -> Iterator[None]:
    """Mark this thread as one that cannot know whether the user's thread is capturing a CUDA graph.

    Waiting for a whole device would spoil such a capture. So inside this block, the tables that a
    graph counts into are not read, and are left for the user's thread.
    """
    _thread.is_background = True
    try:
        yield
    finally:
        _thread.is_background = False


def _set_addresses(addresses: np.ndarray, layers: LayerIndices, table: Tensor, start: int) -> None:
    """Store the address of each layer's row, for an int64 table that begins at address `start`."""
    for row, layer in enumerate(layers):
        if layer >= 0:
            addresses[layer] = start + 8 * table.shape[1] * row


def _to_statistics(
    num_layers: int, by_dtype: list[Histograms], channel_tables: Mapping[LayerIndices, np.ndarray]
) -> Statistics:
    """Combine what was read from one device's tables.

    Args:
        num_layers: The number of layers that the observer has.
        by_dtype: The histograms of each dtype that was counted.
        channel_tables: Each hook point's table of channels, [its layers, STATISTICS, in_features].
    """
    histograms = reduce(add_histograms, by_dtype) if by_dtype else [EMPTY] * num_layers
    channels = {
        layer: ChannelStats(statistics.copy())
        for layers, table in channel_tables.items()
        for layer, statistics in zip(layers, table, strict=True)
        if layer >= 0 and statistics[FINITE].any()
    }
    maxima = np.array([histogram.max for histogram in histograms])
    return Statistics(histograms, Extras(maxima, channels))


class _DtypeTables:
    """The CPU's tables of bins for one dtype, with their kernel and their reader.

    Attributes:
        addresses: [layers]. The address of each layer's row, or 0 if the layer has none yet.
        tables: Each hook point's table, which is a view of some rows of a larger slab.
    """

    def __init__(self, num_layers: int, dtype: torch.dtype) -> None:
        self.dtype, self.count, self.reader = dtype, CpuCount(dtype), TableReader(num_layers, dtype)
        self.addresses = np.zeros(num_layers, np.int64)
        self.tables: dict[LayerIndices, Tensor] = {}
        self._slabs: list[Tensor] = []
        self._used_rows = 0  # This counts the rows of the last slab only.

    def new_table(self, layers: LayerIndices) -> Tensor:
        """Cut a hook point's table from the last slab, or from a new one if it does not fit."""
        if not self._slabs or self._used_rows + len(layers) > len(self._slabs[-1]):
            rows = max(len(layers), min(len(self.addresses), _SLAB_ROWS))
            self._slabs.append(new_table(rows, self.dtype, _CPU))
            self._used_rows = 0
        self._used_rows += len(layers)
        table = self._slabs[-1][self._used_rows - len(layers) : self._used_rows]
        _set_addresses(self.addresses, layers, table, table.data_ptr())
        self.tables[layers] = table
        return table

    def reset_peaks(self) -> None:
        for slab in self._slabs:
            peaks = slab.numpy()[:, PEAK]
            # Writing to a page makes it take memory, so the unused rows are left alone.
            peaks[peaks != 0] = 0


class HostTables:
    """The tables in the CPU's memory."""

    def __init__(self, num_layers: int) -> None:
        self._num_layers = num_layers
        self._by_dtype: dict[torch.dtype, _DtypeTables] = {}
        self._channels: dict[LayerIndices, np.ndarray] = {}
        self._has_new_counts = False

    def add(self, layers: LayerIndices, x: Tensor, group: Tensor | None) -> None:
        """Count the magnitudes of x. `HistogramObserver.update` describes x and `group`."""
        if (of_dtype := self._by_dtype.get(x.dtype)) is None:
            of_dtype = self._by_dtype[x.dtype] = _DtypeTables(self._num_layers, x.dtype)
        if (table := of_dtype.tables.get(layers)) is None:
            table = of_dtype.new_table(layers)
        self._has_new_counts = True
        of_dtype.count(x, group, table)

    def add_channels(self, layers: LayerIndices, x: Tensor, group: Tensor | None) -> None:
        """Add x to the statistics of each input channel."""
        if layers not in self._channels:
            self._channels[layers] = np.zeros((len(layers), STATISTICS, x.shape[-1]))
        self._has_new_counts = True
        add_channels_on_cpu(x, group, self._channels[layers])

    def read_into(self, by_device: MutableMapping[Hashable, Any]) -> None:
        """Store the tables' `Statistics` in `by_device`, if anything new has been counted."""
        if not self._has_new_counts:
            return
        by_dtype: list[Histograms] = [t.reader.read(t.addresses) for t in self._by_dtype.values()]
        statistics = _to_statistics(self._num_layers, by_dtype, self._channels)
        # Ctrl-C cannot come between the parts of one assignment, so no channel is read twice.
        by_device[_CPU], self._channels, self._has_new_counts = statistics, {}, False
        for of_dtype in self._by_dtype.values():
            of_dtype.reset_peaks()


class Download(NamedTuple):
    """An asynchronous copy of an accelerator's tables to the host.

    Attributes:
        device: The accelerator.
        arrived: An event that completes when the copy has.
        memory: The host's copy of all the tables, end to end, as int64.
        offsets: For each dtype, [layers]: the offset of each layer's row in `memory`, in bytes.
            One is added to each offset, so that 0 can mean that a layer has no row.
        channel_spans: Where each hook point's table of channels lies in `memory`.
        readers: The reader of each dtype.
        num_layers: The number of layers that the observer has.
    """

    device: torch.device
    arrived: torch.Event
    memory: Tensor
    offsets: dict[torch.dtype, np.ndarray]
    channel_spans: dict[LayerIndices, slice]
    readers: dict[torch.dtype, TableReader]
    num_layers: int

    def has_arrived(self) -> bool:
        with torch.accelerator.device_index(self.device.index):
            return self.arrived.query()

    def wait(self) -> Statistics:
        """Wait until the copy has arrived, and return its statistics."""
        with torch.accelerator.device_index(self.device.index):
            self.arrived.synchronize()
        by_dtype: list[Histograms] = [
            self.readers[dtype].read(np.where(offsets, offsets - 1 + self.memory.data_ptr(), 0))
            for dtype, offsets in self.offsets.items()
        ]
        values = self.memory.numpy().view(np.float64)
        channel_tables = {
            layers: values[span].reshape(len(layers), STATISTICS, -1)
            for layers, span in self.channel_spans.items()
        }
        return _to_statistics(self.num_layers, by_dtype, channel_tables)


class DeviceTables:
    """The tables on one accelerator.

    All work on the tables is queued on the stream that the model used last. When the model moves to
    another stream, the new stream first waits for the old one, so no two streams touch a table at
    once. The host waits for the device only if a captured CUDA graph counts into the tables.
    """

    def __init__(self, num_layers: int, device: torch.device) -> None:
        self._num_layers, self._device = num_layers, device
        self._tables: dict[tuple[LayerIndices, torch.dtype], Tensor] = {}
        self._readers = {dtype: TableReader(num_layers, dtype) for dtype in LAYOUTS}
        # `_plan_download` fills in these four.
        self._flat_tables: list[Tensor] = []
        self._offsets: dict[torch.dtype, np.ndarray] = {}
        self._channel_spans: dict[LayerIndices, slice] = {}
        self._reset_by_reading: list[Tensor] = []
        self._stream = torch.accelerator.current_stream(device.index)
        self._known_streams = {self._stream}
        self._copy_stream = torch.Stream(device)
        self._has_new_counts = self._is_in_a_graph = False

    def add(self, layers: LayerIndices, x: Tensor, group: Tensor | None) -> None:
        """Count the magnitudes of x. `HistogramObserver.update` describes x and `group`."""
        # A tensor subclass may have no memory of its own, so only torch's operations can read it.
        count = choose_count(self._device, x.dtype) if type(x) is Tensor else count_torch
        assert count is not None
        count(x, group, self._table_for(layers, x.dtype, x))

    def add_channels(self, layers: LayerIndices, x: Tensor, group: Tensor | None) -> None:
        """Add x to the statistics of each input channel."""
        add_channels_on_device(x, group, self._table_for(layers, _CHANNELS_DTYPE, x))

    def _table_for(self, layers: LayerIndices, dtype: torch.dtype, x: Tensor) -> Tensor:
        """Return the table that x is about to be added to, ready for the current stream."""
        stream = torch.accelerator.current_stream(self._device.index)
        # The default stream, whose id is 0, cannot be captured. Any other stream may be.
        if stream != self._stream or stream.stream_id != 0:
            self._move_to(stream)
        if (table := self._tables.get((layers, dtype))) is None:
            table = self._new_table(layers, dtype, x.shape[-1])
        self._has_new_counts = True
        return table

    def _is_capturing(self) -> bool:
        """Return whether this thread's current stream is capturing a CUDA graph."""
        with torch.accelerator.device_index(self._device.index):
            return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _is_any_capturing(self) -> bool:
        """Return whether the current stream, or the one that the model used last, is capturing."""
        is_current_capturing = self._is_capturing()
        with torch.accelerator.device_index(self._device.index), self._stream:
            return is_current_capturing or self._is_capturing()

    def _move_to(self, stream: torch.Stream) -> None:
        """Queue all further work on this stream, unless the stream is capturing a graph."""
        if self._is_capturing():
            # A capturing stream only records work, and must not wait for another stream.
            self._is_in_a_graph = True
        elif stream != self._stream:
            stream.wait_stream(self._stream)
            if stream not in self._known_streams:
                # The allocator must know of each stream, or it may reuse a table's memory too soon.
                for table in self._tables.values():
                    table.record_stream(stream)
                self._known_streams.add(stream)
            self._stream = stream

    def _new_table(self, layers: LayerIndices, dtype: torch.dtype, in_features: int) -> Tensor:
        # Each replay of the graph would zero a table that was made during the capture.
        if self._is_capturing():
            raise InputError("run the model once under the Calibrator before capturing a graph")
        if dtype == _CHANNELS_DTYPE:
            with torch.inference_mode(False):
                shape = len(layers), STATISTICS, in_features
                table = torch.zeros(shape, dtype=dtype, device=self._device)
        else:
            table = new_table(len(layers), dtype, self._device)
        for stream in self._known_streams:
            table.record_stream(stream)
        self._tables[layers, dtype] = table
        return table

    def clear(self) -> None:
        """Zero the tables in place, since a captured graph may still count into them."""
        on_device = torch.accelerator.device_index(self._device.index)
        with on_device, self._between_replays(), self._stream:
            for table in self._tables.values():
                table.zero_()

    def read_into(self, by_device: MutableMapping[Hashable, Any]) -> None:
        """Start a `Download` of all tables and store it in `by_device`, if there are new counts.

        The model's stream only copies the tables within the device, which takes microseconds. The
        slow copy to the host runs on a stream of its own.
        """
        # The replay of a graph calls no hook, so it may have added counts unnoticed.
        if not self._tables or not (self._has_new_counts or self._is_in_a_graph):
            return
        if getattr(_thread, "is_background", False):
            if self._is_in_a_graph:
                return
            if self._device.type == "cuda" and torch.version.hip is None:
                from sparsecal._calibration.count_cuda import ignore_captures

                ignore_captures()
        # During a capture, the copy would become a part of the graph.
        if self._is_any_capturing():
            return
        if len(self._flat_tables) != len(self._tables):
            self._plan_download()
        # `with stream` alone would leave this thread on device 0, and so open a context there.
        with torch.accelerator.device_index(self._device.index), self._between_replays():
            with self._stream:
                joined = torch.cat(self._flat_tables)
            self._copy_stream.wait_stream(self._stream)
            joined.record_stream(self._copy_stream)
            with self._copy_stream:
                memory = joined.to(_CPU, non_blocking=True)  # torch pins this memory.
            layout = self._offsets, self._channel_spans, self._readers, self._num_layers
            download = Download(self._device, self._copy_stream.record_event(), memory, *layout)
            with self._stream:
                # The reset must follow even after Ctrl-C, or the channels would be read twice.
                try:
                    by_device[self._device] = download
                finally:
                    torch._foreach_zero_(self._reset_by_reading)
        self._has_new_counts = False

    @contextmanager
    def _between_replays(self) -> Iterator[None]:
        """Keep the work in this block from overlapping with any replay of a captured graph.

        A replay counts on a stream that no hook gets to see, so this waits for the whole device.
        """
        if self._is_in_a_graph:
            torch.accelerator.synchronize(self._device.index)
        yield
        if self._is_in_a_graph:
            torch.accelerator.synchronize(self._device.index)

    def _plan_download(self) -> None:
        """Compute where each table will lie in a `Download`, and which parts a reading resets."""
        dtypes = {dtype for _, dtype in self._tables} - {_CHANNELS_DTYPE}
        offsets = {dtype: np.zeros(self._num_layers, np.int64) for dtype in dtypes}
        channel_spans, reset, start = {}, [], 0
        for (layers, dtype), table in self._tables.items():
            if dtype == _CHANNELS_DTYPE:
                channel_spans[layers] = slice(start, start + table.numel())
            else:
                _set_addresses(offsets[dtype], layers, table, 1 + 8 * start)
            reset.append(table if dtype == _CHANNELS_DTYPE else table[:, PEAK])
            start += table.numel()
        self._offsets, self._channel_spans, self._reset_by_reading = offsets, channel_spans, reset
        self._flat_tables = [table.view(-1).view(torch.long) for table in self._tables.values()]
