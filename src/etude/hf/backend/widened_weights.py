"""Running a `transformers` model whose frozen weights are kept in 16 bits or in NF4.

Its code may do anything with a weight, such as round the activations to that weight's dtype. So within a pass
each small weight is replaced by a tensor that claims to be in fp32, and is widened only by an operation that
needs the values. Autograd saves that tensor, and so no widened copy.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from etude.model.layers import Linear, OutputLayer
from etude.model.networks import find_networks
from etude.ops.linear import linear
from etude.ops.storage import full_shape, is_compact, is_nf4, widen

_aten = torch.ops.aten
_VIEWS = (_aten.t, _aten.transpose, _aten.permute, _aten.select, _aten.slice, _aten.detach, _aten.expand)
_LOOK_UPS = (_aten.embedding, _aten.index, _aten.index_select)
_SWAPPING = threading.Lock()  # a loaded model may be called from several threads
Step = Callable[[Tensor], Tensor]


def widen_in_passes(root: nn.Module) -> None:
    """Make each `transformers` model within `root` compute in fp32 with its small weights, once loaded."""
    for network in find_networks(root):
        if network.hf_model is not None:
            # FSDP gathers a block's weights only for that block's own call.
            for block in network.blocks:
                _wrap_modules(block, set())
            _wrap_modules(network.hf_model, {part for block in network.blocks for part in block.modules()})


class Widened(Tensor):
    """The values of a `stored` weight in a wider dtype, after some `steps` that only view them."""

    stored: Tensor
    steps: Sequence[Step]
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, stored: Tensor, dtype: torch.dtype, steps: Sequence[Step] = ()) -> "Widened":
        """Make the tensor, which takes no memory."""
        shape, strides = full_shape(stored), None
        if steps:
            viewed = _take_steps(torch.empty(shape, device="meta"), steps)
            shape, strides = viewed.shape, viewed.stride()
        made: Any = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=stored.device)
        made.stored, made.steps = stored, steps
        return made

    def read(self) -> Tensor:
        """Return the values as an ordinary tensor."""
        return _take_steps(widen(self.stored, self.dtype), self.steps)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kind, (weight, *others), kwargs = func.overloadpacket, args, kwargs or {}
        if isinstance(weight, Widened):
            stored, dtype, steps = weight.stored, weight.dtype, weight.steps
            if kind is _aten.select and others[0] == 0 and weight.ndim > 2 and not steps:  # one expert
                return cls(stored[others[1]], dtype)
            if kind in _VIEWS:
                return cls(stored, dtype, (*steps, lambda values: func(values, *others, **kwargs)))
            if kind is _aten._to_copy and kwargs.keys() == {"dtype"} and dtype == torch.float32:  # autocast
                return cls(stored, kwargs["dtype"], steps)
            if func is _aten.to.dtype and dtype == torch.float32:  # autocast, in inference mode
                return cls(stored, others[0], steps)
            if kind in _LOOK_UPS and not (steps or is_nf4(stored)):
                return func(stored, *others, **kwargs).to(dtype)
            if func._schema.is_mutable:
                raise RuntimeError(
                    "This model writes to a weight in its pass, so the weight cannot be frozen."
                )
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)


def _take_steps(values: Tensor, steps: Sequence[Step]) -> Tensor:
    for step in steps:
        values = step(values)
    return values


class _Scope:
    """Small weights that are replaced together, for as long as any module around them is running."""

    def __init__(self, places: list[tuple[Any, str]]) -> None:
        self._places, self._stored, self._calls = places, list[Tensor](), 0

    def run(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler decides for itself what to save
            stored = self._replace(lambda _, weight: widen(weight))
            try:
                return forward(*args, **kwargs)
            finally:
                self._restore(stored)
        with _SWAPPING:
            if not self._calls:
                self._stored = self._replace(_disguise)
            self._calls += 1
        try:
            return forward(*args, **kwargs)
        finally:
            with _SWAPPING:
                self._calls -= 1
                if not self._calls:
                    self._restore(self._stored)

    def _replace(self, change: Callable[[nn.Module, Tensor], Tensor]) -> list[Tensor]:
        stored = [module._parameters[name] for module, name in self._places]
        self._restore([change(module, module._parameters[name]) for module, name in self._places])
        return stored

    def _restore(self, weights: list[Tensor]) -> None:
        for (module, name), weight in zip(self._places, weights, strict=True):
            module._parameters[name] = weight


def _disguise(module: nn.Module, weight: Tensor) -> Tensor:
    """Return the weight as one in fp32, or if it is a stack of experts, in the dtype of any autocast.

    Autocast passes their grouped product by, which takes the weight's dtype. LoRA adds to a stack in fp32.
    """
    device, is_stack = weight.device.type, len(full_shape(weight)) == 3 and "Expert" in type(module).__name__
    narrows = is_stack and torch.is_autocast_enabled(device) and not hasattr(module, "lora")
    return Widened(weight, torch.get_autocast_dtype(device) if narrows else torch.float32)


def _wrap_modules(top: nn.Module, skipped: set[nn.Module]) -> None:
    """Give the small weights under `top` one scope, which a call of any module around one of them enters."""
    places = [
        (module, name)
        for module in top.modules()
        for name, weight in module.named_parameters(recurse=False)
        if module not in skipped and is_compact(weight)
    ]
    scope, owners = _Scope(places), {module for module, _ in places}
    for module in top.modules():
        if module in skipped or owners.isdisjoint(module.modules()) or "widens_weights" in vars(module):
            continue
        is_linear = type(module).forward in (nn.Linear.forward, Linear.forward, OutputLayer.forward)
        forward = partial(_run_linear, module) if is_linear else partial(scope.run, module.forward)
        vars(module).update(forward=update_wrapper(forward, module.forward), widens_weights=True)


def _run_linear(layer: Any, input: Tensor) -> Tensor:
    """Take Etude's own kernel, which is faster, and widens a large weight a part at a time."""
    weight = layer.weight
    return linear(input, weight.stored if isinstance(weight, Widened) else weight, layer.bias)
