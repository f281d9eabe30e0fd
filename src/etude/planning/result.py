"""What `plan` returns, and how it reads.

A training example on one line, with its targets marked.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from etude.objectives.illustration import Illustration, Piece
from etude.planning.machine import Machine
from etude.planning.memory import Disk, Memory, Suggestion
from etude.planning.speed import Time
from etude.utils.files import display_path
from etude.utils.formatting import format_count, to_one_line

_OPEN, _GIVES, _CLOSE, _GAP = "⟦", "→", "⟧", " … "
_OWN_MARKS = {ord(mark): f"\\u{ord(mark):04x}" for mark in (_OPEN, _CLOSE)}
_LONGEST, _LONGEST_RUN = 480, 240  # characters of the whole, and of one stretch or target


def marked(pieces: Sequence[Piece], highlight: Callable[[str], str]) -> str:
    """⟦text⟧ is learned as it stands; at ⟦text→target⟧ the model reads the one and is to give the other."""
    parts = [(_written(piece), piece.target is not None) for piece in _joined(pieces)]
    if sum(len(text) for text, _ in parts) > _LONGEST:
        start = max(2, _within(parts))  # one of any two is a target
        stop = len(parts) - _within(parts[start:][::-1])
        parts = [*parts[:start], *[(_GAP, False)] * (start < stop), *parts[stop:]]
    return "".join(highlight(text) if is_target else text for text, is_target in parts)


def _joined(pieces: Sequence[Piece]) -> list[Piece]:
    """Neighbours that are only read become one, and so do those that are learned as they stand."""
    joined = list[Piece]()
    for kind, run in groupby(pieces, lambda each: None if each.target is None else each.target == each.text):
        if kind is False:
            joined += run
        else:
            text = "".join(piece.text for piece in run)
            joined.append(Piece(text, text if kind else None))
    return joined


def _written(piece: Piece) -> str:
    if piece.target is None:
        return _shortened(piece.text)
    read = "" if piece.target == piece.text else _shortened(piece.text) + _GIVES
    return f"{_OPEN}{read}{_shortened(piece.target)}{_CLOSE}"


def _shortened(text: str) -> str:
    if len(text) > _LONGEST_RUN + len(_GAP):
        text = text[: _LONGEST_RUN // 2] + _GAP + text[-_LONGEST_RUN // 2 :]
    return to_one_line(text).translate(_OWN_MARKS)


def _within(parts: Sequence[tuple[str, bool]]) -> int:
    """How many of the first make half of the longest example. The one that passes that is among them."""
    total = 0
    for index, (text, _) in enumerate(parts):
        if total >= _LONGEST // 2:
            return index
        total += len(text)
    return len(parts)


_SECONDS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_BYTES = (("PB", 1e15), ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


@dataclass(frozen=True)
class Phase:
    number: int | None  # from 1, in a run that has `phases`
    last_step: int
    batch_size: int
    seq_len: int
    micro_batch_size: int
    measures_micro_batch: bool  # the run may find that a smaller one has to do


@dataclass(frozen=True, repr=False)
class Plan:
    """Steps and tokens are those at the end of the run. Printed, it is the text of `etude plan`."""

    folder: Path
    status: Literal["new", "begun", "finished"]
    branches_from: Path | None
    data: str
    model: str
    parameters: int
    trained_parameters: int
    frozen_parameters: int  # of other networks, such as a teacher
    step: int  # after which `train` would begin
    steps: int
    tokens: int
    tokens_left: int
    tokens_are_exact: bool
    unit: Literal["tokens", "frames"]
    phases: list[Phase]  # those with steps left
    optimizer: str
    layout: str
    machine: Machine
    memory: Memory
    fits: bool
    suggestion: Suggestion | None
    disk: Disk
    time: Time
    example: Illustration | None
    confidential: bool
    rehearsal_failure: str | None  # the kind of error that left the activations uncounted

    @property
    def micro_batch_size(self) -> int:
        return self.phases[0].micro_batch_size

    def as_dict(self) -> dict[str, Any]:
        """As `--json` prints it."""
        values = asdict(self)
        values["folder"], values["micro_batch_size"] = str(self.folder), self.micro_batch_size
        values["branches_from"] = self.branches_from and str(self.branches_from)
        values["memory"]["total"] = self.memory.total
        if self.suggestion:
            values["suggestion"]["memory"]["total"] = self.suggestion.memory.total
        if self.example:
            pieces = [piece._asdict() for piece in self.example.pieces]
            values["example"] = {"pieces": pieces, "caption": self.example.caption}
        return values

    def text(self, highlight: Callable[[str], str] = str) -> str:
        """`highlight` gets each of the example's targets, with its marks."""
        sections = {
            "Run": [_run(self)],
            "Data": [self.data],
            "Model": [
                self.model + f", beside {self.frozen_parameters:,} frozen" * bool(self.frozen_parameters)
            ],
            "Steps": _steps(self),
            self.unit.title(): [_tokens(self)],
            "Device": [_device(self)],
            "Memory": _memory(self),
            "Disk": _disk(self.disk),
            "Time": _time(self),
        }
        lines = {label: list(map(to_one_line, own)) for label, own in sections.items()}
        lines["Example"] = _example(self, highlight)
        return "\n".join(
            f"{'' if index else label:9}{line}"
            for label, own in lines.items()
            for index, line in enumerate(own)
        )

    def __repr__(self) -> str:
        return self.text()


