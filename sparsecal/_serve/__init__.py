"""Runs an exported folder on the engine alone: no torch, and no transformers."""
