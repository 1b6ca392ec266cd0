"""Activation-sparsity calibration for PyTorch."""

__version__ = "0.1.0"
