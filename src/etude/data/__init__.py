"""Everything between a user's files and training examples. Start with `dataset.py`."""
