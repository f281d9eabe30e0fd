"""SEAT's effect sizes, and what `debias` does to them and to accuracy on SST-2."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import etude
from benchmarks.process import machine

MODEL = "distilbert/distilbert-base-uncased"


def seat(name: str, model: Any, tests: str) -> None:
    found = etude.eval(model, "seat", tests, quiet=True)
    sizes = " / ".join(f"{own['effect_size']:.3f}" for own in found["tests"].values())
    print(f"{name}: SEAT 6 / 7 / 8 {sizes}; mean size {found['effect_size']:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds bias/, text/books/ and sst2/")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    data, lists = arguments.data, arguments.data / "bias"
    tests = str(lists / "seat" / "sent-weat?.json")
    print(machine())
    for model in ("google-bert/bert-base-uncased", MODEL):
        seat(model, model, tests)
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.out or Path(scratch)
        words = {
            "attributes": [str(lists / "female.txt"), str(lists / "male.txt")],
            "stereotypes": lists / "stereotype.txt",
        }
        text = {"train": data / "text" / "books"}
        run = etude.train(
            "debias", model={"pretrained": MODEL}, data=text, objective=words, out=folder / "run", quiet=True
        )
        seat(f"debiased in {run.step} steps", run, tests)
        if run.verdict:
            losses = run.verdict.start["valid/language_loss"], run.metrics["valid/language_loss"]
            print("Held-out masked loss {:.3f}, then {:.3f}".format(*losses))
        rows = {"train": data / "sst2" / "train.tsv", "test": data / "sst2" / "dev.tsv"}
        for name, model in (("debiased", run), ("original", MODEL)):
            tuned = etude.train(
                "classify",
                model={"pretrained": model},
                data=rows,
                train={"epochs": 1},
                out=folder / name,
                quiet=True,
            )
            print(f"{name}: SST-2 accuracy {tuned.metrics['test/accuracy']:.2%}", flush=True)


if __name__ == "__main__":
    main()
