"""Have the Etude on the path write a tiny project, which `test_fixtures.py` holds every later one to.

    python tests/make_fixtures.py /project

The runs name the folder that they are made in, so give one that says nothing of you. It is moved to
`tests/fixtures/VERSION`.
"""

import csv
import json
import os
import shutil
import sys
from pathlib import Path

import etude

TINY = {"model.layers": 1, "model.hidden": 8, "model.heads": 2, "model.dropout": 0, "data.seq_len": 16}
TINY |= {"tokenizer.vocab_size": 270, "train.steps": 8, "train.batch_size": 4, "train.device": "cpu"}
TINY |= {"data.train": "text.txt", "log.every": 1, "eval.every": 0, "checkpoint.keep": 1}
PAUSED = {
    "gpt": ("gpt", TINY),
    "xl": ("xl", TINY | {"model.memory": 8, "optim.name": "adamw"}),
    # Their data has copies, so that how these were split shows in the losses.
    "documents": ("gpt", TINY | {"data.train": "copies.csv", "data.valid": 0.2}),
    "rows": ("classify", TINY | {"data.train": "copies.csv", "data.valid": 0.2, "data.test": "few.csv"}),
}
WHILE_PAUSING = {
    "gpt": {"checkpoint.mirror": "mirror"},
    "xl": {"parallel.processes": 2, "parallel.shard": True},
}
FINISHED = {
    "classify": ("classify", TINY | {"data.train": "rows.csv", "optim.schedule": "linear"}),
    "supernet": ("supernet", TINY | {"model.layers": 2, "model.hidden": 16, "optim.schedule": "linear"}),
}
LORA = {key: value for key, value in TINY.items() if not key.startswith(("model.", "tokenizer."))}
LORA |= {"model.pretrained": "base", "model.lora.rank": 2, "optim.lr": 0.02}
WITH_FROZEN_WEIGHTS = {
    "lora": {"checkpoint.mirror": "lora-mirror"},
    "lora-sharded": {"parallel.processes": 2, "parallel.shard": True},
}


def losses(run):
    rows = map(json.loads, (run.folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [row["train/loss"] for row in rows if "train/loss" in row]


def make_lora_runs():
    """Their base has 16 bits, and is deleted, since neither a run nor its mirror needs it."""
    etude.export(etude.train("gpt", out="base-run", **TINY), "base", dtype="bf16")
    whole = etude.train("finetune", out="whole-lora", **LORA)
    paused = {}
    for name, while_pausing in WITH_FROZEN_WEIGHTS.items():
        etude.train("finetune", out=name, **LORA, **while_pausing, **{"train.stop_at": 3})
        paused[name] = {"recipe": "finetune", "settings": LORA, "losses": losses(whole)}
    Path("expected-lora.json").write_text(json.dumps({"paused": paused}, indent=1), encoding="utf-8")
    for folder in ("base-run", "base", whole.folder):
        shutil.rmtree(folder)


def make():
    rows = [(f"{a} and {b} make {a + b}.", ["even", "odd"][(a + b) % 2]) for a in range(8) for b in range(8)]
    Path("text.txt").write_text("\n".join(text for text, _ in rows), encoding="utf-8")
    copies = rows + rows + [(f"{text} ", label) for text, label in rows]
    for name, own in {"rows.csv": rows, "copies.csv": copies, "few.csv": rows[:8]}.items():
        with Path(name).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *own])
    expected = {"paused": {}}
    for name, (recipe, settings) in PAUSED.items():
        etude.train(recipe, out=name, **settings, **WHILE_PAUSING.get(name, {}), **{"train.stop_at": 3})
        whole = etude.train(recipe, out=f"whole-{name}", **settings)
        expected["paused"][name] = {"recipe": recipe, "settings": settings, "losses": losses(whole)}
        shutil.rmtree(whole.folder)
    for name, (recipe, settings) in FINISHED.items():
        etude.train(recipe, out=name, **settings)
    expected["vectors"] = etude.embed("classify", "rows.csv")[:3].tolist()
    expected["search"] = etude.search("supernet", milliseconds=1000, candidates=3, generations=1)
    prepared = etude.prepare("gpt", **TINY)["train"]["text"]
    shutil.copytree(Path(prepared["stores"][0]).parent, "store")
    expected["tokens"] = prepared["tokens"]
    Path("expected.json").write_text(json.dumps(expected, indent=1, default=str), encoding="utf-8")
    make_lora_runs()
    tidy()


def tidy():
    for events in Path().rglob("tensorboard"):  # their names hold the machine's
        shutil.rmtree(events)
    for spare in [*Path().rglob(".etude-lock"), *Path().rglob("report.html")]:
        spare.unlink()


if __name__ == "__main__":
    folder, fixtures = Path(sys.argv[1]).absolute(), Path(__file__).absolute().parent / "fixtures"
    folder.mkdir()
    os.chdir(folder)
    make()
    os.chdir(fixtures)
    shutil.move(folder, etude.__version__)
