"""Finds a model's linear layers, hooks their inputs, and tells which token each input row is."""
