"""Small data, small runs, and ways to compare them."""

import json
import os
import random
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch

import etude
from etude.config.schema import DataConfig, TokenizerConfig
from etude.data.corpus import RawCorpus
from etude.data.store import StoreWriter, TokenStore
from etude.engine.checkpoint import Checkpoint
from etude.hub.convert import export_tensors
from etude.hub.model_folder import read_network
from etude.model.deferred import filled
from etude.observer import Observer

ANIMALS = ["cat", "dog", "heron", "otter", "badger", "lynx", "wren", "toad"]
VERBS = ["sees", "follows", "greets", "avoids", "wakes"]
PLACES = ["river", "meadow", "barn", "café", "forest"]


def stories(count, seed=0):
    draw = random.Random(seed)

    def sentence():
        subject, thing = draw.sample(ANIMALS, 2)
        return f"The {subject} {draw.choice(VERBS)} the {thing} near the {draw.choice(PLACES)}."

    return [" ".join(sentence() for _ in range(draw.randint(1, 5))) for _ in range(count)]


def write_rows(path, texts):
    rows = [text if isinstance(text, dict) else {"text": text} for text in texts]
    return write(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def write(path, text):
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def write_store(prefix, documents, vocab_size=100):
    with StoreWriter(Path(prefix), vocab_size) as writer:
        for document in documents:
            writer.extend(document)
            writer.end_document()
    return TokenStore(Path(prefix))


def tiny_settings(data):
    return {
        "data.train": data,
        "data.seq_len": 16,
        "tokenizer.vocab_size": 320,
        "model.layers": 2,
        "model.hidden": 32,
        "model.heads": 4,
        "train.steps": 8,
        "train.batch_size": 8,
        "train.device": "cpu",
        "log.every": 1,
        "eval.every": 0,
    }


def train(settings, recipe="gpt", **options):
    return etude.train(recipe, quiet=True, **options, **settings)


def corpus_of(vocab_size=300, observer=None, **data):
    raw = RawCorpus(DataConfig(**data), observer or Observer())
    return raw.tokenize(raw.train_tokenizer(TokenizerConfig(vocab_size=vocab_size)))


def documents_in(view, tokenizer):
    tokens, opens = view.read(0, len(view))
    starts = [*opens.nonzero()[0], len(view)]
    return [tokenizer.decode(tokens[a:b].tolist()) for a, b in pairwise(starts)]


class Messages(Observer):
    def __init__(self):
        self.warnings = []

    def warn(self, message):
        self.warnings.append(message)


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def start(*arguments, launcher=(), environment=None, module="etude", **options):
    """The real command, in a process of its own."""
    paths = os.pathsep.join(str(Path(file).parents[up]) for file, up in ((__file__, 0), (etude.__file__, 1)))
    environment = os.environ | {"PYTHONPATH": paths} | (environment or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options
    command = [sys.executable, *launcher, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, **options)


def finish(process, stdin=None):
    try:
        stdout, stderr = process.communicate(stdin, timeout=900)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*arguments, **options):
    return finish(start(*arguments, **options))


def torchrun(processes, *options):
    return (
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={processes}",
        *(options or ["--standalone", "--local-addr=127.0.0.1"]),
    )


def train_together(processes, runs):
    """Each (recipe, settings) in turn, in one set of processes."""
    ended = run(
        write("runs.json", json.dumps(runs, default=str)), module="many_runs", launcher=torchrun(processes)
    )
    assert ended.returncode == 0, ended.stderr[:5000]


def wait_for(condition, process=None, pause=0.005):
    deadline = time.monotonic() + 200
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(pause)


def rows_of(run):
    text = (Path(run) / "metrics.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.split("\n")[:-1]]


def last_logged_step(run):
    return max((row["step"] for row in rows_of(run)), default=0) if Path(run, "metrics.jsonl").exists() else 0


def series(run, key):
    return {row["step"]: row[key] for row in rows_of(run) if key in row}


def learning_record(run):
    """All that was logged, in order, but for speed, time and memory."""
    costs = ("speed/", "time/", "memory/")
    return [{key: value for key, value in row.items() if not key.startswith(costs)} for row in rows_of(run)]


def summary_of(run):
    return json.loads((Path(run) / "summary.json").read_text(encoding="utf-8"))


def checkpoint_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(run).glob("checkpoints/step-*"))


def checkpoint_of(run, step=None):
    return Path(run) / "checkpoints" / f"step-{checkpoint_steps(run)[-1] if step is None else step}"


def saved(run, part, step=None):
    return {name: lazy.read() for name, lazy in Checkpoint(checkpoint_of(run, step)).tensors(part).items()}


def network_in(folder):
    return filled(read_network(Path(folder))).eval()


def as_exported(network):
    return {name: lazy.read() for name, lazy in export_tensors(network).items()}


def assert_same_bytes(first, second):
    """The exported networks, the last checkpoint's tensors, and all that was logged."""

    def contents(run):
        exports = {path.relative_to(run): path.read_bytes() for path in Path(run).glob("*/*.safetensors")}
        assert exports
        parts = {part: saved(run, part) for part in ("weights", "optimizer", "carried")}
        return exports | {(part, n): t.numpy().tobytes() for part in parts for n, t in parts[part].items()}

    ours, theirs = contents(first), contents(second)
    assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    assert learning_record(first) == learning_record(second)


def worst_relative_error(actual, expected):
    """Over tensors. One that is zero but for rounding, as a key bias's gradient is, is held to the others."""
    assert actual.keys() == expected.keys()
    floor = 1e-4 * max((float(tensor.double().norm()) for tensor in expected.values()), default=0) or 1e-30
    errors = [
        float((actual[name].double() - tensor.double()).norm()) / max(float(tensor.double().norm()), floor)
        for name, tensor in expected.items()
    ]
    return float(torch.tensor([0.0, *errors]).max())  # unlike the built-in, this keeps a NaN


def randomise(module, seed=0):
    """Zeros and ones, as networks start, would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in filled(module).parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.3 * noise if parameter.ndim == 1 else noise * parameter.size(-1) ** -0.5)
    return module


def random_model(folder):
    """The run's model with weights that hide nothing, and whose greedy text is not a constant."""
    model = etude.load(folder, device="cpu", quiet=True)
    randomise(model.network)
    return model
