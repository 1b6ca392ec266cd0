"""Adapts sparsecal to transformers: it opens, quantizes, accelerates, saves and loads models."""
