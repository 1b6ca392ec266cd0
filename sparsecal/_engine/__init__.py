"""Runs a decoder from a plain description and its arrays. On a CPU it imports no torch."""
