"""The transformer and its heads. Start with `backbone.py`, `transformer.py` and `networks.py`."""
