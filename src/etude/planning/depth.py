"""Rehearsing a deep network in the time of a shallow one: of blocks that are alike, one stands for all."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from etude.model.attention import Context
from etude.model.transformer import Transformer
from etude.planning.ledger import Excerpt, Ledger

_FEWEST_LAYERS = 8


def abridge(root: nn.Module, ledger: Ledger) -> None:
    """The first and the last block always run, since what is around them differs."""
    for transformer in root.modules():
        if isinstance(transformer, Transformer) and len(transformer.blocks) >= _FEWEST_LAYERS:
            kinds: dict[Any, _Alike] = {}
            for block in transformer.blocks[1:-1]:
                kind = tuple((parameter.shape, parameter.requires_grad) for parameter in block.parameters())
                first = kind not in kinds
                alike = kinds.setdefault(kind, _Alike(ledger))
                block.forward = alike.wrapped(block.forward, first)


class _Alike:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._excerpt = ledger, Excerpt([], 0.0)

    def wrapped(self, forward: Callable[..., Any], first: bool) -> Callable[..., Any]:
        def run(x: Tensor, context: Context, *others: Any) -> Any:
            if first:
                with self._ledger.excerpt() as self._excerpt:
                    outputs = forward(x, context, *others)
                if x.requires_grad:
                    self._ledger.repeat_backward(self._excerpt, x, outputs[0])
                return outputs
            if context.probed or context.like is not None:
                return forward(x, context, *others)
            self._ledger.repeat(self._excerpt)
            return x, None, None

        return run
