"""The trainer's own step, taken on fake tensors to see what it needs, or on random ones to time it."""

import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from etude.config.settings import Settings, with_settings
from etude.distributed.context import DistributedContext
from etude.distributed.context_parallel import splitting_between
from etude.distributed.device import DTYPES, configure_torch, find_device
from etude.distributed.parallelize import ParallelModel, repeated_blocks
from etude.errors import EtudeError
from etude.hf.backend.widened_weights import widen_in_passes
from etude.model.attention import AttentionContext
from etude.model.lazy_weights import swap_values
from etude.model.transformer import Transformer
from etude.objectives.base import Objective
from etude.ops.dispatch import FakePass, fake_pass
from etude.ops.storage import full_shape, is_nf4, pack_nf4
from etude.optim.optimizer import Optimizer
from etude.planning.fake_tensors import FakeTensors, iter_tensors
from etude.planning.machine import Machine
from etude.planning.memory_tracker import MemoryTracker, Recording, Timeline, describe_weights
from etude.planning.phase import RemainingPhase, Strategy
from etude.training.metrics import Stopwatch
from etude.training.micro_batch_size import MicroBatchSizer
from etude.training.state import RunLength, TrainState
from etude.training.step import TrainStep
from etude.utils.logging import silenced

_MIN_LAYERS_TO_REPLAY = 8
_SAMPLED_STEPS = 6  # for an objective whose passes differ from step to step


class PassCost(NamedTuple):
    """What the forward and backward pass over a micro-batch take."""

    timeline: Timeline
    flops_per_token: float


class UpdateCost(NamedTuple):
    """What the optimizer takes."""

    state: dict[Tensor, int]  # its bytes for each trained parameter
    scratch: float  # the bytes that an update needs beside those
    flops: float


class DryRun:
    """Measures the steps of a phase. It takes over the objective, whose weights are of no use afterwards."""

    def __init__(self, phase: RemainingPhase, machine: Machine, fakes: FakeTensors) -> None:
        self.phase, self.machine, self.objective, self._fakes = phase, machine, phase.objective, fakes
        for parameter in self.objective.parameters():
            if parameter.is_meta:
                swap_values(parameter, fakes.like(parameter))
            else:
                parameter.data = fakes.like(parameter)
        widen_in_passes(self.objective)
        self.weights = describe_weights(self.objective)
        self.failure: str | None = None  # the kind of error that a pass met
        self._passes: dict[tuple[int, bool, bool, int], PassCost] = {}

    def pass_cost(self, size: int, strategy: Strategy) -> PassCost:
        """Return the cost of the largest micro-batch of `size` rows, as if one rank held all the weights.

        Under context parallelism, it is the cost on the rank of a group that has the most tokens.
        """
        # Autocast keeps its copy of each whole weight until the forward pass ends, but of no shard.
        keeps_copies = strategy.tensor == 1 or self.machine.precision == "fp32"
        key = size, strategy.activation_checkpointing, keeps_copies, strategy.context
        if key not in self._passes:
            self._passes[key] = self._trace_pass(*key)
        return self._passes[key]

    @cached_property
    def update_cost(self) -> UpdateCost:
        """The cost of one update of all the weights."""
        with self._fakes:
            optimizer = Optimizer(self.objective, self.phase.config.optim)
            optimizer.gradient_norm()  # which makes the gradients
            tracker = MemoryTracker(self.weights)
            with self._fakes.reporting_to(tracker):
                optimizer.step(1.0, 1, 1.0)
            optimizer.clear_gradients()
        state = {p: len(rule.slots) * p.nbytes for rule in optimizer.rules for p in rule.parameters}
        return UpdateCost(state, tracker.timeline().peak(), tracker.flops)

    def time_steps(self, strategy: Strategy) -> Generator[tuple[float, int], None, None]:
        """Yield the seconds and the tokens of one real step after another. Nothing can be traced after it."""
        device = find_device(self.machine.device)
        settings: Settings = {"train.micro_batch_size": self.phase.micro_batch_size(strategy, self.machine)}
        with configure_torch(device, self.phase.config.train, 1, frugal=False):
            for tensor in filter(self._fakes.is_fake, (*self.weights, *self.objective.buffers())):
                tensor.data = _random_like(tensor)
            with self._build_step(device, settings, strategy.activation_checkpointing) as (step, _):
                while True:
                    started = time.perf_counter()
                    tokens = step.run(0.0).tokens
                    yield time.perf_counter() - started, tokens

    def _trace_pass(self, size: int, checkpointing: bool, keeps_copies: bool, context: int) -> PassCost:
        positions, tracker = self.phase.largest_micro_batch(size), MemoryTracker(self.weights)
        settings = dict.fromkeys(("train.batch_size", "train.micro_batch_size"), len(positions))
        steps = 1 if type(self.objective).passes is Objective.passes else _SAMPLED_STEPS
        model, for_cpu, tokens = self.objective.setup.architecture, self.machine.device == "cpu", 0
        with torch.random.fork_rng([]), self._fakes, ExitStack() as stack:
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(keeps_copies)
            building = self._build_step(torch.device("cpu"), settings, checkpointing, tracker)
            step, state = stack.enter_context(building)
            _replay_similar_blocks(self.objective, tracker)
            causal = model.causal and not model.span_positions
            stack.callback(fake_pass.reset, fake_pass.set(FakePass(for_cpu, causal)))
            if not for_cpu:
                stack.enter_context(_FusedKernels(model.causal))
            stack.enter_context(splitting_between(context))
            stack.enter_context(self._fakes.reporting_to(tracker))
            try:
                for _ in range(steps):
                    state.progress.cursor = positions.start
                    tokens += step.run(0.0).tokens
            except EtudeError:
                raise
            except Exception as error:  # a user's own code may not bear values that are all zero
                self.failure = type(error).__name__
                state.optimizer.clear_gradients()
                flops = sum(
                    (6 if each.requires_grad else 2) * full_shape(each).numel() for each in self.weights
                )
                return PassCost(tracker.timeline(), flops / context)
        return PassCost(tracker.timeline(), tracker.flops / max(1, tokens))

    @contextmanager
    def _build_step(
        self, device: torch.device, keys: Settings, checkpointing: bool, tracker: MemoryTracker | None = None
    ) -> Iterator[tuple[TrainStep, TrainState]]:
        """Yield a step on one rank, which skips the epoch hooks, since they may be slow.

        With a `tracker` it also skips the update, which is traced apart.
        """
        phase, objective, context = self.phase, self.objective, DistributedContext(device)
        fixed = {"train.precision": self.machine.precision, "train.compile": False}
        config = with_settings(phase.config, keys | fixed | {"train.activation_checkpointing": checkpointing})
        with silenced(), ExitStack() as stack:
            for block in repeated_blocks(objective):  # remove the wrappers that each `forward` gets
                stack.callback(setattr, block, "forward", block.forward)
            dtype = DTYPES[self.machine.precision]
            model = ParallelModel(objective, config, context, dtype, {})
            optimizer = (_NoUpdate if tracker else Optimizer)(objective, config.optim)
            state = TrainState(objective, optimizer, config, context, dtype)
            state.progress = replace(phase.progress, epochs_begun=sys.maxsize)
            sizer = MicroBatchSizer(objective, config, context, phase.splits.tokens_per_example, record=None)
            length, stopwatch = RunLength(sys.maxsize, config.train.batch_size), Stopwatch(device)
            hooks = tracker.mark_gradients if tracker else lambda: None, lambda *_: {"loss": 0.0}
            yield (
                TrainStep(model, state, phase.feed, length, sizer, stopwatch, *hooks, generates=False),
                state,
            )


