"""The size of a supernet, and the sizes of its sub-models."""

from collections.abc import Callable, Sequence
from typing import Any

from etude.config.recipes import Recipe
from etude.errors import ConfigError
from etude.hub.pretrained import Pretrained
from etude.hub.sub_models import can_be_sliced
from etude.model.shapes import Shape, Space
from etude.objectives.setup import Setup
from etude.objectives.students import origin_of

_STEP = 4
_FROM_A_MODEL = {"optim.adamw_lr_ratio": 0.25, "model.dropout": 0.0, "eval.max_batches": 8}
_RATES_FROM_A_MODEL = {"muon": 2e-3, "adamw": 3e-4}


def supernet_defaults(recipe: Recipe, options: Any, model_of: Callable[[str], Pretrained]) -> dict[str, Any]:
    """It is as large as its model or teacher, or else as the largest sub-model that was asked for."""
    origin = origin_of(recipe)
    teacher = model_of(options.teacher).saved_architecture if options.teacher else None
    from_a_model = _FROM_A_MODEL | {"optim.lr": _RATES_FROM_A_MODEL.get(recipe.config().optim.name)}
    if origin == "pretrained":
        return from_a_model
    if teacher and origin == "cut" and can_be_sliced(teacher) and "model.layers" not in recipe.typed:
        return from_a_model | {
            "model.pretrained": options.teacher,
            "data.seq_len": min(64, teacher.context),
        }
    if options.student == "cut":
        raise ConfigError("objective.student=cut needs a teacher that is a BERT, and takes its shape.")
    most = {name: getattr(options, name) for name in ("layers", "hidden", "ffn", "heads")}
    defaults: dict[str, Any] = {f"model.{name}": bounds[1] for name, bounds in most.items() if bounds}
    if teacher:
        shape = {"model.layers": min(4, teacher.layers), "model.hidden": 16 * teacher.heads}
        shape = {} if recipe.typed.get("model.size") else shape
        defaults = shape | defaults | {"tokenizer.pretrained": options.teacher, "model.heads": teacher.heads}
    return defaults


def sub_models_of(setup: Setup) -> Space:
    options, whole = setup.options, Shape.of(setup.architecture)

    def sizes(name: str, least: int, step: int) -> Sequence[int]:
        least, most = getattr(options, name) or (least, getattr(whole, name))
        if not least <= most <= getattr(whole, name) or (name == "qkv" and most % step):
            raise ConfigError(
                f"objective.{name}=[{least}, {most}] should rise "
                f"to at most the model's {getattr(whole, name)}"
                + f", and to a multiple of its {step} heads" * (name == "qkv")
                + "."
            )
        return range(most, max(1, least) - 1, -step)[::-1]

    if options.teacher:
        attention = [(whole.heads, qkv) for qkv in sizes("qkv", whole.qkv // 3, whole.heads)]
    else:
        attention = [(heads, heads * whole.qkv // whole.heads) for heads in sizes("heads", 1, 1)]
    return Space(
        sizes("layers", 1, 1),
        sizes("hidden", whole.hidden // 3, _STEP),
        sizes("ffn", whole.ffn // 6, _STEP),
        attention,
    )
