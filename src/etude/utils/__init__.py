"""Helpers that know nothing of models or data: files, URLs, logging and random streams."""