def _run(plan: Plan) -> str:
    if plan.status == "finished":
        state = f"finished after {plan.step:,} steps; train would change nothing"
    elif plan.status == "begun":
        state = f"at step {plan.step:,} of {plan.steps:,}; train would continue it"
    else:
        state = f"new, from {display_path(plan.branches_from)}" if plan.branches_from else "new"
    return f"{display_path(plan.folder)} ({state})"


def _steps(plan: Plan) -> Iterator[str]:
    left = plan.steps - plan.step if plan.status != "finished" else 0
    yield f"{plan.steps:,} with {plan.optimizer}" + f", of which {left:,} are left" * bool(plan.step and left)
    for phase in plan.phases:
        yield (
            (f"phase {phase.number}, to step {phase.last_step:,}: " if phase.number else "")
            + f"{format_count(phase.batch_size, 'row')} of up to {phase.seq_len:,} {plan.unit} a step, "
            + "at most " * phase.measures_micro_batch
            + f"{phase.micro_batch_size:,} at a time"
        )


def _tokens(plan: Plan) -> str:
    def count(tokens: int) -> str:
        return f"{tokens:,}" if plan.tokens_are_exact else f"about {int(float(f'{tokens:.3g}')):,}"

    partly = 0 < plan.tokens_left < plan.tokens
    return count(plan.tokens) + f", of which {count(plan.tokens_left)} are left" * partly


def _device(plan: Plan) -> str:
    machine = plan.machine
    line = f"{machine.processes:,} x {machine.device} in {machine.precision}"
    line += f" ({plan.layout})" * bool(plan.layout)
    return line + ("" if machine.is_here else "; none is here, so --memory and --tflops describe it")


def _memory(plan: Plan) -> Iterator[str]:
    memory, machine = plan.memory, plan.machine
    room = machine.room(machine.processes)
    fault = ": it does not fit" if memory.total > room else ", but the host's part does not fit"
    yield f"{_size(memory.total)} in each process, of {_size(room)}" + ("" if plan.fits else fault)
    parts = {name: size for name, size in asdict(memory).items() if size}
    yield ", ".join(f"{name.replace('_', ' ')} {_size(size)}" for name, size in parts.items())
    if plan.rehearsal_failure:
        yield f"Warning: activations are missing: a pass over zeros raised {plan.rehearsal_failure}"
    if found := plan.suggestion:
        kind = "machines like this one, under torchrun" if machine.shared else "devices"
        needs = f"It needs {found.devices:,} {kind}, and then fits" if found.devices else "It fits"
        host = f", and {_size(found.memory.on_host)} of the host's," * bool(found.memory.on_host)
        yield f"{needs} in {_size(found.memory.total)}{host} with:"
        yield "  " + " ".join(f"{key}={str(value).lower()}" for key, value in found.settings.items())
    elif not plan.fits:
        yield "No layout would fit. Try a smaller model or a lower data.seq_len."


def _disk(disk: Disk) -> Iterator[str]:
    yield (
        f"up to {_size(disk.total)}, with {_size(disk.free)} free: {disk.checkpoints:,} x "
        f"{_size(disk.checkpoint)} of checkpoints at a time, and {_size(disk.model)} for the model"
    )
    yield f"the cache, which has the data already, holds {_size(disk.cache)}"
    if (lack := disk.total - disk.used - disk.free) > 0:
        yield f"Warning: the disk may be {_size(lack)} short. Choose another out, or lower checkpoint.keep."


def _time(plan: Plan) -> Iterator[str]:
    time = plan.time
    if not time.seconds:
        yield "no step is left"
        return
    unit, length = next((each for each in _SECONDS if time.seconds >= 2 * each[1]), _SECONDS[-1])
    yield f"about {_figure(time.seconds / length, 2)} {unit}, at {_figure(time.seconds_per_step, 2)} s a step"
    if time.steps_timed:
        yield f"measured here, over {time.steps_timed} steps with random weights"
    else:
        source = "assumed" if plan.machine.tflops else "measured here"
        yield (
            f"not measured: {time.operations:.2g} operations, at {time.utilisation:.0%} of "
            f"{_figure(time.tflops or 0, 3)} TFLOP/s ({source}) in each process"
            + ", with no time for exchanges"
            * (plan.machine.processes > 1)
        )
    if plan.machine.device != "cpu":
        yield "Etude's estimates of memory and time have never been checked on a GPU."


def _example(plan: Plan, highlight: Callable[[str], str]) -> list[str]:
    if plan.confidential:
        return ["not shown, since data.confidential is set"]
    if plan.example is None:
        return ["this objective shows none"]
    return [marked(plan.example.pieces, highlight), to_one_line(plan.example.caption)]


def _size(size: float) -> str:
    unit, length = next((each for each in _BYTES if size >= each[1]), _BYTES[-1])
    return f"{_figure(size / length, 3)} {unit}"


def _figure(value: float, digits: int) -> str:
    return re.sub(r"\.?0*$", "", f"{float(f'{value:.{digits}g}'):,.9f}", count=1) or "0"
