"""Fake tensors, which run PyTorch code without its arithmetic or its memory.

A fake tensor is an ordinary one on the CPU, but all lie on the same untouched pages, which read as zeros.
An operation on one is not run: the meta device gives the shape of its result, which is fake too. The batch
and all that follows from it alone stay real, so code that reads their values takes its usual path. PyTorch's
own `FakeTensorMode` would stop at the first such read.
"""

import mmap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from etude.hf.backend.widened_weights import Widened

_MAX_REAL_BYTES = 2**24  # a larger result is fake, even if its inputs are real
_MIN_REGION_BYTES = 2**28


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class FakeTensors(TorchDispatchMode):
    """Within this mode, an operation on a fake tensor is skipped, and gives a fake result."""

    def __init__(self) -> None:
        super().__init__()
        self._tracker: Callable[..., None] | None = None
        self._region: mmap.mmap | None = None
        self._pointers: set[int] = set()
        self._results: dict[Any, Any] = {}  # of `_infer_result`

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and the guard would double the cost of each operation

    def like(self, tensor: Tensor | _TensorSpec) -> Tensor:
        """Return a fake tensor with the same shape, strides and dtype."""
        shape, stride, dtype = _to_spec(tensor) if isinstance(tensor, Tensor) else tensor
        if 0 in shape:
            return torch.empty_strided(shape, stride, dtype=dtype)
        span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
        if self._region is None or len(self._region) < span * dtype.itemsize:
            self._region = _map_zero_pages(max(_MIN_REGION_BYTES, span * dtype.itemsize))
        flat = torch.frombuffer(self._region, dtype=dtype, count=span)
        self._pointers.add(flat.data_ptr())
        return flat.as_strided_(shape, stride)

    def is_fake(self, tensor: Tensor) -> bool:
        """Return whether the tensor has no values. A sparse one is a fake embedding's gradient."""
        return tensor.is_sparse or tensor.untyped_storage().data_ptr() in self._pointers

    @contextmanager
    def reporting_to(self, tracker: Callable[[Any, Sequence[Any], Any], None]) -> Iterator[None]:
        """Within the block, call `tracker` with each operation, its arguments and its result."""
        self._tracker = tracker
        try:
            yield
        finally:
            self._tracker = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Widened in types:  # it comes back here with the weight that it stands for
            return NotImplemented
        if _is_view(func):
            return func(*args, **kwargs or {})
        result = self._run(func, args, kwargs or {})
        if self._tracker:
            self._tracker(func, args, result)
        return result

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = list(iter_tensors([args, list(kwargs.values())]))
        if any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        fake = any(map(self.is_fake, inputs))
        if func._schema.is_mutable:
            return self._skip_in_place(func, args, kwargs) if fake else func(*args, **kwargs)
        if any(tensor.is_sparse for tensor in inputs):  # an embedding's gradient, which is added in place
            dense = [tensor for tensor in inputs if not tensor.is_sparse]
            return dense[0] if dense and func is torch.ops.aten.add.Tensor else func(*args, **kwargs)
        key = func, _map_nested(args, _to_spec), _map_nested(tuple(kwargs.items()), _to_spec)
        if key not in self._results:
            self._results[key] = _infer_result(func, args, kwargs)
        specs, size = self._results[key]
        if specs is None or not (fake or size > _MAX_REAL_BYTES or "empty" in func.__name__):
            return func(*args, **kwargs)
        return _map_nested(specs, self.like, _TensorSpec)

    def _skip_in_place(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Stand in for an operation that writes to some of its arguments, and returns those."""
        written = [args[at] if at < len(args) else kwargs[name] for at, name in _written_arguments(func)]
        for tensor in iter_tensors(written):
            if not self.is_fake(tensor):
                tensor.zero_()
        returned = len(func._schema.returns)
        return None if not returned else written[0] if returned == 1 else tuple(written)


def iter_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested lists and tuples."""
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from iter_tensors(item)


def _map_nested(value: Any, change: Callable[[Any], Any], kind: type = Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, list | tuple):
        return tuple([_map_nested(item, change, kind) for item in value])
    return value


def _to_spec(tensor: Tensor) -> _TensorSpec:
    return _TensorSpec(tensor.shape, tensor.stride(), tensor.dtype)


def _infer_result(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, int]:
    """Return the specs of an operation's result, or None if it depends on values, and its bytes."""

    def to_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    named = {name: _map_nested(value, to_meta) for name, value in kwargs.items()}
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        named["device"] = torch.device("meta")
    try:
        result = func(*_map_nested(args, to_meta), **named)
        specs, sizes = _map_nested(result, _to_spec), [tensor.nbytes for tensor in iter_tensors(result)]
    except Exception:  # or its arguments are wrong, which running it will show
        return None, 0
    return specs if sizes else None, sum(sizes)


@cache
def _is_view(func: Any) -> bool:
    unmarked = func.__name__.startswith(("_unsafe_view", "unsafe_split", "_sparse_coo_tensor"))
    return func.is_view or torch.Tag.inplace_view in func.tags or unmarked


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def _map_zero_pages(size: int) -> mmap.mmap:
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, size)
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:  # more than the machine has; pages that cannot be written do not count towards that
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
