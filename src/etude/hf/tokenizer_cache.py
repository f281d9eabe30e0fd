"""Keeping the tokenizers that `transformers` builds, since importing it for that alone takes seconds."""

import re
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from etude.data.io.downloads import command_cache
from etude.data.text.tokenizer import PIPELINE_FILE, Tokenizer
from etude.hf.download import GENERATION_FILE, download_matching, find_folder, is_offline
from etude.utils.files import MODEL_CARD, file_digest
from etude.version import __version__

_KIND = "pretrained-tokenizers"
_TEMPLATE_FOLDER = "additional_chat_templates"
# `AutoTokenizer` chooses its class and its conversion by which of these are installed.
_PACKAGES = ("transformers", "tokenizers", "sentencepiece", "protobuf", "tiktoken", "mistral-common")
# Each class names its own files, so every file counts but these, which none reads.
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf")
_UNREAD_FILES = (GENERATION_FILE, MODEL_CARD)
_MAX_HASHED_BYTES = 2**28
# `transformers` may go on without one of these if its download fails.
_OPTIONAL_FILES = re.compile(
    r"(tokenizer[\w.]*|added_tokens|special_tokens_map|vocab|tekken)\.json|(vocab|merges)\.txt|[\w.]+\.(model|spm)"
    rf"|(chat_template|{_TEMPLATE_FOLDER}/[^/]+)\.jinja"
)


def cached_tokenizer(name: str, build: Callable[[str], Tokenizer]) -> Tokenizer:
    """Return `build(name)`, from the cache if it was built before from the same files and packages."""
    cache, inputs = command_cache(), _describe_inputs(name)
    if inputs and (kept := cache.recall(_KIND, inputs)):
        return Tokenizer(kept["pipeline"], kept["settings"])
    if not (Path(name).is_dir() or is_offline()):
        is_complete = inputs and download_matching(name, _OPTIONAL_FILES)
        inputs = _describe_inputs(name) if is_complete else None
    tokenizer = build(name)
    if inputs and inputs == _describe_inputs(name):  # or a file changed while it was being read
        cache.keep(
            _KIND, inputs, {"pipeline": tokenizer.files()[PIPELINE_FILE], "settings": tokenizer.settings}
        )
    return tokenizer


def _describe_inputs(name: str) -> dict[str, Any] | None:
    """Return all that decides a model's tokenizer, or None if its files are unreadable or too large."""
    folder = find_folder(name)
    if folder is None:
        return None
    try:
        paths = [
            path
            for path in (*folder.iterdir(), *folder.glob(f"{_TEMPLATE_FOLDER}/*"))
            if path.is_file() and path.suffix not in _WEIGHT_SUFFIXES and path.name not in _UNREAD_FILES
        ]
        if sum(path.stat().st_size for path in paths) > _MAX_HASHED_BYTES:
            return None
        digests = {str(path.absolute()): file_digest(path) for path in paths}  # on the hub, under a revision
    except OSError:
        return None
    return {
        "name": name,  # by which `AutoTokenizer` corrects the class of some models
        "files": digests,
        "versions": [__version__, *map(_installed_version, _PACKAGES)],
        "offline": not Path(name).is_dir() and is_offline(),  # then nothing has shown that no file is missing
    }


def _installed_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None
