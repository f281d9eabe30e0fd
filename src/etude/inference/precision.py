"""Running a loaded network in 16 bits, so that whatever calls it need not know.

Each method by which a pass enters the network turns autocast on for that call alone, and returns fp32. So
pooling, softmaxes and losses are in fp32, and a caller is never left under autocast.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from etude.errors import ModelError
from etude.model.backbone import ModelOutput
from etude.model.frozen import find_vocabulary_layers
from etude.model.heads import TaskNetwork
from etude.model.layers import OutputLayer
from etude.model.networks import HeadOutput, Network
from etude.model.transformer import Trace
from etude.ops.cross_entropy import SoftTargets, TokenLoss, cross_entropy
from etude.ops.dispatch import kernel_works

_LOGITS_AT_ONCE = 2**27
_is_checked = ContextVar("is_checked", default=False)  # by whatever made this call


def autocast_passes(network: Network, dtype: torch.dtype) -> ExitStack:
    """Make the passes of a network that has its weights compute in `dtype`. In fp32 nothing changes.

    Used as a context manager, it does so only within the block.
    """
    undo = ExitStack()
    if dtype == torch.float32:
        return undo
    wrap = partial(_wrap, undo)
    device = network.device
    entries: list[tuple[Any, str]] = [(network, name) for name in ("outputs", "traced", "states", "loss")]
    entries += [(network.backbone, "forward"), (network.hf_model, "forward"), (network.hf_model, "generate")]
    for layer in find_vocabulary_layers(network):
        is_whole = isinstance(layer, OutputLayer) and type(layer).forward is OutputLayer.forward
        if is_whole and layer.weight.dtype == dtype and _has_fp32_product(device, dtype):
            wrap(layer, "forward", partial(_unrounded_logits, layer))
            wrap(layer, "loss", partial(_unrounded_loss, layer))
        entries += [(layer, "forward"), (layer, "loss")]
    for owner, name in entries:
        if hasattr(owner, name):
            wrap(owner, name, partial(_run_in, device, dtype))
    if isinstance(network, TaskNetwork):  # 8 bits would leave a regression three digits at best
        for head_layer in (*network.poolers(), network.output_layer):
            wrap(head_layer, "forward", _run_in_fp32)
    return undo


@contextmanager
def without_overflow_checks() -> Iterator[None]:
    """Leave it to the caller to refuse values that are not finite, in a wait that it has to make anyway."""
    token = _is_checked.set(True)
    try:
        yield
    finally:
        _is_checked.reset(token)


def _wrap(undo: ExitStack, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace one object's method with `wrapper`, whose first argument is that method."""
    method = getattr(owner, name)
    if name in vars(owner):
        undo.callback(vars(owner).__setitem__, name, method)
    else:
        undo.callback(vars(owner).pop, name)
    vars(owner)[name] = update_wrapper(partial(wrapper, method), method)


def _run_in(
    device: torch.device, dtype: torch.dtype, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    checks = dtype == torch.float16 and not _is_checked.get()  # only the outermost call, since a check waits
    with without_overflow_checks(), torch.autocast(device.type, dtype):
        result = method(*args, **kwargs)
    return _map_values(_refuse_overflow if checks else Tensor.float, result)


def _map_values(change: Callable[[Tensor], Tensor], result: Any) -> Any:
    """Apply `change` to the states, logits or losses in the result of a pass."""
    if isinstance(result, Tensor):
        return change(result)
    if isinstance(result, ModelOutput):
        return result._replace(hidden_states=change(result.hidden_states))
    if isinstance(result, HeadOutput):
        return result._replace(values=change(result.values))
    if isinstance(result, TokenLoss):
        return result._replace(each=change(result.each))
    if isinstance(result, Trace):
        result.states[:] = [*map(Tensor.float, result.states[:-1]), change(result.states[-1])]
    elif getattr(result, "logits", None) is not None:  # from a `transformers` model
        result.logits = change(result.logits)
    return result


def _refuse_overflow(values: Tensor) -> Tensor:
    """Return the values in fp32. An overflow in any layer before them has made some infinite or NaN."""
    if not values.isfinite().all():
        raise ModelError(
            "The model's values overflow fp16, whose largest is 65,504. Set the precision to bf16 or fp32."
        )
    return values.float()


def _run_in_fp32(forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    with torch.autocast(input.device.type, enabled=False):
        return forward(input.float())


def _unrounded_logits(layer: nn.Linear, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Multiply in 16 bits, but keep the sums in fp32. Near -100, where GPT-2's are, bf16 has steps of 0.5."""
    if torch.is_grad_enabled():
        return forward(input)
    weight = getattr(layer.weight, "stored", layer.weight)  # the transformers backend disguises it in a pass
    logits = torch.mm(input.flatten(0, -2).to(weight.dtype), weight.T, out_dtype=torch.float32)
    return (logits if layer.bias is None else logits.add_(layer.bias)).unflatten(0, input.shape[:-1])


def _unrounded_loss(
    layer: nn.Linear,
    loss: Callable[..., TokenLoss],
    hidden: Tensor,
    targets: Tensor,
    soft: SoftTargets | None = None,
) -> TokenLoss:
    """Score some tokens at a time from the unrounded logits. The fused loss would round them."""
    if torch.is_grad_enabled() or soft is not None:
        return loss(hidden, targets, soft)
    size = max(1, _LOGITS_AT_ONCE // layer.out_features)
    parts = map(cross_entropy, map(layer, hidden.split(size)), targets.split(size))
    totals, each, best, _ = zip(*parts, strict=True)
    return TokenLoss(torch.stack(totals).sum(), torch.cat(each), torch.cat(best))


@cache
def _has_fp32_product(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether a product of 16-bit matrices can give fp32, which only CUDA's can."""

    def trial(values: Tensor) -> tuple[Tensor, Tensor]:
        x = values.view(32, 32).to(dtype)
        return torch.mm(x, x.T, out_dtype=torch.float32), x.float() @ x.float().T

    return device.type == "cuda" and kernel_works("The product with a result in fp32", device, trial)
