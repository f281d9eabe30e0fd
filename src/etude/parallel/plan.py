"""Applying a layout to a built module: its device, recomputation, compilation and replication."""

import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from etude.config.schema import TrainConfig
from etude.errors import ConfigError
from etude.parallel.device import find_device
from etude.parallel.world import World


def check_plan(config: TrainConfig) -> None:
    device = find_device(config.device).type
    compilers = (os.environ.get("CXX", "g++"), "clang++", "cl")
    if config.compile and device == "cpu" and not any(map(shutil.which, compilers)):
        raise ConfigError("train.compile needs a C++ compiler on a CPU. Install g++, or leave the key out.")
    if config.activation_checkpointing and device == "mps":  # PyTorch does not replay its dropout masks
        raise ConfigError(
            "train.activation_checkpointing is not supported on MPS. Lower train.micro_batch_size."
        )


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
    # A kernel for each shape: which one a batch gets must not depend on the batches before it.
    training: Callable[..., Any] = torch.compile(plain, dynamic=False) if config.compile else plain
    if config.activation_checkpointing:
        training = partial(checkpoint, training, use_reentrant=False)

    def forward(*args: Any, **kwargs: Any) -> Any:
        # Validation stays eager, so its shapes cannot change which kernels training gets.
        return (training if torch.is_grad_enabled() else plain)(*args, **kwargs)

    if training is not plain:
        block.forward = forward
