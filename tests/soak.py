"""`make soak`: kill runs at random moments, and compare each with a twin that nothing interrupted."""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import chdir, suppress
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import psutil

import etude.workflows.train  # noqa: F401
from etude.cli.main import main as command

import support
from cases import CASES, COMMON, DROPOUT, runnable

TWO, EXPERTS = {"parallel.processes": 2}, {"model.experts": 4}
SPIKES = {"objective.bad_passages": [155, 300], "train.rollback.ratio": 2, "train.rollback.steps": 3}
# The case, its layout or other settings, and its share of the kills.
TRIALS = {
    **{case: (case, {}, 3) for case in ("causal", "masked", "electra", "glm", "xl", "tera", "classify")},
    **{case: (case, {}, 2) for case in ("distill_causal", "supernet", "debias", "lora")},
    "phases": ("causal", {"phases": [{"share": 0.5, "data.seq_len": 8}, {"share": 0.5}]}, 2),
    "rollback": ("causal", {"objective.name": "toy_objectives:Spiking"} | SPIKES, 2),
    "out of memory": ("causal", {"objective.name": "toy_objectives:Hungry", "objective.from_step": 9}, 2),
    "electra, replicas": ("electra", TWO, 2),
    "xl, shards": ("xl", TWO | {"parallel.shard": True}, 2),
    "masked, tensor": ("masked", {"parallel.tensor": 2}, 2),
    "causal, expert": ("causal", EXPERTS | {"parallel.expert": 2}, 2),
}
SOAKED = {
    "train.steps": 60,
    "train.micro_batch_size": 3,
    "eval.every": 7,
    "checkpoint.every": 2,
    "checkpoint.keep": 1,
}
_ENDS_SECONDS = 120


def launch(recipe, settings):
    """The command, in a copy of this process, which spares it importing PyTorch."""
    if child := os.fork():
        return psutil.Process(child)
    status = 1
    try:
        for stream in (1, 2):
            os.dup2(os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        Path("recipe.yaml").write_text(json.dumps({"extends": recipe} | settings, default=str))
        sys.argv = ["etude", "train", "recipe.yaml"]
        command()
    except SystemExit as ended:
        status = ended.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def runs(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def await_step(process, out):
    """Until this process has logged something. Returns when that was."""
    path, began = Path(out, "metrics.jsonl"), time.time_ns()
    while runs(process) and not (path.exists() and path.stat().st_mtime_ns > began):
        time.sleep(0.002)
    return time.monotonic()


def moment(out):
    """What a killed run was doing, by what it left."""
    scratch = " ".join(
        str(path) for root in (out, f"{out}-cache") for path in Path(root).rglob("*.etude-partial")
    )
    signs = {"pruning": ".old.", "saving": "/.step-", "exporting": "/.model.", "preparing": "-cache/"}
    usual = "training" if Path(out, "metrics.jsonl").exists() else "starting"
    return next((name for name, sign in signs.items() if sign in scratch), usual)


def soak(recipe, settings, kills, draw):
    """As many runs as it takes. A quarter of the kills are timed from the start, the rest from a step."""
    started, twin = time.monotonic(), launch(recipe, settings | {"out": "twin", "data.cache": "twin-cache"})
    training = await_step(twin, "twin")
    assert twin.wait() == 0, Path("log.txt").read_text()[-3000:]
    start_up, duration, moments, finished = training - started, time.monotonic() - training, Counter(), 0
    while moments.total() < kills:
        out, status = f"run-{finished}", None
        while status != 0:
            process = launch(recipe, settings | {"out": out, "data.cache": f"{out}-cache"})
            if moments.total() < kills:
                early = draw.random() < 0.25
                if not early:
                    await_step(process, out)
                deadline = time.monotonic() + draw.uniform(0, start_up if early else duration / 3)
                while runs(process) and time.monotonic() < deadline:
                    time.sleep(0.001)
                with suppress(psutil.NoSuchProcess):
                    family = [process, *process.children()]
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
        assert not list(Path(out).rglob("*.kept*"))
        finished += 1
    return +moments, finished


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), help=", ".join(TRIALS))
    parser.add_argument("--kills", type=int, default=200, help="at least this many in all")
    parser.add_argument("--seed", type=int, default=0)
    arguments, total, compared = parser.parse_args(), Counter(), 0
    draw, shares = random.Random(arguments.seed), sum(TRIALS[title][2] for title in arguments.trials)
    for title in arguments.trials:
        case, changes, share = TRIALS[title]
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ |= {"ETUDE_CACHE": f"{folder}/cache", "TOKENIZERS_PARALLELISM": "false"}
            (recipe, own), text = CASES[case], support.write_rows("stories.jsonl", support.stories(400))
            settings = runnable(support.tiny_settings(text) | COMMON | own | DROPOUT | SOAKED | changes)
            moments, finished = soak(recipe, settings, -(-arguments.kills * share // shares), draw)
        total, compared = total + moments, compared + finished
        print(
            f"{title:20}{moments.total():3} kills; {finished} run(s) equal to the twin, bit for bit",
            flush=True,
        )
    when = ", ".join(f"{number} {name}" for name, number in total.most_common())
    print(f"{total.total()} kills ({when}); all {compared} runs equal their twins")


if __name__ == "__main__":
    main()
