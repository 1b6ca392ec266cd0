"""`sparsecal run SCRIPT`: calibrates the models of a Python program that knows nothing of us.

The command replaces its process with `python SCRIPT ARGS`, so the script really is started by
Python. A `sitecustomize` module, which Python imports as it starts, then calls `session.begin`.
"""
