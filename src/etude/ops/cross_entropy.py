"""The vocabulary projection and its loss in one, a chunk of tokens at a time.

Logits, softmax and both gradients pass through one reused buffer, so the [tokens, vocabulary]
matrix never exists and the backward pass has only to scale what the forward pass found.

A teacher's distribution as a second target, beside the true token (Hinton et al., 2015).

Sampling from a vocabulary projection, a chunk of tokens at a time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.ops.collectives import all_reduce
from etude.ops.dispatch import has_triton


class SoftTargets(NamedTuple):
    """The loss is `hard_weight` times the cross-entropy, and `soft_weight` times the divergence."""

    logits: Callable[[slice], Tensor]  # the teacher's, for some of the tokens; ids beyond them are impossible
    temperature: float
    hard_weight: float
    soft_weight: float

    def probabilities(self, tokens: slice, vocabulary: int) -> Tensor:
        return self.softened(self.logits(tokens), vocabulary)

    def softened(self, logits: Tensor, vocabulary: int) -> Tensor:
        softened = (logits.float() / self.temperature).softmax(dim=1)
        return (
            softened
            if softened.size(1) == vocabulary
            else F.pad(softened, (0, vocabulary - softened.size(1)))
        )


def divergences(logits: Tensor, probabilities: Tensor, temperature: float) -> Tensor:
    """[rows]: KL(teacher ‖ student), times the temperature squared so that its gradient keeps its size."""
    own = (logits / temperature).log_softmax(dim=1)
    return temperature**2 * F.kl_div(own, probabilities, reduction="none").sum(dim=1)


def divergences_and_slopes(
    logits: Tensor, probabilities: Tensor, temperature: float, group: Any = None
) -> tuple[Tensor, Tensor]:
    """And their gradient. In a `group`, each process has some of the columns."""
    own = logits / temperature
    if group is None:
        own = torch.log_softmax(own, dim=1, out=own if own.is_cpu else None)
    else:
        own -= all_reduce(group, own.amax(dim=1, keepdim=True), "MAX")
        own -= all_reduce(group, own.exp().sum(dim=1, keepdim=True)).log()
    each = (
        probabilities.clamp_min(torch.finfo(own.dtype).tiny).log_().sub_(own).mul_(probabilities).sum(dim=1)
    )
    apart = own.exp_().sub_(probabilities)
    each += apart.sum(dim=1)  # zero but for the rounding of the two softmaxes, which it takes out again
    each = each if group is None else all_reduce(group, each)
    return temperature**2 * each, apart.mul_(temperature)


_CPU_CHUNK_ELEMENTS = 2**23  # enough for efficient products, and about the last-level cache
_STRIP_ELEMENTS = 2**20  # stay in the cache over the passes of the softmax
_CACHE_LINE = 16  # values
_ACCELERATOR_CHUNK_ELEMENTS = 2**27
_KERNEL_CHUNK_ELEMENTS = 2**29  # no copy in fp32 is made, so this takes no more memory
_ALIGNMENT = 64  # tensor cores are several times slower on a vocabulary of odd size
_FEWEST_ROWS = 512  # below this, reading the weight for each chunk costs more than the product
_MOST_FP16_ROWS = 1024  # the weight's gradient sums over them, and no loss scale guards that sum


class TokenLoss(NamedTuple):
    total: Tensor  # the sum, which carries the gradient
    each: Tensor  # [tokens], without gradient
    best: Tensor | None  # [tokens]: the likeliest ids. They cost a pass, so only when not training.
    divergences: Tensor | None = None  # [tokens], without gradient. With them, `total` is the weighted sum.


class VocabularySplit(NamedTuple):
    """Each process of `group` has the rows of one run of ids."""

    group: Any
    ids: slice  # this process's
    size: int  # of the whole vocabulary

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The row of each id, and whether it is here. One that is not gets row 0."""
        here = (ids >= self.ids.start) & (ids < self.ids.stop)
        return (ids - self.ids.start) * here, here


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chunk_rows: int | None = None,
    split: VocabularySplit | None = None,
    soft: SoftTargets | None = None,
) -> TokenLoss:
    """hidden: [tokens, width], of scored positions only; weight: [vocabulary, width]; targets: [tokens]

    Under a `split`, the gradient of `hidden` is this process's part of it.
    """
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    plain = split is None and soft is None and torch.is_grad_enabled()
    by_kernel = plain and dtype.itemsize == 2 and has_triton(hidden.device)
    rows = chunk_rows or _chunk_rows(hidden, split.size if split else len(weight), by_kernel)
    if dtype == torch.float16:
        rows = min(rows, _MOST_FP16_ROWS)
    if not torch.is_grad_enabled():  # `needs_input_grad` does not know about no_grad
        hidden, weight, bias = hidden.detach(), weight.detach(), None if bias is None else bias.detach()
    scorer = _Scorer(hidden, weight, bias, targets, split, soft)
    with torch.autocast(device, enabled=False):
        total = _LinearCrossEntropy.apply(hidden, weight, bias, scorer, rows, dtype, by_kernel)
    return TokenLoss(total, scorer.losses, scorer.best, scorer.divergences)


