"""Builds the parts from a config and runs them."""
