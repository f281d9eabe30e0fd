"""The projection onto the vocabulary fused with its loss, a chunk of tokens at a time.

In `linear_cross_entropy`, one buffer holds a chunk's logits, then their softmax, then their gradient. So the
[tokens, vocabulary] matrix never exists, and the backward pass only scales what the forward pass found.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from etude.ops.collectives import all_reduce
from etude.ops.dispatch import eager_on_cpu, fake_pass, has_triton
from etude.ops.matmul import add_product, matmul, suits_onednn
from etude.ops.storage import is_compact, rows_to_widen

_CPU_CHUNK_ELEMENTS = 2**23  # enough for efficient products, and about the last-level cache
_STRIP_ELEMENTS = 2**20  # stay in the cache over the passes of the softmax
_CACHE_LINE = 16  # values
_ACCELERATOR_CHUNK_ELEMENTS = 2**27
_KERNEL_CHUNK_ELEMENTS = 2**29  # no copy in fp32 is made, so this takes no more memory
_MAX_PART_ELEMENTS = 2**25  # of a frozen weight's copy, which is held beside the logits, at the peak
_ALIGNMENT = 64  # tensor cores are several times slower on a vocabulary of odd size
_MIN_ROWS = 512  # below this, reading the weight for each chunk costs more than the product
_MIN_ROWS_IF_FROZEN = 256  # in 16 bits, a weight is half as much to read, and has no gradient
_CENTRE_ROWS = 256  # of the vocabulary, whose mean stands for that of all
_MAX_FP16_ROWS = 1024  # the weight's gradient sums over them, and no loss scale guards that sum


class SoftTargets(NamedTuple):
    """A teacher's distribution as a second target, beside the true token (Hinton et al., 2015).

    The loss is `hard_weight` times the cross-entropy, plus `soft_weight` times the KL divergence.
    """

    logits: Callable[[slice], Tensor]  # the teacher's, for some of the tokens; ids beyond them are impossible
    temperature: float
    hard_weight: float
    soft_weight: float

    def probabilities(self, teacher_logits: Tensor, vocabulary: int) -> Tensor:
        """Return the teacher's softmax at the temperature, padded with zeros to the student's vocabulary."""
        softened = (teacher_logits.float() / self.temperature).softmax(dim=1)
        missing = vocabulary - softened.size(1)
        return F.pad(softened, (0, missing)) if missing else softened


class TokenLoss(NamedTuple):
    """The cross-entropy of some tokens, as a sum and for each of them."""

    total: Tensor  # the sum, which carries the gradient
    each: Tensor  # [tokens], without gradient
    best: Tensor | None  # [tokens]: the likeliest ids. They cost a pass, so only when not training.
    divergences: Tensor | None = None  # [tokens], without gradient. With them, `total` is the weighted sum.
    z_losses: Tensor | None = None  # [tokens]. They are in the gradient of `total`, but not in its value.


class VocabularySplit(NamedTuple):
    """The vocabulary under tensor parallelism: each rank of `group` has the rows of one run of ids."""

    group: Any
    ids: slice  # this rank's
    size: int  # of the whole vocabulary

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the local row of each id, and whether this rank has it. One that it lacks gets row 0."""
        here = (ids >= self.ids.start) & (ids < self.ids.stop)
        return (ids - self.ids.start).where(here, 0), here


