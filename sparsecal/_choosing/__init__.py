"""`ship`: from a model to its fastest folder within a budget."""
