"""Tokens a second and peak memory, against Hugging Face Trainer: `make bench`."""

import argparse
import json
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.process import Measured, machine, measure
from benchmarks.workloads import WARM_UP_STEPS, WORKLOADS, write_text


class Side(NamedTuple):
    tokens_per_second: float
    peak_bytes: float
    other_seconds: float  # start-up and shutdown

    @classmethod
    def of(cls, steps: list[list[float]], process: Measured) -> "Side":
        seconds, tokens = map(sum, zip(*steps[WARM_UP_STEPS:], strict=True))
        return cls(tokens / seconds, process.peak_bytes, process.seconds - sum(step[0] for step in steps))

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_second:7,.0f} tokens/s  {self.peak_bytes / 1e9:.2f} GB  "
            f"{self.other_seconds:4.1f} s outside the steps"
        )


def run_etude(words: list[str], steps: int, out: Path) -> Side:
    process = measure("-m", "etude", "train", *words, f"train.steps={steps}", "log.every=1", f"out={out}")
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    counts = pairwise([0, *(row["train/tokens"] for row in rows)])
    return Side.of([[row["time/step"], b - a] for row, (a, b) in zip(rows, counts, strict=True)], process)


def run_trainer(name: str, store: str, steps: int, out: Path) -> Side:
    process = measure("-m", "benchmarks.trainer_side", name, store, steps, out)
    return Side.of(json.loads(process.stdout.splitlines()[-1]), process)


def compare(name: str, rounds: int, steps: int, folder: Path) -> None:
    workload = WORKLOADS[name]
    settings = workload.settings() | {
        "data.train": write_text(folder / "text.txt"),
        "data.cache": folder / "cache",
    }
    words = ["gpt2", *(f"{key}={value}" for key, value in settings.items())]
    store = measure("-m", "etude", "prepare", *words).stdout.strip().partition(" tokens in ")[2]
    vocabulary = json.loads((Path(store).parent / "tokenizer.json").read_text(encoding="utf-8"))["model"][
        "vocab"
    ]
    assert len(vocabulary) == workload.vocab_size, "the two sides would not do the same work"
    print(f"\nWorkload {name}: {workload.title}", flush=True)
    speeds, memories, shares, limits = [], [], [], []
    for round_ in range(rounds):
        ours = run_etude(words, WARM_UP_STEPS + steps, folder / f"etude-{round_}")
        limits.append(float(measure("-m", "benchmarks.matrix_rate").stdout))
        theirs = run_trainer(name, store, WARM_UP_STEPS + steps, folder / "trainer")
        print(f"  Etude   {ours}\n  Trainer {theirs}", flush=True)
        speeds.append(ours.tokens_per_second / theirs.tokens_per_second)
        memories.append(ours.peak_bytes / theirs.peak_bytes)
        shares.append(ours.tokens_per_second * workload.flops_per_token() / limits[-1])
    print(
        f"  Median of {rounds}: {median(speeds):.2f}x Trainer's speed "
        f"in {median(memories):.0%} of its memory, "
        f"at {median(shares):.0%} of this machine's {median(limits) / 1e9:.0f} GFLOP/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=10, help="timed steps in a round")
    arguments = parser.parse_args()
    print(machine())
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, arguments.rounds, arguments.steps, Path(folder))


if __name__ == "__main__":
    main()
