"""The engine's own step, taken on hollow tensors to see what it needs, or on random ones to time it.

Rehearsing a deep network in the time of a shallow one: of blocks that are alike, one stands for all.
"""

import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.config.settings import Settings, with_settings
from etude.distributed.context import DistributedContext
from etude.distributed.device import configure_torch, find_device
from etude.distributed.parallelize import ParallelModel, repeated_blocks
from etude.errors import EtudeError
from etude.model.attention import AttentionContext
from etude.model.config import TransformerConfig
from etude.model.lazy_weights import swap_values
from etude.model.transformer import Transformer
from etude.objectives.base import Objective
from etude.ops.attention import Band, split_into_bands
from etude.ops.layers import DropoutMasks
from etude.optim.optimizer import Optimizer
from etude.planning.fake_tensors import Hollow, tensors_in
from etude.planning.machine import Machine
from etude.planning.memory_tracker import Excerpt, Ledger, Timeline, weights_of
from etude.planning.phase import Arrangement, Stage
from etude.training.metrics import Stopwatch
from etude.training.micro_batch_size import MicroBatchSizer
from etude.training.state import RunLength, TrainState
from etude.training.step import TrainStep
from etude.utils.logging import silenced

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
        def run(x: Tensor, context: AttentionContext, *others: Any) -> Any:
            if first:
                with self._ledger.excerpt() as self._excerpt:
                    outputs = forward(x, context, *others)
                if x.requires_grad:
                    self._ledger.repeat_backward(self._excerpt, x, outputs[0])
                return outputs
            if context.traced or context.sub_block is not None:
                return forward(x, context, *others)
            self._ledger.repeat(self._excerpt)
            return x, None, None

        return run


_DRAWN_STEPS = 6  # for an objective whose passes differ from step to step
_CPU = torch.device("cpu")


class Pass(NamedTuple):
    timeline: Timeline
    operations: float  # for each token


class Update(NamedTuple):
    state: dict[Tensor, int]  # the optimizer's bytes for each trained parameter
    scratch: float
    operations: float


