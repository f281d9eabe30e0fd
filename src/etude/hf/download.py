"""The files of a model folder, and downloading them from the Hugging Face hub into its cache.

The name of a hub model may end in a revision, as in `OWNER/NAME@v1`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import huggingface_hub  # cheap: it loads its parts on first use

from etude.config.fields import split_revision
from etude.config.settings import validate_stored
from etude.errors import ModelError, first_line
from etude.utils.files import display_path, read_json

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
WEIGHTS_FILE, PICKLE_FILE = "model.safetensors", "pytorch_model.bin"
# In order of preference. An index lists the shards of a large model.
WEIGHT_FORMATS = (WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", PICKLE_FILE, f"{PICKLE_FILE}.index.json")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHT_FORMATS = ("adapter_model.safetensors", "adapter_model.bin")

_names: dict[Path, str] = {}  # what the user called each model, by its folder in the hub's cache


def is_adapter(model: str) -> bool:
    """Return whether a folder or a hub name is that of an adapter in `peft`'s format.

    The hub is asked only about a model that is new to the cache, so that one which is there needs no hub.
    """
    if Path(model).exists() or not _is_hub_name(model):
        return Path(model, ADAPTER_CONFIG).is_file()
    with suppress(ModelError):  # then asking for its config fails too, and says why
        for file in (ADAPTER_CONFIG, CONFIG_FILE):
            with _hub_errors(model):
                if _find_cached(model, file):
                    return file == ADAPTER_CONFIG
        return download_optional(model, ADAPTER_CONFIG) is not None
    return False


def _is_hub_name(name: str) -> bool:
    name = split_revision(name)[0]
    is_path = "/" in name and Path(name).parent.is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not is_path


def find_file(model: str, file: str) -> Path | None:
    """Return a file of a model that is a folder or is on the hub, or None if the model has no such file."""
    path = Path(model, file) if Path(model).exists() else download_optional(model, file)
    return path if path and path.is_file() else None


def find_folder(model: str) -> Path | None:
    """Return a model's own folder, or else that of its revision in the hub's cache, if it is there."""
    if Path(model).is_dir():
        return Path(model)
    config = _find_cached(model, CONFIG_FILE)
    return config.parent if config else None


def is_offline() -> bool:
    """Return whether HF_HUB_OFFLINE is set."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def download_config(name: str) -> Path:
    """Download the config of the hub model `name`, and return the model's folder in the cache."""
    if not _is_hub_name(name):
        raise ModelError(f"There is no model at {name}.")
    with _hub_errors(name):
        return _download(name, CONFIG_FILE).parent


def download_optional(name: str, file: str) -> Path | None:
    """Download a file of a hub model, or return None if the model has no such file.

    An unreachable hub is an error, unless the cache remembers that the file is absent, or the user has set
    HF_HUB_OFFLINE and so vouches for the cache.
    """
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    with _hub_errors(name):
        try:
            return _download(name, file)
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror of the hub may answer 404 without the header that the client knows absence by.
            response = getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND:
                _cache_absence(name, file)
                return None
            known_absent = _look_in_cache(name, file) is not None
            if known_absent or is_offline():
                return None
            raise ModelError(
                f"The hub cannot be reached, and the cache does not have {file} of {name}, or say that "
                "there is none. Try again, or set HF_HUB_OFFLINE=1 if the cache holds the whole model."
            ) from None


def download_matching(name: str, pattern: re.Pattern[str]) -> bool:
    """Download a hub model's files of these names, and return whether the cache is sure to have them all."""
    with suppress(ModelError), _hub_errors(name):
        repository, revision = split_revision(name)
        for file in filter(pattern.fullmatch, huggingface_hub.list_repo_files(repository, revision=revision)):
            if not _find_cached(name, file):
                _download(name, file)
        return True
    return False


def download_weights(name: str) -> Path:
    """Download a hub model's weights in one format, and return the model's folder in the cache."""
    # With the format that is in the cache first, the hub need not say that it lacks the others.
    cached = [file for file in WEIGHT_FORMATS if _find_cached(name, file)]
    for file in dict.fromkeys((*cached, *WEIGHT_FORMATS)):
        if path := download_optional(name, file):
            with _hub_errors(name):
                for shard in list_shards(path):
                    if shard != path:
                        _download(name, shard.name)
            return path.parent
    if is_offline():
        raise ModelError(
            f"The cache lacks the weights of {name}, and HF_HUB_OFFLINE keeps the hub out of reach."
        )
    raise ModelError(f"{name} has no PyTorch weights on the hub.")


def list_shards(path: Path) -> list[Path]:
    """Return the files that an index of weights names. Any other file of weights is its own only shard."""
    if path.suffix != ".json":
        return [path]
    index = read_json(path, ModelError)
    weight_map = validate_stored(dict[str, str], index.get("weight_map"), f"{path}: weight_map")
    names = sorted(set(weight_map.values()))
    if not all(map(is_plain_filename, names)):
        raise ModelError(f"{path} names a file outside its folder.")
    return [path.parent / name for name in names]


def is_plain_filename(name: str) -> bool:
    """Return whether a name stays inside its folder, on any operating system."""
    return name.strip(". ") != "" and not re.search(r"[/\\:\0]", name)


def restore_model_names(text: str) -> str:
    """Replace the folder of each hub model in a message with the name by which the user asked for it."""
    for folder, name in list(_names.items()):
        if folder.name in text:
            text = text.replace(str(folder), name).replace(display_path(folder), name)
    return text


def _download(name: str, file: str) -> Path:
    repository, revision = split_revision(name)
    return _remember_name(name, file, huggingface_hub.hf_hub_download(repository, file, revision=revision))


def _look_in_cache(name: str, file: str) -> object:
    """Return the path of a cached file, a marker if it is known to be absent, or None if nothing is known."""
    repository, revision = split_revision(name)
    return huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)


def _find_cached(name: str, file: str) -> Path | None:
    found = _look_in_cache(name, file)
    return _remember_name(name, file, found) if isinstance(found, str) else None


def _remember_name(name: str, file: str, path: str) -> Path:
    _names[Path(path).parents[file.count("/")]] = name
    return Path(path)


def _cache_absence(name: str, file: str) -> None:
    """Note in the cache that the model has no such file, as the hub's client itself would."""
    if config := _find_cached(name, CONFIG_FILE) or _find_cached(name, ADAPTER_CONFIG):
        snapshot = config.parent
        mark = snapshot.parents[1] / ".no_exist" / snapshot.name / file
        with suppress(OSError):  # the cache may be read-only
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = first_line(error)
        raise ModelError(f"{name} is not a folder here, and the hub did not give it: {reason}") from None
