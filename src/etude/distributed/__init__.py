"""Starting ranks, and dividing a model and its batches among them."""
