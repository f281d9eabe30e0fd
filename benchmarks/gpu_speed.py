"""The part of `make bench` that runs on a GPU: Etude and Trainer in bf16, each eager and compiled."""

import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch

from benchmarks.made_up_data import prepare
from benchmarks.runs import Run, run, steps_for
from benchmarks.turns import Side
from benchmarks.workloads import COMPILED, TRAINER, Workload

_PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}  # dense bf16, by the data sheets
_COMPILED = ", compiled"


def start_sides(workload: Workload, rounds: int, run_steps: int, stack: ExitStack) -> dict[str, Side]:
    folder, sides = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
    (words, store), steps = prepare(workload, folder, None), steps_for(rounds, run_steps)
    for compiled in (False, True):
        ours = (
            *words,
            f"train.compile={compiled}",
            f"train.steps={steps}",
            f"out={folder / f'etude-{compiled}'}",
        )
        theirs = (
            COMPILED if compiled else TRAINER,
            workload.as_json(),
            store,
            steps,
            folder / f"trainer-{compiled}",
        )
        for name, arguments in (("Etude", ours), ("Trainer", theirs)):
            side = Side(f"benchmarks.{name.lower()}_side", run_steps, *arguments, wait=False)
            stack.callback(side.stop)
            sides[name + _COMPILED if compiled else name] = side
    return sides


def warm_up(sides: Sequence[tuple[str, Side]]) -> None:
    """Compiling is slow, so those sides go at once. The others need more memory."""
    for _, side in sides:
        side.wait()
    for name, side in sides:
        if not name.endswith(_COMPILED):
            side.begin().wait()
    for side in [side.begin() for name, side in sides if name.endswith(_COMPILED)]:
        side.wait()


def report(workload: Workload, rounds: Sequence[dict[str, Run]], peak_tflops: float | None) -> None:
    flops = workload.flops_per_token()
    print(f"\n{workload.title}, in batches of {workload.batch_size}: {flops / 1e6:.0f} MFLOP a token")
    for name in rounds[0]:
        speeds = [runs[name].tokens_per_second for runs in rounds]
        tflops = median(speeds) * flops / 1e12
        print(
            f"  {name:18}{median(speeds):8,.0f} tokens/s ({min(speeds):,.0f} to {max(speeds):,.0f})  "
            f"{max(runs[name].peak_bytes for runs in rounds) / 1e9:4.1f} GB  {tflops:3.0f} TFLOP/s"
            + (f"  {tflops / peak_tflops:.1%} MFU" if peak_tflops else "")
        )
    for ours, theirs in (("", ""), (_COMPILED, ""), (_COMPILED, _COMPILED)):
        ours, theirs = f"Etude{ours}", f"Trainer{theirs}"
        ratio = median(runs[ours].tokens_per_second / runs[theirs].tokens_per_second for runs in rounds)
        print(f"  Median of {len(rounds)}: {ours} has {ratio:.2f}x the speed of {theirs}", flush=True)


def compare(workloads: Sequence[Workload], rounds: int, run_steps: int, peak_tflops: float | None) -> None:
    # Trainer would take every card that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    card = torch.cuda.get_device_name()
    peak_tflops = peak_tflops or _PEAK_TFLOPS.get(card)
    peak = f"{peak_tflops:.0f} TFLOP/s" if peak_tflops else "the peak, which --peak must give for this card"
    print(f"{card}, CUDA {torch.version.cuda}; runs of {run_steps} steps")
    print("FLOPs are 6 for each multiply-add that the forward pass needs in its matrix products:")
    print("half of causal attention's, and a masked model's last MLP and head on 15% of the tokens.")
    print(f"Model FLOPs utilisation (MFU) is their share of {peak}.", flush=True)
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            groups = list(pool.map(lambda each: start_sides(each, rounds, run_steps, stack), workloads))
        warm_up([named for sides in groups for named in sides.items()])
        for workload, sides in zip(workloads, groups, strict=True):
            report(workload, [{name: run(sides[name]) for name in sides} for _ in range(rounds)], peak_tflops)
