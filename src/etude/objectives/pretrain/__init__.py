"""Objectives that learn from unlabelled text or audio."""
