"""The programs that test_exit.py runs, as `python child.py FUNCTION FOLDER`."""

import multiprocessing
import os
import sys
import time

import torch
from support import mlp

from sparsecal import Calibrator, calibrate
from sparsecal._calibration import stream

BATCHES = list(torch.randn(30, 2000, 16, generator=torch.Generator().manual_seed(0)))


def start(folder, batches=3):
    """Run a new model on the first batches, under a Calibrator that is neither kept nor closed."""
    model = mlp()
    Calibrator(model, output=folder)
    for x in BATCHES[:batches]:
        model(x)
    return model


def normal(folder):
    start(folder)


def exception(folder):
    start(folder)
    raise RuntimeError("the loop failed")


def idle(folder):
    """Wait to be stopped by the test, with the Calibrator still open."""
    start(folder)
    print("ready", flush=True)
    time.sleep(60)


def fork(folder):
    """Fork a child that calls the model and exits, which must not affect the parent's run."""
    torch.set_num_threads(2)
    model = start(folder, 2)
    if (child := os.fork()) == 0:
        torch.set_num_threads(1)
        model(BATCHES[9])
        time.sleep(0.2)
        sys.exit(0)  # This runs the exit handlers that the child has inherited.
    assert os.waitpid(child, 0)[1] == 0
    model(BATCHES[2])


def workers(folder):
    """Call the model in a DataLoader's workers too, where those calls must not be counted."""
    torch.set_num_threads(2)
    model = start(folder, 1)

    def collate(rows):
        assert calibrate(mlp(), rows).thresholds()
        model(rows[0])
        return rows[0]

    for x in torch.utils.data.DataLoader(BATCHES[1:3], num_workers=2, collate_fn=collate):
        model(x)


def subprocess(folder):
    """Calibrate in a child of multiprocessing, which runs no atexit handlers."""
    process = multiprocessing.get_context("fork").Process(target=start, args=(folder,))
    process.start()
    process.join()


def many_kills(folder):
    """Fork calibrations that write all the time, and kill each one at a random moment."""
    import random
    import signal

    calibrate(mlp(), BATCHES[:2])  # This compiles the kernels once, before forking.
    stream.UPDATE_SECONDS = stream.STATE_SECONDS = 0.001
    generator = random.Random(0)

    def slow_batches():
        for x in BATCHES:
            yield x
            time.sleep(0.01)

    for attempt in range(12):
        if (child := os.fork()) == 0:
            calibrate(mlp(), slow_batches(), output=f"{folder}/{attempt}")
            os._exit(0)
        time.sleep(generator.uniform(0.03, 0.3))
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
