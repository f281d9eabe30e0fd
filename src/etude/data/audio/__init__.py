"""Turning recordings into spectrogram features."""
