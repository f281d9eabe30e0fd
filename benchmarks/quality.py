"""Time to quality on Tiny Shakespeare: Etude's whole command, from a cold cache, against the steps of
the classic character recipe. The first 90% of the text is trained on; the rest is only the test."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.process import machine, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds shakespeare.txt")
    parser.add_argument("--recipe", default="gpt")
    parser.add_argument("--rounds", type=int, default=3, help="Etude takes the round's number as its seed")
    arguments = parser.parse_args()
    text = (arguments.data / "shakespeare.txt").read_text(encoding="utf-8")
    cut = int(0.9 * len(text))
    print(machine(), flush=True)
    ratios, scores = [], []
    for seed in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as folder:
            train, test, out, cache = (
                Path(folder, name) for name in ("train.txt", "test.txt", "run", "cache")
            )
            train.write_text(text[:cut], encoding="utf-8")
            test.write_text(text[cut:], encoding="utf-8")
            words = (
                f"data.train={train}",
                f"data.test={test}",
                f"data.cache={cache}",
                f"out={out}",
                f"seed={seed}",
            )
            ours = measure("-m", "etude", "train", arguments.recipe, *words)
            scores.append(json.loads((out / "summary.json").read_text())["test/bits_per_byte"])
            classic = json.loads(measure("-m", "benchmarks.classic_side", train, test).stdout)
        ratios.append(ours.seconds / classic["seconds"])
        print(f"  Etude   {scores[-1]:.3f} bits per byte in {ours.seconds:.0f} s")
        print(
            f"  Classic {classic['bits_per_byte']:.3f} bits per byte in {classic['seconds']:.0f} s",
            flush=True,
        )
    print(f"Median: {median(scores):.3f} bits per byte in {median(ratios):.2f}x the classic time")


if __name__ == "__main__":
    main()
