"""The vocabulary projection and its loss in one, a chunk of tokens at a time.

Logits, softmax and both gradients pass through one reused buffer, so the [tokens, vocabulary]
matrix never exists and the backward pass has only to scale what the forward pass found.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_CPU_CHUNK_ELEMENTS = 2**23  # enough for efficient products, and about the last-level cache
_ACCELERATOR_CHUNK_ELEMENTS = 2**27
_FEWEST_ROWS = 512  # below this, reading the weight for each chunk costs more than the product
_MOST_FP16_ROWS = 1024  # the weight's gradient sums over them, and no loss scale guards that sum


class TokenLoss(NamedTuple):
    total: Tensor  # the sum, which carries the gradient
    each: Tensor  # [tokens], without gradient
    best: Tensor | None  # [tokens]: the likeliest ids. They cost a pass, so only when not training.


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, chunk_rows: int | None = None
) -> TokenLoss:
    """hidden: [tokens, width], of scored positions only; weight: [vocabulary, width]; targets: [tokens]"""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    elements = _CPU_CHUNK_ELEMENTS if device == "cpu" else _ACCELERATOR_CHUNK_ELEMENTS
    rows = chunk_rows or max(_FEWEST_ROWS, elements // len(weight))
    if dtype == torch.float16:
        rows = min(rows, _MOST_FP16_ROWS)
    if not torch.is_grad_enabled():  # `needs_input_grad` does not know about no_grad
        hidden, weight, bias = hidden.detach(), weight.detach(), None if bias is None else bias.detach()
    with torch.autocast(device, enabled=False):
        best = None if torch.is_grad_enabled() else torch.empty_like(targets)
        total, each = _LinearCrossEntropy.apply(hidden, weight, bias, targets, best, rows, dtype)
    return TokenLoss(total, each, best)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        best: Tensor | None,
        rows: int,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        grad_hidden, grad_weight, grad_bias = ctx.gradients = [
            (torch.empty_like if len(hidden) else torch.zeros_like)(tensor)
            if tensor is not None and needed
            else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        exact = torch.promote_types(weight.dtype, torch.float32)
        table = weight.to(dtype)
        losses = hidden.new_empty(len(hidden), dtype=exact)
        buffer = table.new_empty(min(rows, len(hidden)), len(table))
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            states, wanted = hidden[chunk].to(dtype), targets[chunk, None]
            scores = torch.mm(states, table.T, out=buffer[: len(states)]).to(exact)
            if bias is not None:
                scores += bias
            scores = torch.log_softmax(scores, dim=1, out=scores if scores.is_cpu else None)
            torch.neg(scores.gather(1, wanted).squeeze(1), out=losses[chunk])
            if best is not None:
                best[chunk] = scores.max(dim=1).indices
            if not any(ctx.needs_input_grad):
                continue
            scores.exp_().scatter_(1, wanted, torch.expm1(-losses[chunk, None]))  # softmax - one-hot
            errors = scores.to(dtype)
            if grad_hidden is not None:
                grad_hidden[chunk] = errors @ table
            if grad_weight is not None and grad_weight.dtype == dtype:
                grad_weight.addmm_(errors.T, states, beta=1 if start else 0)
            elif grad_weight is not None:
                _accumulate(grad_weight, errors.T @ states, first=not start)
            if grad_bias is not None:
                _accumulate(grad_bias, scores.sum(dim=0), first=not start)
        ctx.mark_non_differentiable(losses)
        return losses.sum(), losses

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Giving up our references lets autograd keep these tensors instead of copying them.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("the fused loss can be differentiated only once")
        return (
            *(None if grad is None else grad.mul_(grad_total) for grad in gradients),
            None,
            None,
            None,
            None,
        )


def _accumulate(total: Tensor, part: Tensor, first: bool) -> None:
    """The first chunk overwrites, which spares filling a vocabulary-sized tensor with zeros."""
    (total.copy_ if first else total.add_)(part)
