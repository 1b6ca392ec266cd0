"""Exports a model with its masks as an ONNX graph."""
