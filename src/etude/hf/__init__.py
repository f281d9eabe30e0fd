"""Reading and writing models and tokenizers in the formats of Hugging Face (HF).

- Import: `import_model.py` opens a folder or a hub model, and `pretrained.py` adapts it for training.
- Export: `export_model.py`, `export_onnx.py` and `gguf/`. LoRA adapters go both ways in `peft/`.
- Both ways: `convert.py` converts configs and tensors by the mappings in `families/`, where a new model
  family goes. Architectures without a family run on the transformers backend, `backend/`.
"""
