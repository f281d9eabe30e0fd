"""A rank's peak memory under any strategy, from a dry run on one rank; and a strategy that would fit."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache
from itertools import product

from torch import Tensor

from etude.config.settings import Settings
from etude.distributed.device import DTYPES, is_large_and_quantized
from etude.distributed.layouts import Degrees, find_problem, gather_dtype, rounds_frozen_weights
from etude.distributed.parallelize import count_packed_bytes, repeated_blocks
from etude.inference.batching import count_cache_bytes
from etude.inference.live_weights import count_copied_bytes
from etude.model.frozen import find_unsaved
from etude.objectives.base import OnPolicy
from etude.planning.dry_run import DryRun
from etude.planning.machine import Machine
from etude.planning.phase import Strategy

# Fragmentation: what a caching allocator cannot use again, as a share of what comes and goes in a step.
_CPU_FRAGMENTATION, _VARIED_SIZES_FRAGMENTATION, _ACCELERATOR_FRAGMENTATION = 0.25, 0.8, 0.1
_KERNELS_BYTES = 100 * 10**6  # on a CPU: code and buffers that the first step brings in
_COMPILER_BYTES = 100 * 10**6  # whose code PyTorch also imports to shard weights or to recompute
_ACCELERATOR_BYTES = 10**9  # the context and the libraries' workspaces
_MAX_TENSOR_PARALLEL = 8  # its ranks should share a machine
_LEAST_CONTEXT_TOKENS = 2048  # of one sequence on a rank: with fewer, dividing it is not what would help
_MAX_DEVICES = 4096


@dataclass(frozen=True)
class Memory:
    """The bytes that one rank holds at its peak."""

    weights: int
    gradients: int
    optimizer: int
    activations: int  # and the update's scratch, the carried state and fragmentation
    exchange: int  # what FSDP gathers, or DDP's buckets
    process: int  # code, libraries and the open data
    on_host: int = 0  # offloaded or kept unrounded, and so no part of the total

    @property
    def total(self) -> int:
        """The bytes on the rank's device, without those that are on the host."""
        return sum(astuple(self)) - self.on_host


@dataclass(frozen=True)
class Suggestion:
    """Keys under which a run would fit, and its memory then."""

    settings: Settings
    devices: int | None  # that it needs, if there are too few
    memory: Memory


