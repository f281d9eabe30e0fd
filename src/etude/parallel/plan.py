"""Applying a layout to a built module: its device, recomputation, compilation and replication."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from etude.config.schema import TrainConfig
from etude.parallel.world import World


class Placed:
    """A module ready to train. Its tensors keep their names, so checkpoints know no layout."""

    def __init__(self, module: nn.Module, config: TrainConfig, world: World) -> None:
        module.to(world.device)
        for part in module.modules():
            for block in getattr(part, "repeated_blocks", list)():
                _wrap_block(block, config)
        self.module = module
        self.gradient_divisor = world.size  # replicas average their gradients
        if world.size > 1:
            # Looking for unused weights also stops DDP from regrouping its buckets after the first
            # step, which would make a resumed run add gradients in another order.
            self.module = DistributedDataParallel(
                module, find_unused_parameters=True, gradient_as_bucket_view=True
            )

    def exchanging_gradients(self, exchange: bool) -> AbstractContextManager[Any]:
        """Around a forward and backward pass. Only the last of a step needs to exchange."""
        if isinstance(self.module, DistributedDataParallel) and not exchange:
            return self.module.no_sync()
        return nullcontext()


def _wrap_block(block: nn.Module, config: TrainConfig) -> None:
    plain = block.forward
    training: Callable[..., Any] = torch.compile(plain) if config.compile else plain
    if config.activation_checkpointing:
        training = partial(checkpoint, training, use_reentrant=False)

    def forward(*args: Any, **kwargs: Any) -> Any:
        # Validation stays eager, so its shapes cannot change which kernels training gets.
        return (training if torch.is_grad_enabled() else plain)(*args, **kwargs)

    if training is not plain:
        block.forward = forward
