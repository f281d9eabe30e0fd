"""Timing DPO and GRPO beside TRL. The sides take their steps in turn, as in `training.py`."""

import math
from argparse import Namespace
from pathlib import Path
from statistics import fmean

from benchmarks.models import fetch_model
from benchmarks.process import in_own_process
from benchmarks.results import ETUDE, Result, print_results
from benchmarks.rows import (
    INSTRUCTIONS,
    PREFERENCES,
    SHORT_SYSTEM_PROMPT,
    Row,
    Sampler,
    read_rows,
    write_rows,
)
from benchmarks.training import find_order
from benchmarks.turns import Side
from benchmarks.workloads import EPOCHS, Workload


def spaces(prompt: object, answer: str, row: object) -> float:
    """A reward that differs within nearly every group, so that Etude skips none."""
    return answer.count(" ") / (1 + len(answer)) + 1e-3 * math.sin(len(answer))


def time_dpo(workload: Workload, options: Namespace, folder: Path) -> None:
    """Time a whole run of three epochs in each round, from before its reference to its last step."""
    sampler, steps = Sampler(options.data, options.seed), EPOCHS * workload.steps
    speeds, peaks = {name: list[float]() for name in (ETUDE, *workload.peers)}, {}
    for round_ in range(options.rounds):
        pairs = sampler.pairs(PREFERENCES, workload.steps * workload.batch_size, SHORT_SYSTEM_PROMPT)
        sides = _start_sides(workload, folder / str(round_), pairs, steps)
        for _ in range(steps):
            for side in sides.values():
                side.step()
        for name, side in sides.items():
            speeds[name].append(steps / sum(turn.seconds for turn in side.turns))
            peaks[name] = max(peaks.get(name, 0), side.finish())
    results = {
        name: Result(
            speeds[name], peaks[name], None, f"first loss {_logged(folder / '0', name, 'loss')[0]:.4f}"
        )
        for name in speeds
    }
    print_results(results, "steps")


def time_grpo(workload: Workload, options: Namespace, folder: Path) -> None:
    """Time one run of each side, whose steps after the first are divided into the rounds."""
    steps, size = 1 + options.rounds * workload.steps, workload.more["objective.group_size"]
    count = steps * workload.batch_size // size
    chats = Sampler(options.data, options.seed).chats(
        [INSTRUCTIONS], count, SHORT_SYSTEM_PROMPT, answered=False
    )
    sides = _start_sides(workload, folder, [{"prompt": chat["messages"]} for chat in chats], steps)
    for _ in range(steps):
        for side in sides.values():
            side.step()
    results = {}
    for name, side in sides.items():
        rounds = (side.turns[first : first + workload.steps] for first in range(1, steps, workload.steps))
        speeds = [workload.steps / sum(turn.seconds for turn in turns) for turns in rounds]
        peak, length = side.finish(), fmean(_logged(folder, name, "answer_tokens")[1:])
        results[name] = Result(speeds, peak, None, f"{length:.1f} tokens an answer")
    print_results(results, "steps")


def _start_sides(workload: Workload, folder: Path, rows: list[Row], steps: int) -> dict[str, Side]:
    """Start every side on the same rows, and have the peers read them in Etude's order."""
    folder.mkdir(exist_ok=True)
    model, data = fetch_model(str(workload.pretrained), folder), write_rows(folder / "rows.jsonl", rows)
    own = {"model.pretrained": model, "data.train": data, "data.cache": folder / "cache", "log.every": 1}
    settings = workload.settings() | own | {"train.steps": steps}
    words = [workload.recipe, *(f"{key}={value}" for key, value in settings.items())]
    order = in_own_process(find_order, [*words, f"out={folder / 'order'}"], steps * workload.batch_size)
    size = workload.more.get("objective.group_size", 1)
    ordered = write_rows(folder / "ordered.jsonl", (rows[at] for at in order[::size]))
    job = workload.as_json(), model, ordered, steps
    sides = {ETUDE: Side("benchmarks.etude_side", 0, 1, *words, f"out={_out(folder, ETUDE)}")}
    return sides | {
        peer: Side("benchmarks.trl_side", peer, *job, _out(folder, peer)) for peer in workload.peers
    }


def _out(folder: Path, side: str) -> Path:
    return folder / "".join(filter(str.isalnum, side))


def _logged(folder: Path, side: str, name: str) -> list[float]:
    rows = read_rows(_out(folder, side) / "metrics.jsonl")
    return [row[f"train/{name}"] for row in rows if f"train/{name}" in row]
