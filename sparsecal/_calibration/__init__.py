"""Calibration: count the inputs of a model's linear layers, and write thresholds as the model runs.

There are two ways in. `Calibrator` (calibrator.py) watches the user's own loop, and `calibrate`
(calibrate.py) runs the model over given batches. Under a Calibrator, an activation takes this path:

1. loop_hooks.py: A forward pre-hook gets a layer's input, if call_filter.py wants the forward call.
2. observer.py: `HistogramObserver.update` sends the input to the bin tables of its device.
3. bin_tables.py: A kernel (count_*.py) adds one to a bin for each value. bins.py defines the bins.
4. totals.py: From time to time the tables are read as histograms, which replace the running totals.
5. stream.py: A background thread takes a snapshot of the totals and makes a `Run` of it. The run
   finds each threshold in its layer's histogram, and a `RunWriter` writes the files.

`calibrate` takes the same path from step 2 on, with the hooks that job.py attaches.

These words have one meaning throughout the folder:

    table      An array with a counter for every possible bin, which a kernel adds to in place.
    histogram  An immutable list of only the occupied bins.
    reading    The histograms of a device's tables at one moment.
    step       One forward call of the model in the user's loop, or one batch of `calibrate`.
"""
