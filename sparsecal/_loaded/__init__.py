"""A loaded model, which holds its masks as its own state."""
