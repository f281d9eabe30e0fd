"""Tokens a second and peak memory, against Hugging Face Trainer or a plain loop: `make bench`."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from benchmarks import gpu_speed
from benchmarks.made_up_data import prepare
from benchmarks.process import machine
from benchmarks.turns import Side
from benchmarks.variants import variant_keys
from benchmarks.workloads import PLAIN, TRAINER, VARIANTS, WARM_UP_STEPS, WORKLOADS, Workload

_PRODUCTS = "Matrix products"


class Result(NamedTuple):
    speed: float  # tokens a second; of `_PRODUCTS`, FLOP/s
    peak_bytes: int


def tokens_per_second(side: Side) -> float:
    seconds, tokens = map(sum, zip(*side.turns[WARM_UP_STEPS:], strict=True))
    return tokens / seconds


def run_round(
    workload: Workload, words: list[str], store: str, steps: int, folder: Path
) -> dict[str, Result]:
    sides = {
        "Etude": Side("benchmarks.etude_side", 0, *words, f"train.steps={steps}", f"out={folder / 'etude'}")
    }
    for peer in workload.peers:
        if peer == PLAIN:
            sides[peer] = Side("benchmarks.plain_side", workload.as_json(), store, steps)
        elif peer in VARIANTS:
            keys = *variant_keys(peer, workload, folder), f"train.steps={steps}", f"out={folder / peer}"
            sides[peer] = Side("benchmarks.etude_side", 0, *words, *keys)
        else:
            sides[peer] = Side(
                "benchmarks.trainer_side", 0, peer, workload.as_json(), store, steps, folder / peer
            )
    if TRAINER in workload.peers:
        sides[_PRODUCTS] = Side("benchmarks.matmul_side", steps)
    for _ in range(steps):
        for side in sides.values():
            side.step()
    runs = {name: Result(tokens_per_second(side), side.finish()) for name, side in sides.items()}
    for name in ("Etude", *workload.peers):
        start_up = sides[name].start_up_seconds + sum(
            turn.seconds for turn in sides[name].turns[:WARM_UP_STEPS]
        )
        measured = f"{runs[name].speed:6,.0f} tokens/s  {runs[name].peak_bytes / 1e9:.2f} GB"
        print(f"  {name:19}{measured}  {start_up:4.1f} s to start and warm up", flush=True)
    return runs


def compare(name: str, workload: Workload, rounds: int, folder: Path, rows: Path | None) -> None:
    words, store = prepare(workload, folder, rows)
    print(f"\nWorkload {name}: {workload.title}", flush=True)
    results = [
        run_round(workload, words, store, WARM_UP_STEPS + workload.steps, folder) for _ in range(rounds)
    ]

    def against(peer: str, field: str) -> float:
        return median(getattr(runs["Etude"], field) / getattr(runs[peer], field) for runs in results)

    print(f"  Medians of {rounds}")
    for peer in workload.peers:
        speed, memory = against(peer, "speed"), against(peer, "peak_bytes")
        print(f"    {peer}: {speed:.2f}x its speed in {memory:.0%} of its memory")
    if _PRODUCTS in results[0]:
        share = against(_PRODUCTS, "speed") * workload.flops_per_token()
        limit = median(runs[_PRODUCTS].speed for runs in results)
        print(f"    {share:.0%} of this machine's {limit / 1e9:.0f} GFLOP/s in matrix products")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    usual = [name for name, workload in WORKLOADS.items() if workload.device == device]
    parser.add_argument("workloads", nargs="*", default=usual, help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--steps", type=int, help="timed steps in a round; by the workload on a CPU, and 20 on a GPU"
    )
    parser.add_argument(
        "--quick", action="store_true", help="on a CPU, only the first of each workload's peers"
    )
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
        workload = WORKLOADS[name]
        peers, steps = workload.peers[: 1 if arguments.quick else None], arguments.steps or workload.steps
        with tempfile.TemporaryDirectory() as folder:
            compare(
                name,
                replace(workload, peers=peers, steps=steps),
                arguments.rounds,
                Path(folder),
                arguments.rows,
            )
    if on_gpu:
        sized = [
            replace(each, batch_size=arguments.batch_size or each.batch_size) for each in on_gpu.values()
        ]
        gpu_speed.compare(sized, arguments.rounds, arguments.steps or 20, arguments.peak)


if __name__ == "__main__":
    main()
