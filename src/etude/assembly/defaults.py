"""The rules for defaults that follow from the sizes of the data and the model. `resolve.py` applies them.

They give the vocabulary's size, the run's length and batch, and the optimizer's settings. The manual's page
on defaults has their sources, and `architecture.py` the shape of a new model.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from etude.assembly.architecture import derive_architecture
from etude.config.schema import OWN_OBJECTIVE, Config
from etude.config.settings import Pretraining, Settings, flatten, phase_configs
from etude.data.text.corpus import TextDataset
from etude.data.text.packing import passage_splits
from etude.hf.families.registry import find_buildable_family, has_chosen_size
from etude.model.config import TransformerConfig
from etude.objectives.finetune.base import TaskObjective
from etude.objectives.pretrain.causal import Causal
from etude.objectives.registry import find_objective, list_variants
from etude.utils.rng import Stream
from etude.utils.summary import HARMLESS_EPOCHS

_QUICK_RUN_TOKENS = 2_000_000  # a few minutes on a CPU
_QUICK_RUN_FLOPS = 2e13
_TOKENS_PER_PARAMETER = 20  # Hoffmann et al. (2022)
_MIN_STEPS, _MIN_ROWS = 20, 4
# The largest vocabulary from each hidden size on. A store keeps the ids of 64,000 tokens in 16 bits.
_VOCAB_SIZES = {8192: 131072, 4096: 64000, 2048: 49152, 768: 32768, 384: 16384, 256: 8192, 0: 4096}
# The run on which the learning rates below were tuned.
_TUNED_HIDDEN_SIZE, _TUNED_VOCAB_SIZE, _TUNED_STEPS = 128, 4096, 500
# By `model.init`: Muon's largest learning rate, AdamW's ratio to it, and the embeddings' ratio to that.
_LR_BY_INIT = {"scaled": (0.03, 0.4, 12.0), "classic": (0.02, 0.4, 1.0), "neighbours": (0.01, 0.2, 0.1)}
_MAX_ADAMW_LR, _MAX_WEIGHT_DECAY = 3e-3, 0.1
_LONGEST_DECAY, _SHORTEST_DECAY, _DECAY_STEPS = 0.6, 0.1, 5000
_Z_LOSS_WEIGHT, _Z_LOSS_FROM_HIDDEN_SIZE = 1e-5, 1024


class TextRun(NamedTuple):
    """The size of a run on text."""

    tokens: float
    batch_tokens: float
    epochs: float

    @property
    def steps(self) -> float:
        """About how many steps it takes."""
        return self.tokens / self.batch_tokens


def default_vocab_size(config: Config, text_bytes: int, alphabet: int = 0) -> int:
    """Return the vocabulary size for a new tokenizer, which grows with the square root of the text.

    A narrow model would spend most of its time on a large vocabulary. A large alphabet comes on top.
    """
    size = max(512, 2 ** round(math.log2(text_bytes) / 2))
    for hidden, largest in _VOCAB_SIZES.items():
        size = min(size, largest)
        if derive_architecture(config.model, size, config.data.seq_len).hidden >= hidden:
            break
    return size + 512 * round(alphabet / 512)


def text_length_defaults(
    config: Config, architecture: TransformerConfig, corpus: TextDataset
) -> tuple[Settings, TextRun]:
    """Return the sequence length, batch size and length of a run on text, and the size that they make."""
    train, sizes = config.train, list(corpus.train_sizes().values())
    data_tokens = sum(size for size, weight in zip(sizes, corpus.weights or sizes, strict=True) if weight)
    if config.model.pretrained:
        quick = _QUICK_RUN_FLOPS / (6 * architecture.parameter_count())
        # All of the text is read once, whatever that costs, and up to three times where that is quick.
        budget = data_tokens * min(3, max(1, quick // data_tokens))
    else:
        budget = _pretraining_tokens(config, architecture, data_tokens)
    phases = _phases_with_own_lengths(config)
    lengths = [each.train for each in phases or [config]]
    given = sum(each.tokens or corpus.train_tokens * (each.epochs or 0) for each in lengths)
    tokens = given or budget
    batch_tokens = max(1024, 2 ** round(math.log2(_best_batch_tokens(tokens))))
    longest = 256 if config.model.pretrained else batch_tokens // _MIN_ROWS
    seq_len = config.data.seq_len or config.model.max_positions or min(longest, architecture.context)

    example_tokens = passage_splits(corpus, seq_len, config.data.packing, Stream(0)).tokens_per_example
    row_tokens = seq_len if config.data.packing else example_tokens
    batch_size = train.batch_size or max(1, round(batch_tokens / row_tokens))
    settings: Settings = {"data.seq_len": seq_len, "train.batch_size": batch_size}
    step_tokens = batch_size * example_tokens
    if not (train.tokens or train.epochs):
        if not train.steps and tokens == corpus.train_tokens and tokens > _MIN_STEPS / 2 * step_tokens:
            settings["train.epochs"] = 1  # a round number of steps could leave some of it unread
        elif not train.steps and train.ramp.is_on:  # whose first steps have fewer tokens
            settings["train.tokens"] = round(tokens)
        else:
            settings["train.steps"] = train.steps or max(_MIN_STEPS, 10 * round(tokens / step_tokens / 10))
            tokens = settings["train.steps"] * step_tokens
    if phases:
        steps = [(each.train.steps or 0, each.train.batch_size, each.data.seq_len) for each in phases]
        tokens = given + sum(
            count * (rows or batch_size) * (width or seq_len) for count, rows, width in steps
        )
    return settings, TextRun(tokens, step_tokens, tokens / data_tokens)


def _phases_with_own_lengths(config: Config) -> list[Config]:
    """Return the phases if their lengths make up the run's, and else none."""
    return (
        phase_configs(config) if config.phases and not any("share" in each for each in config.phases) else []
    )


