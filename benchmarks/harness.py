"""Scoring, against lm-evaluation-harness: `python -m benchmarks.harness LAMBADA.jsonl PIQA.jsonl`."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.models import fetch_model
from benchmarks.process import machine
from benchmarks.turns import Side

_BATCH_SIZES = (1, 8, 32)  # the harness's default, and two that may suit it better


def compare(model: str, task: str, data: Path, rows: int, rounds: int, folder: Path) -> None:
    local = fetch_model(model, folder)
    sides = {
        size: Side("benchmarks.harness_side", size, local, task, data, rows, rounds, folder / str(size))
        for size in (0, *_BATCH_SIZES)
    }
    for _ in range(rounds):
        for side in sides.values():
            side.step()
    for side in sides.values():
        side.finish()
    ours, *others = (json.loads((folder / str(size)).read_text(encoding="utf-8")) for size in sides)
    seconds = {size: [turn.seconds for turn in side.turns] for size, side in sides.items()}
    print(f"{task}, the first {rows} rows: Etude takes {median(seconds[0]):.1f} s")
    for size, theirs in zip(_BATCH_SIZES, others, strict=True):
        ratio = median(a / b for a, b in zip(seconds[size], seconds[0], strict=True))
        worst = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        print(
            f"  the harness in batches of {size}: {median(seconds[size]):.1f} s, {ratio:.2f}x as long; "
            f"log-likelihoods differ by at most {worst:.1e}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lambada", type=Path)
    parser.add_argument("choice", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    for task in ("lambada", "choice"):
        with tempfile.TemporaryDirectory() as folder:
            compare(
                arguments.model,
                task,
                getattr(arguments, task),
                arguments.rows,
                arguments.rounds,
                Path(folder),
            )


if __name__ == "__main__":
    main()
