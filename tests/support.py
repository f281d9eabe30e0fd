"""Small data, small runs, and ways to compare them. Tests also take `etude.testing`'s helpers from here."""

import json
import logging
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

import pytest
import torch

import etude
from etude.config.schema import DataConfig, TokenizerConfig
from etude.data.io.tables import read_table
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.token_store import StoreWriter, TokenStore
from etude.extend import Callback
from etude.hf.convert import export_tensors
from etude.hf.import_model import read_network
from etude.model.lazy_weights import materialize
from etude.testing.comparing import (  # noqa: F401
    assert_same_bytes,
    checkpoint_steps,
    find_checkpoint,
    learning_record,
    load_tensors,
    read_metrics,
    series,
    worst_relative_error,
)
from etude.testing.layouts import train_distributed  # noqa: F401
from etude.testing.tiny import ANIMALS, PLACES, VERBS, stories, tiny_settings  # noqa: F401
from etude.utils.logging import MessageHandler, log_to

import fork_server

ROOT = Path(__file__).parents[1]


def write_rows(path, texts):
    rows = [text if isinstance(text, dict) else {"text": text} for text in texts]
    return write(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def prose(name, words):
    """Text in which no word occurs twice, or in the text of another name."""
    return " ".join(f"{name}_{number}" for number in range(words))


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


def train(settings, recipe="gpt", **options):
    return etude.train(recipe, quiet=True, **options, **settings)


def build_corpus(vocab_size=300, **data):
    raw = TextDatasetBuilder(DataConfig(**data))
    return raw.tokenize(raw.train_tokenizer(TokenizerConfig(vocab_size=vocab_size)))


def decode_documents(view, tokenizer):
    tokens, opens = view.read(0, len(view))
    starts = [*opens.nonzero()[0], len(view)]
    return [tokenizer.decode(tokens[a:b].tolist()) for a, b in pairwise(starts)]


class Messages(ExitStack):
    """Collects the warnings that are logged within its block."""

    level = logging.WARNING

    def __enter__(self):
        self.warnings = []
        self.enter_context(log_to(MessageHandler(self.warnings.append, self.level)))
        return self


class AfterEachStep(Callback):
    action: ClassVar = None

    def after_step(self, run, metrics):
        AfterEachStep.action(run)


def after_each_step(monkeypatch, action):
    """Return the setting with which a run calls `action(run)` after each step, before its checkpoint."""
    monkeypatch.setattr(AfterEachStep, "action", action)
    return {"callbacks": "support:AfterEachStep"}


def slow(*cases):
    """Parameters that only `make test-full` runs."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases
    ]


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def start(*arguments, launcher=(), environment=None, module="etude", fork=True, **options):
    """Start the real command in a process of its own.

    It is forked from one that has imported PyTorch, unless `fork` is false or the test sets options or
    variables, which a new interpreter may read as it starts.
    """
    fork = fork and fork_server.AVAILABLE and not launcher and not environment
    paths = os.pathsep.join(str(Path(file).parents[up]) for file, up in ((__file__, 0), (etude.__file__, 1)))
    environment = os.environ | {"PYTHONPATH": paths} | (environment or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options
    command = [sys.executable, *launcher, "-m", module, *map(str, arguments)]
    return (fork_server.ForkedProcess if fork else subprocess.Popen)(command, env=environment, **options)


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


def wait_for(condition, process=None, pause=0.02):
    deadline = time.monotonic() + 200
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(pause)


def last_logged_step(run):
    return (
        max((row["step"] for row in read_metrics(run)), default=0)
        if Path(run, "metrics.jsonl").exists()
        else 0
    )


def read_summary(run):
    return json.loads((Path(run) / "summary.json").read_text(encoding="utf-8"))


def load_network(folder):
    return materialize(read_network(Path(folder))).eval()


def as_exported(network):
    return {name: lazy.read() for name, lazy in export_tensors(network).items()}


def randomise(module, seed=0):
    """Zeros and ones, as networks start, would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in materialize(module).parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.3 * noise if parameter.ndim == 1 else noise * parameter.size(-1) ** -0.5)
    return module


def random_model(folder):
    """The run's model with weights that hide nothing, and whose greedy text is not a constant."""
    model = etude.load(folder, device="cpu", quiet=True)
    randomise(model.network)
    return model


def read_rows(path):
    return [row.fields for row in read_table(Path(path))]
