"""Whether distilled students beat those trained alone, and what a supernet's search finds."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Any

import etude
from benchmarks.process import machine

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_ALONE = {"task_weight": 1, "kl_weight": 0, "hidden_weight": 0}


def compare(folder: Path, metric: str, objective: dict[str, Any], **settings: Any) -> None:
    """Train both sides with the same student, steps, data order and learning rates, but other losses."""
    for side, weights in (("alone", _ALONE), ("distilled", {})):
        runs = [
            etude.train(
                "distill",
                seed=seed,
                out=folder / f"{side}-{seed}",
                objective=objective | weights,
                quiet=True,
                **settings,
            )
            for seed in range(3)
        ]
        values = [run.metrics[metric] for run in runs]
        print(
            f"  {side}: {metric} {mean(values):.4f}, of {', '.join(f'{own:.4f}' for own in values)}",
            flush=True,
        )


def causal(data: Path, folder: Path) -> None:
    text = {"train": data / "text" / "shakespeare.txt", "test": 0.1}
    teacher = etude.train("gpt", data=text, out=folder / "teacher", quiet=True)
    print(f"  teacher: test/bits_per_byte {teacher.metrics['test/bits_per_byte']:.4f}", flush=True)
    student = {"model": {"layers": 2, "hidden": 64}, "train": {"steps": 300}, "eval": {"every": 0}}
    compare(folder, "test/bits_per_byte", {"teacher": teacher}, data=text, **student)


def classifier(data: Path, folder: Path) -> None:
    rows, length = {"train": data / "sst2" / "train.tsv", "test": data / "sst2" / "dev.tsv"}, {"epochs": 2}
    teacher = etude.train(
        "classify", model={"pretrained": ENCODER}, data=rows, train=length, out=folder / "teacher", quiet=True
    )
    print(f"  teacher: test/accuracy {teacher.metrics['test/accuracy']:.4f}", flush=True)
    objective = {"teacher": teacher, "temperature": 2, "hidden_weight": 1}
    compare(folder, "test/accuracy", objective, data=rows, train=length, model={"layers": 1})


def train_supernet(data: Path, folder: Path) -> Any:
    started, length = time.perf_counter(), {"steps": 600, "batch_size": 32}
    run = etude.train(
        "supernet",
        objective={"teacher": ENCODER},
        data={"train": data / "text" / "books"},
        train=length,
        out=folder / "run",
        quiet=True,
    )
    if run.trained:
        print(f"  {run.step} steps in {time.perf_counter() - started:.0f} s", flush=True)
    return run


def supernet(data: Path, folder: Path) -> None:
    found = etude.search(train_supernet(data, folder), speedup=3, quiet=True)
    print(
        f"  {found['shape']}: {found['milliseconds']:.1f} ms, "
        f"{found['speedup']:.2f} times as fast as the teacher; "
        f"the predictor is off by {found['predictor_relative_error']:.1%}",
        flush=True,
    )
    rows = {"train": data / "trec" / "train.csv", "test": data / "trec" / "test.csv"}
    starts = {
        "inherited": found["model"],
        "random": write_random_copy(Path(found["model"]), folder / "random"),
    }
    for name, model in starts.items():
        runs = [
            etude.train(
                "classify",
                model={"pretrained": model},
                data=rows,
                optim={"lr": lr},
                out=folder / f"{name}-{lr}",
                quiet=True,
            )
            for lr in (1e-4, 5e-4)
        ]
        best = max(runs, key=lambda run: run.metrics["valid/macro_f1"])
        print(
            f"  {name} weights: TREC accuracy {best.metrics['test/accuracy']:.1%}, from {best.folder.name}",
            flush=True,
        )


def write_random_copy(model: Path, folder: Path) -> Path:
    """Write a model of the same shape and tokenizer, with BERT's initial weights."""
    from etude.hf.convert import network_from_config
    from etude.hf.export_model import write_model
    from etude.model.lazy_weights import initialise
    from etude.utils.rng import Stream

    network: Any = network_from_config(json.loads((model / "config.json").read_text(encoding="utf-8")))
    initialise(network, "classic", Stream(0))
    write_model(folder, network, etude.load(model, quiet=True).tokenizer)
    return folder


def main() -> None:
    jobs = {"causal": causal, "classifier": classifier, "supernet": supernet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds text/shakespeare.txt, text/books/, sst2/ and trec/")
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--out", type=Path, help="keep the runs here")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.jobs:
            print(name, flush=True)
            jobs[name](arguments.data, (arguments.out or Path(scratch)) / name)


if __name__ == "__main__":
    main()
