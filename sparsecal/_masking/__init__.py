"""Applies thresholds to a model as masks, adapts them during training, and scores their cost."""
