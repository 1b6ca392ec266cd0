"""The optional stages of `calibrate`, which improve the dense model's thresholds.

stages.py runs them in order. Allocation (allocate.py, sensitivity.py) gives each layer its own
sparsity. Refining (recount.py) counts again with the masks on. Correction (correct.py) learns a
bias for each layer. The last stage (exact.py) makes the thresholds equal to those of a sort.
"""