def _pretraining_tokens(config: Config, architecture: TransformerConfig, data_tokens: int) -> float:
    if has_chosen_size(config.model):
        tokens: float = _TOKENS_PER_PARAMETER * architecture.parameter_count()
    else:
        tokens = min(900 * math.sqrt(data_tokens), _QUICK_RUN_TOKENS)
    factor = find_objective(config.objective.name).token_budget_factor
    return min(tokens, HARMLESS_EPOCHS * data_tokens) * factor


def _best_batch_tokens(tokens: float) -> float:
    """Return the best batch for a run of this many tokens, by the Step Law (Li et al., 2025)."""
    return 0.58 * tokens**0.571


def _best_adamw_lr(architecture: TransformerConfig, run: TextRun) -> float:
    """Return AdamW's best learning rate by the Step Law, for the compute-optimal number of tokens.

    That law would raise it with more tokens, far beyond what runs of trillions have used. Here it falls as
    DeepSeek LLM's law has it (Bi et al., 2024). A batch smaller than the default lowers it too.
    """
    weights = replace(architecture, vocab_size=0, max_positions=0).parameter_count()
    optimal = _TOKENS_PER_PARAMETER * architecture.parameter_count()
    longer = min(1.0, (run.tokens / optimal) ** -0.125)
    best_batch = _best_batch_tokens(min(run.tokens, optimal)) / math.sqrt(2)  # as low as rounding takes it
    return (
        1.79 * weights**-0.713 * optimal**0.307 * longer * min(1.0, math.sqrt(run.batch_tokens / best_batch))
    )


def new_model_defaults(config: Config, architecture: TransformerConfig, epochs: float) -> Settings:
    """Return the shape, dropout, initialization and z-loss of a model that is trained from scratch."""
    dropout = config.model.dropout
    if dropout is None:
        dropout = 0.1 if round(epochs) > HARMLESS_EPOCHS else 0.0
    has_dropout = find_buildable_family(config.model).has_option("residual_dropout")
    shape = ("layers", "hidden", "heads", "kv_heads", "ffn", "tie_embeddings")
    settings = {f"model.{name}": getattr(architecture, name) for name in shape} | {
        "model.dropout": dropout,
        "model.attention_dropout": dropout if has_dropout else 0.0,
        "model.init": _default_init(config),
    }
    if architecture.hidden >= _Z_LOSS_FROM_HIDDEN_SIZE and issubclass(
        find_objective(config.objective.name), Causal
    ):
        settings["optim.output_z_loss_weight"] = _Z_LOSS_WEIGHT
    return settings


def _default_init(config: Config) -> str:
    """Return `model.init`, or its default."""
    usual = find_buildable_family(config.model).init or "classic"
    # LAMB moves a tensor in proportion to its norm, so one that starts at zero would hardly move.
    return config.model.init or ("classic" if usual == "scaled" and config.optim.name == "lamb" else usual)


def pretraining_lr_defaults(config: Config, architecture: TransformerConfig, run: TextRun | None) -> Settings:
    """Return the learning rates of a run from scratch. There is a `run` if it trains on text."""
    size_ratio = _TUNED_HIDDEN_SIZE / max(_TUNED_HIDDEN_SIZE, architecture.hidden)
    init, optim = _default_init(config), config.optim
    muon_lr, adamw_ratio, embedding_ratio = _LR_BY_INIT[init]
    adamw_lr = _MAX_ADAMW_LR * size_ratio
    if run:
        best = _best_adamw_lr(architecture, run)
        # At this multiple of AdamW's learning rate, Muon's updates are as large (Liu et al., 2025).
        muon_lr = min(muon_lr, 0.2 * math.sqrt(architecture.hidden) * best)
        if optim.name == "adamw" and architecture.norm_place != "sum":  # BERT's order diverges at such rates
            shorter = min(1.0, run.tokens / _TOKENS_PER_PARAMETER / architecture.parameter_count())
            adamw_lr = min(_MAX_ADAMW_LR, best * shorter**0.307)  # unlike Muon's, it falls for a short run
    if run and optim.name == "muon" and init == "scaled" and optim.adamw_lr_ratio is None:
        # Each row of a small head is trained often, and wants small steps, if there are enough of them
        # to carry it from zero. Neither that nor the hidden size bears on the embeddings' learning rate.
        size = math.sqrt(architecture.vocab_size / _TUNED_VOCAB_SIZE)
        share = min(1, size * max(1, _TUNED_STEPS / run.steps))
        adamw_ratio *= share
        embedding_ratio = round(embedding_ratio / share / math.sqrt(size_ratio), 1)
    return {
        "optim.lr": float(f"{muon_lr if optim.name == 'muon' else adamw_lr:.2g}"),
        "optim.adamw_lr_ratio": round(adamw_ratio * math.sqrt(size_ratio), 3),
        "optim.embedding_lr_ratio": embedding_ratio,
    }


