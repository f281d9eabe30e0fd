"""Objectives by name."""

from importlib import import_module
from typing import Any

from etude.errors import ConfigError, suggest
from etude.objectives.base import Objective

# An objective listed here joins the test matrix.
BUILT_IN = {
    "causal": "etude.objectives.causal:Causal",
    "masked": "etude.objectives.masked:Masked",
    "electra": "etude.objectives.electra:Electra",
    "glm": "etude.objectives.glm:Glm",
    "tera": "etude.objectives.acoustic:Tera",
    "mockingjay": "etude.objectives.acoustic:Mockingjay",
    "classify": "etude.objectives.classify:Classify",
    "classify_audio": "etude.objectives.classify_audio:ClassifyAudio",
    "choice": "etude.objectives.choice:Choice",
    "tag": "etude.objectives.tag:Tag",
    "cloze": "etude.objectives.cloze:Cloze",
    "instruct": "etude.objectives.instruct:Instruct",
    "distill": "etude.objectives.distill:Distill",
    "distill_causal": "etude.objectives.distill_kinds:DistillCausal",
    "distill_masked": "etude.objectives.distill_kinds:DistillMasked",
    "distill_classify": "etude.objectives.distill_kinds:DistillClassify",
    "supernet": "etude.objectives.supernet:Supernet",
    "debias": "etude.objectives.debias:Debias",
}
# By kind of network.
OWN_OBJECTIVES = {"causal": "causal", "masked": "masked", "pairs": "masked", "infilling": "glm"}


def find_objective(name: str) -> type[Objective[Any, Any]]:
    """A built-in objective, or one of the user's own as `module:Class`."""
    module, colon, attribute = BUILT_IN.get(name, name).partition(":")
    if not colon:
        raise ConfigError(f"objective.name={name}: there is no such objective. {suggest(name, BUILT_IN)}")
    try:
        found = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"objective.name={name}: {error}.") from None
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise ConfigError(f"objective.name={name}: that is not a subclass of Objective.")
    return found
