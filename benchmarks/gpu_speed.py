"""Timing training on a GPU, in runs of many steps. Etude runs both uncompiled and compiled."""

import tempfile
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.process import in_own_process
from benchmarks.results import ETUDE, describe_ratios
from benchmarks.rows import Sampler
from benchmarks.runs import Run, run, steps_for, timed_steps
from benchmarks.training import Training
from benchmarks.turns import Side
from benchmarks.workloads import Workload

_PEAK_TFLOPS = {"NVIDIA H100 80GB HBM3": 989, "NVIDIA H200": 989}  # dense bf16, by the data sheets
_COMPILED = ", compiled"


def find_card() -> tuple[str, str] | None:
    """Return the GPU's name and CUDA's version, if there is one."""
    import torch

    return (torch.cuda.get_device_name(), torch.version.cuda) if torch.cuda.is_available() else None


def start_sides(workload: Workload, options: Namespace, stack: ExitStack) -> tuple[Training, dict[str, Side]]:
    folder, sides = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
    length = options.rounds, workload.steps
    sampler = Sampler(options.data, options.seed)
    training = Training(workload, folder, sampler, steps_for(*length), timed_steps(*length))
    for name in (ETUDE, ETUDE + _COMPILED, *workload.peers):
        key = f"train.compile={name.endswith(_COMPILED)}"
        sides[name] = Side(*training.arguments(name, key, run_steps=workload.steps), wait=False)
        stack.callback(sides[name].stop)
    return training, sides


def warm_up(sides: Sequence[tuple[str, Side]]) -> None:
    """Compiling is slow, so those sides go at once. The others need more memory."""
    for _, side in sides:
        side.wait()
    for name, side in sides:
        if not name.endswith(_COMPILED):
            side.begin().wait()
    for side in [side.begin() for name, side in sides if name.endswith(_COMPILED)]:
        side.wait()


def report(
    workload: Workload, training: Training, rounds: Sequence[dict[str, Run]], peak_tflops: float | None
) -> None:
    flops = None if workload.is_chat else workload.flops_per_token()
    print(f"\n{workload.title}, in batches of {workload.batch_size}", end="")
    print(f": {flops / 1e6:.0f} MFLOP a token" if flops else "")
    speeds = {name: [runs[name].speed for runs in rounds] for name in rounds[0]}
    for name, own in speeds.items():
        line = f"  {name:18}{median(own):8,.0f} {workload.unit}/s ({min(own):,.0f} to {max(own):,.0f})  "
        line += f"{max(runs[name].peak_bytes for runs in rounds) / 1e9:4.1f} GB"
        if flops:
            tflops = median(own) * flops / 1e12
            line += f"  {tflops:3.0f} TFLOP/s" + (f"  {tflops / peak_tflops:.1%} MFU" if peak_tflops else "")
        print(line)
    for theirs in workload.peers:
        for ours in (ETUDE, ETUDE + _COMPILED):
            ratio = f"  {ours} has {describe_ratios(speeds[ours], speeds[theirs])} the speed of {theirs}"
            print("; ".join(filter(None, (ratio, training.agreement(theirs, ours)))), flush=True)


def compare(workloads: Sequence[Workload], options: Namespace) -> None:
    card, cuda = in_own_process(find_card)
    peak_tflops = options.peak or _PEAK_TFLOPS.get(card)
    peak = f"{peak_tflops:.0f} TFLOP/s" if peak_tflops else "the peak, which --peak must give for this card"
    print(f"\n{card}, CUDA {cuda}; runs of {workloads[0].steps} steps")
    print("FLOPs are 6 for each multiply-add that the forward pass needs in its matrix products:")
    print("half of causal attention's, and a masked model's last MLP and head on 15% of the tokens.")
    print(f"Model FLOPs utilisation (MFU) is their share of {peak}.", flush=True)
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            groups = list(pool.map(lambda each: start_sides(each, options, stack), workloads))
        warm_up([named for _, sides in groups for named in sides.items()])
        for workload, (training, sides) in zip(workloads, groups, strict=True):
            rounds = [{name: run(side) for name, side in sides.items()} for _ in range(options.rounds)]
            report(workload, training, rounds, peak_tflops)
