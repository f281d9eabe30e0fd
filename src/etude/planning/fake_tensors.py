"""Running PyTorch code without its arithmetic or its memory.

A hollow tensor is an ordinary one on the CPU, but all lie on the same untouched pages, which read as zeros.
An operation on one is not run: the meta device gives the shape of its result, which is hollow too. The
batch and all that follows from it alone stay real, so code that looks at them takes its usual way. PyTorch's
own fake tensors would stop at the first such look.
"""

import mmap
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_LARGEST_REAL_BYTES = 2**24
_SMALLEST_REGION = 2**28

Witness = Callable[[Any, Sequence[Any], Any], None]  # gets each operation, its arguments and its result


class _Form(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Form":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    @property
    def span(self) -> int:
        steps = zip(self.shape, self.stride, strict=True)
        return 0 if 0 in self.shape else 1 + sum((size - 1) * stride for size, stride in steps)


class Hollow(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.witness: Witness | None = None
        self._region: mmap.mmap | None = None
        self._addresses: set[int] = set()
        self._results: dict[Any, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and the guard would double the cost of each operation

    def like(self, tensor: Tensor) -> Tensor:
        return self._made(_Form.of(tensor))

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_sparse or tensor.untyped_storage().data_ptr() in self._addresses

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _only_views(func):
            return func(*args, **kwargs or {})
        result = self._run(func, args, kwargs or {})
        if self.witness:
            self.witness(func, args, result)
        return result

    def _run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = list(tensors_in([args, list(kwargs.values())]))
        if any(tensor.is_meta for tensor in inputs) or str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs)
        hollow = any(map(self.holds, inputs))
        if func._schema.is_mutable:
            return self._skipped(func, args, kwargs) if hollow else func(*args, **kwargs)
        if any(tensor.is_sparse for tensor in inputs):  # a table's gradient, which is added in place
            dense = [tensor for tensor in inputs if not tensor.is_sparse]
            return dense[0] if dense and func is torch.ops.aten.add.Tensor else func(*args, **kwargs)
        key = func, _each(args, _Form.of), _each(tuple(kwargs.items()), _Form.of)
        if key not in self._results:
            self._results[key] = _forms_of_result(func, args, kwargs)
        forms, size = self._results[key]
        if forms is None or not (hollow or size > _LARGEST_REAL_BYTES or "empty" in func.__name__):
            return func(*args, **kwargs)
        return _each(forms, self._made, _Form)

    def _skipped(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An operation that writes to some of its arguments, and returns those."""
        written = [args[at] if at < len(args) else kwargs[name] for at, name in _written(func)]
        for tensor in tensors_in(written):
            if not self.holds(tensor):
                tensor.zero_()
        returned = len(func._schema.returns)
        return None if not returned else written[0] if returned == 1 else tuple(written)

    def _made(self, form: _Form) -> Tensor:
        if not (size := form.span * form.dtype.itemsize):
            return torch.empty_strided(form.shape, form.stride, dtype=form.dtype)
        if self._region is None or len(self._region) < size:
            self._region = _untouched(max(_SMALLEST_REGION, size))
        flat = torch.frombuffer(self._region, dtype=form.dtype, count=form.span)
        self._addresses.add(flat.data_ptr())
        return flat.as_strided_(form.shape, form.stride)


def tensors_in(value: Any) -> Iterator[Tensor]:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from tensors_in(item)


def _each(value: Any, change: Callable[[Any], Any], kind: type = Tensor) -> Any:
    if isinstance(value, kind):
        return change(value)
    return tuple([_each(item, change, kind) for item in value]) if isinstance(value, list | tuple) else value


def _forms_of_result(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, int]:
    """And its bytes. None if the operation has to be run, since its result's shape depends on values."""

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    named = {name: _each(value, on_meta) for name, value in kwargs.items()}
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        named["device"] = torch.device("meta")
    try:
        result = func(*_each(args, on_meta), **named)
        forms, size = _each(result, _Form.of), sum(tensor.nbytes for tensor in tensors_in(result))
    except Exception:  # or its arguments are wrong, which running it will show
        return None, 0
    return forms if any(True for _ in tensors_in(result)) else None, size


@cache
def _only_views(func: Any) -> bool:
    unmarked = func.__name__.startswith(("_unsafe_view", "unsafe_split", "_sparse_coo_tensor"))
    return func.is_view or torch.Tag.inplace_view in func.tags or unmarked


@cache
def _written(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments)
    return [(at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write]


def _untouched(size: int) -> mmap.mmap:
    if not hasattr(mmap, "MAP_PRIVATE"):
        return mmap.mmap(-1, size)
    try:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError:  # more than the machine has, which it does not count if that cannot be written
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
