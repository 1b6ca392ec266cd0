"""Times several ways to find the median magnitude of one 2048 x 1536 fp32 tensor."""

import itertools
import statistics

import numpy as np
import torch
from common import interleave

from sparsecal._calibration.bins import TableReader, new_table
from sparsecal._calibration.count_cpu import CpuCount

x = torch.randn(2048, 1536)
half = x.numel() // 2
table, count_cpu = new_table(1, x.dtype, x.device), CpuCount(x.dtype)
reader = TableReader(1, x.dtype)
# Two copies alternate, since the kernel does not count again an input that it has just seen.
inputs = itertools.cycle([x, x.clone()])


def by_histogram():
    count_cpu(next(inputs), None, table)
    return reader.read(np.array([table.data_ptr()]))[0].threshold(0.5)


def by_histogram_on_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    by_histogram()
    torch.set_num_threads(threads)


contenders = {
    "sparsecal": by_histogram,
    "sparsecal, one thread": by_histogram_on_one_thread,
    "np.partition": lambda: np.partition(np.abs(x.numpy()).ravel(), half)[half],
    "kthvalue": lambda: x.abs().flatten().kthvalue(half),
    "abs().topk()": lambda: x.abs().flatten().topk(half),
}
interleave(contenders, 2)
medians = {name: statistics.median(times) for name, times in interleave(contenders, 21).items()}
for name, median in medians.items():
    print(f"{name:24}{median / x.numel() * 1e9:8.2f} ns{median / medians['sparsecal']:8.1f}x")
