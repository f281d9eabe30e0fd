"""Showing a run to people: the terminal, TensorBoard, trackers, the verdict, report and model card."""
