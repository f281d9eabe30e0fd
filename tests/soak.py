"""`make soak`: kill runs at random moments, and compare each with a twin that nothing interrupted."""

import argparse
import ctypes
import gc
import importlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import psutil

import etude.workflows.evaluate
import etude.workflows.generate  # noqa: F401  which, like the one before, only the other ranks import
from etude.cli.main import main as command
from etude.runs.checkpoint import Checkpoint

import fork_server
import support
import task_rows
from cases import CASES, COMMON, DROPOUT, runnable

TWO, EXPERTS = {"parallel.processes": 2}, {"model.experts": 4}
SPIKES = {"objective.bad_passages": [155, 300], "train.rollback.ratio": 2, "train.rollback.steps": 3}
LONG_RUN = {
    "data.train": [
        {"path": f"{name}.jsonl", "weight": w} for name, w in (("stories", 3), ("more", 1), ("late", 0))
    ],
    "train.steps": None,
    "train.tokens": 6400,
    "train.ramp.start": 2,
    "train.ramp.tokens": 1600,
    "phases": [{"share": 0.6}, {"share": 0.4, "data.weights": {"stories": 1, "more": 0, "late": 2}}],
    "checkpoint.keep_every": 9,
    "eval.every": 14,
    "eval.tasks": [
        {"task": "choice", "data": "choice.jsonl"},
        {"task": "perplexity", "data": "late.jsonl", "name": "late", "limit": 4},
    ],
}
SHARDS = TWO | {"parallel.shard": True}
# The case, its layout or other settings, and its share of the kills.
TRIALS = {
    **{case: (case, {}, 3) for case in ("causal", "masked", "electra", "glm", "xl", "tera", "classify")},
    **{case: (case, {}, 2) for case in ("distill_causal", "supernet", "debias", "lora")},
    **{case: (case, {}, 2) for case in ("dpo", "reward", "qa", "embedder", "seq2seq", "transcribe")},
    "grpo": ("grpo", {}, 3),
    "grpo with a reference": ("grpo-lora", {}, 1),
    "phases": ("causal", {"phases": [{"share": 0.5, "data.seq_len": 8}, {"share": 0.5}]}, 2),
    "rollback": ("causal", {"objective.name": "toy_objectives:Spiking"} | SPIKES, 2),
    "out of memory": ("causal", {"objective.name": "toy_objectives:Hungry", "objective.from_step": 9}, 2),
    "long run": ("causal", LONG_RUN, 8),
    "long run, shards": ("causal", LONG_RUN | SHARDS, 2),
    "electra, replicas": ("electra", TWO, 2),
    "xl, shards": ("xl", SHARDS, 2),
    "dpo, replicas": ("dpo", TWO, 1),
    "grpo, shards": ("grpo", SHARDS, 2),
    "masked, tensor": ("masked", {"parallel.tensor": 2}, 2),
    "causal, expert": ("causal", EXPERTS | {"parallel.expert": 2}, 2),
    "causal, context": ("causal", {"parallel.context": 2}, 2),
    "causal, hybrid": ("causal", SHARDS | {"parallel.processes": 4, "parallel.replicas": 2}, 1),
}
SOAKED = {
    "train.steps": 60,
    "train.micro_batch_size": 3,
    "eval.every": 7,
    "eval.max_batches": 3,
    "checkpoint.every": 2,
    "checkpoint.keep": 1,
}
WITH_RANKS = {"train.steps": 30}  # each of which costs several times as much
_ENDS_SECONDS, _POLL_SECONDS = 120, 0.004
_IMPORTED = "imported.txt"


