"""For the transformers backend: models whose weights are deferred, as a native network's are.

`transformers` renames, splits and stacks a file's tensors as it loads them, differently for each model. So it
is given stand-ins, which have no values and record what is done to them. A weight's source then reads the
file's tensors and repeats those same operations.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map_only

from etude.hf.tensor_files import LazyTensor
from etude.model.lazy_weights import Source, defer

_aten = torch.ops.aten
# These and the views only move values, so they can work in the file's dtype, which a frozen weight keeps.
_COPIES = (_aten.cat, _aten.stack, _aten.clone, _aten._unsafe_view, _aten.index, _aten.index_select)


class StandIn(Tensor):
    """A tensor on the CPU that has a source in place of values. It refuses to be written to."""

    source: Source
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, like: Tensor, source: Source) -> "StandIn":
        made: StandIn = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )
        made.source = source
        return made

    @property
    def data(self) -> Tensor:
        """Itself. Setting this is the one way to change a tensor that is no operation."""
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not isinstance(values, StandIn) or values.shape != self.shape:
            raise NotImplementedError("it replaces a weight that it has loaded")
        self.source = values.source

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable:
            raise NotImplementedError("it writes to a weight that it has loaded")
        moves = func.is_view or func.overloadpacket in _COPIES
        operands = tree_map_only(cls, lambda x: _Operand(x.source, x.dtype), (args, kwargs or {}))

        def run() -> Any:
            values, named = tree_map_only(_Operand, lambda each: each.read(moves), operands)
            return func(*values, **named)

        if torch.Tag.data_dependent_output in func.tags:  # as when two weights are compared, to tie them
            return run()
        on_meta = tree_map_only(Tensor, _on_meta, (args, kwargs or {}))
        like = func(*on_meta[0], **on_meta[1])
        if isinstance(like, Tensor):
            return cls(like, run)
        return [cls(part, _select(run, index)) for index, part in enumerate(like)]


class _Operand:
    """A stand-in as an operation found it."""

    def __init__(self, source: Source, dtype: torch.dtype) -> None:
        self._source, self._dtype = source, dtype

    def read(self, as_stored: bool) -> Tensor:
        return self._source() if as_stored else self._source().to(self._dtype)


def make_stand_ins(tensors: Mapping[str, LazyTensor], keep: object) -> dict[str, Tensor]:
    """Return a stand-in for each tensor, in fp32. `keep` lives for as long as any of them may be read."""

    def stand_in(tensor: LazyTensor) -> Tensor:
        dtype = torch.float32 if tensor.dtype.is_floating_point else tensor.dtype
        like = torch.empty(tensor.shape, dtype=dtype, device="meta")
        return StandIn(like, lambda: (tensor.read(), keep)[0])

    return {name: stand_in(tensor) for name, tensor in tensors.items()}


def defer_stand_ins(model: nn.Module) -> None:
    """Replace the stand-ins in a loaded model: parameters by deferred ones, and buffers by their values."""
    replacements: dict[Tensor, Tensor] = {}
    for module in model.modules():
        own = (module.named_parameters, module.named_buffers)
        for name, tensor in [pair for kind in own for pair in kind(recurse=False, remove_duplicate=False)]:
            if not isinstance(tensor, StandIn):
                continue
            if tensor not in replacements and name in module._buffers:
                replacements[tensor] = tensor.source().to(tensor.dtype, copy=True)
            elif tensor not in replacements:
                empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                replacements[tensor] = nn.Parameter(empty, tensor.requires_grad)
                defer(replacements[tensor], tensor.source)
            setattr(module, name, replacements[tensor])


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Within the context, this thread's new parameters go to the meta device. Buffers get their values."""
    thread = threading.get_ident()

    def move(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:  # one on meta is being tied
            return parameter
        return nn.Parameter(_on_meta(parameter), parameter.requires_grad)

    with register_module_parameter_registration_hook(move):
        yield


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _select(run: Callable[[], Any], index: int) -> Source:
    return lambda: run()[index]
