"""What a model can be fine-tuned to predict. A module a task, each listed in `registry.py`."""