def _random_like(tensor: Tensor) -> Tensor:
    if is_nf4(tensor):  # every row is the same, since quantizing them all would take longer than the steps
        row = torch.empty(1, full_shape(tensor)[-1]).uniform_(-0.03, 0.03)
        return pack_nf4(row, "cpu").expand(tensor.shape).contiguous()
    values = torch.ones(tensor.shape, dtype=tensor.dtype)
    return values.uniform_(-0.03, 0.03) if tensor.ndim > 1 and tensor.is_floating_point() else values


class _NoUpdate(Optimizer):
    def step(self, lr_factor: float, update: int, norm: float, loss_scale: float = 1.0) -> None:
        pass


class _FusedKernels(TorchFunctionMode):
    """Where the CPU's kernel would save more than a GPU's fused one, this runs another that saves as much."""

    def __init__(self, causal: bool) -> None:
        self._causal = causal

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) >= 3:
            if not any(bias.requires_grad for bias in iter_tensors([args[3:], list(kwargs.values())])):
                return func(args[0], args[1], args[2], is_causal=self._causal, enable_gqa=True)
        elif func is F.rms_norm:
            return F.layer_norm(args[0], args[1], kwargs["weight"])
        elif func is F.dropout and kwargs["p"] and kwargs["training"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        elif func is Tensor.backward and kwargs["gradient"] is None and kwargs["inputs"] is None:
            # A mode is off inside the calls that it handles, but activation checkpointing needs this one
            # during the backward pass. Given an edge in place of the tensor, PyTorch does not come back here.
            edge, gradient = get_gradient_edge(args[0]), torch.ones_like(args[0])
            with self:
                return torch.autograd.backward(edge, gradient, kwargs["retain_graph"], kwargs["create_graph"])
        return func(*args, **kwargs)


def _replay_similar_blocks(root: nn.Module, tracker: MemoryTracker) -> None:
    """Run only the first of the blocks that are alike, so a deep model is traced as fast as a shallow one.

    A model's first and last block always run, since what is around them differs.
    """
    recordings: dict[nn.Module, Recording] = {}

    def record(block: nn.Module, forward: Callable[..., Any], x: Tensor, *others: Any) -> Any:
        with tracker.record() as recordings[block]:
            outputs = forward(x, *others)
        if x.requires_grad:
            tracker.replay_backward(recordings[block], x, outputs[0])
        return outputs

    def replay(first: nn.Module, forward: Any, x: Tensor, context: AttentionContext, *others: Any) -> Any:
        if context.traced or context.sub_block is not None:
            return forward(x, context, *others)
        tracker.replay(recordings.get(first) or Recording([]))
        return x, None, None

    for transformer in root.modules():
        if isinstance(transformer, Transformer) and len(transformer.blocks) >= _MIN_LAYERS_TO_REPLAY:
            firsts: dict[Any, nn.Module] = {}
            for block in transformer.blocks[1:-1]:
                kind = tuple((parameter.shape, parameter.requires_grad) for parameter in block.parameters())
                first = firsts.setdefault(kind, block)
                block.forward = partial(record if block is first else replay, first, block.forward)
