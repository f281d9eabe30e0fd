"""Gives each trained parameter its rule, rate and weight decay."""

from collections import defaultdict
from typing import Literal

import torch
from torch import Tensor, nn

from etude.config.fields import settled
from etude.config.schema import OptimConfig
from etude.optim.rules import AdamW, Lamb, Muon, Rule, gradients
from etude.shards import piece_count

Role = Literal["matrix", "embedding", "output", "vector"]


class Optimizer:
    def __init__(self, module: nn.Module, config: OptimConfig) -> None:
        self.config = config
        heads = _head_parameters(module) if config.head_lr_ratio not in (None, 1) else set()
        self.rules = [
            _rule(role, part, config, in_head)
            for role, group in parameters_by_role(module).items()
            for in_head in (False, True)
            if (part := {name: each for name, each in group.items() if (each in heads) == in_head})
        ]
        self.parameters = [parameter for rule in self.rules for parameter in rule.parameters]
        self._piece_weights = [piece_count(parameter) ** 0.5 for parameter in self.parameters]

    @torch.no_grad()
    def gradient_norm(self) -> Tensor:
        """As this process's pieces suggest it. The root mean square over the processes is the true one."""
        grads = gradients(self.parameters)
        # On a CPU, a norm takes one core and a dot product all of them.
        norms = [_length(grad.flatten()) for grad in grads] if grads[0].is_cpu else torch._foreach_norm(grads)
        return torch.stack(torch._foreach_mul(norms, self._piece_weights)).norm()

    @torch.no_grad()
    def step(self, lr_factor: float, update: int, norm: float, loss_scale: float = 1.0) -> None:
        """Unscale, clip and apply the gradients, whose norm after unscaling is `norm`."""
        clipping = min(1.0, self.config.clip / (norm + 1e-6)) if self.config.clip else 1.0
        for rule in self.rules:
            rule.apply(clipping / loss_scale, rule.lr * lr_factor, update)

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """The live tensors, as `parameter/slot`."""
        return {
            f"{name}/{slot}": tensor
            for rule in self.rules
            for slot, tensors in rule.state.items()
            for name, tensor in zip(rule.names, tensors, strict=True)
        }


def _length(vector: Tensor) -> Tensor:
    return vector.dot(vector).sqrt_()


def parameters_by_role(root: nn.Module) -> dict[Role, dict[str, nn.Parameter]]:
    """A module marks its weight as an output layer, tied or not, by setting `is_output`; or its
    weight and bias as stacks of ordinary ones, by setting `is_stack`."""
    roles: dict[int, Role] = {}
    for module in root.modules():
        if getattr(module, "is_output", False):
            roles[id(module.weight)] = "output"
        elif getattr(module, "is_stack", False):
            roles[id(module.weight)], roles[id(module.bias)] = "matrix", "vector"
        elif isinstance(module, nn.Embedding | nn.Linear):
            roles.setdefault(id(module.weight), "matrix" if isinstance(module, nn.Linear) else "embedding")
    groups: dict[Role, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in root.named_parameters():
        if parameter.requires_grad:
            unclaimed: Role = "vector" if parameter.ndim < 2 else "output"
            groups[roles.get(id(parameter), unclaimed)][name] = parameter
    return groups


def _head_parameters(root: nn.Module) -> set[nn.Parameter]:
    """A network with a task's head lists its output layer's parameters with a method, `output_parameters`."""
    listers = (getattr(module, "output_parameters", list) for module in root.modules())
    return {parameter for lister in listers for parameter in lister()}


def _rule(role: Role, parameters: dict[str, nn.Parameter], config: OptimConfig, in_head: bool) -> Rule:
    lr, weight_decay = settled(config.lr), 0.0 if role == "vector" else config.weight_decay or 0.0
    if config.name == "muon":
        if role == "matrix":
            return Muon(parameters, config, lr, weight_decay)
        lr *= settled(config.adamw_lr_ratio)
    ratio = settled(config.embedding_lr_ratio) if role == "embedding" else 1.0
    ratio *= settled(config.head_lr_ratio) if in_head else 1.0
    # Decay is multiplied by the rate; a faster table or head should not also forget faster.
    return (Lamb if config.name == "lamb" else AdamW)(
        parameters, config, lr * ratio, weight_decay / max(ratio, 1.0)
    )
