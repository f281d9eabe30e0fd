"""`etude sweep` of a classifier, beside training each of its trials to the end with `etude train`.

The sweep is then repeated with kills, and has to name the same winner. Every time is of whole commands.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.process import machine, measure

_OVER = ("--over", "optim.lr=log(1e-5,1e-3)", "--over", "train.batch_size=16,32,64")
_KILLS = 3


def read_summary(folder: Path) -> Any:
    return json.loads((folder / "summary.json").read_bytes())


def train_whole_runs(settings: list[str], trials: list[Any], metric: str, folder: Path) -> float:
    """Train each trial's settings to the end, print the scores beside the sweep's, and return the seconds."""
    seconds = 0.0
    for trial in trials:
        name, own = Path(trial["folder"]).name, [f"{key}={value}" for key, value in trial["settings"].items()]
        seconds += measure("-m", "etude", "train", *settings, *own, f"out={folder / name}").seconds
        summary = read_summary(folder / name)
        whole = f"{summary[metric]:.4f} ± {summary['spreads'][metric]['stderr']:.4f}"
        tested = summary[metric.replace("valid/", "test/")]
        swept = f"{trial['status']} at {trial['score']:.4f}"
        print(
            f"{name} {' '.join(own)}: {swept}; as a whole run {whole}, and {tested:.4f} on the test",
            flush=True,
        )
    return seconds


def kill_and_continue(command: list[str], seconds: float) -> None:
    """Kill the sweep a few times, each after a part of the `seconds` that it takes, and then let it end."""
    for _ in range(_KILLS):
        try:
            subprocess.run([sys.executable, *command], capture_output=True, timeout=seconds / (_KILLS + 1))
        except subprocess.TimeoutExpired:
            continue
        sys.exit("The sweep ended before it was killed.")
    measure(*command)


def describe(summary: Any) -> str:
    metric, best = summary["metric"], Path(summary["best"]).name
    scores = f"{summary[metric]:.4f}, and {summary[metric.replace('valid/', 'test/')]:.4f} on the test"
    defaults = summary["defaults"]["score"]
    return f"{best} {summary['settings']} with {metric} {scores}; the defaults have {defaults:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train.csv and test.csv in it")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    print(machine())
    data = [f"data.{split}={options.folder / split}.csv" for split in ("train", "test")]
    settings = ["classify", f"model.pretrained={options.model}", *data]
    with tempfile.TemporaryDirectory() as scratch:
        out, command = Path(scratch), ["-m", "etude", "sweep", *settings, *_OVER, "--trials", "12"]
        measure("-m", "etude", "train", *settings, "train.steps=1", f"out={out / 'first'}")  # to download
        swept = measure(*command, f"out={out / 'sweep'}").seconds
        summary = read_summary(out / "sweep")
        print(f"The sweep took {swept:.0f} s, and chose {describe(summary)}", flush=True)
        whole = train_whole_runs(settings, summary["trials"], summary["metric"], out)
        print(
            f"The whole runs took {whole:.0f} s, so the sweep takes {swept / whole:.1%} of their time",
            flush=True,
        )
        kill_and_continue([*command, f"out={out / 'killed'}"], swept)
        print(f"After {_KILLS} kills it chose {describe(read_summary(out / 'killed'))}")


if __name__ == "__main__":
    main()
