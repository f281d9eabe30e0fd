"""Other people's tokenizers."""

import json
import tempfile
from pathlib import Path

from etude.data.tokenizer import END_OF_TEXT, GENERIC_CLASS, PIPELINE_FILE, SETTINGS_FILE, Tokenizer
from etude.errors import ModelError
from etude.files import read_json
from etude.hub.download import download_config

_USUAL_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_LOADING_LEFTOVERS = ("backend", "is_local", "local_files_only", "auto_map", "name_or_path")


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
            if read_json(path / SETTINGS_FILE, ModelError).get("tokenizer_class") == GENERIC_CLASS:
                return Tokenizer.load(path)
        elif not (path / "config.json").is_file():
            return _bare_pipeline(path / PIPELINE_FILE)
    return _through_transformers(name)


def _bare_pipeline(path: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(path, {"tokenizer_class": GENERIC_CLASS})
    added = json.loads(tokenizer.files()[PIPELINE_FILE]).get("added_tokens") or ()
    if ends := [token["content"] for token in added if token["content"] in _USUAL_END_TOKENS]:
        tokenizer.settings["eos_token"] = ends[0]
    return tokenizer


def _through_transformers(name: str) -> Tokenizer:
    """Its classes hold the special tokens and conversions that older folders leave unsaid."""
    from transformers import AutoTokenizer

    try:
        theirs = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        pipeline = theirs.backend_tokenizer.to_str()
    except Exception as error:  # anything from a missing file to a missing package
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"Cannot load a tokenizer from {name}: {reason}") from None
    if len(theirs) <= len(theirs.all_special_ids):  # what it builds from a config alone
        raise ModelError(f"{name} has no tokenizer files.")
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        settings = read_json(Path(folder) / SETTINGS_FILE)
    settings = {key: value for key, value in settings.items() if key not in _LOADING_LEFTOVERS}
    settings |= {"tokenizer_class": GENERIC_CLASS, "model_input_names": theirs.model_input_names}
    if theirs.chat_template:
        settings["chat_template"] = theirs.chat_template
    return Tokenizer(pipeline, settings)
