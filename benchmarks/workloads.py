"""The work that both sides do: the same architecture, batch, dropout, optimizer and text."""

import json
import random
import string
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.process import measure

WARM_UP_STEPS = 3
_MEAN_ROW, _ROW_SPREAD = 25, 11  # in tokens, as SST-2 has them


@dataclass(frozen=True)
class Workload:
    title: str
    recipe: str
    layers: int
    hidden: int
    heads: int
    vocab_size: int
    batch_size: int
    seq_len: int
    dropout: float
    pretrained: str | None = None
    device: str = "cpu"
    compiled: bool = False  # for Trainer

    @property
    def masked(self) -> bool:
        return self.recipe == "bert"

    @property
    def of_rows(self) -> bool:
        return self.recipe == "classify"

    def settings(self) -> dict[str, Any]:
        """For Etude, with the optimizer set to Trainer's defaults."""
        shape = {
            "tokenizer.vocab_size": self.vocab_size,
            "model.layers": self.layers,
            "model.hidden": self.hidden,
            "model.heads": self.heads,
        }
        on_gpu = {
            "train.precision": "bf16",
            "data.isolate_documents": False,  # Trainer has no such thing
            "checkpoint.minutes": 0,
        }
        settings = ({"model.pretrained": self.pretrained} if self.pretrained else shape) | {
            "model.dropout": self.dropout,
            "data.seq_len": self.seq_len,
            "data.valid": 0,
            "train.batch_size": self.batch_size,
            "train.device": self.device,
            "optim.name": "adamw",
            "optim.lr": 5e-5,
            "optim.betas": "[0.9, 0.999]",
            "optim.weight_decay": 0,
            "optim.warmup": 0,
            "optim.schedule": "linear",
        }
        return settings | (on_gpu if self.device == "cuda" else {})

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def flops_per_token(self) -> float:
        """Of the matrix products that are needed, forward and backward.

        Causal attention needs half of its scores, and a masked head 15% of the tokens.
        """
        blocks, attention = 12 * self.layers * self.hidden**2, 2 * self.layers * self.hidden * self.seq_len
        if self.of_rows:  # after its attention, the last block has one token a row
            return 6 * (blocks - 9 * self.hidden**2 + attention * _MEAN_ROW / self.seq_len)
        if self.masked:
            blocks -= 0.85 * 9 * self.hidden**2  # after its attention, the last block has only those too
            return 6 * (blocks + attention + 0.15 * self.hidden * (self.hidden + self.vocab_size))
        return 6 * (blocks + attention / 2 + self.hidden * self.vocab_size)


WORKLOADS = {
    "A": Workload(
        "GPT-2 architecture, 4 layers of width 256, vocabulary 8,192, 16 x 256 tokens",
        "gpt2",
        layers=4,
        hidden=256,
        heads=4,
        vocab_size=8192,
        batch_size=16,
        seq_len=256,
        dropout=0.0,
    ),
    "B": Workload(
        "BERT masked LM, 4 layers of width 256, vocabulary 30,522, 32 x 128 tokens",
        "bert",
        layers=4,
        hidden=256,
        heads=4,
        vocab_size=30522,
        batch_size=32,
        seq_len=128,
        dropout=0.1,
    ),
    "C": Workload(
        "distilgpt2 fine-tuning, 4 x 256 tokens",
        "finetune",
        layers=6,
        hidden=768,
        heads=12,
        vocab_size=50257,
        batch_size=4,
        seq_len=256,
        dropout=0.1,
        pretrained="distilbert/distilgpt2",
    ),
    "D": Workload(
        "all-MiniLM-L6-v2, two classes, 32 rows of 25 tokens on average",
        "classify",
        layers=6,
        hidden=384,
        heads=12,
        vocab_size=30522,
        batch_size=32,
        seq_len=128,
        dropout=0.1,
        pretrained="sentence-transformers/all-MiniLM-L6-v2",
    ),
    "gpt2": Workload(
        "GPT-2 124M on rows of 1,024 tokens",
        "gpt2",
        layers=12,
        hidden=768,
        heads=12,
        vocab_size=50257,
        batch_size=32,
        seq_len=1024,
        dropout=0.0,
        device="cuda",
    ),
    "bert": Workload(
        "BERT-base masked LM on rows of 512 tokens",
        "bert",
        layers=12,
        hidden=768,
        heads=12,
        vocab_size=30522,
        batch_size=64,
        seq_len=512,
        dropout=0.1,
        device="cuda",
    ),
}


def prepare(workload: Workload, folder: Path, rows: Path | None) -> tuple[list[str], str]:
    """Etude's arguments, and the data for Trainer."""
    if workload.of_rows:
        data = rows or write_rows(folder / "rows.jsonl")
    else:
        data = write_text(folder / "text.txt", 2 if workload.device == "cuda" else 1)
    settings = workload.settings() | {"data.train": data, "data.cache": folder / "cache"}
    words = [workload.recipe, *(f"{key}={value}" for key, value in settings.items())]
    if workload.of_rows:
        return words, str(data)
    store = measure("-m", "etude", "prepare", *words).stdout.strip().partition(" tokens in ")[2]
    tokenizer = json.loads((Path(store).parent / "tokenizer.json").read_text(encoding="utf-8"))
    assert len(tokenizer["model"]["vocab"]) == workload.vocab_size, "the two sides would not do the same work"
    return words, store


def write_text(path: Path, scale: int = 1) -> Path:
    """Made-up words with Zipf's frequencies, varied enough to fill a vocabulary. GPT-2's takes `scale` 2."""
    draw = random.Random(0)
    words = [
        "".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(40_000 * scale)
    ]
    chosen = draw.choices(words, [1 / rank for rank in range(1, len(words) + 1)], k=400_000 * scale)
    path.write_text(" ".join(chosen), encoding="utf-8")
    return path


def write_rows(path: Path) -> Path:
    """Sentences of words that are one token each, with two special tokens to come."""
    draw, words = (
        random.Random(0),
        ["the", "film", "is", "not", "very", "good", "bad", "and", "long", "funny"],
    )
    lengths = (min(56, max(2, round(draw.gauss(_MEAN_ROW - 2, _ROW_SPREAD)))) for _ in range(4000))
    rows = (
        {"text": " ".join(draw.choices(words, k=length)), "label": draw.randrange(2)} for length in lengths
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
