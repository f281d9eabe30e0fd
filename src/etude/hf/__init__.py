"""Reading and writing models and tokenizers in the formats of Hugging Face (HF).

- Import: `import_model.py` opens a folder or a hub model, and `pretrained.py` adapts it for training.
- Export: `export_model.py`, `export_peft.py` and `export_onnx.py`.
- Both ways: `convert.py` converts configs and tensors by the mappings in `families/`, where a new model
  family goes. Architectures without a family run on the transformers backend, `backend.py`.
"""
