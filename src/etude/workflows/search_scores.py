"""How good a supernet's sub-model is: by its held-out loss, or after a short fine-tuning."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from etude.config.keys import merge
from etude.config.recipes import Recipe, load_recipe
from etude.engine.stopping import Signals
from etude.errors import ConfigError
from etude.hub.model_folder import write_model
from etude.hub.sub_models import extracted
from etude.inference.batches import rows_at_once
from etude.model.deferred import filled
from etude.model.shapes import Shape
from etude.objectives.supernet import Supernet, SupernetBatch
from etude.observer import Observer
from etude.parallel.device import find_device
from etude.randomness import Stream
from etude.workflows.train import train

_SCORED_TOKENS = 2**14
_FINE_TUNING = {"train.steps": 200, "eval.every": 0}


@dataclass(frozen=True)
class HeldOutLoss:
    """The supernet's own loss, on the same batches for every shape. A teacher runs over them once."""

    supernet: Supernet
    name = "held-out loss"
    sign = -1  # less is better

    def __post_init__(self) -> None:
        if not self.supernet.splits().valid:
            raise ConfigError("The run has no validation text to score sub-models on. Give --task a table.")

    @torch.no_grad()
    def __call__(self, shape: Shape) -> float:
        batches = self._batches
        terms = [self.supernet(replace(batch, shapes=[shape], last=False), {}).terms for batch in batches]
        return sum(
            self.supernet.weight_of(name)
            * sum(float(own[name]) for own in terms)
            / max(1, sum(batch.counts[name] for batch in batches))
            for name in terms[0]
        )

    @cached_property
    def _batches(self) -> list[SupernetBatch]:
        supernet, device = self.supernet, find_device("auto")
        filled(supernet, device).eval()
        splits = supernet.splits()
        count = math.ceil(_SCORED_TOKENS / splits.tokens_per_example / len(splits.valid))
        size = rows_at_once(supernet.setup.seq_len, device)
        passages = [
            own[at] for own in splits.valid.values() for at in range(0, len(own), -(-len(own) // count))
        ]
        streams = [Stream(0).fork(index) for index in range(len(passages))]
        return [
            supernet.collate(passages[at : at + size], streams[at : at + size]).to(device)
            for at in range(0, len(passages), size)
        ]


@dataclass(frozen=True)
class FineTuned:
    """The validation accuracy of `classify`; or for a number, the correlation."""

    supernet: Supernet
    settings: Mapping[str, Any]
    name = "score after fine-tuning"
    sign = 1

    @property
    def recipe(self) -> Recipe:
        return load_recipe("classify").overridden(merge(_FINE_TUNING, self.settings))

    def __call__(self, shape: Shape) -> float:
        with tempfile.TemporaryDirectory(prefix="etude-") as folder:
            model = Path(folder, "model")
            write_model(model, extracted(self.supernet.model, shape), self.supernet.tokenizer)
            recipe = self.recipe.overridden({"model.pretrained": model, "out": Path(folder, "run")})
            metrics = train(recipe, False, Observer(), Signals()).metrics
        if (score := metrics.get("valid/accuracy", metrics.get("valid/pearson"))) is None:
            raise ConfigError("The task's score comes from its validation rows, and data.valid=0 has none.")
        return score
