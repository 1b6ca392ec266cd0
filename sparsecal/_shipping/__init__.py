"""Handing a sparse model on: `export_hf` and `load_model`."""

from sparsecal._released import stand_in_for

stand_in_for(*(f"{__name__}.{name}" for name in ("auto", "export", "finish")))
