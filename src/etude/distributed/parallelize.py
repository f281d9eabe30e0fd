"""Preparing a built module for training: FSDP or DDP, activation checkpointing and compilation."""

import os
import shutil
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from etude.config.schema import ResolvedConfig, TrainConfig
from etude.distributed.context import DistributedContext
from etude.distributed.device import DTYPES, find_device, free_memory
from etude.distributed.layouts import gather_dtype, rounds_frozen_weights
from etude.distributed.model_parallel import reconcile_gradients
from etude.errors import ConfigError
from etude.hf.backend.widened_weights import widen_in_passes
from etude.model.attention import AttentionContext
from etude.model.experts import SparseMLP
from etude.model.frozen import find_frozen_matrices, match_saved_dtypes, round_frozen
from etude.model.lazy_weights import keep_unrounded, materialize, swap_values
from etude.model.masks import SeparateRunsMask, VarlenMask
from etude.model.networks import find_networks
from etude.model.transformer import Block
from etude.ops.matmul import choose_packed, pack_weights

# Bytes. With a training batch, packing gains a tenth at most, which is not worth much memory. What is free
# has no say, so that a resumed run chooses the same.
_ROOM_FOR_PACKED = 2**29
_ROOM_FOR_GATHERED = 0.4  # of the free memory. It changes no bits, so it may differ when a run resumes.
_COMPILERS = {"darwin": "clang++", "win32": "cl"}  # the only ones that PyTorch looks for


class ParallelModel:
    """A module on its device, in the run's layout. Its tensors keep their names, so checkpoints know none.

    Parameters that will come `from_checkpoint`, which has them in the given dtypes, get memory but no values.
    """

    def __init__(
        self,
        module: nn.Module,
        config: ResolvedConfig,
        context: DistributedContext,
        dtype: torch.dtype,
        from_checkpoint: Mapping[Tensor, torch.dtype],
    ) -> None:
        self._parallel, self._context, blocks = config.parallel, context, repeated_blocks(module)
        self.module: Any = module
        # What to multiply a loss by. Each rank of a context group has the whole loss, and answers for a part.
        self.loss_factor = 1 / context.context_parallel_size
        meshes, device, gathered = context.meshes, context.device, None
        self._tensor_group = meshes.dense.get_group("tensor") if context.tensor_parallel_size > 1 else None
        frozen = find_frozen_matrices(module)
        match_saved_dtypes(frozen, from_checkpoint)
        if context.shards_weights:
            from etude.distributed.fsdp import ModelSharder

            gathered = gather_dtype(config.parallel.shard, dtype)
            sharder = ModelSharder(module, config.parallel, meshes, device, frozen, gathered)
            sharder.shard(blocks, from_checkpoint)
        else:
            originals = {}
            if rounds_frozen_weights(device.type, dtype, config.parallel.splits_weights):
                originals = round_frozen(module, dtype, device, from_checkpoint, saves=context.is_rank_zero)
            for parameter in module.parameters():
                if parameter.is_meta and parameter in from_checkpoint:
                    swap_values(parameter, torch.empty(parameter.shape, dtype=parameter.dtype, device=device))
            materialize(module, device, frozen)
            pack_weights(_list_packable(module, frozen, dtype), dtype, _ROOM_FOR_PACKED)
            for weight, values in originals.items():
                keep_unrounded(weight, values)
        widen_in_passes(module)
        for block in blocks:
            _wrap_block(block, config.train, config.data.seq_len)
            if gathered is not None:  # its weights come in 16 bits for samples too, where autocast is off
                block.forward = torch.autocast(device.type, gathered)(block.forward)
        if device.type == "mps":
            for network in find_networks(module):
                network.allow_frozen_dropout_on_mps()
        self._sharded = hasattr(module, "reshard")
        if not context.shards_weights and context.world_size > 1:
            exchange = DTYPES[config.parallel.exchange]
            self.module = _wrap_in_ddp(module, exchange, synchronise=not from_checkpoint)
            self.loss_factor = context.data_parallel_size  # DDP averages the gradients over all the ranks

    def gradient_sync(self, last: bool) -> AbstractContextManager[Any]:
        """Return the context for a forward and backward pass. Replicas sync only in the `last` of a step."""
        if isinstance(self.module, DistributedDataParallel) and not last:
            return self.module.no_sync()
        if self._sharded:
            from etude.distributed.fsdp import set_gradient_exchange

            set_gradient_exchange(self.module, self._parallel.shard, last)
        return nullcontext()

    def finish_backward(self) -> None:
        """Complete the gradients, after the last backward pass of a step."""
        if self._tensor_group is not None:
            reconcile_gradients(self.module, self._tensor_group)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that runs the module's layers, with FSDP's hooks around it as for `forward`."""
        if self._sharded:
            from torch.distributed.fsdp import register_fsdp_forward_method

            self.module.called_as_forward = method  # FSDP can only wrap an attribute of the module
            register_fsdp_forward_method(self.module, "called_as_forward")
            method = self.module.called_as_forward
        result = method(*arguments)
        self.reshard()
        return result

    @contextmanager
    def staying_gathered(self) -> Iterator[None]:
        """Within the block, have FSDP gather each unit once and not for every token, if all of them fit."""
        units = self._units_that_fit
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for unit in units:
                unit.set_reshard_after_forward(True, recurse=False)
                unit.reshard()

    @cached_property
    def _units_that_fit(self) -> list[Any]:
        if not (self._sharded and self._parallel.shard):
            return []
        whole = sum(each.numel() * each.itemsize for each in self.module.parameters())
        room = _ROOM_FOR_GATHERED * free_memory(self._context.device, self._context.world_size)
        if self._context.any_rank([whole > room])[0]:
            return []
        return [
            each for each in self.module.modules() if each is not self.module and hasattr(each, "reshard")
        ]

    def reshard(self) -> None:
        """Free the root's gathered weights, which passes with no backward leave in place."""
        if self._sharded:
            self.module.reshard()


