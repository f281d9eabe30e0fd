"""Processes, and how they share a step."""
