"""Saves a sparse model as a transformers folder, and loads it again."""
