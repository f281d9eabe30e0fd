"""Models on the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from etude.config.stored import validate_stored
from etude.errors import ModelError, first_line
from etude.utils.files import read_json

# In order of preference. An index lists the shards of a large model.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
GENERATION_FILE = "generation_config.json"


def download_config(name: str) -> Path:
    """The local folder for the hub model `name`, holding at least its config."""
    import huggingface_hub

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or ("/" in name and Path(name).parent.is_dir()):
        raise ModelError(f"There is no model at {name}.")
    with _reporting_failure(name):
        return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent


def download_if_there(name: str, file: str) -> Path | None:
    """None only if the model has no such file. Where the hub cannot be asked, that is an error, unless
    the cache remembers its answer, or the user has set HF_HUB_OFFLINE and so vouches for the cache."""
    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    with _reporting_failure(name):
        try:
            return Path(huggingface_hub.hf_hub_download(name, file))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror of the hub may answer 404 without the header that the client knows absence by.
            if (
                getattr(getattr(error.__cause__, "response", None), "status_code", None)
                == HTTPStatus.NOT_FOUND
            ):
                _remember_absence(name, file)
                return None
            known_absent = huggingface_hub.try_to_load_from_cache(name, file) is not None
            if known_absent or huggingface_hub.constants.HF_HUB_OFFLINE:
                return None
            raise ModelError(
                f"The hub cannot be reached, and the cache does not have {file} of {name}, or say that "
                "there is none. Try again, or set HF_HUB_OFFLINE=1 if the cache holds the whole model."
            ) from None


def _remember_absence(name: str, file: str) -> None:
    """In the cache, where and as the client notes the hub's own answer."""
    import huggingface_hub

    if isinstance(config := huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
        snapshot = Path(config).parent
        mark = snapshot.parents[1] / ".no_exist" / snapshot.name / file
        with suppress(OSError):  # the cache may be read-only
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def download_weights(name: str) -> Path:
    """The same folder, with one format of the weights as well."""
    import huggingface_hub

    # With the format that is in the cache first, the hub need not say that it lacks the others.
    cached = [
        file for file in WEIGHT_FILES if isinstance(huggingface_hub.try_to_load_from_cache(name, file), str)
    ]
    for file in dict.fromkeys((*cached, *WEIGHT_FILES)):
        if path := download_if_there(name, file):
            with _reporting_failure(name):
                for shard in list_shards(path):
                    huggingface_hub.hf_hub_download(name, shard.name)
            return path.parent
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        raise ModelError(
            f"The cache lacks the weights of {name}, and HF_HUB_OFFLINE keeps the hub out of reach."
        )
    raise ModelError(f"{name} has no PyTorch weights on the hub.")


def list_shards(path: Path) -> list[Path]:
    if path.suffix != ".json":
        return [path]
    places = validate_stored(
        dict[str, str], read_json(path, ModelError).get("weight_map"), f"{path}: weight_map"
    )
    names = sorted(set(places.values()))
    if not all(map(is_plain_filename, names)):
        raise ModelError(f"{path} names a file outside its folder.")
    return [path.parent / name for name in names]


def is_plain_filename(name: str) -> bool:
    """Whether it names a file in the folder itself, on any system."""
    return name.strip(". ") != "" and not re.search(r"[/\\:\0]", name)


@contextmanager
def _reporting_failure(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = first_line(error)
        raise ModelError(f"{name} is not a folder here, and the hub did not give it: {reason}") from None