def _chunk_rows(hidden: Tensor, vocabulary: int, by_kernel: bool) -> int:
    if hidden.is_cpu:  # few chunks of one size, since each goes over the weight and its gradient
        most = max(_CPU_CHUNK_ELEMENTS // (vocabulary + _CACHE_LINE), 1.5 * max(_FEWEST_ROWS, hidden.size(1)))
        return math.ceil(len(hidden) / math.ceil(len(hidden) / most)) if len(hidden) else 1
    rows = (_KERNEL_CHUNK_ELEMENTS if by_kernel else _ACCELERATOR_CHUNK_ELEMENTS) // vocabulary
    if hidden.is_cuda:
        rows = 1 << (rows | 1).bit_length() - 1  # a power of two leaves no thin last chunk
    return max(_FEWEST_ROWS, rows)


def cross_entropy(logits: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> TokenLoss:
    """The same from whole logits, in plain operations."""
    each = F.cross_entropy(logits := logits.float(), targets, reduction="none")
    best = None if torch.is_grad_enabled() else logits.argmax(dim=1)
    if soft is None:
        return TokenLoss(each.sum(), each.detach(), best)
    apart = divergences(logits, soft.probabilities(slice(None), logits.size(1)), soft.temperature)
    return TokenLoss(
        soft.hard_weight * each.sum() + soft.soft_weight * apart.sum(), each.detach(), best, apart.detach()
    )


class _Scorer:
    """Takes the logits of some tokens at a time, and keeps what they come to for each token."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        split: VocabularySplit | None,
        soft: SoftTargets | None,
    ) -> None:
        self.size, self.bias, self.targets, self.split, self.soft = len(weight), bias, targets, split, soft
        self.differentiates = any(each is not None and each.requires_grad for each in (hidden, weight, bias))
        self.losses = hidden.new_empty(len(hidden), dtype=torch.promote_types(weight.dtype, torch.float32))
        self.best = None if torch.is_grad_enabled() else torch.empty_like(targets)
        self.divergences: Any = None if soft is None else torch.empty_like(self.losses, dtype=torch.float32)

    def score(self, logits: Tensor, tokens: slice, taught: Tensor | None) -> Tensor:
        """Overwrite `logits`, whose columns from `size` on are padding, with the losses' gradient.

        `taught` is the teacher's logits. The gradient is also returned, unpadded and unrounded.
        """
        size, split, soft = self.size, self.split, self.soft
        wanted, scores = self.targets[tokens, None], logits[:, :size].to(self.losses.dtype)
        if self.bias is not None:
            scores += self.bias
        if self.best is not None:
            self.best[tokens] = _likeliest(scores, split)
        if soft is not None and taught is not None:
            taught = soft.softened(taught, split.size if split else size)
            taught, group = (taught[:, split.ids], split.group) if split else (taught, None)
            self.divergences[tokens], slopes = divergences_and_slopes(scores, taught, soft.temperature, group)
        if split is not None:
            scores, self.losses[tokens] = _split_softmax_loss(scores, wanted, split)
        elif logits.is_cpu and logits.size(1) > size:
            logits[:, size:] = -torch.inf  # `scores` is a view, and softmax works in place only on whole rows
            self.losses[tokens] = _softmax_loss(logits, wanted, self.differentiates)[1]
        else:
            scores, self.losses[tokens] = _softmax_loss(scores, wanted, self.differentiates)
        if self.differentiates:
            if soft is not None:
                scores.mul_(soft.hard_weight).add_(slopes, alpha=soft.soft_weight)
            logits[:, :size].copy_(scores)  # no work if they are one
        return scores

    def total(self) -> Tensor:
        soft, hard = self.soft, self.losses.sum()
        return hard if soft is None else soft.hard_weight * hard + soft.soft_weight * self.divergences.sum()


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scorer: _Scorer,
        rows: int,
        dtype: torch.dtype,
        by_kernel: bool,
    ) -> Tensor:
        grad_hidden, grad_weight, grad_bias = ctx.gradients = [
            (torch.empty_like if len(hidden) else torch.zeros_like)(tensor)
            if tensor is not None and needed
            else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        if grad_bias is not None:
            grad_bias.zero_()
        size, table, exact = len(weight), _aligned(weight, dtype), scorer.losses.dtype
        offsets = None if bias is None else _aligned(bias, exact)
        # On a CPU, rows that are a power of two apart compete for the same lines of the cache.
        spare = _CACHE_LINE if table.is_cpu and dtype == exact and size % 1024 == 0 else 0
        buffer = table.new_empty(min(rows, len(hidden)), len(table) + spare)
        height = max(2, _STRIP_ELEMENTS // size) if table.is_cpu and not scorer.split else rows

        for chunk in _slices(len(hidden), rows):
            states = hidden[chunk].to(dtype)
            errors = torch.mm(states, table.T, out=buffer[: len(states), : len(table)])  # logits at first
            if by_kernel:
                from etude.ops.softmax_kernel import softmax_loss_

                softmax_loss_(errors, offsets, scorer.targets[chunk, None], size, scorer.losses[chunk])
                if grad_bias is not None:
                    grad_bias += errors.sum(dim=0, dtype=exact)[:size]
            else:
                taught = scorer.soft.logits(chunk) if scorer.soft else None
                for strip in _slices(len(states), height):
                    tokens = slice(chunk.start + strip.start, chunk.start + strip.stop)
                    slopes = scorer.score(buffer[strip], tokens, None if taught is None else taught[strip])
                    if grad_bias is not None:
                        grad_bias += slopes.sum(dim=0)
                    del slopes  # on a device, a copy of the whole chunk
            if grad_hidden is not None:
                grad_hidden[chunk] = errors @ table
            if grad_weight is not None and grad_weight.dtype == dtype:
                grad_weight.addmm_(errors[:, :size].T, states, beta=1 if chunk.start else 0)
            elif grad_weight is not None:
                _accumulate(grad_weight, (errors.T @ states)[:size], first=not chunk.start)
        return scorer.total()

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        # Giving up our references lets autograd keep these tensors instead of copying them.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("the fused loss can be differentiated only once")
        return (*(None if grad is None else grad.mul_(grad_total) for grad in gradients), *[None] * 4)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _aligned(table: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`, and on CUDA with rows of zeros up to a round number."""
    if not table.is_cuda or len(table) % _ALIGNMENT == 0:
        return table.to(dtype)
    longer = table.new_empty(len(table) + -len(table) % _ALIGNMENT, *table.shape[1:], dtype=dtype)
    longer[: len(table)], longer[len(table) :] = table, 0
    return longer


def _softmax_loss(scores: Tensor, wanted: Tensor, differentiate: bool) -> tuple[Tensor, Tensor]:
    """The losses' gradient, softmax minus one-hot, written over the scores; and the losses."""
    scores = torch.log_softmax(scores, dim=1, out=scores if scores.is_cpu else None)
    picked = scores.gather(1, wanted)
    if differentiate:
        scores.exp_().scatter_(1, wanted, torch.expm1(picked))
    return scores, -picked.squeeze(1)


def _split_softmax_loss(scores: Tensor, wanted: Tensor, split: VocabularySplit) -> tuple[Tensor, Tensor]:
    rows, here = split.locate(wanted)
    scores -= all_reduce(split.group, scores.amax(dim=1, keepdim=True), "MAX")
    own = torch.where(here, scores.gather(1, rows), 0)
    picked, total = all_reduce(split.group, torch.stack([own, scores.exp_().sum(dim=1, keepdim=True)]))
    return scores.div_(total).scatter_add_(1, rows, -here.to(scores.dtype)), (total.log() - picked).squeeze(1)


def _likeliest(scores: Tensor, split: VocabularySplit | None) -> Tensor:
    peaks, ids = scores.max(dim=1)
    if split is None:
        return ids
    wins = peaks == all_reduce(split.group, peaks, "MAX")
    return all_reduce(split.group, torch.where(wins, ids + split.ids.start, split.size), "MIN")


def _accumulate(total: Tensor, part: Tensor, first: bool) -> None:
    """The first chunk overwrites, which spares filling a vocabulary-sized tensor with zeros."""
    (total.copy_ if first else total.add_)(part)


_CHUNK_ELEMENTS = 2**23
_BLOCK = 128  # of ids. Finding a block first spares two slow scans of the whole vocabulary.


@torch.no_grad()
def sample_tokens(
    hidden: Tensor, head: nn.Linear, draws: Tensor, choices: int, temperature: float, excluded: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A sample and the likeliest id, among the first `choices`, for each row of `hidden`.

    `draws` are uniform in [0, 1), so a row's sample depends on nothing but that row. No row samples
    its `excluded` id.
    """
    samples, best = (torch.empty(len(hidden), dtype=torch.long, device=hidden.device) for _ in range(2))
    rows = max(1, _CHUNK_ELEMENTS // choices)
    for start in range(0, len(hidden), rows):
        chunk = slice(start, start + rows)
        logits = F.pad(head(hidden[chunk])[:, :choices].float(), (0, -choices % _BLOCK), value=-torch.inf)
        blocks = logits.view(len(logits), -1, _BLOCK)
        block = blocks.amax(dim=2).argmax(dim=1)
        best[chunk] = block * _BLOCK + _one_block(blocks, block).argmax(dim=1)
        if excluded is not None:
            logits.scatter_(1, excluded[chunk, None], -torch.inf)
        if temperature != 1:
            logits /= temperature
        blocks = torch.softmax(logits, dim=1, out=logits if logits.is_cpu else None).view_as(blocks)
        block, rest = _find(blocks.sum(dim=2), draws[chunk])
        samples[chunk] = block * _BLOCK + _find(_one_block(blocks, block), rest)[0]
    return samples.clamp_max_(choices - 1), best.clamp_max_(choices - 1)


def _one_block(blocks: Tensor, chosen: Tensor) -> Tensor:
    return blocks[torch.arange(len(blocks), device=blocks.device), chosen]


def _find(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The column that each row's draw falls in, and how far into it, from 0 to 1."""
    ends = weights.cumsum(dim=1)
    # Just below the total, so that rounding cannot carry a draw past the last column that has any weight.
    targets = draws[:, None] * (ends[:, -1:] * (1 - 2**-22))
    found = torch.searchsorted(ends, targets, right=True).clamp_max_(weights.size(1) - 1)
    into = 1 - (ends.gather(1, found) - targets) / weights.gather(1, found)
    return found.squeeze(1), into.squeeze(1).clamp_(0, 1)
