"""Implements `sparsecal run SCRIPT`, which calibrates the models of an unmodified Python script.

1. launch.py replaces the command's process with `python SCRIPT ARGS`, so the script really is
   started by Python.
2. As it starts, Python imports startup/sitecustomize.py, which calls `begin` in session.py.
3. The session waits for the script to import torch, and then installs the finder of discovery.py.
4. The finder gives each model a `ScriptCalibrator` just before the model's first forward call.
5. At exit, the session closes those Calibrators and prints a summary of each run.
"""
