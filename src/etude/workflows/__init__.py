"""What each command does, a module for each. `api.py` and `cli/` call them."""
