"""Handing a sparse model on: `export_hf`, `load_model` and `ship`."""
