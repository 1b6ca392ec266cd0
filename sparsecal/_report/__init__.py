"""Presents runs as tables, plots and HTML pages. Nothing in this folder imports torch."""
