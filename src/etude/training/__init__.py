"""The trainer and its parts. It names no objective."""
