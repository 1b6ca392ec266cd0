"""Tests every counting kernel, on every device that it runs on, against a sort."""

import math

import numpy as np
import pytest
import torch
from emulation import HAS_COMPILER, emulated
from hypothesis import given
from hypothesis import strategies as st
from support import by_sort, is_lower_edge

from sparsecal._calibration import count_cpu, count_cuda
from sparsecal._calibration.bins import LAYOUTS, TableReader, new_table
from sparsecal._calibration.count_device import choose_count, count_torch
from sparsecal._calibration.totals import subtract
from sparsecal._run.histogram import EMPTY, rank_of

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)


def emulated_count(dtype):
    """Return a counting function that runs count_cuda.cu on CPU threads, in three small blocks.

    Its range of bins in shared memory is narrow, so that many values fall outside that range.
    """
    launch = emulated(count_cuda.SOURCE, "count", **count_cuda.macros(dtype))
    layout = LAYOUTS[dtype]
    bin_of_one = int(torch.ones((), dtype=dtype).view(layout.integer)) >> layout.shift

    def function(x, group, table):
        x = x.contiguous()
        addresses = x.data_ptr(), 0 if group is None else group.data_ptr(), table.data_ptr()
        launch(3, 64, *addresses, *x.shape, len(table), bin_of_one - 400, 512)

    return function


# Each kernel has a factory that makes its counting function for a dtype, and a device.
KERNELS = {"numba-cpu": (count_cpu.CpuCount, "cpu"), "torch-cpu": (lambda _: count_torch, "cpu")}
if HAS_COMPILER:
    KERNELS["cuda-emulated"] = (emulated_count, "cpu")
if ACCELERATOR and ACCELERATOR.type != "mps":
    KERNELS[f"torch-{ACCELERATOR.type}"] = (lambda _: count_torch, ACCELERATOR.type)
if torch.cuda.is_available() and torch.version.hip is None:
    KERNELS["cuda-cuda"] = (lambda dtype: count_cuda.CudaCount(0, dtype), "cuda")

every_kernel = pytest.mark.parametrize("kernel", KERNELS)
every_dtype = pytest.mark.parametrize("dtype", LAYOUTS, ids=str)


def read_table(table, dtype):
    """Return the histogram of each row of a table."""
    table = table.cpu()
    return TableReader(len(table), dtype).read(np.array([row.data_ptr() for row in table]))


def count(kernel, *tensors, group=None, groups=1):
    """Count the tensors into one table. Return its histogram, or a list for several `groups`."""
    make, device = KERNELS[kernel]
    dtype = tensors[0].dtype
    function, table = make(dtype), new_table(groups, dtype, torch.device(device))
    for x in tensors:
        function(x.to(device), None if group is None else group.to(device), table)
    histograms = read_table(table, dtype)
    return histograms if groups > 1 else histograms[0]


def as_lists(histogram):
    """Return a histogram's contents in a form that `==` can compare."""
    return histogram.keys.tolist(), histogram.counts.tolist(), histogram.max, histogram.nonfinite


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def assert_matches_sort(histogram, x, sparsities=(0, 0.1, 0.5, 0.9, 0.999)):
    """Assert that a histogram of x has the counts, the max and the thresholds that a sort gives."""
    finite = x[x.isfinite()]
    assert (histogram.count, histogram.nonfinite) == (len(finite), x.numel() - len(finite))
    if len(finite):
        assert histogram.max == finite.abs().max().item()
        for sparsity in sparsities:
            threshold, exact = histogram.threshold(sparsity), by_sort(x, sparsity)
            assert is_lower_edge(threshold, exact) if x.itemsize == 4 else threshold == exact


@every_kernel
@every_dtype
@given(
    values=st.lists(st.floats(width=32), min_size=1, max_size=60),
    sparsity=st.decimals("0", "0.99", places=2).map(float),
)
def test_any_floats_match_a_sort(kernel, dtype, values, sparsity):
    x = torch.tensor([values]).to(dtype)
    assert_matches_sort(count(kernel, x), x, [sparsity])


@every_kernel
@every_dtype
def test_special_values(kernel, dtype):
    info = torch.finfo(dtype)
    specials = [math.nan, -math.nan, math.inf, -math.inf, -0.0, 0.0, info.max, info.tiny / 4, -1.0]
    x = torch.tensor([specials], dtype=dtype)
    assert_matches_sort(count(kernel, x), x)


@every_kernel
@every_dtype
def test_rows_go_to_their_group_or_nowhere(kernel, dtype):
    x = (torch.randn(40, 33) * torch.logspace(-2, 2, 40)[:, None]).to(dtype)
    group = torch.randint(-1, 3, (40,))
    for index, histogram in enumerate(count(kernel, x, group=group, groups=4)):
        assert_matches_sort(histogram, x[group == index])


@every_kernel
def test_strided_input(kernel):
    x = torch.randn(30, 50).T[::2]
    assert_matches_sort(count(kernel, x), x)


@pytest.mark.parametrize("padding", [False, True])
@every_dtype
def test_threads_split_the_rows(dtype, padding, three_threads):
    x = torch.randn(701, 513).to(dtype)
    x[-1, :2] = torch.tensor([math.inf, 99])
    group = -(torch.arange(701) % 3 == 2).long() if padding else None
    histogram = count("numba-cpu", x, group=group)
    assert_matches_sort(histogram, x if group is None else x[group == 0], [0.5])


