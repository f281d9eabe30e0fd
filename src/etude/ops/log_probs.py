"""Each target's log-probability with its gradient, without the [tokens, vocabulary] matrix of logits.

The fused cross-entropy finds its gradients in the forward pass, so it has to know by then what each token
counts for. A loss such as DPO's tells that only in the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from etude.ops.cross_entropy import AddedRows, TokenLoss, VocabularySplit, linear_cross_entropy


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    split: VocabularySplit | None = None,
    rows: AddedRows | None = None,
) -> Tensor:
    """Return [tokens] of log-probabilities, for the arguments of `linear_cross_entropy`."""
    if not torch.is_grad_enabled():
        return -linear_cross_entropy(hidden, weight, bias, targets, split=split, rows=rows).each
    return _LogProbs.apply(hidden, weight, bias, rows and rows.update, targets, split, rows and rows.ids)


class _LogProbs(torch.autograd.Function):
    """Under a frozen layer, it keeps each token's gradient to scale. Else it computes the logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        update: Tensor | None,
        targets: Tensor,
        split: VocabularySplit | None,
        ids: Any,
    ) -> Tensor:
        device = hidden.device.type
        dtype, is_cast = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

        def score(inputs: list[Any], token_weights: Tensor | None = None) -> TokenLoss:
            states, matrix, offsets, added = inputs
            rows = None if added is None else AddedRows(ids, added)
            with torch.autocast(device, dtype, enabled=is_cast):
                return linear_cross_entropy(
                    states, matrix, offsets, targets, split=split, rows=rows, token_weights=token_weights
                )

        ctx.score, ctx.is_frozen = score, not any(ctx.needs_input_grad[1:4])
        if not ctx.is_frozen:
            ctx.save_for_backward(hidden, weight, bias, update)
            return -score([hidden, weight, bias, update]).each
        with torch.enable_grad():
            states = hidden.detach().requires_grad_()
            loss = score([states, weight, bias, update])
            ctx.save_for_backward(*torch.autograd.grad(loss.total, states))
        return -loss.each

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_frozen:
            return ctx.saved_tensors[0] * -grad[:, None], *[None] * 6
        saved = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        inputs = [x if x is None else x.detach().requires_grad_(needed) for x, needed in saved]
        trained = [x for x in inputs if x is not None and x.requires_grad]
        # The logits' gradient may be in fp16, so it takes only the weights' proportions.
        scale = grad.abs().amax().clamp_min(torch.finfo(grad.dtype).tiny)
        with torch.enable_grad():
            found = iter(torch.autograd.grad(ctx.score(inputs, grad / scale).total, trained, -scale))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