class AddedRows(NamedTuple):
    """What training adds to some rows of a frozen weight."""

    ids: Sequence[int]
    update: Tensor  # [ids, dim]

    def within(self, ids: slice) -> "AddedRows":
        """Return those in a run of ids, numbered from its start."""
        here = [index for index, id_ in enumerate(self.ids) if ids.start <= id_ < ids.stop]
        return AddedRows([self.ids[index] - ids.start for index in here], self.update[here])


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chunk_rows: int | None = None,
    split: VocabularySplit | None = None,
    soft: SoftTargets | None = None,
    rows: AddedRows | None = None,
    z_loss_weight: float = 0.0,
    token_weights: Tensor | None = None,
) -> TokenLoss:
    """Return the cross-entropy of `F.linear(hidden, weight, bias)`, without holding all of those logits.

    `hidden` is [tokens, dim], of the scored positions only. `weight` is [vocabulary, dim], and `targets`
    is [tokens]. Under a `split`, the gradient of `hidden` is only this rank's part of it, and so is that
    of the added `rows`. A frozen weight may be in 16 bits, whatever the precision of the pass.
    A token's z-loss is the square of the log-sum-exp of its logits, which keeps them from drifting. Like
    weight decay it acts through the gradient alone, so that the loss stays a cross-entropy. So do any
    `token_weights`, [tokens], which scale each token's gradient.
    """
    device, dtype = hidden.device.type, torch.promote_types(hidden.dtype, weight.dtype)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else dtype
    plain = split is None and soft is None and torch.is_grad_enabled()
    plans_for_a_gpu = fake_pass.get() is not None and not eager_on_cpu(hidden)
    use_triton = plain and dtype.itemsize == 2 and (plans_for_a_gpu or has_triton(hidden.device))
    chunk_rows = chunk_rows or _chunk_rows(hidden, weight, split.size if split else len(weight), use_triton)
    if dtype == torch.float16:
        chunk_rows = min(chunk_rows, _MAX_FP16_ROWS)
    rows = rows.within(split.ids) if rows and split else rows
    update = rows.update if rows and torch.is_grad_enabled() else None
    if not torch.is_grad_enabled():  # `needs_input_grad` does not know about no_grad
        hidden, weight, bias = hidden.detach(), weight.detach(), None if bias is None else bias.detach()
    scorer = _Scorer(hidden, weight, bias, targets, split, soft, z_loss_weight)
    scorer.token_weights = token_weights
    scorer.needs_gradient |= update is not None and update.requires_grad
    with torch.autocast(device, enabled=False):
        matrix = _OutputMatrix(weight, rows, dtype, split)
        if z_loss_weight and matrix.centre is not None:
            scorer.log_sums += hidden.detach().float() @ matrix.centre.float()
        total = _LinearCrossEntropy.apply(
            hidden, weight, bias, update, matrix, scorer, chunk_rows, use_triton
        )
    z_losses = scorer.log_sums.square() if z_loss_weight else None
    return TokenLoss(total, scorer.losses, scorer.best, scorer.divergences, z_losses)


