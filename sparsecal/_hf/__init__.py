"""Gives the engine to torch's layers and transformers' models, and loads and saves those."""
