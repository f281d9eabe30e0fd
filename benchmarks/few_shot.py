"""`cloze` beside `classify`, from 32 rows of SST-2 and with 32 more to choose by."""

import argparse
import random
import shutil
import tempfile
from pathlib import Path
from statistics import mean

import etude
from benchmarks.process import machine
from etude.data.io.tables import read_table
from etude.data.io.writers import write_table

_ROWS_OF_A_CLASS = 16
_LEARNING_RATES = (1e-5, 3e-5)


def draw(train: Path, seed: int, folder: Path) -> dict[str, Path]:
    rows = [row.fields for row in read_table(train)]
    random.Random(seed).shuffle(rows)
    classes = [[row for row in rows if row["label"] == label] for label in ("0", "1")]
    files = {split: folder / f"{split}.jsonl" for split in ("train", "valid")}
    for index, path in enumerate(files.values()):
        write_table(path, [row for own in classes for row in own[index::2][:_ROWS_OF_A_CLASS]])
    return files


def chosen_accuracy(recipe: str, model: str, files: dict[str, Path], test: Path, seed: int) -> float:
    """Only the run that is best on the validation rows sees the test."""
    runs = {}
    for lr in _LEARNING_RATES:
        runs[lr] = etude.train(
            recipe,
            seed=seed,
            model={"pretrained": model},
            data=files,
            optim={"lr": lr},
            train={"patience": 0},
            eval={"best_by": "accuracy"},
            out=files["train"].with_name(f"{recipe}-{lr}"),
            quiet=True,
        )
        shutil.rmtree(runs[lr].folder / "checkpoints")
    lr = max(runs, key=lambda lr: (runs[lr].metrics["valid/accuracy"], -runs[lr].metrics["valid/loss"]))
    accuracy, run = etude.eval(runs[lr], "classify", test, quiet=True)["accuracy"], runs[lr]
    print(
        f"  seed {seed}, {recipe}: {accuracy:.2%}, at lr {lr} and step {run.best_step} of {run.step}, "
        f"chosen for {run.metrics['valid/accuracy']:.0%}",
        flush=True,
    )
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds train.tsv and dev.tsv")
    parser.add_argument("--model", default="FacebookAI/roberta-base")
    arguments = parser.parse_args()
    print(machine(), flush=True)
    accuracies: dict[str, list[float]] = {"cloze": [], "classify": []}
    for seed in range(3):
        with tempfile.TemporaryDirectory() as folder:
            files = draw(arguments.data / "train.tsv", seed, Path(folder))
            for recipe, own in accuracies.items():
                own.append(chosen_accuracy(recipe, arguments.model, files, arguments.data / "dev.tsv", seed))
    print("Mean:", ", ".join(f"{recipe} {mean(own):.2%}" for recipe, own in accuracies.items()))


if __name__ == "__main__":
    main()
