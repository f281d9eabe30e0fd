"""Tokens a second and peak memory, against Hugging Face Trainer: `make bench`."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.process import machine, measure
from benchmarks.turns import Side
from benchmarks.workloads import WARM_UP_STEPS, WORKLOADS, Workload, write_rows, write_text


def rate(side: Side) -> float:
    seconds, tokens = map(sum, zip(*side.turns[WARM_UP_STEPS:], strict=True))
    return tokens / seconds


def prepare(workload: Workload, folder: Path, rows: Path | None) -> tuple[list[str], str]:
    """Etude's arguments, and the data for Trainer."""
    data = (
        (rows or write_rows(folder / "rows.jsonl")) if workload.of_rows else write_text(folder / "text.txt")
    )
    settings = workload.settings() | {"data.train": data, "data.cache": folder / "cache"}
    words = [workload.recipe, *(f"{key}={value}" for key, value in settings.items())]
    if workload.of_rows:
        return words, str(data)
    store = measure("-m", "etude", "prepare", *words).stdout.strip().partition(" tokens in ")[2]
    tokenizer = json.loads((Path(store).parent / "tokenizer.json").read_text(encoding="utf-8"))
    assert len(tokenizer["model"]["vocab"]) == workload.vocab_size, "the two sides would not do the same work"
    return words, store


def compare(name: str, rounds: int, steps: int, folder: Path, rows: Path | None) -> None:
    workload = WORKLOADS[name]
    words, store = prepare(workload, folder, rows)
    print(f"\nWorkload {name}: {workload.title}", flush=True)
    speeds, memories, shares, limits = [], [], [], []
    steps += WARM_UP_STEPS
    for _ in range(rounds):
        ours = Side("benchmarks.etude_side", *words, f"train.steps={steps}", f"out={folder / 'etude'}")
        theirs = Side("benchmarks.trainer_side", name, store, steps, folder / "trainer")
        products = Side("benchmarks.matrix_rate", steps)
        for _ in range(steps):
            for side in (ours, theirs, products):
                side.step()
        our_peak, their_peak, _ = (side.finish() for side in (ours, theirs, products))
        for label, side, peak in (("Etude", ours, our_peak), ("Trainer", theirs, their_peak)):
            figures = (
                f"{rate(side):6,.0f} tokens/s  {peak / 1e9:.2f} GB  {side.start_up_seconds:4.1f} s to start"
            )
            print(f"  {label:8}{figures}", flush=True)
        speeds.append(rate(ours) / rate(theirs))
        memories.append(our_peak / their_peak)
        limits.append(rate(products))
        shares.append(rate(ours) * workload.flops_per_token() / rate(products))
    print(
        f"  Median of {rounds}: {median(speeds):.2f}x Trainer's speed "
        f"in {median(memories):.0%} of its memory, "
        f"at {median(shares):.0%} of this machine's {median(limits) / 1e9:.0f} GFLOP/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=12, help="timed steps in a round")
    parser.add_argument("--rows", type=Path, help="for D: a table of text and label, instead of made-up rows")
    arguments = parser.parse_args()
    print(machine())
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, arguments.rounds, arguments.steps, Path(folder), arguments.rows)


if __name__ == "__main__":
    main()
