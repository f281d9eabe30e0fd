"""The files of a model folder, and downloading them from the Hugging Face hub into its cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

import huggingface_hub  # cheap: it loads its parts on first use

from etude.config.settings import validate_stored
from etude.errors import ModelError, first_line
from etude.utils.files import read_json

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
WEIGHTS_FILE, PICKLE_FILE = "model.safetensors", "pytorch_model.bin"
# In order of preference. An index lists the shards of a large model.
WEIGHT_FORMATS = (WEIGHTS_FILE, f"{WEIGHTS_FILE}.index.json", PICKLE_FILE, f"{PICKLE_FILE}.index.json")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHT_FORMATS = ("adapter_model.safetensors", "adapter_model.bin")


def is_adapter(model: str) -> bool:
    """Return whether a folder or a hub name is that of an adapter in `peft`'s format.

    The hub is asked only about a model that is new to the cache, so that one which is there needs no hub.
    """
    if Path(model).exists() or not _is_hub_name(model):
        return Path(model, ADAPTER_CONFIG).is_file()
    with suppress(ModelError):  # then asking for its config fails too, and says why
        for file in (ADAPTER_CONFIG, CONFIG_FILE):
            with _hub_errors(model):
                if isinstance(huggingface_hub.try_to_load_from_cache(model, file), str):
                    return file == ADAPTER_CONFIG
        return download_optional(model, ADAPTER_CONFIG) is not None
    return False


def _is_hub_name(name: str) -> bool:
    is_path = "/" in name and Path(name).parent.is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not is_path


def find_file(model: str, file: str) -> Path | None:
    """Return a file of a model that is a folder or is on the hub, or None if the model has no such file."""
    path = Path(model, file) if Path(model).exists() else download_optional(model, file)
    return path if path and path.is_file() else None


def find_folder(model: str) -> Path | None:
    """Return a model's own folder, or else that of the latest revision whose config is in the hub's cache."""
    if Path(model).is_dir():
        return Path(model)
    config = huggingface_hub.try_to_load_from_cache(model, CONFIG_FILE)
    return Path(config).parent if isinstance(config, str) else None


def is_offline() -> bool:
    """Return whether HF_HUB_OFFLINE is set."""
    return huggingface_hub.constants.HF_HUB_OFFLINE


def download_config(name: str) -> Path:
    """Download the config of the hub model `name`, and return the model's folder in the cache."""
    if not _is_hub_name(name):
        raise ModelError(f"There is no model at {name}.")
    with _hub_errors(name):
        return Path(huggingface_hub.hf_hub_download(name, CONFIG_FILE)).parent


def download_optional(name: str, file: str) -> Path | None:
    """Download a file of a hub model, or return None if the model has no such file.

    An unreachable hub is an error, unless the cache remembers that the file is absent, or the user has set
    HF_HUB_OFFLINE and so vouches for the cache.
    """
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    with _hub_errors(name):
        try:
            return Path(huggingface_hub.hf_hub_download(name, file))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror of the hub may answer 404 without the header that the client knows absence by.
            response = getattr(error.__cause__, "response", None)
            if getattr(response, "status_code", None) == HTTPStatus.NOT_FOUND:
                _cache_absence(name, file)
                return None
            known_absent = huggingface_hub.try_to_load_from_cache(name, file) is not None
            if known_absent or is_offline():
                return None
            raise ModelError(
                f"The hub cannot be reached, and the cache does not have {file} of {name}, or say that "
                "there is none. Try again, or set HF_HUB_OFFLINE=1 if the cache holds the whole model."
            ) from None


def download_matching(name: str, pattern: re.Pattern[str]) -> bool:
    """Download a hub model's files of these names, and return whether the cache is sure to have them all."""
    with suppress(ModelError), _hub_errors(name):
        for file in filter(pattern.fullmatch, huggingface_hub.list_repo_files(name)):
            if not isinstance(huggingface_hub.try_to_load_from_cache(name, file), str):
                huggingface_hub.hf_hub_download(name, file)
        return True
    return False


def download_weights(name: str) -> Path:
    """Download a hub model's weights in one format, and return the model's folder in the cache."""
    # With the format that is in the cache first, the hub need not say that it lacks the others.
    cached = [
        file for file in WEIGHT_FORMATS if isinstance(huggingface_hub.try_to_load_from_cache(name, file), str)
    ]
    for file in dict.fromkeys((*cached, *WEIGHT_FORMATS)):
        if path := download_optional(name, file):
            with _hub_errors(name):
                for shard in list_shards(path):
                    if shard != path:
                        huggingface_hub.hf_hub_download(name, shard.name)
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


def _cache_absence(name: str, file: str) -> None:
    """Note in the cache that the model has no such file, as the hub's client itself would."""
    cached = (huggingface_hub.try_to_load_from_cache(name, each) for each in (CONFIG_FILE, ADAPTER_CONFIG))
    if config := next((path for path in cached if isinstance(path, str)), None):
        snapshot = Path(config).parent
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