def fine_tuning_lr_defaults(
    config: Config, architecture: TransformerConfig, pretraining: Pretraining | None, is_task: bool
) -> Settings:
    """Return the learning rates of a run that starts from a model. `config` must have its batch size."""
    continues = _continues_pretraining(config)
    if continues and pretraining and pretraining.lr and pretraining.name == config.optim.name:
        assert config.train.batch_size and config.data.seq_len
        batch_tokens = config.train.batch_size * config.data.seq_len
        share = min(1.0, math.sqrt(batch_tokens / pretraining.batch_tokens))  # a smaller batch is noisier
        return {
            "optim.lr": float(f"{pretraining.lr * share:.2g}"),
            "optim.adamw_lr_ratio": pretraining.adamw_lr_ratio,
            "optim.embedding_lr_ratio": pretraining.embedding_lr_ratio,
        }
    if is_task:  # this passes near the usual learning rates of MiniLM, BERT base and BERT large
        lr = min(5e-4, max(1e-5, 1e-4 * (384 / architecture.hidden) ** 1.5))
    else:  # and this near those of GPT-2 and of models with billions of parameters
        lr = min(1e-3, max(1e-5, 5e-5 * (768 / architecture.hidden) ** 1.5))
    if pretraining and pretraining.name == "muon" and pretraining.embedding_lr_ratio > 1:
        # model.init=scaled has larger weights.
        lr = 3e-3 * min(1, _TUNED_HIDDEN_SIZE / architecture.hidden) ** 1.5
    kind, muon_lr = find_objective(config.objective.name), 1e-3
    if issubclass(kind, TaskObjective) and kind.lr_factors:
        whole, with_lora = kind.lr_factors
        lr, muon_lr = lr * (with_lora if config.model.lora.rank else whole), muon_lr * whole
    elif config.model.lora.rank:
        lr = max(lr, min(1e-3, max(2e-4, 10 * lr)))
    elif config.model.freeze == "all":
        lr = 3e-3
    return {
        "optim.lr": float(f"{muon_lr if config.optim.name == 'muon' else lr:.2g}"),
        "optim.adamw_lr_ratio": 0.05,
        "optim.embedding_lr_ratio": 1.0,
    }


def inherited_optimizer(config: Config, typed: Collection[str], pretraining: Pretraining | None) -> Settings:
    """Return the optimizer that pre-trained the model, if this run continues that pre-training in full.

    Weights that Muon has grown are too large for the steps with which published models are fine-tuned.
    Keys that the user has `typed` are left out.
    """
    if pretraining is None or not _continues_pretraining(config):
        return {}
    if "optim.name" in typed and config.optim.name != pretraining.name:
        return {}
    if "optim.lr" in typed and "optim.name" not in typed:  # then it is meant for the recipe's optimizer
        return {}
    optim = pretraining.model_dump(include={"name", "orthogonalisation", "betas"}) | {"schedule": "wsd"}
    return {key: value for key, value in flatten(optim, "optim.").items() if key not in typed}


def _continues_pretraining(config: Config) -> bool:
    return config.objective.name in list_variants(OWN_OBJECTIVE) and not config.model.lora.rank


def default_weight_decay(config: Config, architecture: TransformerConfig, run: TextRun | None) -> float:
    """Return the weight decay for pre-training on text, and else 0.

    Decay makes the weights an average over the last 1 / (lr * decay) steps. The best such timescale is 0.21
    of a run of 20 tokens a parameter, and falls as a power of that ratio (Bergsma et al., 2025). On text that
    is much repeated, Muon's is at most two epochs.
    """
    optim, timescale = config.optim, math.inf
    if not (run and optim.lr) or config.model.pretrained:
        return 0.0
    if has_chosen_size(config.model) and optim.name != "lamb":
        timescale = 0.21 * (run.tokens / architecture.parameter_count() / _TOKENS_PER_PARAMETER) ** -0.52
    if optim.name == "muon" and round(run.epochs) > HARMLESS_EPOCHS:
        timescale = min(timescale, 2 / run.epochs)
    return float(f"{min(_MAX_WEIGHT_DECAY, 1 / (timescale * run.steps * optim.lr)):.2g}")


def default_lr_decay(run: TextRun | None) -> float:
    """Return the share of a run that the wsd schedule decays over, which a longer branch has to repeat."""
    share = _DECAY_STEPS / run.steps if run else _LONGEST_DECAY
    return round(min(_LONGEST_DECAY, max(_SHORTEST_DECAY, share)), 2)
