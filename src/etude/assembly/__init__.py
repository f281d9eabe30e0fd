"""Resolving a recipe against its data and model, and building a run's parts from the result."""
