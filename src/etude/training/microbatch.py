"""Dealing a global batch out to processes and micro-batches.

Keeping the micro-batch to what fits in memory.

How much memory a device has left, and how much a pass keeps.

Running out of memory, and the micro-batch that a run has found to fit.
"""

import gc
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from etude.data.io.tables import free_host_memory
from etude.data.sampler import Feed
from etude.distributed.context import DistributedContext
from etude.distributed.layouts import describe_layout
from etude.distributed.watchdog import RecoverableError
from etude.errors import InputError, OutOfMemoryError
from etude.objectives.base import Batch, Objective
from etude.optim.optimizer import parameters_by_role
from etude.utils.files import read_json, write_json
from etude.utils.logging import logger
from etude.utils.rng import Stream

_MICRO_BATCH_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 8192}
_MOST_CUDA_TOKENS = 32768
_BYTES_A_PARAMETER = 20  # the weight, its 16-bit copy, its gradient and the optimizer's state
_BYTES_A_FEATURE = 5  # kept for the backward pass in 16-bit training, for each input and output of a matrix


def default_micro_batch_size(
    objective: Objective[Any, Any], tokens_each: float, device: torch.device, dtype: torch.dtype
) -> int:
    """Small ones save memory. But each pass goes over the tables' whole gradients several times, which
    on a CPU is much of the work of a model that is mostly tables."""
    sizes = {
        role: sum(p.numel() for p in group.values()) for role, group in parameters_by_role(objective).items()
    }
    mostly_tables = device.type == "cpu" and sum(sizes.values()) > 2 * sizes.get("matrix", 0)
    tokens = _MICRO_BATCH_TOKENS[device.type] * (2 if mostly_tables else 1)
    # In fp32, or with relative positions, attention may also keep all of its scores.
    if (
        device.type == "cuda"
        and dtype != torch.float32
        and objective.setup.architecture.positions != "relative"
    ):
        while 2 * tokens <= min(_MOST_CUDA_TOKENS, _tokens_that_fit(objective, device)):
            tokens *= 2  # a GPU finishes small passes sooner than the host can issue them
    return max(1, int(tokens / tokens_each))


