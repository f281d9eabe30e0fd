"""Loading a tokenizer from a file, a folder or the hub, and checking it. Only some need `transformers`."""

import json
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from etude.config.fields import split_revision
from etude.config.settings import validate_stored
from etude.data.text.tokenizer import (
    END_OF_TEXT,
    GENERIC_CLASS,
    PIPELINE_FILE,
    SETTINGS_FILE,
    STOP_IDS,
    Tokenizer,
)
from etude.errors import ModelError, error_context, first_line
from etude.hf.download import CONFIG_FILE, download_config, find_file, is_adapter, is_plain_filename
from etude.hf.limits import MAX_TOKENS, check_counts
from etude.hf.tokenizer_cache import cached_tokenizer
from etude.hf.vocabulary_files import MARIAN_CLASS, convert_marian
from etude.utils.files import read_json, write_json

_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_LOADING_LEFTOVERS = ("backend", "is_local", "local_files_only", "auto_map", "name_or_path")
_AS_BUILT = "etude_as_built"  # a setting: tokenizer.json is what the class builds, and can be read without it
_MAX_UNUSED_IDS = 2**20
STOP_IDS_TYPE = list[Annotated[int, Field(ge=-MAX_TOKENS, le=MAX_TOKENS)]]
_SETTING_TYPES: dict[str, Any] = {
    STOP_IDS: STOP_IDS_TYPE,
    "etude_chat": bool,
    "etude_pattern": str,
    "etude_system": str,
    "model_input_names": list[str],
    "model_max_length": float | None,
    "chat_template": str | list[Any] | dict[str, Any] | None,
}


def load_tokenizer(name: str) -> Tokenizer:
    """Load the tokenizer of a `tokenizer.json`, a model folder or a hub model."""
    path = Path(name)
    if path.is_file():
        has_settings = path.name == PIPELINE_FILE and (path.parent / SETTINGS_FILE).is_file()
        return load_tokenizer(str(path.parent)) if has_settings else _load_pipeline_file(path)
    if not path.is_dir():
        if not is_adapter(name):
            download_config(name)  # fails quickly and clearly if there is no such model
    elif (path / PIPELINE_FILE).is_file():
        if (path / SETTINGS_FILE).is_file():
            settings = read_json(path / SETTINGS_FILE, ModelError)
            if settings.get("tokenizer_class") == GENERIC_CLASS or settings.get(_AS_BUILT):
                return read_tokenizer(path)
        elif not (path / CONFIG_FILE).is_file():
            return _load_pipeline_file(path / PIPELINE_FILE)
    return cached_tokenizer(name, _load_with_transformers)


def read_tokenizer(folder: Path) -> Tokenizer:
    """Read and check a tokenizer that Etude saved."""
    try:
        tokenizer = _check_ids(Tokenizer.load(folder), folder / PIPELINE_FILE)
    except UnicodeDecodeError:
        raise ModelError(f"The chat template in {folder} is not UTF-8 text.") from None
    where = folder / SETTINGS_FILE
    for name in _SETTING_TYPES.keys() & tokenizer.settings.keys():
        validate_stored(_SETTING_TYPES[name], tokenizer.settings[name], f"{where}: {name}")
    for role in ("bos", "eos", "pad", "unk", "sep", "cls", "mask"):
        validate_stored(str | None, tokenizer.special_token(role), f"{where}: {role}_token")
    return tokenizer


def _check_ids(tokenizer: Tokenizer, path: Path) -> Tokenizer:
    """Return the tokenizer if its ids suit an embedding, which has a row for each up to the largest."""
    size, count = tokenizer.vocab_size, tokenizer.backend.get_vocab_size()
    if size > count + _MAX_UNUSED_IDS:
        raise ModelError(f"{path} has {count:,} tokens, but ids up to {size - 1:,}.")
    try:
        added = tokenizer.encode("") + tokenizer.backend.encode("", "").ids
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt):  # the library's panics are no Exception
            raise
        raise ModelError(f"The tokenizer in {path} cannot encode: {error}.") from None
    if max(added, default=0) >= size:
        raise ModelError(f"{path} adds token id {max(added):,} to each text, but has only {size:,} tokens.")
    return tokenizer


def _load_pipeline_file(path: Path) -> Tokenizer:
    """Load a `tokenizer.json` that has no settings beside it, and guess its end token."""
    tokenizer = _check_ids(Tokenizer.from_file(path, {"tokenizer_class": GENERIC_CLASS}), path)
    added = json.loads(tokenizer.files()[PIPELINE_FILE]).get("added_tokens") or ()
    if ends := [token["content"] for token in added if token["content"] in _USUAL_END_TOKENS]:
        tokenizer.settings["eos_token"] = ends[0]
    return tokenizer


