"""What the `bert` and `electra` recipes reach with their defaults, beside guessing by token frequency."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.process import machine, measure


def frequency_loss(prepared: str) -> float:
    """Return the held-out loss of predicting each token by its share of the training text, plus one."""
    stores = {line.partition("/")[0]: line.partition(" tokens in ")[2] for line in prepared.splitlines()}
    train, valid = (np.fromfile(f"{stores[split]}.bin", dtype=np.uint16) for split in ("train", "valid"))
    counts = np.bincount(train, minlength=int(valid.max()) + 1) + 1
    return float(-np.log(counts[valid] / counts.sum()).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of text")
    parser.add_argument("recipes", nargs="*", default=["bert", "electra"])
    arguments = parser.parse_args()
    print(machine(), flush=True)
    for recipe in arguments.recipes:
        with tempfile.TemporaryDirectory() as folder:
            words = (
                recipe,
                f"data.train={arguments.data}",
                f"data.cache={folder}/cache",
                f"out={folder}/run",
            )
            seconds = measure("-m", "etude", "train", *words).seconds
            summary = json.loads(Path(folder, "run", "summary.json").read_text())
            guessing = frequency_loss(measure("-m", "etude", "prepare", *words).stdout)
        print(f"{recipe}: {seconds:.0f} s from a cold cache; guessing by frequency loses {guessing:.3f}")
        print("\n".join(f"  {key} {value:.3f}" for key, value in summary.items() if key.startswith("valid/")))


if __name__ == "__main__":
    main()
