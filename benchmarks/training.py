"""Setting up the sides of a training workload, and timing them on a CPU a step at a time."""

import random
import shutil
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from benchmarks.made_up_data import prepare
from benchmarks.models import fetch_model
from benchmarks.process import in_own_process
from benchmarks.results import BUSY, ETUDE, Result, print_results
from benchmarks.rows import Sampler, read_rows, write_rows
from benchmarks.turns import ColdSide, Side
from benchmarks.variants import variant_keys
from benchmarks.workloads import PLAIN, VARIANTS, WARM_UP_STEPS, Workload


class Training:
    """A workload's model and data, and the arguments that start each of its sides.

    `timed` has the steps of each round, in which every side gets the same chats.
    """

    def __init__(
        self, workload: Workload, folder: Path, sampler: Sampler, steps: int, timed: Sequence[range]
    ) -> None:
        if workload.pretrained:
            workload = replace(workload, pretrained=str(fetch_model(workload.pretrained, folder)))
        self._workload, self._folder, self._steps = workload, folder, steps
        words, self._data = prepare(workload, folder, sampler, steps)
        self._words = [*words, f"train.steps={steps}", f"seed={sampler.seed}"]
        if workload.is_chat and workload.peers != (BUSY,):
            self._data = self._order_chats(timed, sampler.random)

    def arguments(self, side: str, *keys: str, run_steps: int = 0, cold: bool = False) -> list[object]:
        """Return the side's module and its arguments. `keys` are more of Etude's."""
        workload, out = self._workload, self.out(side)
        if side == BUSY or side in VARIANTS or side.startswith(ETUDE):
            variant = variant_keys(side, workload, self._folder) if side in VARIANTS else []
            rows = workload.batch_size if workload.is_chat else 0
            start = ("etude", "train") if cold else ("benchmarks.etude_side", run_steps, rows)
            return [*start, *self._words, *variant, *keys, f"out={out}"]
        job = workload.as_json(), self._data, self._steps, out
        if side == PLAIN:
            return ["benchmarks.plain_side", *job]
        return [f"benchmarks.{'chat' if workload.is_chat else 'trainer'}_side", run_steps, side, *job]

    def out(self, side: str) -> Path:
        return self._folder / "".join(filter(str.isalnum, side))

    def agreement(self, side: str, ours: str = ETUDE) -> str:
        """Compare the first losses, if the sides had the same weights and rows, and no dropout."""
        if side == ours or not self._workload.is_chat:
            return ""
        own, other = (
            next(
                row["train/loss"]
                for row in read_rows(self.out(name) / "metrics.jsonl")
                if "train/loss" in row
            )
            for name in (ours, side)
        )
        return f"first loss {own:.4f} against {other:.4f}"

    def _order_chats(self, timed: Sequence[range], draw: random.Random) -> str:
        """Write the chats in Etude's order, but shuffled within each round: Etude batches like lengths."""
        chats, size = read_rows(Path(self._data)), self._workload.batch_size
        order = in_own_process(find_order, [*self._words, f"out={self.out('order')}"], len(chats))
        for steps in timed:
            rows = slice(steps.start * size, steps.stop * size)
            order[rows] = draw.sample(order[rows], len(steps) * size)
        return str(write_rows(self._folder / "ordered.jsonl", (chats[at] for at in order)))


def find_order(words: list[str], count: int) -> list[int]:
    """Return the numbers of the first `count` rows that a run reads, in its order."""
    from etude.assembly.open_run import RunRequest
    from etude.config.recipes import parse_overrides, read_recipe

    inputs = RunRequest(read_recipe(words[0], parse_overrides(words[1:])), False).prepare()
    splits = inputs.build_objective(starting=True).splits()
    numbers = {id(example): number for number, example in enumerate(splits.sources[0])}
    return [numbers[id(splits.train[at])] for at in range(count)]


def time_steps(workload: Workload, options: Namespace, folder: Path) -> None:
    """Time one run of each side, whose steps after the first few are divided into the rounds."""
    ends = [WARM_UP_STEPS + done * workload.steps for done in range(options.rounds + 1)]
    timed = [range(*each) for each in pairwise(ends)]
    training = Training(workload, folder, Sampler(options.data, options.seed), ends[-1], timed)
    sides = {name: Side(*training.arguments(name), busy=name == BUSY) for name in (ETUDE, *workload.peers)}
    for _ in range(ends[-1]):
        for side in sides.values():
            side.step()
    results = {}
    for name, side in sides.items():
        rounds = (side.turns[steps.start : steps.stop] for steps in timed)
        speeds = [sum(turn.count for turn in turns) / sum(turn.seconds for turn in turns) for turns in rounds]
        start_up = side.start_up_seconds + sum(turn.seconds for turn in side.turns[:WARM_UP_STEPS])
        results[name] = Result(speeds, side.finish(), start_up, training.agreement(name))
    print_results(results, workload.unit)


def time_runs(workload: Workload, options: Namespace, folder: Path) -> None:
    """Time a whole short run of each side in every round, from a new process to its saved model."""
    steps = WARM_UP_STEPS + workload.steps
    training = Training(workload, folder, Sampler(options.data, options.seed), steps, [range(1, steps)])
    names = ETUDE, *workload.peers
    sides = {name: ColdSide(*training.arguments(name, cold=True), busy=name == BUSY) for name in names}
    speeds = {name: [] for name in sides}
    for _ in range(options.rounds):
        for name, side in sides.items():
            shutil.rmtree(training.out(name), ignore_errors=True)
            speeds[name].append(steps / side.step().seconds)
    results = {
        name: Result(speeds[name], sides[name].finish(), None, training.agreement(name)) for name in sides
    }
    print_results(results, "steps")