def _load_with_transformers(name: str) -> Tokenizer:
    """Load with `AutoTokenizer`, which knows the special tokens and conversions that older folders omit."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    pipeline_file = find_file(name, PIPELINE_FILE)
    if pipeline_file and not _has_dense_ids(pipeline_file):
        _check_pipeline_file(pipeline_file)
    if config_file := find_file(name, CONFIG_FILE):  # which it reads to choose a class
        with error_context(config_file):
            check_counts(read_json(config_file, ModelError))
    settings_file = find_file(name, SETTINGS_FILE)
    given = read_json(settings_file, ModelError) if settings_file else {}
    unset = dict.fromkeys(_find_path_settings(given, settings_file))
    source, revision = (name, None) if Path(name).exists() else split_revision(name)
    try:
        with warnings.catch_warnings(action="ignore"):  # Marian's asks for a package that it never calls
            hf_tokenizer = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=False, **unset
            )
        if type(hf_tokenizer).__name__ == MARIAN_CLASS:
            return convert_marian(hf_tokenizer)
        pipeline = hf_tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # anything from a missing file to a missing package
        if pipeline_file:
            _check_pipeline_file(pipeline_file)  # which says better what is wrong, if the fault is there
        raise ModelError(f"Cannot load a tokenizer from {name}: {first_line(error)}") from None
    if len(hf_tokenizer) <= len(hf_tokenizer.all_special_ids):  # what it builds from a config alone
        raise ModelError(f"{name} has no tokenizer files.")
    # `save_pretrained` forgets some switches that the class reads, such as Llama's `legacy`.
    switches = {key: value for key, value in given.items() if isinstance(value, bool)}
    with tempfile.TemporaryDirectory() as folder:
        hf_tokenizer.save_pretrained(folder)
        settings = switches | read_json(Path(folder) / SETTINGS_FILE)
        write_json(Path(folder) / SETTINGS_FILE, settings)
        # Options such as `add_prefix_space` and `do_lower_case` are the class's, so an export names the
        # same one, unless that would make another pipeline of tokenizer.json than it made of older files.
        is_generic = type(hf_tokenizer) is PreTrainedTokenizerFast
        keeps_class = not is_generic and (pipeline_file or _survives_reload(hf_tokenizer, folder))
    settings = {key: value for key, value in settings.items() if key not in _LOADING_LEFTOVERS}
    settings |= {_AS_BUILT: True} if keeps_class else {"tokenizer_class": GENERIC_CLASS}
    settings["model_input_names"] = hf_tokenizer.model_input_names
    if hf_tokenizer.chat_template:
        settings["chat_template"] = hf_tokenizer.chat_template
    tokenizer = Tokenizer(pipeline, settings)
    return _check_ids(tokenizer, pipeline_file) if pipeline_file else tokenizer


def _check_pipeline_file(path: Path) -> None:
    _check_ids(Tokenizer.from_file(path, {}), path)


def _has_dense_ids(path: Path) -> bool:
    """Return whether a `tokenizer.json` plainly has no huge id, which would exhaust `transformers`.

    Reading it as JSON takes a fifth of the time of building it.
    """
    with suppress(ModelError, LookupError, TypeError, AttributeError, ValueError):
        pipeline = read_json(path, ModelError)
        vocabulary = pipeline["model"]["vocab"]  # Unigram's is a list, in the order of the ids
        ids = [*(range(len(vocabulary)) if isinstance(vocabulary, list) else vocabulary.values())]
        ids += [token["id"] for token in pipeline["added_tokens"]]
        return bool(max(ids) < len(vocabulary) + _MAX_UNUSED_IDS)
    return False


def _survives_reload(hf_tokenizer: Any, folder: str) -> bool:
    """Return whether the tokenizer, reloaded from the folder, still encodes an awkward text the same way."""
    text = f" Two  Wörds,\n\n12345 中文{'x'.join(hf_tokenizer.all_special_tokens)}and more"
    return bool(type(hf_tokenizer).from_pretrained(folder)(text, text) == hf_tokenizer(text, text))


def _find_path_settings(settings: dict[str, Any], path: Path | None) -> list[str]:
    """Return the settings that `transformers` might open as files. Many name a path of their author's."""
    versions = validate_stored(
        list[str], settings.get("fast_tokenizer_files") or [], f"{path}: fast_tokenizer_files"
    )
    if not all(map(is_plain_filename, versions)):
        raise ModelError(f"{path} names a file outside its folder.")
    return [
        name
        for name, value in settings.items()
        if isinstance(value, str) and (name.endswith("_file") or name in ("vocab", "merges"))
    ]
