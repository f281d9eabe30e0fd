"""ELECTRA's two networks: their sizes, where they start from, and the tables that they share."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.config.schema import Config
from etude.errors import ConfigError
from etude.files import shown
from etude.json_files import read_json
from etude.markers import RECORD_FILE, holds_run
from etude.model.architecture import Architecture
from etude.model.networks import Discriminator, MaskedLM, OwnNetwork
from etude.objectives.setup import Setup

GENERATOR = "generator"  # its name among the networks, and so its folder in a run
# A run that goes on from another has that one's in their place.
USUAL_OPTIONS: dict[str, Any] = {
    "mask_probability": 0.15,
    "generator_width": 0.25,
    "generator_depth": 1.0,
    "shared_embeddings": True,
    "uniform_generator": False,
}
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


def electra_defaults(config: Config) -> dict[str, Any]:
    size, options = (config.model.size or "").lower(), config.objective.model_dump()
    settings = {f"objective.{name}": value for name, value in USUAL_OPTIONS.items()}
    if config.model.pretrained:
        settings |= _from_earlier_run(Path(config.model.pretrained), options)
    for name in ("generator_width", "generator_depth") if options["generator"] else ():
        if options[name] not in (None, USUAL_OPTIONS[name], settings[f"objective.{name}"]):
            raise ConfigError(
                f"objective.{name} is for a new generator, but objective.generator has its own."
            )
    if config.model.pretrained:
        return settings
    if options["generator"]:
        settings["tokenizer.pretrained"] = options["generator"]
    if size in _PUBLISHED:
        settings |= {"model.dropout": 0.1, **dict(zip(_PUBLISHED_KEYS, _PUBLISHED[size], strict=True))}
        return settings | ({"optim.lr": _PUBLISHED_RATES[size]} if config.optim.name == "adamw" else {})
    chosen = options["generator"] or options["uniform_generator"] or options["generator_width"]
    if size or chosen or options["generator_depth"] != 1:
        return settings
    return settings | {"objective.generator_width": 1.0, "phases": _QUICK_PHASES}


def _from_earlier_run(start: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    """The generator and options of the ELECTRA run whose folder, model or checkpoint `start` is."""
    owner = start.resolve()
    if owner.name == "model" and holds_run(owner.parent):
        owner = owner.parent
    if not (owner / RECORD_FILE).is_file():
        return {}
    record = read_json(owner / RECORD_FILE)
    earlier = {key.removeprefix("objective."): value for key, value in record["settings"].items()}
    if "uniform_generator" not in earlier:  # another objective's
        return {}
    settings = {f"objective.{name}": earlier[name] for name in USUAL_OPTIONS}
    # An exported model may be of an earlier step than the checkpoints, whose generators are not its own.
    is_saved = GENERATOR in record["exports"] and (owner / GENERATOR).is_dir() == (owner / "model").is_dir()
    same_width = options["generator_width"] in (None, earlier["generator_width"])
    same_depth = options["generator_depth"] in (1, earlier["generator_depth"])
    if is_saved and same_width and same_depth and not options["uniform_generator"]:
        settings["objective.generator"] = str(owner / GENERATOR)
    return settings


def electra_networks(setup: Setup) -> tuple[Discriminator, MaskedLM | None]:
    """The discriminator, and the generator unless it is uniform."""
    discriminator, generator = _made(setup)
    if generator is None and not setup.options.discriminator_weight:
        raise ConfigError("objective.uniform_generator with no discriminator_weight leaves nothing to train.")
    if setup.options.start_from_generator and _shapes(generator) != _shapes(discriminator):
        raise ConfigError("objective.start_from_generator needs a generator of the discriminator's shape.")
    return discriminator, generator


def _made(setup: Setup) -> tuple[Discriminator, MaskedLM | None]:
    """Shared tables are the discriminator's, unless only the generator has been trained."""
    options = setup.options
    if options.uniform_generator:
        return setup.main_network(Discriminator), None
    generator = setup.saved_network(options.generator, MaskedLM) if options.generator else None
    if generator and options.shared_embeddings and not setup.pretrained:
        tables = {size: getattr(generator.architecture, size) for size in _TABLE_SIZES}
        discriminator = setup.new_network(Discriminator, "model", replace(setup.architecture, **tables))
        _share_tables(generator, discriminator)
        return discriminator, generator
    discriminator = setup.main_network(Discriminator)
    if generator is None:
        _warn_of_new_generator(setup)
        architecture = scaled_generator(discriminator.architecture, options.model_dump())
        generator = setup.new_network(MaskedLM, GENERATOR, architecture)
    else:
        setup.observer.note(f"The generator starts from {shown(Path(options.generator))}")
    if options.shared_embeddings:
        _share_tables(discriminator, generator)
        generator.head.weight = discriminator.transformer.embeddings.tokens.weight
    return discriminator, generator


def _warn_of_new_generator(setup: Setup) -> None:
    if setup.pretrained and setup.pretrained.own_kind == Discriminator.kind:
        setup.observer.warn(
            "the discriminator is trained, but the generator starts from random weights: model.pretrained "
            "comes with none, or with none of the shape asked for. Random replacements are easy to spot, so "
            "the discriminator's scores will leap without its having learned anything, and fall as the "
            "generator learns. Name the generator that it was trained with in objective.generator."
        )


def scaled_generator(full: Architecture, options: Mapping[str, Any]) -> Architecture:
    """The shape of a new generator for a discriminator of the `full` shape."""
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
        embedding_size=full.table_width if options["shared_embeddings"] else hidden,
    )


def _share_tables(owner: OwnNetwork, other: OwnNetwork) -> None:
    if any(getattr(owner.architecture, size) != getattr(other.architecture, size) for size in _TABLE_SIZES):
        raise ConfigError("The two networks' tables differ in shape. Set objective.shared_embeddings=false.")
    for table in ("tokens", "positions", "types", "norm"):
        setattr(other.transformer.embeddings, table, getattr(owner.transformer.embeddings, table))


def _shapes(network: OwnNetwork | None) -> Any:
    return network and {name: value.shape for name, value in network.transformer.named_parameters()}