@every_kernel
@every_dtype
@pytest.mark.parametrize("offset", [0, 1, 3])
def test_every_bit_pattern_at_any_alignment_with_padding(kernel, dtype, offset):
    integer = torch.iinfo(LAYOUTS[dtype].integer)
    bits = torch.linspace(integer.min, integer.max, 65536 + 64 + offset, dtype=torch.float64)
    flat = bits.to(LAYOUTS[dtype].integer).view(dtype).to(KERNELS[kernel][1])
    x, group = flat[offset:].view(64, 1025), -(torch.arange(64) % 5 == 4).long()
    histogram, kept = count(kernel, x, group=group), x.cpu()[group == 0]
    assert_matches_sort(histogram, kept)
    exact = kept[kept.isfinite()].abs().float().view(torch.int32)
    keys, counts = (exact >> 15 << 15 if dtype == torch.float32 else exact).unique(
        return_counts=True
    )
    assert as_lists(histogram)[:2] == (keys.tolist(), counts.tolist())


@every_dtype
@given(changes=st.lists(st.integers(0, 7), min_size=6, max_size=14))
def test_reusing_the_last_counts_never_changes_a_result(dtype, changes):
    """One buffer goes to several tables, and between them anything about it may change."""
    function, x, group = count_cpu.CpuCount(dtype), torch.randn(96, 1000).to(dtype), None
    tables = [new_table(1, dtype, x.device) for _ in range(2)]
    before = torch.get_num_threads()
    try:
        for step, change in enumerate([0, 0, *changes]):
            if change == 1:
                x.view(-1)[torch.randint(x.numel(), ())] = step + 9.0
            elif change == 2:
                group = -torch.randint(2, (len(x),))
            elif change == 3:
                group = None
            elif change == 4:
                x, group = x.view(-1, 1500 - x.shape[1]), None
            elif change == 5:
                torch.set_num_threads(1 + step % 3)
            elif change == 6:
                function(torch.rand(96, 1000).to(dtype), None, new_table(1, dtype, x.device))
            function(x, group, tables[step % 2])
            (histogram,) = read_table(tables[step % 2], dtype)
            assert as_lists(histogram) == as_lists(count("torch-cpu", x, group=group))
            tables[step % 2].zero_()
    finally:
        torch.set_num_threads(before)


def test_a_shared_input_is_counted_once():
    function, x = count_cpu.CpuCount(torch.float32), torch.ones(64, 1000)
    q, k, v = (new_table(1, x.dtype, x.device) for _ in range(3))
    function(x, None, q)
    function(x, None, k)
    function._scratch[0, 0] = 7  # Counting the input again would wipe out this mark.
    function(x, None, v)
    assert read_table(v, x.dtype)[0].counts.tolist() == [7, x.numel()]


@given(sizes=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), min_size=1, max_size=4))
def test_subtracting_a_histogram_undoes_adding_it(sizes):
    def random_histogram(size):
        return count("numba-cpu", torch.randn(1, size).log().bfloat16()) if size else EMPTY

    for left, right in (map(random_histogram, pair) for pair in sizes):
        assert as_lists(subtract(left + right, left).with_max(right.max)) == as_lists(right)


@pytest.mark.skipif("cuda-cuda" not in KERNELS, reason="needs an NVIDIA GPU")
@every_dtype
def test_the_kernel_passes_its_own_check_on_a_gpu(dtype):
    assert isinstance(choose_count(torch.device("cuda", 0), dtype), count_cuda.CudaCount)


@every_kernel
def test_more_than_2_to_the_24_values_in_one_call_and_one_bin(kernel):
    x = torch.ones(4097, 4099)
    x[0, :5] = 3
    histogram = count(kernel, x)
    assert histogram.counts.tolist() == [x.numel() - 5, 5]
    assert (histogram.threshold(0.5), histogram.max) == (1, 3)


@every_kernel
def test_order_and_merging_change_nothing(kernel):
    parts = [torch.zeros(4, 50), torch.randn(4, 50) * 1e-8, torch.randn(9, 50) * 1e4]
    merged = sum((count(kernel, part) for part in parts), EMPTY)
    for histogram in (count(kernel, *parts), count(kernel, *reversed(parts))):
        assert (histogram.keys.tolist(), histogram.counts.tolist()) == (
            merged.keys.tolist(),
            merged.counts.tolist(),
        )
    assert_matches_sort(merged, torch.cat(parts))


@pytest.mark.parametrize("groups", [1, 2])
def test_the_torch_path_never_reads_a_value(groups):
    """A meta tensor has no values, so anything that would wait for a device raises."""
    table = new_table(groups, torch.float32, torch.device("meta"))
    x, group = torch.empty(5, 7, device="meta"), torch.empty(5, dtype=torch.long, device="meta")
    count_torch(x, group, table)
    assert table.is_meta


@pytest.mark.parametrize(
    ("sparsity", "size", "kept"), [(0.9, 100, 10), (0.7, 10, 3), (0.999, 10, 1), (0.5, 7, 3)]
)
def test_sparsity_is_the_decimal_that_was_typed(sparsity, size, kept):
    assert rank_of(sparsity, size) == kept
