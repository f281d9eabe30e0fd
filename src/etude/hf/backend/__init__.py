"""The transformers backend, which runs that library's own code for the architectures that have no family.

Start at `model.py`. `probe.py` decides which of Etude's shortcuts a model gets, on a `miniature.py` of it.
"""
