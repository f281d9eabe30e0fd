"""Reading a model's licence from the front matter of its card, in the hub's own fields."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from etude.errors import ModelError
from etude.hf.download import ADAPTER_CONFIG, find_file
from etude.utils.files import MODEL_CARD, read_json
from etude.utils.logging import logger

LICENSE_FILE = "etude_license.json"  # an inherited file, since runs and checkpoints have no card to hold it
License = dict[str, str | list[str]]  # any of `license`, `license_name` and `license_link`

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", re.DOTALL)
_CACHED = re.compile(r"/models--([^/]+)/snapshots/([^/]+)$")
_LONGEST_FIELD = 500


def find_license(find: Callable[[str], Path | None]) -> License:
    """Return the licence that a model's card names, or else the one that it inherited, or none.

    `find` returns a file of the model's folder. A model is of use without its card, so a hub that does not
    give that is only a warning.
    """
    try:
        if terms := _find_own_license(find):
            return terms
        adapter = find(ADAPTER_CONFIG)  # whose card, as `peft` writes it, names none
        base = read_json(adapter, ModelError).get("base_model_name_or_path") if adapter else None
        return _find_own_license(partial(find_file, base)) if base and isinstance(base, str) else {}
    except ModelError:
        logger.warning("the model's card could not be fetched, so what is made from it will name no licence")
        return {}


def _find_own_license(find: Callable[[str], Path | None]) -> License:
    card = find(MODEL_CARD)
    if card and (named := read_license(card)):
        return named
    stored = find(LICENSE_FILE)
    return check_license(read_json(stored, ModelError)) if stored else {}


def read_license(card: Path) -> License:
    """Return the licence in a card's front matter, or none if that is missing or is not YAML."""
    try:
        found = _FRONT_MATTER.match(card.read_text(encoding="utf-8-sig", errors="replace"))
        metadata = yaml.safe_load(found[1]) if found else None
    except (OSError, ValueError, RecursionError, yaml.YAMLError):
        return {}
    if not isinstance(metadata, dict):
        return {}
    link, cached = metadata.get("license_link"), _CACHED.search(card.parent.as_posix())
    if cached and isinstance(link, str) and ":" not in link:  # a file in the model's own repository
        repository, file = cached[1].replace("--", "/"), quote(link.removeprefix("./"), errors="replace")
        metadata["license_link"] = f"https://huggingface.co/{repository}/blob/{cached[2]}/{file}"
    return check_license(metadata)


def check_license(metadata: Mapping[str, Any]) -> License:
    """Return the licence's fields that another card can repeat. A link to a file that it lacks is not one."""
    names = metadata.get("license")
    if not names or not all(map(_is_short_text, names if isinstance(names, list) else [names])):
        return {}
    fields: License = {"license": names}
    if _is_short_text(metadata.get("license_name")):
        fields["license_name"] = metadata["license_name"]
    if _is_public_url(metadata.get("license_link")):
        fields["license_link"] = metadata["license_link"]
    return fields


def _is_short_text(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _LONGEST_FIELD and value.isprintable()


def _is_public_url(value: Any) -> bool:
    return _is_short_text(value) and re.fullmatch(r"https?://[^\s/@]+([/?#]\S*)?", value) is not None
