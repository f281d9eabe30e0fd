"""Update rules. Each owns some parameters and keeps its state under their names.

They stand apart from `torch.optim`, whose state is keyed by position and whose first use imports
the compiler, which takes seconds. Each process updates the pieces that it holds.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from etude.config.schema import OptimConfig
from etude.optim.orthogonal import orthogonalise
from etude.shards import box_of, piece, pieces, whole_matrices, whole_norms

_STACK_ELEMENTS = 2**24  # bounds the scratch memory of one batch of matrices


class Rule(ABC):
    slots: tuple[str, ...]

    def __init__(
        self, parameters: dict[str, nn.Parameter], config: OptimConfig, lr: float, weight_decay: float
    ) -> None:
        self.names = list(parameters)
        self.parameters: list[Tensor] = list(parameters.values())
        self.config = config
        self.lr = lr
        self.weight_decay = weight_decay
        self.state = {slot: [torch.zeros_like(p) for p in self.parameters] for slot in self.slots}

    @abstractmethod
    def apply(self, scale: float, lr: float, update: int) -> None:
        """Take update number `update`, from 1, with the gradients times `scale`. They may be overwritten."""

    def _scaled_gradients(self, scale: float) -> list[Tensor]:
        grads = gradients(self.parameters)
        if scale != 1:
            torch._foreach_mul_(grads, scale)
        return grads


class AdamW(Rule):
    slots = ("mean", "mean_square")

    def apply(self, scale: float, lr: float, update: int) -> None:
        weights = pieces(self.parameters)
        device = weights[0].device
        # Scaling in the kernel spares a pass. That of MPS ignores `grad_scale` in older releases.
        in_kernel = scale != 1 and device.type != "mps"
        divisor = torch.full((), 1 / scale, device=device) if in_kernel else None
        count = torch.full((), _corrected_for(update, self.config), device=device)
        torch._fused_adamw_(
            weights,
            self._scaled_gradients(1 if in_kernel else scale),
            pieces(self.state["mean"]),
            pieces(self.state["mean_square"]),
            [],
            [count] * len(self.parameters),
            lr=lr,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            weight_decay=self.weight_decay,
            eps=self.config.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )


class Lamb(Rule):
    """Adam's direction, with each tensor's step scaled to its own norm."""

    slots = AdamW.slots

    def apply(self, scale: float, lr: float, update: int) -> None:
        (beta1, beta2), count = self.config.betas, _corrected_for(update, self.config)
        weights, steps = pieces(self.parameters), self._scaled_gradients(scale)
        states = (pieces(self.state[slot]) for slot in self.slots)
        for weight, grad, mean, square in zip(weights, steps, *states, strict=True):
            mean.lerp_(grad, 1 - beta1)
            square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            spread = (square / (1 - beta2**count)).sqrt_().add_(self.config.eps)
            torch.div(mean / (1 - beta1**count), spread, out=grad).add_(weight, alpha=self.weight_decay)
        sizes, lengths = whole_norms(weights, self.parameters), whole_norms(steps, self.parameters)
        for weight, step, size, length in zip(weights, steps, sizes, lengths, strict=True):
            if weight.ndim > 1 or self.config.adapt_vectors:
                step *= torch.where((size > 0) & (length > 0), size / length, 1.0)
            weight.sub_(step, alpha=lr)


def _corrected_for(update: int, config: OptimConfig) -> float:
    """After endless updates there is no bias left to correct."""
    return float(update) if config.bias_correction else 1e9


class Muon(Rule):
    """Nesterov momentum, orthogonalised. Matrices of one shape are handled as a batch."""

    slots = ("momentum",)

    def apply(self, scale: float, lr: float, update: int) -> None:
        directions, momenta = self._scaled_gradients(scale), pieces(self.state["momentum"])
        torch._foreach_lerp_(momenta, directions, 1 - self.config.momentum)
        torch._foreach_lerp_(directions, momenta, self.config.momentum)
        if self.weight_decay:
            torch._foreach_mul_(pieces(self.parameters), 1 - lr * self.weight_decay)
        alike: dict[object, list[Tensor]] = defaultdict(list)
        for matrix in self.parameters:
            alike[matrix.shape, getattr(matrix, "placements", None)].append(matrix)
        for matrices in alike.values():
            first = matrices[0]
            (rows, columns), (own_rows, own_columns) = first.shape[-2:], box_of(first)[-2:]
            at_once = max(1, _STACK_ELEMENTS // first.numel())
            for start in range(0, len(matrices), at_once):
                batch = matrices[start : start + at_once]
                # [batch, (experts,) rows, columns]
                whole = whole_matrices(torch.stack(gradients(batch)), first)
                steps = orthogonalise(whole.flatten(0, -3), self.config.orthogonalisation == "quick")
                steps = steps.reshape(whole.shape)[..., own_rows, own_columns]
                torch._foreach_add_(pieces(batch), steps.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """This process's pieces. An unused parameter gets zeros, however the batch was divided."""
    result = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        result.append(piece(parameter.grad))
    return result
