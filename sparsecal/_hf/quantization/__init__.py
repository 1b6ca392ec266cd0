"""Quantizes a model's layers, and multiplies by the quantized weights."""
