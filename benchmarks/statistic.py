"""The median magnitude of one 2048 x 1536 fp32 tensor, by each method."""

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
inputs = itertools.cycle([x, x.clone()])  # a repeated input would be compared, not counted


def ours():
    count_cpu(next(inputs), None, table)
    return reader.read(np.array([table.data_ptr()]))[0].threshold(0.5)


def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    ours()
    torch.set_num_threads(threads)


contenders = {
    "sparsecal": ours,
    "sparsecal, one thread": one_thread,
    "np.partition": lambda: np.partition(np.abs(x.numpy()).ravel(), half)[half],
    "kthvalue": lambda: x.abs().flatten().kthvalue(half),
    "abs().topk()": lambda: x.abs().flatten().topk(half),
}
interleave(contenders, 2)
medians = {name: statistics.median(times) for name, times in interleave(contenders, 21).items()}
for name, median in medians.items():
    print(f"{name:24}{median / x.numel() * 1e9:8.2f} ns{median / medians['sparsecal']:8.1f}x")
