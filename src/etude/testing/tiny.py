"""Made-up text and settings for runs that take a fraction of a second, and the function that trains them."""

import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from etude.assembly.python_data import settings_with_files
from etude.config.recipes import read_recipe
from etude.config.settings import Settings
from etude.distributed.environment import Signals
from etude.training.callbacks import find_callback_objects
from etude.utils.logging import silenced
from etude.workflows.train import RunResult, TrainOptions, train

ANIMALS = ["cat", "dog", "heron", "otter", "badger", "lynx", "wren", "toad"]
VERBS = ["sees", "follows", "greets", "avoids", "wakes"]
PLACES = ["river", "meadow", "barn", "café", "forest"]

# The classic initialization has no zero matrices, which would hide errors upstream of them.
COMMON: Settings = {"model.init": "classic", "model.dropout": 0, "data.test": 0.05}
DROPOUT: Settings = {"model.dropout": 0.1, "model.attention_dropout": 0.1}
# After one step at a learning rate of zero, AdamW's and Muon's first moments are a multiple of the gradient.
ONE_GRADIENT: Settings = {"train.steps": 1, "optim.lr": 0, "optim.clip": 0}


class Case(NamedTuple):
    """A recipe with its settings: one row of the test matrix."""

    name: str
    recipe: str
    common: Settings  # the base, which a test may replace
    own: Settings  # over those, and overridden only by a test's explicit changes
    prepared: Callable[[Settings], Settings]  # edits the final settings, and creates the files they need

    def settings(self, out: Path, changes: Mapping[str, Any]) -> Settings:
        """Return the settings of a run of this case in the folder `out`."""
        return self.prepared({**self.common, **self.own, "out": out, **changes})


def stories(count: int, seed: int = 0) -> list[str]:
    """Return short documents of unequal length."""
    draw = random.Random(seed)

    def sentence() -> str:
        subject, thing = draw.sample(ANIMALS, 2)
        return f"The {subject} {draw.choice(VERBS)} the {thing} near the {draw.choice(PLACES)}."

    return [" ".join(sentence() for _ in range(draw.randint(1, 5))) for _ in range(count)]


def tiny_settings(data: Any) -> Settings:
    """Return the settings of eight steps of a two-layer model on `data`."""
    model = {"model.layers": 2, "model.hidden": 32, "model.heads": 4, "tokenizer.vocab_size": 320}
    training = {"train.steps": 8, "train.batch_size": 8, "train.device": "cpu"}
    return {"data.train": data, "data.seq_len": 16, **model, **training, "log.every": 1, "eval.every": 0}


def train_quietly(recipe: str, settings: Settings, publish: bool = True) -> RunResult:
    """Train as `etude.train` does. Without `publish`, write the metrics and checkpoints and nothing else."""
    callbacks = find_callback_objects(settings.get("callbacks"))
    with Signals() as signals, silenced(), settings_with_files(recipe, settings) as stored:
        return train(read_recipe(recipe, stored), TrainOptions(signals, callbacks=callbacks, publish=publish))
