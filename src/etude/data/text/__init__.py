"""Turning a corpus of text into tokens and training examples."""
