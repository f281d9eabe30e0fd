"""The built-in objectives, and how `objective.name` finds a class."""

from typing import Any

from etude.config.schema import OWN_OBJECTIVE
from etude.config.user_code import find_class
from etude.errors import ConfigError, suggest
from etude.objectives.base import Objective

# An objective listed here joins the test matrix.
BUILT_IN = {
    "causal": "etude.objectives.pretrain.causal:Causal",
    "masked": "etude.objectives.pretrain.masked:Masked",
    "electra": "etude.objectives.pretrain.electra:Electra",
    "glm": "etude.objectives.pretrain.glm:Glm",
    "tera": "etude.objectives.pretrain.speech:Tera",
    "mockingjay": "etude.objectives.pretrain.speech:Mockingjay",
    "classify": "etude.objectives.finetune.classify:Classify",
    "classify_audio": "etude.objectives.finetune.classify_audio:ClassifyAudio",
    "choice": "etude.objectives.finetune.choice:Choice",
    "tag": "etude.objectives.finetune.tag:Tag",
    "qa": "etude.objectives.finetune.qa:Qa",
    "embedder": "etude.objectives.finetune.embedder:Embedder",
    "seq2seq": "etude.objectives.finetune.seq2seq:Seq2Seq",
    "transcribe": "etude.objectives.finetune.transcribe:TranscribeCtc",
    "transcribe_whisper": "etude.objectives.finetune.transcribe:TranscribeWhisper",
    "cloze": "etude.objectives.finetune.cloze:Cloze",
    "instruct": "etude.objectives.finetune.instruct:Instruct",
    "reward": "etude.objectives.align.reward:Reward",
    "dpo": "etude.objectives.align.dpo:Dpo",
    "grpo": "etude.objectives.align.grpo:Grpo",
    "distill": "etude.objectives.compress.distill:Distill",
    "distill_causal": "etude.objectives.compress.distill:DistillCausal",
    "distill_masked": "etude.objectives.compress.distill:DistillMasked",
    "distill_classify": "etude.objectives.compress.distill:DistillClassify",
    "supernet": "etude.objectives.compress.supernet:Supernet",
    "debias": "etude.objectives.finetune.debias:Debias",
}
# The objective that goes on pre-training each kind of network.
PRETRAINING_OBJECTIVES = {
    "causal": "causal",
    "masked": "masked",
    "pairs": "masked",
    "infilling": "glm",
    "discriminator": "electra",
}


def find_objective(name: str) -> type[Objective[Any, Any]]:
    """Import a built-in objective by name, or a user's own as `file.py:Class` or `module:Class`."""
    import_path = BUILT_IN.get(name, name)
    if ":" not in import_path:
        raise ConfigError(f"objective.name={name}: there is no such objective. {suggest(name, BUILT_IN)}")
    return find_class("objective.name", import_path, Objective)


def list_variants(name: str) -> list[str]:
    """Return the built-in objectives that a recipe naming this one may choose, by its models and data."""
    if name == OWN_OBJECTIVE:
        return [*dict.fromkeys(PRETRAINING_OBJECTIVES.values()), "tera", "mockingjay"]
    return [variant for variant in BUILT_IN if variant == name or variant.startswith(f"{name}_")]
