"""What `etude plan` says, against a real run of each workload: `python -m benchmarks.planning`."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.made_up_data import prepare
from benchmarks.process import machine, measure, peak_bytes
from benchmarks.rows import Sampler
from benchmarks.workloads import WORKLOADS, Workload

_FSDP = {"parallel.processes": 2, "parallel.shard": True, "train.micro_batch_size": 1}
_RECOMPUTED = {"train.activation_checkpointing": True, "optim.name": "muon", "model.experts": 4}
_CASES = {name: each for name, each in WORKLOADS.items() if each.device == "cpu" and not each.is_chat} | {
    "shards": replace(WORKLOADS["C"], seq_len=64, more=_FSDP),
    "lora": replace(WORKLOADS["C"], seq_len=512, batch_size=2, more={"model.lora.rank": 8}),
    "experts": replace(WORKLOADS["llama"], layers=8, batch_size=8, more=_RECOMPUTED),
}
_STEPS = {"D": 53, "speech": 15}  # since their peak goes on rising; else 4


def folder_bytes(folder: Path) -> int:
    with suppress(OSError):  # a checkpoint has just been renamed
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return 0


def measure_run(words: list[str], out: Path) -> tuple[int, int, float]:
    """Train, and return the largest rank's peak memory, the folder's peak size and the seconds of a step."""
    command, disk = [sys.executable, "-m", "etude", "train", *words], 0
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            disk = max(disk, folder_bytes(out))
            time.sleep(0.1)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            output.seek(0)
            sys.exit(f"{words} failed:\n{output.read()}")
    rows = map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    seconds = [row["time/step"] for row in rows if "time/step" in row]
    return peak_bytes(ended[2].ru_maxrss), max(disk, folder_bytes(out)), median(seconds[1:])


def compare(name: str, workload: Workload, folder: Path, options: list[str]) -> None:
    steps = _STEPS.get(name, 4)
    words, _ = prepare(workload, folder, Sampler(), steps)
    words += [f"train.steps={steps}", "log.every=1", f"out={folder / 'run'}"]
    plan = json.loads(measure("-m", "etude", "plan", *words, *options, "--json").stdout)
    memory, disk, seconds = measure_run(words, folder / "run")
    planned = plan["memory"]["total"], plan["disk"]["total"], plan["time"]["seconds_per_step"]
    print(
        f"{name:9}{planned[0] / 1e9:6.2f}{memory / 1e9:6.2f}{planned[0] / memory - 1:+6.0%}"
        f"{planned[1] / 1e6:9,.0f}{disk / 1e6:7,.0f}{planned[2]:9.2f}{seconds:6.2f}"
        f"{planned[2] / seconds - 1:+6.0%}  {'timed' if plan['time']['steps_timed'] else 'by operations'}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(_CASES), help=", ".join(_CASES))
    parser.add_argument("--tflops", help="for `etude plan`, which then times no step")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in _CASES]:
        parser.error(f"{unknown[0]} is not one of {', '.join(_CASES)}")
    print(f"{machine()}\nPlanned, then measured\n{'':11}{'Memory, GB':21}{'Disk, MB':15}Seconds a step")
    options = ["--tflops", arguments.tflops] if arguments.tflops else []
    with tempfile.TemporaryDirectory() as folder:
        for name in dict.fromkeys(arguments.cases):
            compare(name, _CASES[name], Path(folder), options)
            shutil.rmtree(Path(folder, "run"))


if __name__ == "__main__":
    main()
