"""Files of tensors, read and written one tensor at a time. Reading one never runs code."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from etude.errors import ModelError

_CODES = {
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


class LazyTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    dtype: torch.dtype = torch.float32  # to write it as

    @classmethod
    def of(cls, tensor: Tensor) -> "LazyTensor":
        return cls(tuple(tensor.shape), tensor.detach, tensor.dtype)


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor]) -> None:
    """As safetensors. The library's own writer needs them all in memory at once."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which keeps each aligned
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        shape, _, dtype = tensors[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            values = tensors[name].read().to("cpu", tensors[name].dtype).contiguous()
            file.write(values.view(-1).view(torch.uint8).numpy().data)


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    with _explaining_failure(path):
        if path.suffix != ".safetensors":
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            return {name: LazyTensor.of(value) for name, value in loaded.items() if isinstance(value, Tensor)}
        with safe_open(path, "pt") as file:
            names = file.keys()
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    return {name: LazyTensor(shape, partial(_read, path.absolute(), name)) for name, shape in shapes.items()}


def _read(path: Path, name: str) -> Tensor:
    """A mapping of the file stays resident until it is dropped, so each tensor gets its own."""
    with _explaining_failure(path), safe_open(path, "pt") as file:
        return file.get_tensor(name)


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise ModelError(f"{path} holds more than tensors, and loading it could run code.") from None
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"Cannot read the tensors in {path}: {error}") from None
