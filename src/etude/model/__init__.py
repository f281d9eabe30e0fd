"""One transformer and its heads."""
