"""Tokens a second and peak memory, against Hugging Face Trainer: `make bench`."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from benchmarks import gpu_speed
from benchmarks.process import machine
from benchmarks.turns import Side
from benchmarks.workloads import WARM_UP_STEPS, WORKLOADS, prepare


def rate(side: Side) -> float:
    seconds, tokens = map(sum, zip(*side.turns[WARM_UP_STEPS:], strict=True))
    return tokens / seconds


def compare(name: str, rounds: int, steps: int, folder: Path, rows: Path | None) -> None:
    workload = WORKLOADS[name]
    words, store = prepare(workload, folder, rows)
    print(f"\nWorkload {name}: {workload.title}", flush=True)
    speeds, memories, shares, limits = [], [], [], []
    steps += WARM_UP_STEPS
    for _ in range(rounds):
        ours = Side("benchmarks.etude_side", 0, *words, f"train.steps={steps}", f"out={folder / 'etude'}")
        theirs = Side("benchmarks.trainer_side", 0, workload.as_json(), store, steps, folder / "trainer")
        products = Side("benchmarks.matrix_rate", steps)
        for _ in range(steps):
            for side in (ours, theirs, products):
                side.step()
        our_peak, their_peak, _ = (side.finish() for side in (ours, theirs, products))
        for label, side, peak in (("Etude", ours, our_peak), ("Trainer", theirs, their_peak)):
            figures = (
                f"{rate(side):6,.0f} tokens/s  {peak / 1e9:.2f} GB  {side.start_up_seconds:4.1f} s to start"
            )
            print(f"  {label:8}{figures}", flush=True)
        speeds.append(rate(ours) / rate(theirs))
        memories.append(our_peak / their_peak)
        limits.append(rate(products))
        shares.append(rate(ours) * workload.flops_per_token() / rate(products))
    print(
        f"  Median of {rounds}: {median(speeds):.2f}x Trainer's speed "
        f"in {median(memories):.0%} of its memory, "
        f"at {median(shares):.0%} of this machine's {median(limits) / 1e9:.0f} GFLOP/s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    usual = [name for name, workload in WORKLOADS.items() if workload.device == device]
    parser.add_argument("workloads", nargs="*", default=usual, help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="timed steps in a round; 12 on a CPU and 20 on a GPU")
    parser.add_argument("--rows", type=Path, help="for D: a table of text and label, instead of made-up rows")
    parser.add_argument("--batch-size", type=int, help="for a GPU with less than 80 GB: a smaller one")
    parser.add_argument("--peak", type=float, help="the GPU's dense bf16 TFLOP/s, if it is no H100 or H200")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(WORKLOADS)}")
    on_gpu = {name: WORKLOADS[name] for name in arguments.workloads if WORKLOADS[name].device == "cuda"}
    if on_gpu and device != "cuda":
        parser.error(f"{next(iter(on_gpu))} needs CUDA")
    print(machine())
    for name in (name for name in arguments.workloads if name not in on_gpu):
        with tempfile.TemporaryDirectory() as folder:
            compare(name, arguments.rounds, arguments.steps or 12, Path(folder), arguments.rows)
    if on_gpu:
        sized = [
            replace(each, batch_size=arguments.batch_size or each.batch_size) for each in on_gpu.values()
        ]
        gpu_speed.compare(sized, arguments.rounds, arguments.steps or 20, arguments.peak)


if __name__ == "__main__":
    main()
