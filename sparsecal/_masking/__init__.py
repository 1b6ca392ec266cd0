"""Applying thresholds to a model: masks, holding them in training, and scoring them."""