def _chunk_rows(hidden: Tensor, weight: Tensor, vocabulary: int, use_triton: bool) -> int:
    if eager_on_cpu(hidden):  # few chunks of one size, since each goes over the weight and its gradient
        enough = _MIN_ROWS_IF_FROZEN if is_compact(weight) else 1.5 * max(_MIN_ROWS, hidden.size(1))
        most = max(_CPU_CHUNK_ELEMENTS // (vocabulary + _CACHE_LINE), enough)
        return math.ceil(len(hidden) / math.ceil(len(hidden) / most)) if len(hidden) else 1
    rows = (_KERNEL_CHUNK_ELEMENTS if use_triton else _ACCELERATOR_CHUNK_ELEMENTS) // vocabulary
    if hidden.is_cuda:
        rows = 1 << (rows | 1).bit_length() - 1  # a power of two leaves no thin last chunk
    return max(_MIN_ROWS, rows)


def log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's log-probability, from whole logits and in plain operations."""
    return -F.cross_entropy(logits.float(), targets, reduction="none")


def cross_entropy(logits: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> TokenLoss:
    """Return what `linear_cross_entropy` does, but from whole logits and in plain operations."""
    logits = logits.float()
    each = F.cross_entropy(logits, targets, reduction="none")
    best = None if torch.is_grad_enabled() else logits.argmax(dim=1)
    if soft is None:
        return TokenLoss(each.sum(), each.detach(), best)
    kl = divergences(logits, soft.probabilities(soft.logits(slice(None)), logits.size(1)), soft.temperature)
    total = soft.hard_weight * each.sum() + soft.soft_weight * kl.sum()
    return TokenLoss(total, each.detach(), best, kl.detach())


class _Scorer:
    """Takes the logits of some tokens at a time, and records each token's loss, argmax and divergence."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        split: VocabularySplit | None,
        soft: SoftTargets | None,
        z_loss_weight: float,
    ) -> None:
        self.size, self.bias, self.targets, self.split, self.soft = len(weight), bias, targets, split, soft
        self.needs_gradient = any(each is not None and each.requires_grad for each in (hidden, weight, bias))
        self.losses = hidden.new_empty(len(hidden), dtype=torch.promote_types(weight.dtype, torch.float32))
        self.best = None if torch.is_grad_enabled() else torch.empty_like(targets)
        self.divergences: Any = None if soft is None else torch.empty_like(self.losses, dtype=torch.float32)
        # Each token's log-sum-exp is added to these, which start at what centring took from its logits.
        self.log_sums: Any = torch.zeros_like(self.losses) if z_loss_weight else None
        self.z_loss_weight = z_loss_weight
        self.token_weights: Tensor | None = None

    def score(self, logits: Tensor, tokens: slice, teacher_logits: Tensor | None) -> Tensor:
        """Overwrite `logits`, whose columns from `size` on are padding, with the losses' gradient.

        The gradient is also returned, unpadded and unrounded.
        """
        size, split, soft = self.size, self.split, self.soft
        targets, scores = self.targets[tokens, None], logits[:, :size].to(self.losses.dtype)
        if self.bias is not None:
            scores += self.bias
        if self.best is not None:
            self.best[tokens] = _argmax(scores, split)
        if soft is not None and teacher_logits is not None:
            teacher = soft.probabilities(teacher_logits, split.size if split else size)
            teacher, group = (teacher[:, split.ids], split.group) if split else (teacher, None)
            self.divergences[tokens], grad_soft = _kl_and_gradient(scores, teacher, soft.temperature, group)
        if self.z_loss_weight:  # a token's loss is its log-sum-exp less its target's logit
            columns, here = split.locate(targets) if split else (targets, 1)
            picked = (scores.gather(1, columns) * here).squeeze(1)
            self.log_sums[tokens] += all_reduce(split.group, picked) if split else picked
        if split is not None:
            scores, self.losses[tokens] = _split_softmax_loss(scores, targets, split)
        elif logits.is_cpu and logits.size(1) > size:
            logits[:, size:] = -torch.inf  # `scores` is a view, and softmax works in place only on whole rows
            self.losses[tokens] = _softmax_loss(logits, targets, self.needs_gradient)[1]
        else:
            scores, self.losses[tokens] = _softmax_loss(scores, targets, self.needs_gradient)
        if self.z_loss_weight:
            self.log_sums[tokens] += self.losses[tokens]
        if self.needs_gradient:
            if self.z_loss_weight:  # its gradient is a multiple of the softmax: `scores` plus one-hot
                factors = self.z_loss_gradient(tokens)
                scores.mul_(factors + (soft.hard_weight if soft else 1)).scatter_add_(
                    1, columns, factors * here
                )
            elif soft is not None:
                scores.mul_(soft.hard_weight)
            if soft is not None:
                scores.add_(grad_soft, alpha=soft.soft_weight)
            if self.token_weights is not None:
                scores.mul_(self.token_weights[tokens, None])
            logits[:, :size].copy_(scores)  # no work if they are one
        return scores

    def z_loss_gradient(self, tokens: slice) -> Tensor:
        """Return [tokens, 1]: the derivative of the weighted z-loss by the log-sum-exp."""
        return 2 * self.z_loss_weight * self.log_sums[tokens, None]

    def total(self) -> Tensor:
        soft, hard = self.soft, self.losses.sum()
        return hard if soft is None else soft.hard_weight * hard + soft.soft_weight * self.divergences.sum()


class _OutputMatrix:
    """The weight in the dtype of the pass, with any added rows, and padded to suit the device.

    A large frozen one is converted a part at a time, whenever it is read. For a pass in 16 bits it first
    loses its mean row, however it is stored. That moves all of a token's logits alike, which changes only a
    z-loss and its gradient, and keeps them near zero: GPT-2's are near -100, where bf16 has steps of 0.5.
    """

    def __init__(
        self, weight: Tensor, rows: AddedRows | None, dtype: torch.dtype, split: VocabularySplit | None
    ) -> None:
        self._weight, self.rows, self.dtype = weight.detach(), rows, dtype
        self.centre: Tensor | None = None
        if dtype.itemsize == 2:
            centre = self._weight[:: max(1, len(weight) // _CENTRE_ROWS)].mean(dim=0, dtype=torch.float32)
            centre = centre if split is None else all_reduce(split.group, centre) / split.group.size()
            self.centre = centre.to(dtype)  # so that a weight in 16 bits loses it without being widened
        self.padded_size = len(weight) + (-len(weight) % _ALIGNMENT if weight.is_cuda else 0)
        is_copied = weight.dtype != dtype or rows is not None or self.centre is not None
        divided = is_copied and not weight.requires_grad
        height = rows_to_widen(weight, _MAX_PART_ELEMENTS) if divided else self.padded_size
        self._parts = _slices(self.padded_size, height)
        self._whole = self._convert(self._parts[0]) if len(self._parts) == 1 else None

    def project(self, states: Tensor) -> Tensor:
        """Return the logits of `states`, followed by any columns of padding."""
        has_onednn, width = suits_onednn(states, self.padded_size), self.padded_size
        if has_onednn and self._whole is not None:
            return matmul(states, self._whole.T)
        if states.is_cpu and states.itemsize > 2 and width % 1024 == 0:
            width += _CACHE_LINE  # rows that are a power of two apart compete for the same lines of the cache
        logits = states.new_empty(len(states), width)
        for ids, part in self._read():
            if has_onednn:
                logits[:, ids] = matmul(states, part.T)
            else:
                torch.mm(states, part.T, out=logits[:, ids])
        return logits

    def project_back(self, grad_logits: Tensor) -> Any:
        """Return the gradient of the states."""
        total = None
        for ids, part in self._read():
            total = add_product(total, grad_logits[:, ids], part)
        return total

    def _read(self) -> Iterator[tuple[slice, Tensor]]:
        return ((ids, self._convert(ids) if self._whole is None else self._whole) for ids in self._parts)

    def _convert(self, ids: slice) -> Tensor:
        stored, added = self._weight[ids], self.rows and self.rows.within(ids)
        own = list(added.ids) if added else []
        part = _padded_to_alignment(stored, self.dtype, copy=bool(own), centre=self.centre)
        if added and own:
            updated = stored[own] + added.update.detach()
            part[own] = (updated if self.centre is None else updated - self.centre).to(self.dtype)
        return part


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        update: Tensor | None,
        matrix: _OutputMatrix,
        scorer: _Scorer,
        rows: int,
        use_triton: bool,
    ) -> Tensor:
        grad_hidden, grad_weight, grad_bias, grad_update = ctx.gradients = [
            (torch.empty_like if len(hidden) else torch.zeros_like)(tensor)
            if tensor is not None and needed
            else None
            for tensor, needed in zip((hidden, weight, bias, update), ctx.needs_input_grad, strict=False)
        ]
        if grad_bias is not None:
            grad_bias.zero_()
        size, dtype, exact = len(weight), matrix.dtype, scorer.losses.dtype
        padded_bias = None if bias is None else _padded_to_alignment(bias, exact)
        height = max(2, _STRIP_ELEMENTS // size) if eager_on_cpu(weight) and not scorer.split else rows

        for chunk in _slices(len(hidden), rows):
            states = hidden[chunk].to(dtype)
            logits = matrix.project(states)
            grad_logits = logits[:, : matrix.padded_size]  # once the softmax has overwritten them
            if use_triton:
                if not fake_pass.get():  # it works in place, so there is nothing for the planner to count
                    from etude.ops.softmax_kernel import softmax_loss_

                    targets, z_weight = scorer.targets[chunk, None], scorer.z_loss_weight
                    results = scorer.losses[chunk], scorer.log_sums[chunk] if z_weight else None
                    softmax_loss_(grad_logits, padded_bias, targets, size, *results, z_weight)
                if scorer.token_weights is not None:
                    grad_logits.mul_(scorer.token_weights[chunk, None])
                if grad_bias is not None:
                    grad_bias += grad_logits.sum(dim=0, dtype=exact)[:size]
            else:
                teacher_logits = scorer.soft.logits(chunk) if scorer.soft else None
                for strip in _slices(len(states), height):
                    tokens = slice(chunk.start + strip.start, chunk.start + strip.stop)
                    own_teacher = None if teacher_logits is None else teacher_logits[strip]
                    unrounded = scorer.score(logits[strip], tokens, own_teacher)
                    if grad_bias is not None:
                        grad_bias += unrounded.sum(dim=0)
                    del unrounded, own_teacher  # on an accelerator, each is as large as the whole chunk
            if grad_hidden is not None:
                grad_hidden[chunk] = matrix.project_back(grad_logits)
            if grad_hidden is not None and scorer.z_loss_weight and matrix.centre is not None:
                ranks = scorer.split.group.size() if scorer.split else 1  # whose gradients will be summed
                grad_hidden[chunk] += scorer.z_loss_gradient(chunk) * matrix.centre / ranks
            if grad_update is not None and matrix.rows:
                own = grad_logits[:, list(matrix.rows.ids)].T @ states
                (grad_update.add_ if chunk.start else grad_update.copy_)(own)
            if grad_weight is not None and grad_weight.dtype == dtype and not suits_onednn(states, size):
                grad_weight.addmm_(grad_logits[:, :size].T, states, beta=1 if chunk.start else 0)
            elif grad_weight is not None:
                # The first chunk overwrites, which spares zeroing a vocabulary-sized tensor.
                (grad_weight.add_ if chunk.start else grad_weight.copy_)(matmul(grad_logits.T, states)[:size])
            del logits, grad_logits  # so that the next chunk takes the same memory
        return scorer.total()

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        # Giving up our references lets autograd keep these tensors instead of copying them.
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("the fused loss can be differentiated only once")
        scaled = [None if grad is None else grad.mul_(grad_total) for grad in gradients]
        return *scaled, None, None, None, None


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def _padded_to_alignment(
    x: Tensor, dtype: torch.dtype, copy: bool = False, centre: Tensor | None = None
) -> Tensor:
    """Return `x - centre` in `dtype`, and on CUDA with rows of zeros up to a multiple of `_ALIGNMENT`."""
    spare = -len(x) % _ALIGNMENT if x.is_cuda else 0
    if not spare and centre is None:
        return x.to(dtype, copy=copy)
    result = x.new_empty(len(x) + spare, *x.shape[1:], dtype=dtype)
    if centre is None:
        result[: len(x)] = x
    else:
        for rows in _slices(len(x), rows_to_widen(x)):
            torch.sub(x[rows], centre, out=result[rows])
    result[len(x) :] = 0
    return result


def divergences(logits: Tensor, probabilities: Tensor, temperature: float) -> Tensor:
    """Return each row's KL(teacher ‖ student), times the temperature squared to keep its gradient's size."""
    own = (logits / temperature).log_softmax(dim=1)
    return temperature**2 * F.kl_div(own, probabilities, reduction="none").sum(dim=1)


def _kl_and_gradient(
    logits: Tensor, probabilities: Tensor, temperature: float, group: Any = None
) -> tuple[Tensor, Tensor]:
    """Return `divergences` and their gradient. In a `group`, each rank has some of the columns."""
    own = logits / temperature
    if group is None:
        own = torch.log_softmax(own, dim=1, out=own if eager_on_cpu(own) else None)
    else:
        own -= all_reduce(group, own.amax(dim=1, keepdim=True), "MAX")
        own -= all_reduce(group, own.exp().sum(dim=1, keepdim=True)).log()
    tiny = torch.finfo(own.dtype).tiny
    each = probabilities.clamp_min(tiny).log_().sub_(own).mul_(probabilities).sum(dim=1)
    difference = own.exp_().sub_(probabilities)
    each += difference.sum(dim=1)  # zero but for the rounding of the two softmaxes, which it takes out again
    each = each if group is None else all_reduce(group, each)
    return temperature**2 * each, difference.mul_(temperature)


def _softmax_loss(scores: Tensor, targets: Tensor, needs_gradient: bool) -> tuple[Tensor, Tensor]:
    """Return the losses' gradient (softmax minus one-hot, written over the scores), and the losses."""
    picked = scores.gather(1, targets) - scores.amax(dim=1, keepdim=True)
    scores = torch.softmax(scores, dim=1, out=scores if eager_on_cpu(scores) else None)
    picked += scores.amax(dim=1, keepdim=True).log_()  # the target's own probability may underflow
    if needs_gradient:
        scores.scatter_(1, targets, torch.expm1(picked))
    return scores, -picked.squeeze(1)


def _split_softmax_loss(scores: Tensor, targets: Tensor, split: VocabularySplit) -> tuple[Tensor, Tensor]:
    rows, here = split.locate(targets)
    scores -= all_reduce(split.group, scores.amax(dim=1, keepdim=True), "MAX")
    own = torch.where(here, scores.gather(1, rows), 0)
    picked, total = all_reduce(split.group, torch.stack([own, scores.exp_().sum(dim=1, keepdim=True)]))
    return scores.div_(total).scatter_add_(1, rows, -here.to(scores.dtype)), (total.log() - picked).squeeze(1)


def _argmax(scores: Tensor, split: VocabularySplit | None) -> Tensor:
    peaks, ids = scores.max(dim=1)
    if split is None:
        return ids
    wins = peaks == all_reduce(split.group, peaks, "MAX")
    return all_reduce(split.group, torch.where(wins, ids + split.ids.start, split.size), "MIN")
