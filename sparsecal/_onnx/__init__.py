"""Exporting a model with its masks as an ONNX graph."""
