"""Data parallelism for a model that is only run: `map_batches` divides each batch among the replicas.

Every rank runs the same code on the same data, and only the model's passes are divided. Each rank then gets
the results of all, so its metrics, warnings and errors are those of a single process, and the code that calls
`map_batches` knows nothing of ranks.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from etude.errors import ConfigError, DataError, InputError, ModelError

Item = TypeVar("Item")
Result = TypeVar("Result")

_ERRORS = ConfigError, DataError, ModelError, InputError
_BUSY, _IDLE = b"1", b"0"


class Replicas(NamedTuple):
    """The ranks that run a model together. Each replica of the model is a group of neighbouring ranks."""

    rank: int = 0
    world_size: int = 1
    ranks_each: int = 1  # of a replica, which work on the same rows, as under tensor parallelism
    all_gather: Callable[[bytes], list[bytes]] = lambda payload: [payload]  # over all the ranks
    share_weights: bool = False  # whether one replica's pass waits for the others', as under FSDP


class _FirstPass(BaseException):
    """Ends the block of `until_first_pass`."""


_replicas = ContextVar[Replicas | None]("replicas", default=Replicas())  # noqa: B039  it cannot be changed
_is_filler = ContextVar("is_filler", default=False)


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def divided_among(replicas: Replicas) -> Iterator[None]:
    """Divide the batches among these replicas within the block, which all of their ranks must run."""
    with _set(_replicas, replicas):
        yield


@contextmanager
def until_first_pass() -> Iterator[None]:
    """Leave the block where it would first run the model. This checks its input, and needs no weights."""
    with _set(_replicas, None), suppress(_FirstPass):
        yield


def count_replicas() -> int:
    """Return how many replicas divide a batch, which should be that many times as large as for one."""
    replicas = _replicas.get() or Replicas()
    return replicas.world_size // replicas.ranks_each


def replicas_share_weights() -> bool:
    """Return whether several replicas must all make the same passes, as under FSDP."""
    return (_replicas.get() or Replicas()).share_weights and count_replicas() > 1


def is_filler() -> bool:
    """Return whether the pass under way only repeats another replica's, so that its result is dropped."""
    return _is_filler.get()


def map_batches(
    run: Callable[[list[Item]], Result], batches: Iterable[Sequence[Item | None]]
) -> Iterator[tuple[list[Item], Result]]:
    """Call `run` on this replica's part of each batch, and yield every replica's part with its result.

    Of N replicas, each takes every Nth row. A row that is None only keeps the others in their places. A
    replica with no rows runs another's as filler, so `run` is called once for each batch on every rank, as
    FSDP and expert parallelism need.

    A result is made of tensors, plain values and containers of them. With several replicas, its tensors come
    back on the host.
    """
    replicas, count = _replicas.get(), count_replicas()
    if replicas is None:
        raise _FirstPass
    divided = (
        [[row for row in batch[at::count] if row is not None] for at in range(count)] for batch in batches
    )
    if count == 1:
        return ((rows, run(rows)) for (rows,) in divided)
    return _map_parts(run, divided, replicas)


def _map_parts(
    run: Callable[[list[Item]], Result], batches: Iterable[list[list[Item]]], replicas: Replicas
) -> Iterator[tuple[list[Item], Result]]:
    done: Iterator[tuple[list[Item], Result]] = iter(())
    for parts in batches:
        own = parts[replicas.rank // replicas.ranks_each]
        outcome: tuple[Any, int | None]
        try:
            with _set(_is_filler, not own):
                outcome = run(own or next(filter(None, parts))), None
        except InputError as error:
            if replicas.share_weights:  # the others are waiting in this pass, and cannot be told
                raise
            outcome = str(error), next(at for at, kind in enumerate(_ERRORS) if isinstance(error, kind))
        yield from done  # the caller works on the batch before, while a GPU works on this one
        done = _read_results(parts, _exchange(outcome if own else None, replicas))
    yield from done


def _read_results(parts: list[list[Item]], payloads: list[bytes]) -> Iterator[tuple[list[Item], Any]]:
    for rows, payload in zip(parts, payloads, strict=True):
        if rows:
            result, error = _decode(payload)
            if error is not None:
                raise _ERRORS[error](result)
            yield rows, result


@contextmanager
def in_lockstep(entry: torch.nn.Module, idle_pass: Callable[[], object]) -> Iterator[None]:
    """Let replicas that share their weights make unequal numbers of passes in the block, as in generation.

    Each pass calls the module `entry` once, before any collective. A replica that has left the block makes an
    `idle_pass` for each one that another still makes.
    """
    replicas = _replicas.get() or Replicas()
    if not replicas_share_weights():
        yield
        return

    def announce(*_: object) -> None:
        replicas.all_gather(_BUSY)

    with entry.register_forward_pre_hook(announce):
        yield
    while _BUSY in replicas.all_gather(_IDLE):
        with _set(_is_filler, True):
            idle_pass()


def gather_ranks(text: str) -> list[str]:
    """Return the text of every rank, in their order."""
    return [own.decode() for own in (_replicas.get() or Replicas()).all_gather(text.encode())]


def gather_replicas(value: Result) -> list[Result]:
    """Return every replica's value, which is of the kind that `map_batches` takes as a result."""
    replicas = _replicas.get() or Replicas()
    return [value] if count_replicas() == 1 else list(map(_decode, _exchange(value, replicas)))


def require_same_input(describe: Callable[[], str]) -> None:
    """Raise unless all ranks give the same description of their input. One rank alone need not make it."""
    replicas = _replicas.get() or Replicas()
    described = replicas.all_gather(describe().encode()) if replicas.world_size > 1 else []
    if others := [rank for rank, own in enumerate(described) if own != described[0]]:
        raise DataError(
            f"Rank {others[0]} has other data or options than rank 0. Every rank needs all of the data, "
            "since they divide it among themselves."
        )


def _exchange(value: Any, replicas: Replicas) -> list[bytes]:
    """Return each replica's value, as its first rank has it, still encoded."""
    encoded = io.BytesIO()
    if replicas.rank % replicas.ranks_each == 0:
        torch.save(value, encoded)
    return replicas.all_gather(encoded.getvalue())[:: replicas.ranks_each]


def _decode(payload: bytes) -> Any:
    return torch.load(io.BytesIO(payload), map_location="cpu", weights_only=True)
