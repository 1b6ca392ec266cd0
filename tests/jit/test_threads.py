"""Tests `parallel_for` and the thread pool, also after a fork and from several threads."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from sparsecal._jit.compiling import helper, kernel
from sparsecal._jit.pool import new_pool, parallel_region, run_on_pool
from sparsecal._jit.threads import parallel_for


@helper
def mark_span(begin, end, visits, starts, step):
    """Add `step` to a span of `visits`, and note where the span starts. A negative step fails."""
    if step < 0:
        raise ValueError
    visits[begin:end] += step
    starts[begin:end] = begin


@kernel
def mark_all(visits, starts, step):
    parallel_for(mark_span, len(visits), (visits, starts, step))


def mark(count, step):
    """Run `mark_span` over `range(count)`, and return the two arrays that it filled."""
    visits, starts = np.zeros(count, np.int64), np.zeros(count, np.int64)
    mark_all(visits, starts, step)
    return visits, starts


def spans(count=100):
    """Check that `parallel_for` visits each index once, and return its number of spans."""
    visits, starts = mark(count, 1)
    assert (visits == 1).all()
    return len(set(starts))


@pytest.fixture
def threads():
    """Yield `torch.set_num_threads`, and restore the number of threads afterwards."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_parallel_for_follows_torch_and_visits_each_index_once(threads, number):
    threads(number)
    assert [spans(count) for count in (0, 1, 2, 101)] == [0, 1, min(2, number), number]
    assert torch.get_num_threads() == number


@helper
def run_many_tasks(_, __, pool, visits, starts, step):
    """Give the pool many short tasks, of every length from 0 to `len(visits)`."""
    for task in range(3000):
        run_on_pool(pool, mark_span, task % (len(visits) + 1), (visits, starts, step))


@kernel
def mark_on_pool(threads, visits, starts, step):
    pool = new_pool(threads)
    parallel_region(pool, run_many_tasks, 1, (pool, visits, starts, step))


@pytest.mark.parametrize(("started", "pool_size"), [(1, 1), (2, 2), (5, 5), (1, 4), (2, 4)])
def test_a_pool_runs_each_chunk_once_however_many_threads_start(threads, started, pool_size):
    threads(started)
    mark_on_pool(pool_size, visits := np.zeros(9, np.int64), np.zeros(9, np.int64), 1)
    assert visits.tolist() == [300 * (9 - index) for index in range(9)]
    with pytest.raises(RuntimeError, match="task failed"):
        mark_on_pool(pool_size, visits, visits, -1)


def test_a_failed_task_raises(threads):
    threads(2)
    with pytest.raises(RuntimeError, match="task failed"):
        mark(10, -1)
    assert spans() == 2


def test_two_python_threads_at_once(threads):
    threads(2)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(spans, [1000] * 200)) == {2}


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_keeps_to_one_thread(threads):
    threads(2)
    assert spans() == 2
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(spans).get(timeout=60) == 1
    assert spans() == 2


def test_data_loader_workers(threads):
    threads(2)
    assert spans() == 2
    loader = torch.utils.data.DataLoader(
        [100, 100], batch_size=None, collate_fn=spans, num_workers=1, timeout=60
    )
    assert list(loader) == [1, 1]


def test_another_process_loads_the_kernel_from_disk():
    spans()
    script = (
        "import torch, test_threads as t; torch.set_num_threads(2);"
        "print(t.spans(), len(t.mark_all.stats.cache_hits))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent)
    assert printed.split() == [b"2", b"1"]
