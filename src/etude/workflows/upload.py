"""`etude export MODEL hf://OWNER/NAME`: uploading an export to the Hugging Face hub."""

import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from etude.data.io.cache import Cache
from etude.errors import ConfigError, ModelError
from etude.hf.download import ADAPTER_CONFIG
from etude.hf.hub_repository import HubRepository
from etude.reporting.model_card import point_card_at_hub
from etude.utils.files import expand_user, read_json, to_json, write_files
from etude.utils.logging import logger
from etude.utils.urls import is_url
from etude.version import __version__
from etude.workflows.export import export

_NAME = r"\w[\w.-]*/\w[\w.-]*"
_HUB_URL = re.compile(rf"hf://?(?:models/(?=.+/.))?({_NAME})/?", re.ASCII)  # a `Path` keeps only one slash
_NOT_OWNERS = ("datasets", "spaces", "buckets", "models")
# Where libraries note the files that they loaded. Loading the model again needs none of these fields.
_LOCATION_FIELD = re.compile(r"\w*(name_or_path|_file|_dir|_path)")
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]+:[^/\s@]+@")
_VOCABULARIES = ("tokenizer.json", "vocab.json", "target_vocab.json", "added_tokens.json")


def is_hub_url(destination: str) -> bool:
    """Return whether a destination names a repository on the hub."""
    return destination.replace("\\", "/").startswith("hf:/")


def upload(name: str, url: str, format: str, dtype: str | None, shape: str | None, public: bool) -> str:
    """Export a model, commit it with its card to the hub, and return the URL of the repository's page."""
    repository = HubRepository(_parse_url(url), public)
    with tempfile.TemporaryDirectory(prefix="etude-upload-", dir=_roomiest_scratch()) as scratch:
        with repository.claimed():
            folder = export(name, Path(scratch, "export"), format, dtype, shape)
            _check_adapter_base(folder, repository)
            point_card_at_hub(folder, repository.name)
            _drop_locations(folder)
            _check_for_secrets(folder, repository.token)
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        visibility = "public" if public else "private"
        logger.info(f"Uploading {size / 1e6:,.1f} MB to {repository.name}, which is {visibility}")
        repository.commit(folder, f"Upload a model from Etude {__version__}")
    return repository.url


def _parse_url(url: str) -> str:
    """Return the `OWNER/NAME` in a URL. An error does not quote it, since it may hold a token."""
    found = _HUB_URL.fullmatch(url.replace("\\", "/"))
    if not found or found[1].partition("/")[0] in _NOT_OWNERS:
        raise ConfigError(
            "An upload goes to hf://OWNER/NAME: your user name or an organisation's, and the model's name, "
            "in letters, digits, `-`, `_` and `.`. It takes no branch and no folder."
        )
    return found[1]


def _roomiest_scratch() -> Path:
    """Return the temporary folder or the cache, whichever has more room. The first is often in memory."""
    places, cache = [Path(tempfile.gettempdir())], Cache().folder
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        if os.access(cache, os.W_OK):
            places.append(cache)
    return max(places, key=lambda place: shutil.disk_usage(place).free)


def _check_adapter_base(folder: Path, repository: HubRepository) -> None:
    """Refuse an adapter that names its base model by a path, which is private and leads nowhere elsewhere."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return
    base = str(read_json(folder / ADAPTER_CONFIG, ModelError).get("base_model_name_or_path"))
    is_name = re.fullmatch(rf"{_NAME}|\w[\w.-]*", base, re.ASCII) and not Path(base).exists()
    if not (is_name and repository.has_model(base)):
        raise ModelError(
            f"The adapter's base model, {base}, is not on the hub, so nobody could load the adapter from "
            "there. Leave out --format peft to upload the merged model, or train from a model's hub name."
        )


def _drop_locations(folder: Path) -> None:
    """Remove from the configs the paths and URLs that a base model's files came with."""

    def without_locations(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: without_locations(item) for key, item in value.items() if not _is_location(key, item)
            }
        return list(map(without_locations, value)) if isinstance(value, list) else value

    for path in folder.rglob("*config*.json"):
        config = json.loads(path.read_bytes())
        cleaned = without_locations(config)
        if cleaned != config and path.name != ADAPTER_CONFIG:  # whose base is known to be on the hub
            write_files(path.parent, {path.name: to_json(cleaned)})


def _is_location(key: str, value: Any) -> bool:
    if not (isinstance(value, str) and _LOCATION_FIELD.fullmatch(key)):
        return False
    return key.endswith("name_or_path") or is_url(value) or len(PureWindowsPath(value).parts) > 1


def _check_for_secrets(folder: Path, token: str) -> None:
    """Refuse text that gives the user away. It is their own, such as a card, and so not Etude's to edit."""
    secrets = {
        "your token for the hub": re.escape(token),
        "a URL with a password": _URL_WITH_PASSWORD.pattern,
    }
    home = expand_user("~")
    if home.name:  # in a container it may be the root. JSON doubles each backslash.
        separated = r"[/\\]+".join(map(re.escape, re.split(r"[/\\]", str(home))))
        secrets["the path of your home folder"] = rf"(?<![\w.-]){separated}(?![\w-])"
    for path in sorted(folder.rglob("*")):
        is_text = path.suffix in (".json", ".md", ".jinja") or path.name == "Modelfile"
        if is_text and path.name not in _VOCABULARIES:
            text = path.read_text(encoding="utf-8", errors="replace")
            for what, pattern in secrets.items():
                if re.search(pattern, text):
                    raise ModelError(
                        f"The export's {path.relative_to(folder).as_posix()} has {what}, so nothing was "
                        "uploaded. Export to a folder, take that out, and upload the folder with `hf upload`."
                    )
