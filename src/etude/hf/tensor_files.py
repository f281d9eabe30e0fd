"""Reading and writing files of tensors, one tensor at a time, and telling saved tensors apart by name.

Reading a file never runs code.
"""

import json
import math
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from etude.errors import ModelError
from etude.hf.download import PICKLE_FILE, WEIGHT_FORMATS, WEIGHTS_FILE, list_shards

_SMALL_BYTES = 2**22  # a file up to this size is read once, which is cheaper than opening it for each tensor
_DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
# Older versions of `transformers` saved these constants with the weights.
_CONSTANT = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias|causal_mask|(attn|attention)\.bias)$"
)
_MAX_NAMES_SHOWN = 6


class LazyTensor(NamedTuple):
    """A tensor whose values are not read, or computed, until `read` is called."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    dtype: torch.dtype = torch.float32  # that it is stored in, or is to be written as

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        """Wrap a tensor that is already in memory."""
        return cls(tuple(tensor.shape), tensor.detach, tensor.dtype)


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """Write a safetensors file, a tensor at a time. The library's own writer needs them all in memory."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which keeps each aligned
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        shape, _, dtype = tensors[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _DTYPE_CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            values = tensors[name].read().to("cpu", tensors[name].dtype).contiguous()
            file.write(values.view(-1).view(torch.uint8).numpy().data)


def open_weights(folder: Path) -> dict[str, LazyTensor]:
    """Open the weights of a model folder, in whichever format it has them, sharded or not."""
    for name in WEIGHT_FORMATS:
        if (folder / name).is_file():
            shards = map(open_tensors, list_shards(folder / name))
            return {key: value for shard in shards for key, value in shard.items()}
    raise ModelError(f"There is no {WEIGHTS_FILE} or {PICKLE_FILE} in {folder}.")


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    """Open a safetensors file, or one that `torch.save` wrote, and return its tensors by name."""
    with _read_errors(path):
        if not path.is_file():  # a pipe would never answer
            raise OSError("there is no such file.")
        if path.suffix != ".safetensors":
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            return {str(name): LazyTensor.of(value) for name, value in loaded.items() if _has_values(value)}
        with safe_open(path, "pt") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
            headers = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
        read = partial(_read, path.absolute())
        if path.stat().st_size <= _SMALL_BYTES:
            read = partial(_copy_from, cache(partial(_read_all, path.absolute())))
    dtypes = {code: dtype for dtype, code in _DTYPE_CODES.items()}
    return {
        name: LazyTensor(shape, partial(read, name), dtypes.get(code, torch.bfloat16))  # bf16 holds any fp8
        for name, (shape, code) in headers.items()
    }


def _has_values(value: Any) -> bool:
    """Return whether a tensor holds all its values. A pickled one may claim any shape for one, or none."""
    if not isinstance(value, Tensor) or value.is_meta or value.layout != torch.strided:
        return False
    return value.nbytes <= value.untyped_storage().nbytes()


def _read(path: Path, name: str) -> Tensor:
    """Read one tensor. A memory map stays resident until it is dropped, so each tensor gets its own."""
    with _read_errors(path), safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _read_all(path: Path) -> dict[str, Tensor]:
    with _read_errors(path), safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name).clone() for name in names}  # a view would hold the file open


def _copy_from(tensors: Callable[[], dict[str, Tensor]], name: str) -> Tensor:
    return tensors()[name].clone()


@contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise ModelError(f"{path} holds more than tensors, and loading it could run code.") from None
    except Exception as error:  # a damaged pickle fails in any way
        raise ModelError(f"Cannot read the tensors in {path}: {error}") from None


def is_mtp_tensor(tensor: str, config: Mapping[str, Any]) -> bool:
    """Return whether a tensor is of the multi-token prediction layers, which only serving engines run."""
    if re.match(r"(model\.)?mtp[._]", tensor):
        return True
    layers, layer = config.get("num_hidden_layers"), re.match(r"(?:model\.)?layers\.(\d{1,9})\.", tensor)
    spare = config.get("num_nextn_predict_layers")
    return bool(spare and layer and isinstance(layers, int) and int(layer[1]) >= layers)


def without_constants(tensors: Iterable[str]) -> list[str]:
    """Return the names, sorted, without those of buffers that hold nothing learned."""
    return sorted(name for name in tensors if not _CONSTANT.search(name))


def is_in_a_block(tensor: str) -> bool:
    """Return whether a tensor is of a numbered block, and so not of a head or the embeddings."""
    return bool(re.search(r"\.\d+\.", tensor))


def name_suffix(tensor: str) -> str:
    """Return the end of a tensor's name, which is the same in every layer and under any prefix."""
    return ".".join(tensor.split(".")[-2:])


def unused_tensors_warning(model: str, tensors: list[str]) -> str:
    """Return the warning for tensors in a model's blocks that its config does not account for."""
    return (
        f"the weights of {model} have tensors that its config.json has no place for, and that go unused here "
        f"as in transformers: {format_names(tensors)}. If the model was trained with them, correct its "
        "config."
    )


def format_names(tensors: list[str]) -> str:
    """Join the first few names for a message, and count the rest."""
    more = len(tensors) - _MAX_NAMES_SHOWN
    return ", ".join(tensors[:_MAX_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