def launch(recipe, settings):
    """The command, in a copy of this process, which spares it its imports. So are the other ranks."""

    def train():
        for stream in (1, 2):
            os.dup2(os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        if has_ranks(settings):
            fork_server.serve_from_a_copy()
        Path("recipe.yaml").write_text(json.dumps({"extends": recipe} | settings, default=str))
        sys.argv, subprocess.Popen = ["etude", "train", "recipe.yaml"], fork_server.PopenForkingRanks
        try:
            command()
        finally:
            Path(_IMPORTED).write_text("\n".join(sys.modules))

    if not (child := os.fork()):
        fork_server.exit_after(train)
    return psutil.Process(child)


def has_ranks(settings):
    return any(key.startswith("parallel.") for key in settings)


def import_as_the_last_command_did():
    """Import once what each launch would, which takes several times as long as the steps between kills."""
    with warnings.catch_warnings(action="ignore"):
        for name in Path(_IMPORTED).read_text().split():
            with suppress(ImportError):  # not every module has a file
                importlib.import_module(name)
    gc.collect()
    gc.freeze()  # or a fork's collections would scan, and so copy, all of that


def cpu_seconds():
    """Of this process and of all that have ended under it, with the ranks that it has adopted."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return sum(os.times()[:4])


def runs(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def await_step(process, out):
    """Until this process has logged something. Returns when that was."""
    path, began = Path(out, "metrics.jsonl"), time.time_ns()
    while runs(process) and not (path.exists() and path.stat().st_mtime_ns > began):
        time.sleep(_POLL_SECONDS)
    return time.monotonic()


def moment(out):
    """What a killed run was doing, by what it left."""
    scratch = " ".join(
        str(path) for root in (out, f"{out}-cache") for path in Path(root).rglob("*.etude-partial")
    )
    signs = {"pruning": ".old.", "saving": "/.step-", "exporting": "/.model.", "preparing": "-cache/"}
    usual = "training" if Path(out, "metrics.jsonl").exists() else "starting"
    return next((name for name, sign in signs.items() if sign in scratch), usual)


def assert_same_milestones(run, twin, every):
    last = support.checkpoint_steps(twin)[-1]
    for step in range(every, last + 1, every) if every else ():
        for part in ("weights", "optimizer"):
            ours, theirs = (support.load_tensors(each, part, step) for each in (run, twin))
            assert ours.keys() == theirs.keys()
            assert all(ours[name].numpy().tobytes() == theirs[name].numpy().tobytes() for name in ours), step
        ours, theirs = (Checkpoint(support.find_checkpoint(each, step)) for each in (run, twin))
        assert ours.is_milestone and ours.values()["bookmark"] == theirs.values()["bookmark"]


def soak(recipe, settings, kills, draw):
    """As many runs as it takes. A quarter of the kills are timed from the start, the rest from a step.

    Returns when the kills came, how many runs were compared, and the CPU seconds for each kill.
    """
    too_long = dict.fromkeys(("train.tokens", "train.ramp.start", "train.ramp.tokens", "phases"))
    first = launch(recipe, settings | too_long | {"out": "first", "train.steps": 2})
    assert first.wait() == 0, Path("log.txt").read_text()[-3000:]
    import_as_the_last_command_did()
    started, twin = time.monotonic(), launch(recipe, settings | {"out": "twin", "data.cache": "twin-cache"})
    training = await_step(twin, "twin")
    assert twin.wait() == 0, Path("log.txt").read_text()[-3000:]
    start_up, duration, moments, finished = training - started, time.monotonic() - training, Counter(), 0
    began = cpu_seconds()
    while moments.total() < kills:
        out, status = f"run-{finished}", None
        while status != 0:
            process = launch(recipe, settings | {"out": out, "data.cache": f"{out}-cache"})
            if moments.total() < kills:
                early = draw.random() < 0.25
                if not early:
                    await_step(process, out)
                time.sleep(draw.uniform(0, start_up if early else duration / 5))
                with suppress(psutil.NoSuchProcess):
                    children = sorted(process.children(), key=lambda child: (child.create_time(), child.pid))
                    family = [process, *children[has_ranks(settings) :]]  # the first only forks the ranks
                    draw.choice(family).send_signal(signal.SIGKILL)
            else:
                family = [process]
            status = process.wait(_ENDS_SECONDS)
            support.wait_for(lambda family=family: not any(map(runs, family)))
            assert status in (0, -signal.SIGKILL) or (status == 1 and len(family) > 1), Path(
                "log.txt"
            ).read_text()[-3000:]
            moments[moment(out)] += status != 0
        support.assert_same_bytes(out, "twin")
        assert_same_milestones(out, "twin", settings.get("checkpoint.keep_every"))
        assert not list(Path(out).rglob("*.kept*"))
        finished += 1
    return +moments, finished, (cpu_seconds() - began) / moments.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    parser.add_argument("--kills", type=int, default=200, help="at least this many in all")
    parser.add_argument("--seed", type=int, default=0)
    arguments, total, compared = parser.parse_args(), Counter(), 0
    draw, shares = random.Random(arguments.seed), sum(TRIALS[title][2] for title in arguments.trials)
    ctypes.CDLL(None).prctl(fork_server.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for title in arguments.trials:
        case, changes, share = TRIALS[title]
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ |= {"ETUDE_CACHE": f"{folder}/cache", "TOKENIZERS_PARALLELISM": "false"}
            (recipe, own), text = CASES[case], support.write_rows("stories.jsonl", support.stories(400))
            support.write_rows("more.jsonl", support.stories(100, seed=1))
            support.write_rows("late.jsonl", support.stories(60, seed=2))
            support.write_rows("choice.jsonl", task_rows.choice(6))
            soaked = SOAKED | (WITH_RANKS if has_ranks(changes) else {})
            settings = runnable(support.tiny_settings(text) | COMMON | own | DROPOUT | soaked | changes)
            moments, finished, cost = soak(
                recipe, settings, math.ceil(arguments.kills * share / shares), draw
            )
        total, compared = total + moments, compared + finished
        print(
            f"{title:20}{moments.total():3} kills; {finished} run(s) equal to the twin, bit for bit; "
            f"{cost:.1f} s of CPU a kill",
            flush=True,
        )
    when = ", ".join(f"{number} {name}" for name, number in total.most_common())
    print(f"{total.total()} kills ({when}); all {compared} runs equal their twins")


if __name__ == "__main__":
    main()
