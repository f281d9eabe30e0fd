"""Other people's tokenizers."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from etude.config.stored import validate_stored
from etude.data.text.tokenizer import (
    END_OF_TEXT,
    GENERIC_CLASS,
    PIPELINE_FILE,
    SETTINGS_FILE,
    STOP_IDS,
    Tokenizer,
)
from etude.errors import ModelError, error_context, first_line
from etude.hf.download import download_config, download_if_there, is_plain_filename
from etude.hf.limits import MAX_TOKENS, check_counts
from etude.hf.model_config import CONFIG_FILE
from etude.utils.files import read_json, write_json

_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_LOADING_LEFTOVERS = ("backend", "is_local", "local_files_only", "auto_map", "name_or_path")
_AS_BUILT = "etude_as_built"  # a setting: tokenizer.json is what the class builds, and can be read without it
_MOST_UNUSED_IDS = 2**20
STOP_IDS_KIND = list[Annotated[int, Field(ge=-MAX_TOKENS, le=MAX_TOKENS)]]
_SETTINGS: dict[str, Any] = {
    STOP_IDS: STOP_IDS_KIND,
    "etude_chat": bool,
    "model_input_names": list[str],
    "model_max_length": float | None,
    "chat_template": str | list[Any] | dict[str, Any] | None,
}


def load_tokenizer(name: str) -> Tokenizer:
    """From a `tokenizer.json`, a folder or a hub name."""
    path = Path(name)
    if path.is_file():
        beside = path.name == PIPELINE_FILE and (path.parent / SETTINGS_FILE).is_file()
        return load_tokenizer(str(path.parent)) if beside else _bare_pipeline(path)
    if not path.is_dir():
        download_config(name)  # fails quickly and clearly if there is no such model
    elif (path / PIPELINE_FILE).is_file():
        if (path / SETTINGS_FILE).is_file():
            settings = read_json(path / SETTINGS_FILE, ModelError)
            if settings.get("tokenizer_class") == GENERIC_CLASS or settings.get(_AS_BUILT):
                return read_tokenizer(path)
        elif not (path / CONFIG_FILE).is_file():
            return _bare_pipeline(path / PIPELINE_FILE)
    return _through_transformers(name)


def read_tokenizer(folder: Path) -> Tokenizer:
    """One that Etude saved."""
    try:
        tokenizer = _checked(Tokenizer.load(folder), folder / PIPELINE_FILE)
    except UnicodeDecodeError:
        raise ModelError(f"The chat template in {folder} is not UTF-8 text.") from None
    where = folder / SETTINGS_FILE
    for name in _SETTINGS.keys() & tokenizer.settings.keys():
        validate_stored(_SETTINGS[name], tokenizer.settings[name], f"{where}: {name}")
    for role in ("bos", "eos", "pad", "unk", "sep", "cls", "mask"):
        validate_stored(str | None, tokenizer.special_token(role), f"{where}: {role}_token")
    return tokenizer


def _checked(tokenizer: Tokenizer, path: Path) -> Tokenizer:
    """Tables are made as long as the largest id, and every id is looked up in them."""
    size = tokenizer.vocab_size
    if size > (count := tokenizer.backend.get_vocab_size()) + _MOST_UNUSED_IDS:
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


def _bare_pipeline(path: Path) -> Tokenizer:
    tokenizer = _checked(Tokenizer.from_file(path, {"tokenizer_class": GENERIC_CLASS}), path)
    added = json.loads(tokenizer.files()[PIPELINE_FILE]).get("added_tokens") or ()
    if ends := [token["content"] for token in added if token["content"] in _USUAL_END_TOKENS]:
        tokenizer.settings["eos_token"] = ends[0]
    return tokenizer


def _through_transformers(name: str) -> Tokenizer:
    """Its classes hold the special tokens and conversions that older folders leave unsaid."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if built := _file_of(name, PIPELINE_FILE):
        _checked(Tokenizer.from_file(built, {}), built)
    if path := _file_of(name, CONFIG_FILE):  # which it reads to choose a class
        with error_context(path):
            check_counts(read_json(path, ModelError))
    unset = dict.fromkeys(_paths_named(path)) if (path := _file_of(name, SETTINGS_FILE)) else {}
    try:
        theirs = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **unset)
        pipeline = theirs.backend_tokenizer.to_str()
    except Exception as error:  # anything from a missing file to a missing package
        raise ModelError(f"Cannot load a tokenizer from {name}: {first_line(error)}") from None
    if len(theirs) <= len(theirs.all_special_ids):  # what it builds from a config alone
        raise ModelError(f"{name} has no tokenizer files.")
    # `save_pretrained` forgets some switches that the class reads, such as Llama's `legacy`.
    given = read_json(path, ModelError) if path else {}
    switches = {key: value for key, value in given.items() if isinstance(value, bool)}
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        settings = switches | read_json(Path(folder) / SETTINGS_FILE)
        write_json(Path(folder) / SETTINGS_FILE, settings)
        # Options such as `add_prefix_space` and `do_lower_case` are the class's, so an export names the
        # same one, unless that would make another pipeline of tokenizer.json than it made of older files.
        keeps_class = type(theirs) is not PreTrainedTokenizerFast and (built or _reloads(theirs, folder))
    settings = {key: value for key, value in settings.items() if key not in _LOADING_LEFTOVERS}
    settings |= {_AS_BUILT: True} if keeps_class else {"tokenizer_class": GENERIC_CLASS}
    settings["model_input_names"] = theirs.model_input_names
    if theirs.chat_template:
        settings["chat_template"] = theirs.chat_template
    return Tokenizer(pipeline, settings)


def _reloads(theirs: Any, folder: str) -> bool:
    """Whether its class, from the files in the folder, encodes an awkward text as it does."""
    text = f" Two  Wörds,\n\n12345 中文{'x'.join(theirs.all_special_tokens)}and more"
    return bool(type(theirs).from_pretrained(folder)(text, text) == theirs(text, text))


def _file_of(name: str, file: str) -> Path | None:
    path = Path(name, file) if Path(name).is_dir() else download_if_there(name, file)
    return path if path and path.is_file() else None


def _paths_named(path: Path) -> list[str]:
    """The settings that `transformers` might open as files. Many hold a path on their author's machine."""
    settings = read_json(path, ModelError)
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
