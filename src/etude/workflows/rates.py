"""Default learning rates: for a new model by its width, and for a trained one by how it was trained."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from etude.config.fields import settled
from etude.config.keys import Settings, flatten, updated
from etude.config.phases import phase_config
from etude.config.pretraining import PRETRAINING, Pretraining
from etude.config.schema import OWN_OBJECTIVE, Config
from etude.config.stored import conforming
from etude.hub.new_models import family_of
from etude.model.architecture import Architecture
from etude.objectives.registry import variants_of
from etude.workflows.origins import run_that_made

_TUNED_WIDTH, _TUNED_VOCABULARY, _TUNED_STEPS = 128, 4096, 500
# By `model.init`: Muon's rate, AdamW's ratio to it, and the tables' ratio to that.
_RATES = {"scaled": (0.02, 0.4, 12.0), "classic": (0.02, 0.4, 1.0), "neighbours": (0.01, 0.2, 0.1)}


def pretraining_of(model: str, saved_config: Mapping[str, Any]) -> Pretraining | None:
    """Find how Etude first trained this model, in its config or else in the run that it lies in."""
    if PRETRAINING in saved_config:
        return conforming(Pretraining, saved_config[PRETRAINING], f"{model}: {PRETRAINING}")
    run = run_that_made(Path(model))
    if run is None or run.config().model.pretrained:
        return None
    return Pretraining.of(phase_config(run.config(), 0))


def with_its_optimizer(config: Config, typed: Collection[str], pretraining: Pretraining | None) -> Config:
    """Go on with the optimizer that made the model, where all of it is to learn more of the same kind.

    Weights that Muon has grown are too large for the steps with which published models are fine-tuned.
    """
    if pretraining is None or not _goes_on_pretraining(config):
        return config
    if "optim.name" in typed and config.optim.name != pretraining.name:
        return config
    if "optim.lr" in typed and "optim.name" not in typed:  # then the rate is for the recipe's optimizer
        return config
    own = pretraining.model_dump(include={"name", "orthogonalisation", "betas"}) | {"schedule": "wsd"}
    return updated(config, {key: value for key, value in flatten(own, "optim.").items() if key not in typed})


def fine_tuning_rates(
    config: Config, architecture: Architecture, pretraining: Pretraining | None, for_a_task: bool
) -> Settings:
    """Derive the rates of a run that starts from a model. `config` has its batch size already."""
    if (
        pretraining
        and pretraining.lr
        and pretraining.name == config.optim.name
        and _goes_on_pretraining(config)
    ):
        batch_tokens = settled(config.train.batch_size) * settled(config.data.seq_len)
        share = min(1.0, math.sqrt(batch_tokens / pretraining.batch_tokens))  # a smaller batch is noisier
        return {
            "optim.lr": float(f"{pretraining.lr * share:.2g}"),
            "optim.adamw_lr_ratio": pretraining.adamw_lr_ratio,
            "optim.embedding_lr_ratio": pretraining.embedding_lr_ratio,
        }
    if for_a_task:  # this passes near the usual rates of MiniLM, BERT base and BERT large
        lr = min(5e-4, max(1e-5, 1e-4 * (384 / architecture.hidden) ** 1.5))
    else:  # and this near those of GPT-2 and of models with billions of parameters
        lr = min(1e-3, max(1e-5, 5e-5 * (768 / architecture.hidden) ** 1.5))
    if pretraining and pretraining.name == "muon" and pretraining.embedding_lr_ratio > 1:
        lr = 3e-3 * min(1, _TUNED_WIDTH / architecture.hidden) ** 1.5  # model.init=scaled has larger weights
    if config.model.lora.rank:
        lr = max(lr, min(1e-3, max(2e-4, 10 * lr)))
    elif config.model.freeze == "all":
        lr = 3e-3
    return {
        "optim.lr": 1e-3 if config.optim.name == "muon" else float(f"{lr:.2g}"),
        "optim.adamw_lr_ratio": 0.05,
        "optim.embedding_lr_ratio": 1.0,
    }


def _goes_on_pretraining(config: Config) -> bool:
    return config.objective.name in variants_of(OWN_OBJECTIVE) and not config.model.lora.rank


def init_of(config: Config) -> str | None:
    """Return `model.init`, or its default."""
    usual = family_of(config.model).init
    # LAMB moves a tensor in proportion to its norm, so one that starts at zero would hardly move.
    return config.model.init or ("classic" if usual == "scaled" and config.optim.name == "lamb" else usual)


def new_model_rates(config: Config, architecture: Architecture, steps: float | None) -> Settings:
    """Derive the rates of a run from scratch. `steps` is its length, if it pre-trains on text."""
    narrowness = _TUNED_WIDTH / max(_TUNED_WIDTH, architecture.hidden)
    muon, adamw_ratio, embedding_ratio = _RATES[settled(init_of(config))]
    if (
        steps
        and config.optim.name == "muon"
        and init_of(config) == "scaled"
        and config.optim.adamw_lr_ratio is None
    ):
        # Each row of a small head is trained often, and wants small steps, if there are enough of them
        # to carry it from zero. The tables keep their rate.
        share = min(1, math.sqrt(architecture.vocab_size / _TUNED_VOCABULARY) * max(1, _TUNED_STEPS / steps))
        adamw_ratio, embedding_ratio = adamw_ratio * share, round(embedding_ratio / share, 1)
    return {
        "optim.lr": muon if config.optim.name == "muon" else float(f"{3e-3 * narrowness:.2g}"),
        "optim.adamw_lr_ratio": round(adamw_ratio * math.sqrt(narrowness), 3),
        "optim.embedding_lr_ratio": embedding_ratio,
    }
