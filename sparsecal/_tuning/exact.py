"""Makes thresholds equal to those of a sort, with one more sweep over the batches.

A histogram tells only which bin holds a threshold. The extra sweep collects the exact values that
fall in that bin, and those then replace the bin in the histogram.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sparsecal._calibration.count_device import countable
from sparsecal._calibration.job import CalibrationJob
from sparsecal._errors import InputError
from sparsecal._model.batches import forward
from sparsecal._model.layer_hook import LayerHook
from sparsecal._model.tokens import RowInfo, layer_of_rows
from sparsecal._run.histogram import EMPTY, FP32_SHIFT, Histogram
from sparsecal._run.run import Run
from sparsecal._tuning.recount import default_masks, with_masks
from sparsecal._utils import name_some


class _BinCollector(LayerHook):
    """Collects the exact magnitudes that fall in one fp32 bin of each of a hook point's layers.

    Attributes:
        bins: [layers]. The bin of each layer, or -1 to collect nothing.
        values: For each layer, a histogram with a key for each distinct magnitude.
    """

    def __init__(self, bins: list[int]) -> None:
        self.bins = torch.tensor(bins)
        self.values = [EMPTY] * len(bins)

    def before(self, x: Tensor, rows: RowInfo) -> Tensor:
        bits, group = countable(x).float().view(torch.int32) & 0x7FFFFFFF, layer_of_rows(rows)
        if group is None:
            group = bits.new_zeros(len(bits))
        wanted_bins = self.bins.to(bits)[group].masked_fill(group < 0, -1)
        row, column = (bits >> FP32_SHIFT == wanted_bins[:, None]).nonzero(as_tuple=True)
        magnitudes, layers = bits[row, column].cpu().numpy(), group[row].cpu().numpy()
        for layer in np.unique(layers):
            keys, counts = np.unique(magnitudes[layers == layer], return_counts=True)
            self.values[layer] += Histogram(keys.view(np.uint32), counts)
        return x


def make_exact(job: CalibrationJob, run: Run, masked_by: Run | None) -> Run:
    """Repeat the sweep that gave the run, and return the run with exact thresholds.

    `masked_by` is the run whose masks were on during that sweep, or None if the model was dense.
    """
    bins = {name: Histogram.bin_of(threshold) for name, threshold in run.thresholds.items()}
    collectors = {
        point: _BinCollector([bins.get(layer.name, -1) for layer in point.layers])
        for point in job.hook_points
        if any(layer.name in bins for layer in point.layers)
    }
    masks = None if masked_by is None else default_masks(job, masked_by)
    with job.hooked(collectors) if masks is None else with_masks(job, masks, collectors):
        for _, batch in job.numbered("making exact"):
            forward(job.model, batch)
    collected = {
        layer.name: values
        for point, collector in collectors.items()
        for layer, values in zip(point.layers, collector.values, strict=True)
    }
    by_rank, records, changed = job.gather(collected), [], []
    for record in run.records:
        if (name := record.layer.name) in bins:
            values = sum((of_rank[name] for of_rank in by_rank), EMPTY)
            if values.count == record.seen.count_in(bins[name]):
                record = replace(record, seen=record.seen.with_bin_replaced(bins[name], values))
            # An expert that gets no token with the masks on has kept its dense histogram, so it is
            # no error if nothing was collected there.
            elif values.count or masks is None:
                changed.append(name)
        records.append(record)
    if changed:
        raise InputError(
            f"exact needs the same inputs in every sweep, but those of {name_some(changed)} "
            "changed: turn off shuffling, augmentation and any randomness in the model"
        )
    return run.with_records(records)
