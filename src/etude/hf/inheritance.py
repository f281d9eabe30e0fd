"""Finding what an export inherits from its base model, and storing that in the config that a run keeps.

Beside its weights, a base model has a dtype, a generation config, a licence, files for image processors and
for sentence-transformers, and tensors that Etude never runs. `Inherited`, in `model/networks.py`, lists them.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from etude.config.settings import validate_stored
from etude.errors import ModelError
from etude.hf.backend.loading import INHERITANCE
from etude.hf.download import GENERATION_FILE, PICKLE_FILE, WEIGHTS_FILE, is_plain_filename
from etude.hf.families.registry import find_tower_tensors
from etude.hf.model_license import LICENSE_FILE, License, check_license, find_license
from etude.hf.tensor_files import LazyTensor, is_mtp_tensor, name_suffix, open_tensors
from etude.model.networks import Companion, Inherited

FindFile = Callable[[str], Path | None]  # returns a file of the model's folder, if it has one of that name

PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
MODULES_FILE = "modules.json"
EMBEDDER_CONFIG = "config_sentence_transformers.json"
_EMBEDDER_FILES = (MODULES_FILE, "sentence_bert_config.json", EMBEDDER_CONFIG)
# Where sentence-transformers' earlier releases keep the activation of a cross-encoder's scores.
_ACTIVATION_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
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
    """Find what an export inherits, from a model's config, its weights and the other files of its folder."""
    multimodal = any(name in config for name in ("vision_config", "audio_config", "num_mel_bins"))
    folders = _find_module_folders(find)
    names = [GENERATION_FILE, *(PROCESSOR_FILES if multimodal else ())]
    if folders is not None:
        names += [*_EMBEDDER_FILES, *(f"{folder}/config.json" for folder in folders)]
    paths = {name: find(name) for name in names}
    files = {name: read_json_value(path) for name, path in paths.items() if path}
    files.setdefault(GENERATION_FILE, generation_fields(config))
    validate_stored(dict[str, Any], files[GENERATION_FILE], GENERATION_FILE)
    if terms := find_license(find):
        files[LICENSE_FILE] = terms

    never_run = [name for name in tensors if is_mtp_tensor(name, config)] + find_tower_tensors(
        config, tensors
    )
    companions = to_companions(WEIGHTS_FILE, {name: tensors[name] for name in never_run})
    for folder in folders or ():
        companions += to_companions(f"{folder}/{WEIGHTS_FILE}", open_module_tensors(folder, find))

    sizes = Counter[str]()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point:
            sizes[_DTYPE_NAMES.get(tensor.dtype, "float32")] += math.prod(tensor.shape)
    dtype: Any = max(sizes, key=sizes.__getitem__, default="float32")
    fp32 = {name_suffix(name) for name, tensor in tensors.items() if tensor.dtype == torch.float32}
    return Inherited(dtype, () if dtype == "float32" else tuple(sorted(fp32)), files, companions)


def stated_dtype(config: Mapping[str, Any]) -> Any:
    """Return the name of the 16-bit type that a config says its weights have, or else `float32`."""
    inherited = read_inherited(config)
    dtype = inherited.dtype if inherited else config.get("dtype") or config.get("torch_dtype")
    return dtype if dtype in _DTYPE_NAMES.values() else "float32"


def generation_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that `transformers` generates with, for a model that has no generation config."""
    text = config.get("text_config")
    sections = (text, config) if isinstance(text, Mapping) else (config,)
    return {name: s[name] for s in sections for name in _GENERATION_FIELDS if s.get(name) is not None}


def to_id_list(eos_token_id: Any) -> list[Any]:
    """Return an `eos_token_id`, which is one id, a list of them or None, as a list."""
    if isinstance(eos_token_id, list):
        return eos_token_id
    return [] if eos_token_id is None else [eos_token_id]


def to_companions(file: str, tensors: Mapping[str, LazyTensor]) -> tuple[Companion, ...]:
    """Describe tensors that an export is to copy, unchanged, into this file."""
    return tuple(
        Companion(file, name, tensor.shape, _DTYPE_NAMES.get(tensor.dtype, "float32"))
        for name, tensor in sorted(tensors.items())
    )


def with_inherited(config: Mapping[str, Any], inherited: Inherited | None) -> dict[str, Any]:
    """Return the config with `inherited` stored in it, in place of anything stored before."""
    stored = {INHERITANCE: json.loads(json.dumps(asdict(inherited)))} if inherited else {}
    return {name: value for name, value in config.items() if name != INHERITANCE} | stored


def read_inherited(config: Mapping[str, Any]) -> Inherited | None:
    """Return what `with_inherited` stored, or None, as for a model that was trained from scratch."""
    if INHERITANCE not in config:
        return None
    inherited: Inherited = validate_stored(Inherited, config[INHERITANCE], INHERITANCE)
    for file in (*inherited.files, *(each.file for each in inherited.companions)):
        if file.count("/") > 1 or not all(map(is_plain_filename, file.split("/"))):
            raise ModelError(f"{INHERITANCE} names a file outside the model's folder.")
    return inherited


def inherited_license(config: Mapping[str, Any]) -> License:
    """Return the licence of the model whose config a run has stored, or none."""
    inherited = read_inherited(config)
    stored = inherited.files.get(LICENSE_FILE) if inherited else None
    return check_license(stored) if isinstance(stored, Mapping) else {}


def without_cross_encoder(
    config: Mapping[str, Any], inherited: Inherited
) -> tuple[dict[str, Any], Inherited]:
    """Drop a cross-encoder's settings, which would put the old head's sigmoid on a new head's logits."""
    settings = inherited.files.get(EMBEDDER_CONFIG)
    if isinstance(settings, Mapping) and settings.get("model_type") == "CrossEncoder":
        files = {name: value for name, value in inherited.files.items() if name not in _EMBEDDER_FILES}
        inherited = replace(inherited, files=files)
    return {name: value for name, value in config.items() if name not in _ACTIVATION_FIELDS}, inherited


def open_module_tensors(folder: str, find: FindFile) -> dict[str, LazyTensor]:
    """Open the weights of a sentence-transformers module, such as a dense layer after the pooling."""
    if re.fullmatch(r"\d+_(Pooling|Normalize)", folder):  # which have none, so the hub need not be asked
        return {}
    path = next(filter(None, (find(f"{folder}/{name}") for name in (WEIGHTS_FILE, PICKLE_FILE))), None)
    return open_tensors(path) if path else {}


def _find_module_folders(find: FindFile) -> list[str] | None:
    """Return the folder of each module that sentence-transformers runs after the model, if it loads it."""
    path = find(MODULES_FILE)
    if path is None:
        return None
    modules = validate_stored(list[dict[str, Any]], read_json_value(path), str(path))
    folders = [validate_stored(str, module.get("path"), f"{path}: path") for module in modules]
    if not all(map(is_plain_filename, filter(None, folders))):
        raise ModelError(f"{path} names a folder outside the model's own.")
    # A module of the author's own needs their code, which an export does not copy.
    stock = all(str(module.get("type")).startswith("sentence_transformers.") for module in modules)
    return list(filter(None, folders)) if stock and folders[:1] == [""] else None


def read_json_value(path: Path) -> Any:
    """Read a file that holds one object or one list."""
    try:
        return validate_stored(dict[str, Any] | list[Any], json.loads(path.read_bytes()), str(path))
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"Cannot read {path} as JSON: {error}.") from None
