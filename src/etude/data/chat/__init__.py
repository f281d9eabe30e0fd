"""Turning conversations into tokens, through a model's chat template."""
