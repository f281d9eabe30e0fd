"""Objectives that make a model smaller: distillation and supernets."""
