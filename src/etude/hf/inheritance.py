"""Finding what a saved model hands down, and storing that in its config."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from etude.config.stored import validate_stored
from etude.errors import ModelError
from etude.hf.backend_loading import INHERITANCE
from etude.hf.download import GENERATION_FILE, WEIGHT_FILES, is_plain_filename
from etude.hf.tensor_files import LazyTensor, is_mtp_tensor, name_suffix, open_tensors
from etude.model.attachments import Companion, Inheritance, Inherited

FindFile = Callable[[str], Path | None]

PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
_MODULES_FILE = "modules.json"
_OVERALL_FILE = "config_sentence_transformers.json"
_EMBEDDER_FILES = (_MODULES_FILE, "sentence_bert_config.json", _OVERALL_FILE)
# Where sentence-transformers' earlier releases keep the activation of a cross-encoder's scores.
_ACTIVATION_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
_MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_DTYPE_NAMES: dict[torch.dtype, Any] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
# Older models have no generation_config.json, and keep these in their config.
_GENERATION_FIELDS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "forced_bos_token_id", "forced_eos_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "num_beams", "num_return_sequences"),
    *("max_length", "min_length", "length_penalty", "early_stopping"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids"),
    *("suppress_tokens", "begin_suppress_tokens"),
)


def find_inherited(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor], find: FindFile) -> Inherited:
    """From the config, the weights and the other files of a model's folder."""
    multimodal = any(name in config for name in ("vision_config", "audio_config"))
    folders = _embedder_folders(find)
    names = [GENERATION_FILE, *(PROCESSOR_FILES if multimodal else ())]
    if folders is not None:
        names += [*_EMBEDDER_FILES, *(f"{folder}/config.json" for folder in folders)]
    files = {name: _parsed(path) for name in names if (path := find(name))}
    files.setdefault(GENERATION_FILE, generation_fields(config))
    validate_stored(dict[str, Any], files[GENERATION_FILE], GENERATION_FILE)

    ahead = {name: tensor for name, tensor in tensors.items() if is_mtp_tensor(name, config)}
    companions = to_companions(WEIGHT_FILES[0], ahead)
    for folder in folders or ():
        companions += to_companions(f"{folder}/{_MODULE_WEIGHTS[0]}", module_tensors(folder, find))

    sizes = Counter[str]()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point:
            sizes[_DTYPE_NAMES.get(tensor.dtype, "float32")] += math.prod(tensor.shape)
    dtype: Any = max(sizes, key=sizes.__getitem__, default="float32")
    wide = {name_suffix(name) for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    return Inherited(dtype, () if dtype == "float32" else tuple(sorted(wide)), files, companions)


def generation_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """What `transformers` generates with, for a model that has no generation config."""
    text = config.get("text_config")
    sections = (text, config) if isinstance(text, Mapping) else (config,)
    return {name: own[name] for own in sections for name in _GENERATION_FIELDS if own.get(name) is not None}


def to_companions(file: str, tensors: Mapping[str, LazyTensor]) -> tuple[Companion, ...]:
    return tuple(
        Companion(file, name, tensor.shape, _DTYPE_NAMES.get(tensor.dtype, "float32"))
        for name, tensor in sorted(tensors.items())
    )


def with_inherited(config: Mapping[str, Any], inherited: Inherited | None) -> dict[str, Any]:
    stored = {INHERITANCE: json.loads(json.dumps(asdict(inherited)))} if inherited else {}
    return {name: value for name, value in config.items() if name != INHERITANCE} | stored


def read_inherited(config: Mapping[str, Any]) -> Inherited | None:
    """What `with_inherited` stored. A model that was trained from random weights has nothing."""
    if INHERITANCE not in config:
        return None
    inherited: Inherited = validate_stored(Inherited, config[INHERITANCE], INHERITANCE)
    for file in (*inherited.files, *(each.file for each in inherited.companions)):
        if file.count("/") > 1 or not all(map(is_plain_filename, file.split("/"))):
            raise ModelError(f"{INHERITANCE} names a file outside the model's folder.")
    return inherited


def for_sub_model(inheritance: Inheritance, same_width: bool) -> Inheritance:
    """A pooler and the modules of sentence-transformers are made for one width, and fit no narrower model."""
    if same_width:
        return inheritance
    return Inheritance(inheritance.config, replace(inheritance.inherited, files={}, companions=()))


def for_another_head(config: Mapping[str, Any], inherited: Inherited) -> tuple[dict[str, Any], Inherited]:
    """Without a cross-encoder's settings, which would put the old head's sigmoid on a new head's logits."""
    overall = inherited.files.get(_OVERALL_FILE)
    if isinstance(overall, Mapping) and overall.get("model_type") == "CrossEncoder":
        files = {name: value for name, value in inherited.files.items() if name not in _EMBEDDER_FILES}
        inherited = replace(inherited, files=files)
    return {name: value for name, value in config.items() if name not in _ACTIVATION_FIELDS}, inherited


def _embedder_folders(find: FindFile) -> list[str] | None:
    """Those of the modules that sentence-transformers runs after this model, if it is one of theirs."""
    if (path := find(_MODULES_FILE)) is None:
        return None
    modules = validate_stored(list[dict[str, Any]], _parsed(path), str(path))
    folders = [validate_stored(str, module.get("path"), f"{path}: path") for module in modules]
    if not all(map(is_plain_filename, filter(None, folders))):
        raise ModelError(f"{path} names a folder outside the model's own.")
    # A module of the author's own needs their code, which is not handed down.
    stock = all(str(module.get("type")).startswith("sentence_transformers.") for module in modules)
    return list(filter(None, folders)) if stock and folders[:1] == [""] else None


def module_tensors(folder: str, find: FindFile) -> dict[str, LazyTensor]:
    """The weights of one of sentence-transformers' modules, such as a dense layer after the pooling."""
    if re.fullmatch(r"\d+_(Pooling|Normalize)", folder):  # which have none, so the hub need not be asked
        return {}
    path = next(filter(None, (find(f"{folder}/{name}") for name in _MODULE_WEIGHTS)), None)
    return open_tensors(path) if path else {}


def _parsed(path: Path) -> Any:
    try:
        return validate_stored(dict[str, Any] | list[Any], json.loads(path.read_bytes()), str(path))
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"Cannot read {path} as JSON: {error}.") from None
