"""Exporting and loading sparse models: `export_hf`, `load_model`, and the pipeline `ship`."""
