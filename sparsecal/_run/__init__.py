"""Holds a calibration run as plain data: its histograms, thresholds, plans and files.

Nothing in this folder imports torch. The main types are:

- `Histogram`: the magnitudes of one layer's inputs. Messages to users call these "the counts".
- `Record`: all that a run knows about one layer, including that histogram.
- `Run`: the records and the settings of one calibration. Users hold it as a `Result`.
- `Plan`: a threshold for each masked layer and the options for applying them, without histograms.
"""