def _tokens_that_fit(objective: Objective[Any, Any], device: torch.device) -> float:
    """In half of what the parameters leave. Free memory has no say, so a resumed run chooses the same."""
    parameters = list(objective.parameters())
    room = torch.cuda.get_device_properties(device).total_memory
    room -= _BYTES_A_PARAMETER * sum(parameter.numel() for parameter in parameters)
    features = sum(p.numel() // p.size(-1) + p.numel() // p.size(-2) for p in parameters if p.ndim > 1)
    return room / 2 / (_BYTES_A_FEATURE * max(1, features))


class Pass(NamedTuple):
    batch: Batch
    rows: range  # of the global batch; empty for filler

    @property
    def weight(self) -> float:
        return 1.0 if self.rows else 0.0


class Share(NamedTuple):
    """This process's part of a global batch, with the counts of the whole."""

    passes: list[Pass]
    counts: Counter[str]
    tokens: int


class MicroBatcher:
    """Every process gets as many micro-batches as any other, with filler where it has no rows."""

    def __init__(self, objective: Objective[Any, Any], world: DistributedContext, batch_size: int) -> None:
        self._objective, self._world, self.batch_size = objective, world, batch_size

    def held_out(self, count: int, most: int | None, stream: Stream) -> list[Sequence[int]]:
        """The positions in each batch. A table's rows are mixed: a score's spread is found between batches,
        and would be far too wide if they were sorted by label."""
        size, order = self.batch_size, range(count)[: most and most * self.batch_size]
        positions: Sequence[int] = order
        if self._objective.independent_rows:
            positions = [stream.permute(index, len(order)) for index in order]
        return [positions[start : start + size] for start in order[::size]]

    def deal(
        self,
        examples: Feed[Any] | Sequence[Any],
        positions: Sequence[int],
        micro_batch_size: int,
        stream: Stream,
        step: int | None = None,
    ) -> Share:
        """The examples at `positions`, for training step `step` or else for evaluation."""
        mine = self._world.rows(self.batch_size)
        longest = min(-(-self.batch_size // self._world.replicas), len(positions))
        passes, tokens = [], 0
        for offset in range(0, longest, micro_batch_size):
            start = mine.start + offset
            rows = range(start, min(start + micro_batch_size, mine.stop, len(positions)))
            chosen = [positions[row] for row in rows or [0]]
            streams = [stream.fork("example", position) for position in chosen]
            batch = self._objective.collate([examples[position] for position in chosen], streams)
            variants = [batch] if step is None else self._objective.passes(batch, stream.fork("passes", step))
            passes += [Pass(variant, rows) for variant in variants]
            tokens += batch.tokens if rows else 0
        each = [(part.weight, self._objective.counts(part.batch)) for part in passes]
        names = sorted({name for _, counts in each for name in counts})
        own = [sum(weight * counts.get(name, 0) for weight, counts in each) for name in names]
        sums = self._world.sum(self._world.count_once(torch.tensor([*own, tokens], dtype=torch.float64)))
        return Share(passes, Counter(dict(zip(names, sums[:-1].tolist(), strict=True))), int(sums[-1]))


@contextmanager
def counting_activations(weights: Iterable[Tensor]) -> Iterator[dict[int, int]]:
    """The bytes that a forward pass keeps for the backward one, by address."""
    kept, skipped = dict[int, int](), set(map(id, weights))

    def count(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and id(tensor._base) not in skipped:
            storage = tensor.untyped_storage()
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()  # an output that held itself would never be freed

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        yield kept


def total_memory(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def free_memory(device: torch.device, sharing: int) -> float:
    """What this process may still take. `sharing` processes divide a machine's."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return free_host_memory(sharing)


FORMAT = 1
_SIGNS = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc|ALLOC_FAILED")


class MicroBatchHalved(OutOfMemoryError, RecoverableError):
    """Other processes may be waiting inside a collective, so the smaller size needs a new start."""


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, and inside some of CUDA's libraries, it is a plain RuntimeError."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(_SIGNS.search(str(error)))
    )


@contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    """Around work that no smaller micro-batch would save."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            "Out of memory, and no smaller micro-batch would help. Try train.activation_checkpointing=true, "
            "parallel.shard=true, or a lower data.seq_len."
        ) from None


class MicroBatches:
    """The size from each step on. Steps that are taken again have the sizes they had, and so the same bits.

    What was found holds only under the same `conditions`. A step and a half is the validation after it.
    """

    def __init__(self, path: Path, conditions: Mapping[str, Any], rank: int = 0) -> None:
        self._path, self._conditions, self._rank = path, dict(conditions), rank
        self.found = [(each["step"], each["size"]) for each in self._stored() if each["under"] == conditions]

    def at(self, step: float, most: int) -> int:
        return min([most, *(size for first, size in self.found if first <= step)])

    def limit(self, step: float, size: int, writes: bool = True) -> None:
        self.found.append((step, size))
        if writes:  # several processes may fail at once, and all find the same
            sizes = [*self._stored(), {"step": step, "size": size, "under": self._conditions}]
            write_json(self._path, {"format": FORMAT, "sizes": sizes}, writer=str(self._rank))

    def _stored(self) -> list[dict[str, Any]]:
        """A damaged record costs only the time to find out again."""
        with suppress(InputError, KeyError, TypeError):
            stored = read_json(self._path)
            if stored["format"] == FORMAT:
                sizes = stored["sizes"]
                return [e for e in sizes if e["under"] and e["step"] >= 0 and operator.index(e["size"]) > 0]
        return []


Result = TypeVar("Result")

_HEADROOM = 2  # for what a pass needs beside the activations that it keeps
_BEYOND_THE_DEFAULT = 4  # on a device; on a CPU, larger passes are no faster


class Fitting:
    def __init__(
        self, objective: Objective[Any, Any], world: DistributedContext, usual: int, record: Path
    ) -> None:
        config, self._world = objective.setup.config, world
        asked, self._seq_len = config.train.micro_batch_size, config.data.seq_len
        usual *= _BEYOND_THE_DEFAULT if asked == "auto" and world.device.type != "cpu" else 1
        share = -(-config.train.batch_size // world.replicas)
        self._most = min(asked if isinstance(asked, int) else usual, share)
        conditions = {
            "asked": asked,
            "phase": objective.setup.phase,
            "device": [world.device.type, total_memory(world.device)],
            "layout": describe_layout(config.parallel, world.size),
            "activation_checkpointing": config.train.activation_checkpointing,
        }
        self._sizes = MicroBatches(record, world.broadcast(conditions), world.rank)
        self._sizes.found = world.broadcast(self._sizes.found)
        self.unmeasured = asked == "auto" and not self._sizes.found

    def size_at(self, step: float) -> int:
        return self._sizes.at(step, self._most)

    def measure(self, trial: Callable[[int], tuple[int, float]], undo: Callable[[], None]) -> None:
        """`trial` runs so many copies of an example, and gives the bytes kept and the tokens of each."""
        world, (one, tokens) = self._world, trial(1)
        room = free_memory(world.device, world.size) / _HEADROOM
        size = 1
        if self._most > 1 and not world.all_reduce_numbers([room < 2 * one])[0]:
            two, _ = self.attempt(0, trial, undo, most=2)
            each = max(1, two - one)  # without what does not grow with the rows
            size = int(
                min(self.size_at(0), max(1, (room - one + each) / (each * max(1, self._seq_len / tokens))))
            )
        size, self.unmeasured = min(world.all_gather(size)), False
        undo()
        self._sizes.limit(0, size, writes=world.is_rank_zero)
        logger.info(f"The micro-batch is {size} sequence(s), by the memory that one takes")

    def attempt(
        self, step: float, work: Callable[[int], Result], undo: Callable[[], None], most: int | None = None
    ) -> Result:
        """Do `work` at the size for `step`, and again at half of that for as long as memory runs out."""
        while True:
            size = self._sizes.at(step, most or self._most)
            try:
                return work(size)
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            # Here the traceback no longer holds the tensors.
            undo()
            gc.collect()
            torch.cuda.empty_cache()
            self._sizes.limit(step, half := -(-size // 2))
            news = f"out of memory at step {int(step):,} with {size} sequences at a time"
            news += f", so the micro-batch is now {half}"
            if self._world.group is not None:
                raise MicroBatchHalved(f"It ran {news}.")
            logger.warning(news)
