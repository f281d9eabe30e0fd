"""ELECTRA: a generator fills masks, and a discriminator finds the tokens that it changed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from etude.config.fields import ModelName, NonNegative, Positive
from etude.config.schema import Config, ObjectiveConfig
from etude.data.order import Splits
from etude.data.packing import Passage
from etude.data.pairs import single_row
from etude.errors import ConfigError
from etude.evaluation.binary import binary_figures, score_histogram
from etude.model.architecture import Architecture
from etude.model.layout import Layout
from etude.model.networks import Discriminator, MaskedLM, Network, OwnNetwork
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.rows import rows_layout
from etude.objectives.setup import Setup
from etude.ops.sampling import sample_tokens
from etude.randomness import Stream

_MASKED_SHARE = 0.85  # of the chosen tokens; the rest stay as they are
_TABLE_SIZES = ("vocab_size", "embedding_size", "max_positions", "token_types")
_PUBLISHED_KEYS = (
    "model.embedding_size",
    "objective.generator_width",
    "objective.mask_probability",
    "data.seq_len",
    "train.batch_size",
)
_PUBLISHED = {
    "small": (128, 1 / 4, 0.15, 128, 128),
    "base": (768, 1 / 3, 0.15, 512, 256),
    "large": (1024, 1 / 4, 0.25, 512, 2048),
}
_PUBLISHED_RATES = {"small": 5e-4, "base": 2e-4, "large": 2e-4}  # for AdamW
# A discriminator that starts from nothing stays near chance for longer than a short run lasts.
_QUICK_PHASES = [
    {"share": 0.6, "objective.discriminator_weight": 0},
    {"share": 0.4, "objective.start_from_generator": True},
]


@dataclass(frozen=True)
class ElectraBatch(Batch):
    layout: Layout
    originals: Tensor  # [tokens]
    masked: Tensor  # [tokens]
    row_weights: Tensor  # [tokens]: one over the length of each token's row
    chosen: Tensor  # [chosen], into the tokens
    draws: Tensor  # [chosen], uniform


class Electra(Objective[Passage, ElectraBatch]):
    class Options(ObjectiveConfig):
        mask_probability: Annotated[float, Field(gt=0, lt=1)] | None = None
        """The share of each sequence that the generator fills. Default: 0.15, or 0.25 for large."""
        generator: ModelName | None = None
        """Start the generator from this ELECTRA model. model.pretrained starts the discriminator."""
        generator_width: Positive | None = None
        """The generator's width as a multiple of the discriminator's. Default: by model.size."""
        generator_depth: Positive = 1.0
        """The generator's depth as a multiple of the discriminator's."""
        shared_embeddings: bool = True
        """Both networks use the same token, position and type tables, and their norm."""
        uniform_generator: bool = False
        """Replace tokens at random, with no generator network."""
        temperature: Positive = 1.0
        """Divides the generator's logits before sampling."""
        disallow_correct: bool = False
        """Never sample the original token."""
        generator_weight: NonNegative = 1.0
        """The weight of the generator's loss."""
        discriminator_weight: NonNegative = 50.0
        """The weight of the discriminator's loss. At 0 it is not run."""
        start_from_generator: bool = False
        """At the start of the run or phase, copy the generator's blocks into the discriminator."""

    data_appetite = 2.5

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        size, options = (config.model.size or "").lower(), config.objective.model_dump()
        settings: dict[str, Any] = {"objective.mask_probability": 0.15, "objective.generator_width": 0.25}
        if options["generator"] and not config.model.pretrained:
            settings["tokenizer.pretrained"] = options["generator"]
        if size in _PUBLISHED:
            settings |= {"model.dropout": 0.1, **dict(zip(_PUBLISHED_KEYS, _PUBLISHED[size], strict=True))}
            return settings | ({"optim.lr": _PUBLISHED_RATES[size]} if config.optim.name == "adamw" else {})
        chosen = options["generator"] or options["uniform_generator"] or options["generator_width"]
        if size or chosen or config.model.pretrained or options["generator_depth"] != 1:
            return settings
        return settings | {"objective.generator_width": 1.0, "phases": _QUICK_PHASES}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.options: Electra.Options = setup.options
        self.tokenizer = setup.corpus.tokenizer
        self.mask_id = self.tokenizer.required_id("mask")
        self.model, self.generator = self._make_networks()
        self.term_weights = {
            "generator_loss": self.options.generator_weight,
            "discriminator_loss": self.options.discriminator_weight,
        }
        if self.generator is None and not self.options.discriminator_weight:
            raise ConfigError(
                "objective.uniform_generator with no discriminator_weight leaves nothing to train."
            )
        if self.options.start_from_generator and _shapes(self.generator) != _shapes(self.model):
            raise ConfigError(
                "objective.start_from_generator needs a generator of the discriminator's shape."
            )

    def _make_networks(self) -> tuple[Discriminator, MaskedLM | None]:
        """Shared tables are the discriminator's, unless only the generator has been trained."""
        setup, options = self.setup, self.options
        if options.uniform_generator:
            return setup.main_network(Discriminator), None
        generator = setup.saved_network(options.generator, MaskedLM) if options.generator else None
        if generator and options.shared_embeddings and not setup.pretrained:
            tables = {size: getattr(generator.architecture, size) for size in _TABLE_SIZES}
            discriminator = setup.new_network(Discriminator, "model", replace(setup.architecture, **tables))
            _share_tables(generator, discriminator)
            return discriminator, generator
        discriminator = setup.main_network(Discriminator)
        generator = generator or setup.new_network(
            MaskedLM, "generator", self._scaled(discriminator.architecture)
        )
        if options.shared_embeddings:
            _share_tables(discriminator, generator)
            generator.head.weight = discriminator.transformer.embeddings.tokens.weight
        return discriminator, generator

    def _scaled(self, full: Architecture) -> Architecture:
        scale = self.options.generator_width or 1
        hidden = max(1, round(full.hidden * scale))
        heads = max(count for count in range(1, max(1, round(full.heads * scale)) + 1) if hidden % count == 0)
        return replace(
            full,
            layers=max(1, round(full.layers * self.options.generator_depth)),
            hidden=hidden,
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
            ffn=max(1, round(full.ffn * scale)),
            embedding_size=full.table_width if self.options.shared_embeddings else hidden,
        )

    def networks(self) -> dict[str, Network]:
        return {"model": self.model} | ({} if self.generator is None else {"generator": self.generator})

    def splits(self) -> Splits[Passage]:
        return self.setup.passages(reserved=2)

    def before_phase(self) -> None:
        if self.options.start_from_generator and self.generator is not None:
            self.model.transformer.load_state_dict(self.generator.transformer.state_dict())

    def collate(self, examples: Sequence[Passage], streams: Sequence[Stream]) -> ElectraBatch:
        isolated = bool(self.setup.config.data.isolate_documents)
        rows = [single_row(passage, self.tokenizer, isolated).tokens for passage in examples]
        lengths = np.array([len(row) for row in rows])
        probability = self.options.mask_probability or 0
        most = math.floor((probability + 0.005) * self.setup.seq_len)
        picks, uniforms = [], []
        for row, start, stream in zip(rows, np.cumsum(lengths) - lengths, streams, strict=True):
            random, eligible = stream.generator(), np.flatnonzero(self.tokenizer.token_bytes[row])
            picks.append(
                start + random.permutation(eligible)[: max(1, min(most, round(probability * len(row))))]
            )
            uniforms.append(random.random((len(picks[-1]), 2), dtype=np.float32))
        originals, chosen, draws = np.concatenate(rows), np.concatenate(picks), np.concatenate(uniforms)
        masked = originals.copy()
        masked[chosen[draws[:, 0] < _MASKED_SHARE]] = self.mask_id
        return ElectraBatch(
            counts={"generator_loss": len(chosen), "discriminator_loss": len(originals)},
            tokens=len(originals),
            layout=rows_layout(rows, self.tokenizer, isolated),
            originals=torch.from_numpy(originals),
            masked=torch.from_numpy(masked),
            row_weights=torch.from_numpy(np.repeat(1 / lengths, lengths)).float(),
            chosen=torch.from_numpy(chosen),
            draws=torch.from_numpy(draws[:, 1].copy()),
        )

    def forward(self, batch: ElectraBatch, carried: Tensors) -> Output:
        targets = batch.originals[batch.chosen]
        generator_loss, samples, best = self.fill(batch, targets)
        terms = {"generator_loss": generator_loss}
        tallies = {"right": torch.stack([(ids == targets).sum() for ids in (best, samples, targets)])}
        if self.options.discriminator_weight:
            corrupted = batch.originals.index_copy(0, batch.chosen, samples)
            replaced = corrupted != batch.originals  # a sample that is right counts as original
            logits = self.model(corrupted, batch.layout).float()
            losses = F.binary_cross_entropy_with_logits(logits, replaced.float(), reduction="none")
            terms["discriminator_loss"] = losses.sum()
            tallies["scores"] = score_histogram(logits, replaced)
            tallies["by_row"] = torch.stack([(losses * batch.row_weights).sum(), batch.row_weights.sum()])
        return Output(terms, tallies)

    def fill(self, batch: ElectraBatch, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The generator's summed loss, its samples and its likeliest tokens."""
        options, choices = (
            self.options,
            self.tokenizer.vocab_size,
        )  # a padded table's extra ids are never drawn
        if self.generator is None:
            samples = (batch.draws * (choices - options.disallow_correct)).long()
            samples += (samples >= targets) & options.disallow_correct
            return batch.draws.new_tensor(len(targets) * math.log(choices)), samples, samples
        hidden = self.generator.head_input(
            self.generator.transformer(batch.masked, batch.layout, wanted=batch.chosen)
        )
        excluded = targets if options.disallow_correct else None
        samples, best = sample_tokens(
            hidden, self.generator.head, batch.draws, choices, options.temperature, excluded
        )
        return self.generator.head.loss(hidden, targets).total, samples, best

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        best, sampled, chosen = tallies["right"].tolist()
        figures = {"generator_accuracy": best / max(1, chosen), "sampled_accuracy": sampled / max(1, chosen)}
        if "scores" in tallies:
            figures |= {
                f"discriminator_{name}": value for name, value in binary_figures(tallies["scores"]).items()
            }
            figures["discriminator_loss_by_sequence"] = float(tallies["by_row"][0] / tallies["by_row"][1])
        return figures


def _share_tables(owner: OwnNetwork, other: OwnNetwork) -> None:
    if any(getattr(owner.architecture, size) != getattr(other.architecture, size) for size in _TABLE_SIZES):
        raise ConfigError("The two networks' tables differ in shape. Set objective.shared_embeddings=false.")
    for table in ("tokens", "positions", "types", "norm"):
        setattr(other.transformer.embeddings, table, getattr(owner.transformer.embeddings, table))


def _shapes(network: OwnNetwork | None) -> Any:
    return network and {name: value.shape for name, value in network.transformer.named_parameters()}
