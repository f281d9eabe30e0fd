"""The model families that run on Etude's own transformer. Start here to add one.

A family is data, not modelling code: a `Family` (`base.py`) maps the options and module names of Etude's one
transformer to the config fields and module names of an architecture in `transformers`. To add one:

1. Define it in `decoders.py` or `encoders.py`. `GPT2` shows a whole one, and `QWEN2` one made from another.
2. List it in `registry.py`.
3. Add a tiny config to `OWN` in `tests/hf/test_families.py`, which compares its outputs with `transformers`'.

If its mathematics is new, first give `TransformerConfig` an option for that, with its range in `hf/limits.py`
if a config field sets it. An architecture without a family still trains, on the backend in `hf/backend/`.
"""
