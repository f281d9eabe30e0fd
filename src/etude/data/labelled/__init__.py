"""Rows with labels: classes, choices, tags and cloze patterns."""
