"""Runs a transformers model on the engine's kernels, as one fused step or layer by layer."""
