"""Makes thresholds equal to those of a sort, with one more sweep over the batches."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sparsecal._calibration.count_device import countable
from sparsecal._calibration.job import CalibrationJob
from sparsecal._errors import InputError
from sparsecal._model.batches import forward
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.tokens import RowInfo, row_groups
from sparsecal._run.histogram import EMPTY, FP32_SHIFT, Histogram
from sparsecal._run.run import Run
from sparsecal._tuning.recount import behind_masks, default_masks
from sparsecal._utils import name_some


class _BinReader(LayerHook):
    """Collects the very values that fall in one bin of each layer."""

    def __init__(self, bins: list[int]) -> None:
        self.bins = torch.tensor(bins)
        self.values = [EMPTY] * len(bins)

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        bits, group = countable(x).float().view(torch.int32) & 0x7FFFFFFF, row_groups(rows)
        if group is None:
            group = bits.new_zeros(len(bits))
        wanted = self.bins.to(bits)[group].masked_fill(group < 0, -1)
        row, column = (bits >> FP32_SHIFT == wanted[:, None]).nonzero(as_tuple=True)
        found, owner = bits[row, column].cpu().numpy(), group[row].cpu().numpy()
        for index in np.unique(owner):
            keys, counts = np.unique(found[owner == index], return_counts=True)
            self.values[index] += Histogram(keys.view(np.uint32), counts)
        return x


def make_exact(job: CalibrationJob, run: Run, masks: Run | None) -> Run:
    """Repeat the pass that gave the run, to resolve the one bin that holds each threshold."""
    assert run.settings.sparsity is not None
    thresholds = run.thresholds
    bins = {name: Histogram.bin_of(threshold) for name, threshold in thresholds.items()}
    readers = {
        hook_point: _BinReader([bins.get(layer.name, -1) for layer in hook_point.layers])
        for hook_point in job.hook_points
        if any(layer.name in bins for layer in hook_point.layers)
    }
    with (
        job.hooked(readers)
        if masks is None
        else behind_masks(job, default_masks(job, masks), readers)
    ):
        for _, batch in job.numbered("making exact"):
            forward(job.model, batch)
    own = {
        layer.name: values
        for hook_point, reader in readers.items()
        for layer, values in zip(hook_point.layers, reader.values, strict=True)
    }
    shares, records, changed = job.gather(own), [], []
    for record in run.records:
        if (name := record.layer.name) in bins:
            values = sum((share[name] for share in shares), EMPTY)
            if values.count == record.seen.count_in(bins[name]):
                record = replace(record, seen=record.seen.with_bin_replaced(bins[name], values))
            elif values.count or masks is None:
                changed.append(name)
        records.append(record)
    if changed:
        raise InputError(
            f"exact needs the same inputs on every pass, but those of {name_some(changed)} "
            "changed: turn off shuffling, augmentation and any randomness in the model"
        )
    return run.with_records(records)
