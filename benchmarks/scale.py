"""Whether preparing stays linear and within memory at a gigabyte, and resuming is quick at any step."""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.process import machine, peak_bytes
from etude.runs.run_folder import RunFolder

_FAR_STEP, _NEAR_STEP, _BATCH = 1_000_000, 10, 8
_ROUNDS = 3


class Cost(NamedTuple):
    seconds: float
    peak: int
    read: int  # bytes, by any call of `read`, imports included

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s  {self.peak / 1e9:.2f} GB at the peak  {self.read / 1e6:7,.0f} MB read"


def command(*words: object) -> Cost:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", "etude", *map(str, words)], stdout=log, stderr=log)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its counters last until it is reaped
        seconds, read = time.perf_counter() - started, psutil.Process(process.pid).io_counters().read_chars
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{words} failed:\n{log.read()}")
    return Cost(seconds, peak_bytes(usage.ru_maxrss), read)


def write_corpus(books: Path, path: Path, size: int, one_line: bool) -> None:
    """Write the books' paragraphs, drawn at random."""
    text = "\n\n".join(book.read_text(encoding="utf-8-sig") for book in sorted(books.glob("*.txt")))
    paragraphs = [" ".join(each.split()) for each in re.split(r"\n\s*\n", text) if each.strip()]
    draw, parting = random.Random(0), " " if one_line else "\n"
    with path.open("wb") as file:
        while file.tell() < size:
            file.write((parting.join(draw.choices(paragraphs, k=1000)) + parting).encode())


def wind_forward(run: RunFolder, step: int) -> None:
    """A million real steps would take days, so the step, the place in the data and the log are written."""
    last = run.checkpoints.at(run.checkpoints.steps()[-1])
    values = last.values()
    values["progress"] |= {"step": step, "cursor": step * _BATCH}
    last.copy_to(run.checkpoints.at(step), values, {})
    row = json.loads(run.metrics_file.read_text(encoding="utf-8").splitlines()[-1])
    with run.metrics_file.open("a", encoding="utf-8") as file:
        file.writelines(json.dumps(row | {"step": at}) + "\n" for at in range(2 * _NEAR_STEP, step + 1, 10))


def compare_resuming(settings: list[str], folder: Path) -> None:
    settings = ["train", "gpt", *settings, f"train.steps={2 * _FAR_STEP}", f"train.batch_size={_BATCH}"]
    settings += ["eval.max_batches=1", "eval.every=0"]
    command(*settings, f"out={folder / str(_NEAR_STEP)}", f"train.stop_at={_NEAR_STEP}")
    wind_forward(RunFolder(shutil.copytree(folder / str(_NEAR_STEP), folder / str(_FAR_STEP))), _FAR_STEP)
    costs: dict[int, list[Cost]] = {_NEAR_STEP: [], _FAR_STEP: []}
    for further in range(1, _ROUNDS + 1):
        for step, own in costs.items():
            own.append(command(*settings, f"out={folder / str(step)}", f"train.stop_at={step + further}"))
            assert RunFolder(folder / str(step)).checkpoints.steps()[-1] == step + further
    for step, own in costs.items():
        print(f"  resume at step {step:9,}, take a step, save: {Cost(*map(median, zip(*own, strict=True)))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", type=Path, help="a folder of .txt files to make the corpus from")
    parser.add_argument("--megabytes", type=int, default=100, help="in the smaller corpus")
    arguments = parser.parse_args()
    print(machine())
    for title, one_line in (("a paragraph a line", False), ("a single line", True)):
        seconds = []
        for megabytes in (arguments.megabytes, 10 * arguments.megabytes):
            with tempfile.TemporaryDirectory() as scratch:
                corpus = Path(scratch, "corpus.txt")
                write_corpus(arguments.books, corpus, megabytes * 10**6, one_line)
                settings = [f"data.train={corpus}", f"data.cache={scratch}/cache", "data.documents=line"]
                cost = command("prepare", "gpt", *settings)
                seconds.append(cost.seconds)
                print(f"prepare {megabytes:5,} MB, {title:19}{cost}", flush=True)
                if len(seconds) == 2 and not one_line:
                    compare_resuming(settings, Path(scratch))
        print(f"  ten times the text takes {seconds[1] / seconds[0]:.1f} times as long", flush=True)


if __name__ == "__main__":
    main()
