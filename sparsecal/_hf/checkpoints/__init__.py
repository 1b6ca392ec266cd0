"""Opens a published checkpoint: its files, its tokenizer and the placement of its weights."""
