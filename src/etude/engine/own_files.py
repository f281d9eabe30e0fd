"""The names of the files that Etude writes in a run's folders. Any other file there is the user's."""

import re
from functools import partial
from pathlib import Path

from etude.files import remove_own, set_aside
from etude.markers import MODEL_CARD, PICTURE_NAME, PICTURES, REPORT, is_sealed

_TOKENIZER = r"tokenizer(_config)?\.json"
_CHECKPOINT = (
    rf"{_TOKENIZER}|(manifest|state|model|etude-run)\.json|config\.yaml|(weights|optimizer|carried)\.safetensors"
    r"|(weights|optimizer)/(shard-\d+-)?model-\d+-of-\d+\.safetensors"
)
_MODEL = (
    rf"{_TOKENIZER}|(config|generation_config|adapter_config|etude_cloze|model\.safetensors\.index)\.json"
    r"|(model(-\d+-of-\d+)?|adapter_model|etude_prompts)\.safetensors"
    # What a base model hands down: a multimodal one's processors, and sentence-transformers' modules.
    r"|((video_)?preprocessor_config|processor_config|chat_template)\.json"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
_BY_FOLDER = {
    "checkpoints": rf"step-\d+/({_CHECKPOINT})",
    "tokenizer": _TOKENIZER,
    "tensorboard": r"events\.out\.tfevents\.[^/]+",
    PICTURES: PICTURE_NAME,
}


def is_own(folder: Path, name: str) -> bool:
    """`folder` is a checkpoint, or is at the top of a run."""
    if name == MODEL_CARD:
        return is_sealed(folder / name)
    pattern = _CHECKPOINT if re.fullmatch(r"step-\d+", folder.name) else _BY_FOLDER.get(folder.name, _MODEL)
    return bool(re.fullmatch(pattern, name))


def clear(path: Path) -> None:
    """Delete one of a run's files or folders, but for what the user has put inside."""
    if path.name == REPORT and path.exists() and not is_sealed(path):
        set_aside(path)
    remove_own(path, partial(is_own, path))