@dataclass(frozen=True)
class MemoryEstimator:
    """Estimates the memory of a run over all the phases that are left."""

    dry_runs: Sequence[DryRun]
    machine: Machine
    resident: int  # the bytes that a rank holds before it has a model

    def estimate(self, strategy: Strategy, size: int | None = None) -> Memory:
        """Return the peak at a micro-batch of `size`, or else the strategy's. With 0, no pass is counted."""
        phases = (_Rank(run, strategy, size).estimate(self.resident) for run in self.dry_runs)
        return max(phases, key=lambda memory: memory.total)

    def fits(self, strategy: Strategy, size: int | None = None) -> bool:
        """Return whether that peak fits on the device, and what is kept on the host fits there."""
        memory, ranks = self.estimate(strategy, size), strategy.processes
        fits_host = not memory.on_host or memory.on_host <= self.machine.host_memory_per_rank(ranks)
        return fits_host and memory.total <= self.machine.memory_per_rank(ranks)

    def fit_micro_batch(self, strategy: Strategy) -> Strategy:
        """Return the strategy with its micro-batch halved until it fits, or is one row."""
        size = max(run.phase.micro_batch_size(strategy, self.machine) for run in self.dry_runs)
        while size > 1 and not self.fits(strategy):
            size = math.ceil(size / 2)
            strategy = replace(strategy, micro_batch_size=size)
        return strategy

    def suggest(
        self, asked: Strategy, is_accepted: Callable[[int, int], bool], more_devices: bool = True
    ) -> Suggestion | None:
        """Return the first strategy that fits, on `more_devices` if need be.

        `is_accepted` says whether the objective takes a `parallel.tensor` and a `parallel.expert`.
        """
        machine, config, is_accepted = self.machine, self.dry_runs[0].phase.config, cache(is_accepted)
        given = asked.settings | {"parallel.processes": config.parallel.processes or 1}
        cluster = replace(self, machine=replace(machine, shared=False))  # where each rank has a device
        more = [2**power for power in range(machine.devices.bit_length(), _MAX_DEVICES.bit_length())]
        counts = [(self, asked.processes), (self, machine.devices)]
        counts += [(cluster, count) for count in more if more_devices and machine.device != "mps"]
        for where, ranks in counts:
            for each in self._list_strategies(asked, ranks):
                # What needs no traced pass is asked first.
                if where.fits(each, 0) and is_accepted(each.tensor, each.expert) and where.fits(each, 1):
                    found = where.fit_micro_batch(each)
                    changes = {key: value for key, value in found.settings.items() if value != given[key]}
                    return Suggestion(changes, ranks if where is cluster else None, self.estimate(found))
        return None

    def _list_strategies(self, asked: Strategy, ranks: int) -> Iterator[Strategy]:
        """Yield the strategies for so many ranks, beginning with those that cost the least speed."""
        machine, model = self.machine, self.dry_runs[0].objective.setup.architecture
        offloads = sorted({asked.offload, machine.device == "cuda" and ranks <= machine.devices})
        recomputes = sorted({asked.activation_checkpointing, machine.device != "mps"})
        if ranks == asked.processes:
            yield asked
        for offload, degrees, recompute in product(offloads, self._list_degrees(asked, ranks), recomputes):
            _, tensor, context, expert = degrees
            shard = offload or ranks > tensor
            whole = Strategy(
                ranks, shard, 1, tensor, context, expert, offload, recompute, asked.micro_batch_size
            )
            # Shards that stay within a machine are gathered over its fast links.
            hybrid = replace(whole, replicas="machines" if asked.replicas == 1 else asked.replicas)
            replicas = hybrid.count_replicas(machine)
            if shard and replicas > 1 and not find_problem(degrees._replace(replicas=replicas), ranks, model):
                yield hybrid
            yield whole

    def _list_degrees(self, asked: Strategy, ranks: int) -> list[Degrees]:
        """List the ways to divide the layers that work on so many ranks: those asked for, then the fewest."""
        objectives = [run.objective for run in self.dry_runs]
        model, seq_len = objectives[0].setup.architecture, max(each.setup.seq_len for each in objectives)
        splits_tokens = objectives[0].networks()["model"].capabilities.context_parallel
        most_context = max(1, seq_len // _LEAST_CONTEXT_TOKENS) if splits_tokens else 1
        given = Degrees(1, asked.tensor, asked.context, asked.expert)
        sizes = _MAX_TENSOR_PARALLEL, min(most_context, model.heads), max(1, model.experts)
        every = (Degrees(1, *each) for each in product(*(range(1, size + 1) for size in sizes)))
        others = [each for each in every if model.heads % (each.tensor * each.context) == 0 and each != given]
        others.sort(key=lambda each: (each.tensor * each.context, each.context))
        return [each for each in (given, *others) if not find_problem(each, ranks, model)]


class _Rank:
    """One rank's share of what the dry run of a phase held whole."""

    def __init__(self, run: DryRun, strategy: Strategy, size: int | None) -> None:
        self._run, self._strategy, self._trained = run, strategy, run.update_cost.state.keys()
        self._size = run.phase.micro_batch_size(strategy, run.machine) if size is None else size
        self._dtype = dtype = DTYPES[run.machine.precision]
        self._gather_dtype = gather_dtype(strategy.shard, dtype)
        self._offloads = strategy.offload and run.machine.device != "cpu"
        self._accumulates = 0 < self._size < run.phase.rows_per_rank(strategy)
        self._divisors = 1, strategy.tensor, strategy.tensor * strategy.expert  # indexed by `DividedBy`
        self._shards_weights = strategy.shard or self._divisors[-1] > 1
        self._exchanges = strategy.shard or strategy.processes > strategy.tensor  # weights or gradients
        self._replicas = strategy.count_replicas(run.machine)
        in_a_replica = strategy.processes // self._replicas
        with_fsdp = in_a_replica // strategy.tensor, in_a_replica, in_a_replica
        divisors = with_fsdp if strategy.shard else self._divisors
        shares = {parameter: 1 / divisors[weight.divided_by] for parameter, weight in run.weights.items()}
        self._rounds = rounds_frozen_weights(run.machine.device, dtype, self._shards_weights)
        rounded = {
            p for p, info in run.weights.items() if self._rounds and info.is_roundable and p.dtype != dtype
        }
        sizes = {p: p.numel() * dtype.itemsize if p in rounded else p.nbytes for p in shares}
        self._weights = sum(sizes[parameter] * share for parameter, share in shares.items())
        # Only rank 0 keeps what they were rounded from, and a machine's ranks share its memory.
        self._unrounded = sum(p.nbytes for p in rounded - find_unsaved(run.objective)) / strategy.processes
        self._gradients = sum(parameter.nbytes * shares[parameter] for parameter in self._trained)
        self._optimizer = sum(state * shares[p] for p, state in run.update_cost.state.items())

    def estimate(self, resident: int) -> Memory:
        run, phase, strategy = self._run, self._run.phase, self._strategy
        on_cpu, state = run.machine.device == "cpu", (self._weights, self._gradients, self._optimizer)
        activations = max(
            self._pass_bytes(), self._rollout_bytes(), 0 if self._offloads else run.update_cost.scratch
        )
        reallocated = activations + (0 if self._shards_weights else self._gradients)
        if not on_cpu:
            activations += _ACCELERATOR_FRAGMENTATION * reallocated
        # A run with divided weights or sequences, or large quantized weights, gives freed memory back.
        elif not (self._shards_weights or strategy.context > 1 or is_large_and_quantized(run.weights)):
            varies = self._size and phase.micro_batches_vary(self._size)
            activations += (_VARIED_SIZES_FRAGMENTATION if varies else _CPU_FRAGMENTATION) * reallocated
        carried = sum(tensor.nbytes for tensor in run.objective.initial_carry().values())
        activations += 2 * phase.rows_per_rank(strategy) * carried  # the last step's and this one's

        compiles = self._shards_weights or strategy.activation_checkpointing or phase.config.train.compile
        code = _KERNELS_BYTES + (_COMPILER_BYTES if compiles else 0)
        weights, gradients, optimizer = (0 if self._offloads else round(part) for part in state)
        if on_cpu and not self._shards_weights:
            weights += count_packed_bytes(run.objective, self._dtype)
        process = resident + code if on_cpu else _ACCELERATOR_BYTES
        on_host = sum(state) if self._offloads else self._unrounded
        exchange = round(self._exchange_bytes())
        return Memory(weights, gradients, optimizer, round(activations), exchange, process, round(on_host))

    def _pass_bytes(self) -> float:
        """Return the most that a pass adds to the weights, their gradients and the optimizer's state."""
        if not self._size:
            return 0.0
        strategy, timeline = self._strategy, self._run.pass_cost(self._size, self._strategy).timeline
        timeline = timeline.without_roundings() if self._rounds else timeline
        if not (self._accumulates or self._exchanges):
            # The gradients come only as the activations go.
            return timeline.peak(strategy.tensor, strategy.expert) - self._gradients
        yet_to_add = 0 if self._shards_weights else max(parameter.nbytes for parameter in self._trained)
        copies = self._gather_dtype is None  # or the blocks arrive in 16 bits, as `_exchange_bytes` counts
        return timeline.peak(strategy.tensor, strategy.expert, gradients=False, copies=copies) + yet_to_add

    def _rollout_bytes(self) -> float:
        """Return what generating a step's answers adds to the rest, while there are no gradients."""
        run, phase, dtype = self._run, self._run.phase, self._dtype
        network, rows = run.objective.networks()["model"], phase.rows_per_rank(self._strategy)
        if not isinstance(run.objective, OnPolicy):
            return 0.0
        length, device = phase.splits.tokens_per_example, run.machine.device
        cache = count_cache_bytes(network.architecture, rows, length, device, dtype.itemsize)
        copies = count_copied_bytes(network, dtype) if device == "cpu" and not self._shards_weights else 0
        return cache / self._strategy.tensor + copies - self._gradients

    def _exchange_bytes(self) -> float:
        """Return the bytes that data parallelism needs to gather weights and to reduce gradients."""
        if not self._exchanges:
            return 0.0
        blocks = [set(block.parameters()) for block in repeated_blocks(self._run.objective)]
        root = self._run.weights.keys() - {parameter for block in blocks for parameter in block}
        root_gradients = self._gathered_bytes(root & self._trained)
        if not self._strategy.shard:  # until a step's last pass, each gradient is there twice
            buckets = self._gradients if self._accumulates else 0
            return buckets + (root_gradients if self._shards_weights else 0)
        # The embeddings stay gathered. One block is gathered as another's gradients leave, each through a
        # copy. Only the gradients' copy, which is for the reduction, is in fp32 whatever the precision.
        most = self._gather_dtype.itemsize if self._gather_dtype else 4
        in_transit = (
            2 * self._gathered_bytes(own, most) + (most / 4 + 1) * self._gathered_bytes(own & self._trained)
            for own in blocks
        )
        # Gradients that wait for the replicas' exchange are on the device, even if the others are offloaded.
        waiting = self._gradients if self._offloads and self._replicas > 1 and self._accumulates else 0
        return self._gathered_bytes(root) + 2 * root_gradients + max(in_transit, default=0) + waiting

    def _gathered_bytes(self, parameters: Iterable[Tensor], most_per_value: int = 4) -> float:
        sizes = ((each, each.numel() * min(each.itemsize, most_per_value)) for each in parameters)
        return sum(size / self._divisors[self._run.weights[each].divided_by] for each, size in sizes)