def check_device_support(config: TrainConfig) -> None:
    """Raise if `train.compile` or `train.activation_checkpointing` cannot work on this machine."""
    device = find_device(config.device).type
    compiler = os.environ.get("CXX", _COMPILERS.get(sys.platform, "g++"))
    if config.compile and device == "cpu" and not shutil.which(compiler):
        raise ConfigError(
            f"train.compile needs a C++ compiler on a CPU. Install {compiler}, name another in the "
            "environment's CXX, or leave the key out."
        )
    if config.compile and device == "cuda" and not find_spec("triton"):
        raise ConfigError("train.compile needs Triton on a GPU, which this PyTorch lacks. Leave the key out.")
    if config.activation_checkpointing and device == "mps":  # PyTorch does not replay its dropout masks
        raise ConfigError(
            "train.activation_checkpointing is not supported on MPS. Lower train.micro_batch_size."
        )


def count_packed_bytes(root: nn.Module, dtype: torch.dtype) -> int:
    """Return the bytes of the packed copies that an unsharded run on a CPU keeps of its frozen weights."""
    packed = choose_packed(_list_packable(root, find_frozen_matrices(root), dtype), dtype, _ROOM_FOR_PACKED)
    return sum(weight.numel() for weight in packed) * dtype.itemsize


def _list_packable(root: nn.Module, frozen: Collection[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """List the blocks' frozen matrices of which a copy in `dtype` is no larger than they are."""
    weights = (weight for block in repeated_blocks(root) for weight in block.parameters())
    return [weight for weight in weights if weight in frozen and weight.itemsize >= dtype.itemsize]


def repeated_blocks(root: nn.Module) -> list[nn.Module]:
    """Return the blocks of every backbone within `root`."""
    groups = [group for part in root.modules() for group in getattr(part, "block_groups", list)()]
    return [block for group in groups for block in group]


def _wrap_block(block: nn.Module, config: TrainConfig, seq_len: int) -> None:
    """Compile a block's `forward` and checkpoint its activations, as far as the config asks."""
    plain = training = block.forward
    if config.compile:
        training = _compile_block(block, seq_len, config.deterministic)
    if config.activation_checkpointing:
        training = partial(checkpoint, training, use_reentrant=False)

    def forward(*args: Any, **kwargs: Any) -> Any:
        # Validation stays eager, so its shapes cannot change which kernels training gets.
        return (training if torch.is_grad_enabled() else plain)(*args, **kwargs)

    if training is not plain:
        block.forward = forward


def _compile_block(block: nn.Module, seq_len: int, exact: bool) -> Callable[..., Any]:
    """Return the block's `forward`, compiled.

    For an `exact` resume, which kernels a batch gets must not depend on the batches before it. Then each
    shape has its own, and only full rows, which come in few shapes, have any.
    """
    plain, sparse = block.forward, [part for part in block.modules() if isinstance(part, SparseMLP)]
    for part in sparse:  # its shapes differ at every step
        vars(part)["dispatch"] = torch.compiler.disable(part.dispatch)
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    for_one_shape = torch.compile(plain, dynamic=False)
    for_flat_tokens = plain if exact or sparse else torch.compile(plain)

    # It names each argument of `Block.forward`, so a change to those fails here, and is not run uncompiled.
    def native_forward(
        x: Tensor, context: AttentionContext, output_positions: Tensor | None, xl_memory: Tensor | None = None
    ) -> Any:
        mask, forward = context.mask, plain
        if isinstance(mask, VarlenMask):
            torch._dynamo.maybe_mark_dynamic(mask.bounds, 0)  # only the kernel reads how many there are
            forward = for_flat_tokens
        has_full_rows = len(context.layout.positions) == context.layout.rows * seq_len
        if has_full_rows and output_positions is None and _is_unpacked(context):
            forward = for_one_shape
        return forward(x, context, output_positions, xl_memory)

    def backend_forward(x: Tensor, *others: Any, **named: Any) -> Any:
        contexts = (each for each in (*others, *named.values()) if isinstance(each, AttentionContext))
        context = next(contexts, None)  # it has one if it takes Etude's attention
        if context and isinstance(context.mask, VarlenMask):
            torch._dynamo.maybe_mark_dynamic(context.mask.bounds, 0)
        has_one_shape = x.size(1) == seq_len and (context is None or _is_unpacked(context))
        return (for_one_shape if has_one_shape else plain)(x, *others, **named)

    return native_forward if isinstance(block, Block) else backend_forward


def _is_unpacked(context: AttentionContext) -> bool:
    """Return whether attention sees the batch's own rows, and not runs with shapes of their own."""
    return context.mask.layout.slots is context.layout.slots and not isinstance(
        context.mask, SeparateRunsMask
    )


def _wrap_in_ddp(module: nn.Module, exchange: torch.dtype, synchronise: bool) -> DistributedDataParallel:
    """Wrap the module in DDP, which averages its gradients in the dtype `exchange`."""

    def average_in(dtype: torch.dtype, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        # PyTorch's own hook for bf16 refuses gloo.
        narrow = bucket.buffer().div_(dist.get_world_size()).to(dtype)
        summed = dist.all_reduce(narrow, async_op=True).get_future()
        return summed.then(lambda _: bucket.buffer().copy_(narrow))

    _spend_unused_parameter_warning()
    # Looking for unused weights also stops DDP from regrouping its buckets after the first
    # step, which would make a resumed run add gradients in another order.
    replica = DistributedDataParallel(
        module, find_unused_parameters=True, gradient_as_bucket_view=True, init_sync=synchronise
    )
    if exchange != torch.float32:
        replica.register_comm_hook(exchange, average_in)
    return replica


@cache
def _spend_unused_parameter_warning() -> None:
    """Trigger, and ignore, DDP's one-time warning that it found no unused weights and need not look.

    It comes from C++ and goes straight to stderr, unless a tensor method such as `apply_` is running: those
    turn C++ warnings into Python's.
    """
    trial = DistributedDataParallel(nn.PReLU(), find_unused_parameters=True, init_sync=False)
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        torch.zeros(1).apply_(lambda _: trial(torch.zeros(1)).item())
