"""Exporting a model as GGUF, the file that llama.cpp and Ollama run.

llama.cpp loads many files that it then runs wrongly, since it has one fixed graph for each architecture and
its own tokenizers. So `architectures.py` and `vocabulary.py` list what it is known to reproduce, and refuse
the rest. `chat_format.py` and `modelfile.py` are for Ollama. Only `writer.py` needs the `gguf` extra.
"""

from typing import Any

from etude.errors import ModelError

MODEL_FILE = "model.gguf"
Metadata = dict[str, Any]  # by GGUF's keys, in which `{arch}` stands for the architecture's name


def refusal(cause: str) -> ModelError:
    """Return the error for a model that llama.cpp would not run as Etude does."""
    return ModelError(f"This model cannot be written as GGUF: {cause}.")
