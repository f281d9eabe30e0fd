"""Made-up text, and settings for runs that take a fraction of a second."""

import random
from typing import Any

ANIMALS = ["cat", "dog", "heron", "otter", "badger", "lynx", "wren", "toad"]
VERBS = ["sees", "follows", "greets", "avoids", "wakes"]
PLACES = ["river", "meadow", "barn", "café", "forest"]

# The classic start has no zero matrices, which would hide errors upstream of them.
COMMON: dict[str, Any] = {"model.init": "classic", "model.dropout": 0, "data.test": 0.05}
DROPOUT: dict[str, Any] = {"model.dropout": 0.1, "model.attention_dropout": 0.1}
# After one step at a rate of zero, AdamW's and Muon's first moments are a multiple of the gradient.
ONE_GRADIENT: dict[str, Any] = {"train.steps": 1, "optim.lr": 0, "optim.clip": 0}


def stories(count: int, seed: int = 0) -> list[str]:
    """Short documents of unequal length."""
    draw = random.Random(seed)

    def sentence() -> str:
        subject, thing = draw.sample(ANIMALS, 2)
        return f"The {subject} {draw.choice(VERBS)} the {thing} near the {draw.choice(PLACES)}."

    return [" ".join(sentence() for _ in range(draw.randint(1, 5))) for _ in range(count)]


def tiny_settings(data: Any) -> dict[str, Any]:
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
