"""ELECTRA: replaced token detection.

A small generator restores masked tokens. Its samples take their places, and a discriminator says of every
token whether it is the original. No gradient passes through the samples. The loss is the generator's mean
cross-entropy plus 50 times the discriminator's, and the discriminator is the run's model.

Clark et al. (2020), "ELECTRA: Pre-training Text Encoders as Discriminators Rather Than Generators".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.config.fields import ModelName, NonNegative, OpenFraction, Positive
from etude.config.schema import Config, ObjectiveConfig
from etude.data.sampler import Splits
from etude.data.text.packing import Passage
from etude.errors import ConfigError
from etude.inference.model import Model
from etude.model.config import TransformerConfig
from etude.model.networks import Discriminator, MaskedLM, NativeNetwork, Network
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.illustration import Illustration, labelled_pieces, token_pieces
from etude.objectives.pretrain.masked import encoder_rows
from etude.objectives.setup import Setup
from etude.objectives.unigram import Unigram
from etude.tasks.replaced_tokens import (
    MaskedRows,
    TokenReplacement,
    detect,
    replacement_metrics,
    tally_samples,
)
from etude.utils.files import RECORD_FILE, display_path, is_run_folder, read_json
from etude.utils.logging import logger
from etude.utils.metrics import Metric
from etude.utils.rng import Stream

GENERATOR = "generator"  # its name among the networks, and so its folder in a run
# A run that starts from another ELECTRA run takes that run's options in place of these.
_DEFAULT_OPTIONS: dict[str, Any] = {
    "mask_probability": 0.15,
    "generator_width": 0.25,
    "generator_depth": 1.0,
    "shared_embeddings": True,
    "uniform_generator": False,
}
_EMBEDDING_SIZES = ("vocab_size", "embedding_size", "max_positions", "token_types")
_PUBLISHED = {  # by key, for the small, the base and the large model
    "model.embedding_size": (128, 768, 1024),
    "objective.generator_width": (1 / 4, 1 / 3, 1 / 4),
    "objective.mask_probability": (0.15, 0.15, 0.25),
    "data.seq_len": (128, 512, 512),
    "train.batch_size": (128, 256, 2048),
}
_PUBLISHED_LRS = {"small": 5e-4, "base": 2e-4, "large": 2e-4}  # for AdamW
# A discriminator that starts from nothing stays near chance for longer than a short run lasts.
_QUICK_PHASES = [
    {"share": 0.6, "objective.discriminator_weight": 0},
    {"share": 0.4, "objective.start_from_generator": True},
]


@dataclass(frozen=True)
class ElectraBatch(MaskedRows, Batch):
    """Masked rows, with the counts of their loss terms."""


class Electra(Objective[Passage, ElectraBatch]):
    """Trains a discriminator to spot the tokens that a generator replaced, and the generator beside it."""

    class Options(ObjectiveConfig):
        mask_probability: OpenFraction | None = None
        """The share of each sequence that the generator fills. Default: 0.15, or 0.25 for large."""
        generator: ModelName | None = None
        """Start the generator from this ELECTRA model. Default: that of model.pretrained's run."""
        generator_width: Positive | None = None
        """The generator's hidden size as a multiple of the discriminator's. Default: by model.size."""
        generator_depth: Positive = 1.0
        """The generator's depth as a multiple of the discriminator's."""
        shared_embeddings: bool | None = None
        """Both networks use the same embeddings. Default: as in model.pretrained's run, or true."""
        uniform_generator: bool | None = None
        """Replace tokens at random, with no generator. Default: as in model.pretrained's run, or false."""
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

        def unused(self) -> dict[str, str]:
            if not self.uniform_generator:
                return {}
            # A stored config spells out the usual values, so only others are a choice.
            defaults = _DEFAULT_OPTIONS | {"generator": None, "temperature": 1.0}
            names = "generator", "generator_width", "generator_depth", "shared_embeddings", "temperature"
            chosen = [name for name in names if getattr(self, name) not in (None, defaults[name])]
            return dict.fromkeys(chosen, "for a generator network, and this run replaces tokens at random")

    options: Options
    model: Discriminator
    token_budget_factor = 2.5
    declared_metrics = (Metric("discriminator_loss_by_sequence", "lower"),)
    baseline_name = f"{Unigram.description}, and replacements by chance"

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        """Return the defaults: an earlier run's, the paper's for a `model.size`, or those for a quick run."""
        size, options = (config.model.size or "").lower(), config.objective.model_dump()
        settings = {f"objective.{name}": value for name, value in _DEFAULT_OPTIONS.items()}
        if config.model.pretrained:
            settings |= _earlier_run_defaults(Path(config.model.pretrained), options)
        for name in ("generator_width", "generator_depth") if options["generator"] else ():
            if options[name] not in (None, _DEFAULT_OPTIONS[name], settings[f"objective.{name}"]):
                raise ConfigError(
                    f"objective.{name} is for a new generator, but objective.generator has its own."
                )
        if config.model.pretrained:
            return settings
        if options["generator"]:
            settings["tokenizer.pretrained"] = options["generator"]
        if size in _PUBLISHED_LRS:
            column = list(_PUBLISHED_LRS).index(size)
            settings |= {"model.dropout": 0.1, **{key: values[column] for key, values in _PUBLISHED.items()}}
            return settings | ({"optim.lr": _PUBLISHED_LRS[size]} if config.optim.name == "adamw" else {})
        chosen = options["generator"] or options["uniform_generator"] or options["generator_width"]
        if size or chosen or options["generator_depth"] != 1:
            return settings
        return settings | {"objective.generator_width": 1.0, "phases": _QUICK_PHASES}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.tokenizer.required_id("mask")
        self.model, self.generator = _build_networks(setup)
        if self.generator is None and not self.options.discriminator_weight:
            raise ConfigError(
                "objective.uniform_generator with no discriminator_weight leaves nothing to train."
            )
        if self.options.start_from_generator and _weight_shapes(self.generator) != _weight_shapes(self.model):
            raise ConfigError(
                "objective.start_from_generator needs a generator of the discriminator's shape."
            )
        self.replacement = TokenReplacement.from_options(self.generator, self.tokenizer, dict(self.options))
        self.term_weights = self.replacement.term_weights

    def networks(self) -> dict[str, Network]:
        return {"model": self.model} | ({} if self.generator is None else {GENERATOR: self.generator})

    def as_model(self) -> Model:
        return replace(super().as_model(), replacement=self.replacement)

    def splits(self) -> Splits[Passage]:
        return self.setup.passages(reserved=2)

    def before_phase(self) -> None:
        """Copy the generator's blocks into the discriminator, if `objective.start_from_generator` asks."""
        if self.options.start_from_generator and self.generator is not None:
            self.model.transformer.load_state_dict(self.generator.transformer.state_dict())

    def collate(self, examples: Sequence[Passage], streams: Sequence[Stream]) -> ElectraBatch:
        rows, layout = encoder_rows(examples, self.setup)
        masked = self.replacement.mask(rows, layout, streams, self.setup.seq_len)
        counts = {"generator_loss": len(masked.chosen), "discriminator_loss": len(masked.originals)}
        return ElectraBatch(counts, len(masked.originals), **vars(masked))

    def forward(self, batch: ElectraBatch, carried: Tensors) -> Output:
        targets = batch.originals[batch.chosen]
        generator_loss, samples, best = self.run_generator(batch, targets)
        terms, tallies = {"generator_loss": generator_loss}, tally_samples(best, samples, targets)
        if self.options.discriminator_weight:
            detection = detect(self.model, batch, samples)
            terms["discriminator_loss"] = detection.losses.sum()
            tallies |= detection.tallies
        return Output(terms, tallies)

    def run_generator(self, batch: ElectraBatch, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the generator's summed loss, its samples and its likeliest tokens."""
        loss, samples, best = self.replacement.sample(batch, targets)
        return loss.total, samples, best

    def baseline_output(self, batch: ElectraBatch) -> Output | None:
        """Guess tokens by frequency. There is no discriminator loss, which depends on the generator."""
        targets = batch.originals[batch.chosen]
        if self.generator is None:
            total, samples, best = self.run_generator(batch, targets)
            sampled_right = (samples == targets).sum()
        else:
            total, each, likeliest, *_ = self.setup.unigram.loss(targets)
            assert likeliest is not None
            best = likeliest
            sampled_right = each.new_zeros(()) if self.options.disallow_correct else (-each).exp().sum()
        right = [(best == targets).sum(), sampled_right, torch.ones_like(targets).sum()]
        return Output({"generator_loss": total}, {"right": torch.stack([count.float() for count in right])})

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        metrics = replacement_metrics(tallies)
        if self.options.discriminator_weight and "scores" not in tallies:  # the baseline's tallies
            metrics["discriminator_auc"] = 0.5  # of any score that ignores the tokens
        return metrics

    def illustrate(self, example: Passage, stream: Stream) -> Illustration:
        """Show only what the generator reads, since its samples would need its weights."""
        batch = self.collate([example], [stream])
        targets = batch.originals[batch.chosen]
        if self.generator is None:
            corrupted = batch.originals.index_copy(0, batch.chosen, self.run_generator(batch, targets)[1])
            labels = ["replaced" if changed else "original" for changed in corrupted != batch.originals]
            pieces = labelled_pieces(self.tokenizer, corrupted, dict(enumerate(labels)))
            return Illustration(pieces, "The discriminator says of each token whether it was replaced.")
        caption = "The generator restores the marked tokens"
        if self.options.discriminator_weight:
            caption += (
                "; then its samples take their places, and the discriminator says "
                f"of each of the {batch.tokens:,} tokens whether it was replaced"
            )
        pieces = token_pieces(self.tokenizer, batch.masked, batch.chosen, targets, causal=False)
        return Illustration(pieces, f"{caption}.")


def _earlier_run_defaults(start: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the generator and options of the ELECTRA run whose folder, model or checkpoint `start` is."""
    folder = start.resolve()
    if folder.name == "model" and is_run_folder(folder.parent):
        folder = folder.parent
    if not (folder / RECORD_FILE).is_file():
        return {}
    record = read_json(folder / RECORD_FILE)
    earlier = {key.removeprefix("objective."): value for key, value in record["settings"].items()}
    if "uniform_generator" not in earlier:  # another objective's
        return {}
    settings = {f"objective.{name}": earlier[name] for name in _DEFAULT_OPTIONS}
    # An exported model may be of an earlier step than the checkpoints, whose generators are not its own.
    is_saved = GENERATOR in record["exports"] and (folder / GENERATOR).is_dir() == (folder / "model").is_dir()
    same_width = options["generator_width"] in (None, earlier["generator_width"])
    same_depth = options["generator_depth"] in (1, earlier["generator_depth"])
    if is_saved and same_width and same_depth and not options["uniform_generator"]:
        settings["objective.generator"] = str(folder / GENERATOR)
    return settings


def _build_networks(setup: Setup) -> tuple[Discriminator, MaskedLM | None]:
    """Build the discriminator, and the generator unless it is uniform.

    Shared embeddings are the discriminator's, unless only the generator has been trained.
    """
    options = setup.options
    if options.uniform_generator:
        return setup.main_network(Discriminator), None
    generator = setup.saved_network(options.generator, MaskedLM) if options.generator else None
    if generator and options.shared_embeddings and not setup.pretrained:
        sizes = {size: getattr(generator.architecture, size) for size in _EMBEDDING_SIZES}
        discriminator = setup.new_network(Discriminator, "model", replace(setup.architecture, **sizes))
        _share_embeddings(generator, discriminator)
        return discriminator, generator
    discriminator = setup.main_network(Discriminator)
    if generator is None:
        if setup.pretrained and setup.pretrained.saved_kind == Discriminator.kind:
            logger.warning(
                "the discriminator is trained, but the generator starts from random weights: "
                "model.pretrained comes with none, or with none of the shape asked for. Random replacements "
                "are easy to spot, so the discriminator's scores will leap without its having learned "
                "anything, and fall as the generator learns. Name the generator that it was trained with in "
                "objective.generator."
            )
        architecture = scaled_generator(discriminator.architecture, options.model_dump())
        generator = setup.new_network(MaskedLM, GENERATOR, architecture)
    else:
        logger.info(f"The generator starts from {display_path(Path(options.generator))}")
    if options.shared_embeddings:
        _share_embeddings(discriminator, generator)
        generator.head.weight = discriminator.transformer.embeddings.tokens.weight
    return discriminator, generator


def scaled_generator(full: TransformerConfig, options: Mapping[str, Any]) -> TransformerConfig:
    """Return the shape of a new generator for a discriminator of the `full` shape."""
    scale = options["generator_width"] or 1
    hidden = max(1, round(full.hidden * scale))
    heads = max(count for count in range(1, max(1, round(full.heads * scale)) + 1) if hidden % count == 0)
    return replace(
        full,
        layers=max(1, round(full.layers * options["generator_depth"])),
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        ffn=max(1, round(full.ffn * scale)),
        embedding_size=full.embedding_dim if options["shared_embeddings"] else hidden,
    )


def _share_embeddings(owner: NativeNetwork, other: NativeNetwork) -> None:
    sizes = attrgetter(*_EMBEDDING_SIZES)
    if sizes(owner.architecture) != sizes(other.architecture):
        raise ConfigError(
            "The two networks' embeddings differ in shape. Set objective.shared_embeddings=false."
        )
    for name in ("tokens", "positions", "types", "norm"):
        setattr(other.transformer.embeddings, name, getattr(owner.transformer.embeddings, name))


def _weight_shapes(network: NativeNetwork | None) -> Any:
    return network and {name: value.shape for name, value in network.transformer.named_parameters()}
