"""Objectives that adapt a trained model to a task."""