class Rehearsal:
    """It takes over the stage's objective, whose weights are of no use afterwards."""

    def __init__(self, stage: Stage, machine: Machine, hollow: Hollow) -> None:
        self.stage, self._machine, self._hollow, self._objective = stage, machine, hollow, stage.objective
        for parameter in self._objective.parameters():
            if parameter.is_meta:
                swap_values(parameter, hollow.like(parameter))
            else:
                parameter.data = hollow.like(parameter)
        self.weights = weights_of(self._objective)
        self.failure: str | None = None  # the kind of error that a pass met
        self._passes: dict[tuple[int, bool, bool], Pass] = {}

    def one_pass(self, size: int, arrangement: Arrangement) -> Pass:
        """Forward and backward, over the heaviest micro-batch of that size."""
        # Autocast keeps its copy of each whole weight until the forward pass ends, but of no piece.
        keeps_copies = arrangement.tensor == 1 or self._machine.precision == "fp32"
        if (key := (size, arrangement.activation_checkpointing, keeps_copies)) not in self._passes:
            self._passes[key] = self._traced(*key)
        return self._passes[key]

    @cached_property
    def update(self) -> Update:
        with self._hollow:
            optimizer = Optimizer(self._objective, self.stage.config.optim)
            optimizer.gradient_norm()  # which makes the gradients
            with self._witnessed(ledger := Ledger(self.weights)):
                optimizer.step(1.0, 1, 1.0)
            optimizer.clear_gradients()
        state = {p: len(rule.slots) * p.nbytes for rule in optimizer.rules for p in rule.parameters}
        return Update(state, ledger.timeline().peak(), ledger.operations)

    def timed(self, size: int, arrangement: Arrangement) -> Generator[tuple[float, int], None, None]:
        """The seconds and the tokens of one real step after another. Nothing can be rehearsed after this."""
        stage, device = self.stage, find_device(self._machine.device)
        settings = {"train.activation_checkpointing": arrangement.activation_checkpointing}
        with configure_torch(device, stage.config.train, 1, frugal=False):
            for tensor in filter(self._hollow.holds, (*self.weights, *self._objective.buffers())):
                tensor.data = _made_up(tensor)
            with self._train_step(device, settings | {"train.micro_batch_size": size}) as (train_step, _):
                while True:
                    started = time.perf_counter()
                    result = train_step.run(0.0)
                    yield time.perf_counter() - started, result.tokens

    def _traced(self, size: int, checkpointing: bool, keeps_copies: bool) -> Pass:
        positions, ledger = self.stage.heaviest(size), Ledger(self.weights)
        settings = dict.fromkeys(("train.batch_size", "train.micro_batch_size"), len(positions))
        steps = 1 if type(self._objective).passes is Objective.passes else _DRAWN_STEPS
        architecture, tokens = self._objective.setup.architecture, 0
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng([]))
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(keeps_copies)
            stack.enter_context(self._hollow)
            settings["train.activation_checkpointing"] = checkpointing
            train_step, state = stack.enter_context(
                self._train_step(_CPU, settings, _NoUpdate, lambda: ledger.mark_gradients(self.weights))
            )
            stack.enter_context(
                patch.object(DropoutMasks, "draw", lambda _, shape: torch.empty(shape, dtype=torch.uint8))
            )
            stack.enter_context(
                patch("etude.ops.attention.split_into_bands", partial(_bands_of, architecture))
            )
            if self._machine.device != "cpu":
                stack.enter_context(_as_on_a_gpu(architecture.causal))
            abridge(self._objective, ledger)
            stack.enter_context(self._witnessed(ledger))
            try:
                for _ in range(steps):
                    state.progress.cursor = positions.start
                    tokens += train_step.run(0.0).tokens
            except EtudeError:
                raise
            except Exception as error:  # code of a user's own may not bear values that are all zero
                self.failure = type(error).__name__
                state.optimizer.clear_gradients()
                operations = sum((6 if each.requires_grad else 2) * each.numel() for each in self.weights)
                return Pass(ledger.timeline(), operations)
        return Pass(ledger.timeline(), ledger.operations / max(1, tokens))

    @contextmanager
    def _witnessed(self, ledger: Ledger) -> Iterator[None]:
        with patch.object(self._hollow, "witness", ledger):
            yield

    @contextmanager
    def _train_step(
        self,
        device: torch.device,
        settings: Settings,
        optimizer: type[Optimizer] = Optimizer,
        before_update: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[TrainStep, TrainState]]:
        """In one process, and past the objective's work before the epoch, which may be long."""
        stage, objective = self.stage, self._objective
        config = with_settings(
            stage.config, settings | {"train.precision": self._machine.precision, "train.compile": False}
        )
        with ExitStack() as stack:
            for block in repeated_blocks(objective):  # whose method the engine wraps, and `abridge` too
                stack.callback(vars(block).pop, "forward", None)
            stack.enter_context(silenced())
            context = DistributedContext(device)
            model = ParallelModel(objective, config, context, ())
            state = TrainState(objective, optimizer(objective, config.optim), config, context)
            state.progress = replace(stage.progress, epochs_begun=sys.maxsize)
            sizer = MicroBatchSizer(objective, config, context, stage.splits.tokens_per_example, record=None)
            length, stopwatch = RunLength(sys.maxsize, config.train.batch_size), Stopwatch(device)
            yield (
                TrainStep(
                    model,
                    state,
                    stage.feed,
                    length,
                    sizer,
                    stopwatch,
                    before_update,
                    lambda *_: {"loss": 0.0},
                ),
                state,
            )


class _NoUpdate(Optimizer):
    """Leaves the update out of a pass, since it is traced apart."""

    def step(self, lr_factor: float, update: int, norm: float, loss_scale: float = 1.0) -> None:
        pass


def _made_up(like: Tensor) -> Tensor:
    values = torch.ones(like.shape, dtype=like.dtype)
    return values.uniform_(-0.03, 0.03) if values.ndim > 1 and values.is_floating_point() else values


def _bands_of(
    model: TransformerConfig, queries: int, keys: int, bias: Tensor | None, causal: bool
) -> list[Band]:
    """A hollow bias cannot say which keys are seen. Then all are that the model may see, memory included."""
    bands = split_into_bands(queries, keys, bias, causal)
    if all(band.keys for band in bands):
        return bands
    bands = split_into_bands(queries, keys, None, model.causal and not model.span_positions)
    return [band._replace(keys=band.keys + keys - bands[-1].keys) for band in bands]


@contextmanager
def _as_on_a_gpu(causal: bool) -> Iterator[None]:
    """Where the CPU's kernel would keep more than a GPU's fused one, another that keeps as much."""
    plain = F.scaled_dot_product_attention

    def attention(queries: Tensor, keys: Tensor, values: Tensor, *more: Any, **named: Any) -> Tensor:
        if any(bias.requires_grad for bias in tensors_in([more, list(named.values())])):
            return plain(queries, keys, values, *more, **named)
        return plain(queries, keys, values, is_causal=causal, enable_gqa=True)

    def rms_norm(x: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
        return F.layer_norm(x, shape, weight)

    def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return torch.native_dropout(x, p, True)[0] if p and training else x

    with (
        patch("torch.compiler.is_compiling", lambda: True),  # which turns our kernels for CPUs off
        patch.multiple(F, scaled_dot_product_attention=attention, rms_norm=rms_norm, dropout=dropout),
    ):
        yield
