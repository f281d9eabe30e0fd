"""What the `model` keys ask of a model trained from scratch: its family, and whether it has a size."""

from etude.config.schema import ModelConfig
from etude.errors import ConfigError, suggest
from etude.hub.families import FAMILIES
from etude.hub.family import OWN_PREFIX, Family


def family_of(model: ModelConfig) -> Family:
    buildable = {name.removeprefix(OWN_PREFIX): family for name, family in FAMILIES.items() if family.init}
    if model.family not in buildable:
        raise ConfigError(
            f"model.family={model.family} is not one for a new model. {suggest(model.family, buildable)}"
        )
    return buildable[model.family]


def has_chosen_size(model: ModelConfig) -> bool:
    """Whether the user asked for a model of their own size, by name or by a shape beyond the quick default.

    Such a run gets the vocabulary, length and batch that suit its size, and not those of a few CPU minutes.
    """
    layers, hidden = family_of(model).quick_shape
    return bool(model.size) or (model.layers or layers) * (model.hidden or hidden) ** 2 > layers * hidden**2


def published_size(model: ModelConfig) -> str | None:
    """Name the published shape that `model.layers` and `model.hidden` spell out, if they do."""
    shapes = family_of(model).shapes
    return next((name for name, shape in shapes.items() if shape == (model.layers, model.hidden)), None)
