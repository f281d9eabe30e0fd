"""Etude's speed and peak memory, beside the tools that a user would pick instead: `make bench`."""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks import gpu_speed, post_training, task_speed, training
from benchmarks.commands import COMMANDS, Command, time_command
from benchmarks.llama_programs import find
from benchmarks.models import DTYPES, RANDOM_LLAMA, TINY_LLAMA
from benchmarks.process import in_own_process, machine
from benchmarks.results import BUSY
from benchmarks.rows import DATA_HELP
from benchmarks.workloads import COMPILED, GROUPED, PRECOMPUTED, TASK_WORKLOADS, WORKLOADS, Workload

_ALL = WORKLOADS | COMMANDS
_OWN_TIMING = {"dpo": post_training.time_dpo, "grpo": post_training.time_grpo}
_OWN_TIMING |= dict.fromkeys(TASK_WORKLOADS, task_speed.time_task)
_OTHER_PEERS = (COMPILED, GROUPED, PRECOMPUTED)
_ON_GPU = [name for name, workload in _ALL.items() if workload.device == "cuda"]
_ON_CPU = [
    "A",
    "B",
    "C",
    "D",
    "chat-lora",
    *_OWN_TIMING,
    *(name for name in COMMANDS if name not in _ON_GPU),
]
_GROUPED_STEPS = 50  # Trainer sorts this many batches at a time, so fewer would have only the longest rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    defaults = f"Default: {' '.join(_ON_CPU)}; or with CUDA {' '.join(_ON_GPU)}"
    add("workloads", nargs="*", help=f"of {', '.join(_ALL)}. {defaults}")
    add("--size", choices=("small", "usual", "large"), default="usual", help="for chat-lora and the commands")
    add("--cold", action="store_true", help="time whole command lines, instead of Python with a warm model")
    add("--precision", choices=DTYPES, default="fp32", help="of every side on a CPU. A GPU takes bf16.")
    add("--busy", action="store_true", help="compare Etude with itself beside one busy process")
    add("--data", type=Path, metavar="FOLDER", help=DATA_HELP)
    add("--seed", type=int, default=0, help="picks other rows")
    add("--rounds", type=int, default=3)
    add("--steps", type=int, help="training steps in a round. Default: by the workload")
    add("--all-peers", action="store_true", help="on a CPU, also the peers with their options for speed")
    add(
        "--llama-server",
        default=find("llama-server") or "llama-server",
        metavar="PROGRAM",
        help="llama.cpp's, if not on the PATH",
    )
    add("--batch-size", type=int, help="for a GPU with less than 80 GB")
    add("--peak", type=float, help="the GPU's dense bf16 TFLOP/s, if it is no H100 or H200")
    add("--tiny", action="store_true", help="run the GPU's Llama workloads on the CPU, with a tiny shape")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in _ALL]:
        parser.error(f"{unknown[0]} is not one of {', '.join(_ALL)}")
    untimed = _OWN_TIMING.keys() if options.cold or options.busy else ()
    if named := [name for name in options.workloads if name in untimed]:
        parser.error(f"--cold and --busy are not for {named[0]}")
    if not options.workloads:
        on_cpu = [name for name in _ON_CPU if name not in untimed]
        options.workloads = _ON_GPU if in_own_process(gpu_speed.find_card) else on_cpu
    if on_gpu := [name for name in options.workloads if configure(name, options).device == "cuda"]:
        if options.cold or options.busy:
            parser.error(f"--cold and --busy are for a CPU, and {on_gpu[0]} needs CUDA")
        if not in_own_process(gpu_speed.find_card):
            parser.error(f"{on_gpu[0]} needs CUDA")
    return options


def configure(name: str, options: argparse.Namespace) -> Workload | Command:
    """Return the workload as the options change it."""
    workload = _ALL[name]
    workload = replace(workload, **workload.sizes.get(options.size, {}))
    if options.tiny and workload.pretrained == RANDOM_LLAMA:
        workload = replace(
            workload, pretrained=TINY_LLAMA, device="cpu", title=f"{workload.title}, made tiny"
        )
    if workload.device == "cuda":
        workload = replace(workload, precision="bf16", batch_size=options.batch_size or workload.batch_size)
    else:
        peers = tuple(peer for peer in workload.peers if options.all_peers or peer not in _OTHER_PEERS)
        workload = replace(workload, precision=options.precision, peers=(BUSY,) if options.busy else peers)
    if name in COMMANDS:
        return workload
    return replace(
        workload, steps=options.steps or (_GROUPED_STEPS if GROUPED in workload.peers else workload.steps)
    )


def compare(name: str, workload: Workload | Command, options: argparse.Namespace) -> None:
    print(f"\n{name}, in {workload.precision}: {workload.title}", end="")
    if name in COMMANDS:
        print(f"; {workload.unit} in a round: {workload.count:,}", flush=True)
        measure = time_command
    else:
        print(flush=True)
        measure = _OWN_TIMING.get(name, training.time_runs if options.cold else training.time_steps)
    with tempfile.TemporaryDirectory() as folder:
        measure(workload, options, Path(folder))


def main() -> None:
    options = parse_arguments()
    rows = f"rows from {options.data}" if options.data else "made-up rows"
    way = "whole commands" if options.cold else "in Python, warm"
    print(f"{machine()}\nMedians of {options.rounds}, {way}; {rows}, seed {options.seed}", flush=True)
    workloads = {name: configure(name, options) for name in options.workloads}
    together = {name: each for name, each in workloads.items() if each.device == "cuda" and name in WORKLOADS}
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[
        0
    ]  # Trainer would take all that it sees
    if together:
        os.environ["CUDA_VISIBLE_DEVICES"] = card
        gpu_speed.compare(list(together.values()), options)
    for name, workload in workloads.items():
        if name not in together:
            os.environ["CUDA_VISIBLE_DEVICES"] = card if workload.device == "cuda" else ""
            compare(name, workload, options)


if __name__ == "__main__":
    main()
