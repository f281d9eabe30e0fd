"""The objectives of the test matrix. A built-in one joins by being registered."""

from pathlib import Path

import stock_models

from etude.objectives.registry import BUILT_IN
from etude.testing.comparing import assert_same_metrics, gradients  # noqa: F401
from etude.testing.tiny import COMMON, DROPOUT, ONE_GRADIENT, Case  # noqa: F401

import task_rows
import tones
from support import stories, train, write_rows

TOYS = [f"toy_objectives:{name}" for name in ("TwoNetworks", "CarriedState", "SeveralPasses")]
CASES = {name.rpartition(":")[2]: ("gpt", {"objective.name": name}) for name in [*BUILT_IN, *TOYS]}
CASES["causal-gpt2"] = ("gpt2", {})
CASES["masked"] = ("bert", {"objective.mask_unit": "ngram", "objective.pairs": "sentence_order"})
CASES["electra"] = ("electra", {"objective.generator_width": 0.5, "objective.discriminator_weight": 2})
CASES["experts"] = ("gpt", {"model.experts": 4, "model.expert_capacity": 0.75})
# `table` names a function of task_rows. With `base`, the case starts from a model of that recipe.
# `task` is a table to mix into GLM's text.
CASES["classify"] = ("gpt", {"objective.name": "classify", "objective.loss": "focal", "table": "classify"})
CASES["multi-label"] = ("gpt", {"objective.name": "classify", "table": "several_labels"})
CASES["choice"] = ("gpt", {"objective.name": "choice", "table": "choice"})
CASES["tag"] = ("bert", {"objective.name": "tag", "table": "tag"})
CASES["qa"] = ("bert", {"objective.name": "qa", "table": "questions"})
CASES["embedder"] = ("bert", {"objective.name": "embedder", "table": "triplets", "objective.matryoshka": [8]})
# The correlation of a mere seven test rows is nearly 0, where a relative tolerance is finer than fp32.
CASES["embedder-scored"] = (
    "embedder",
    {"table": "scored_pairs", "optim.lr": 0.001, "objective.loss": "mse", "data.test": 0.2},
)
CASES["instruct"] = ("gpt", {"objective.name": "instruct", "table": "instruct"})
CASES["reward"] = (
    "gpt",
    {"objective.name": "reward", "objective.center_weight": 0.01, "table": "preferences"},
)
CASES["dpo"] = ("gpt", {"objective.name": "dpo", "table": "preferences", "objective.sft_weight": 0.1})
IPO = {"objective.loss": "ipo", "objective.beta": 0.5}  # whose loss then starts at 1, and not at 25
CASES["dpo-lora"] = (
    "dpo",
    {"table": "preferences", "base": "gpt2", "model.lora.rank": 4, "optim.lr": 0.02} | IPO,
)
# A batch is three groups, which two ranks cannot divide evenly.
GRPO = {"table": "instruct", "objective.group_size": 4, "train.batch_size": 12, "objective.max_new_tokens": 3}
GRPO |= {"objective.reward": "toy_rewards:early_letters", "objective.reward_cut_answers": True}
CASES["grpo"] = ("gpt", GRPO | {"objective.name": "grpo"})
CASES["grpo-lora"] = (
    "grpo",
    GRPO | {"base": "gpt2", "model.lora.rank": 4, "optim.lr": 0.01, "objective.beta": 0.01},
)
CASES["grpo-reference"] = ("grpo", GRPO | {"base": "gpt", "optim.lr": 0.01, "objective.beta": 0.01})
CASES["glm"] = ("glm", {})
CASES["xl"] = ("xl", {"model.memory": 20, "optim.output_z_loss_weight": 0.01})
CASES["glm-xl"] = ("xl", {"objective.name": "glm", "objective.task_ratio": 0.3, "task": "classify"})
CLOZE = {"objective.name": "cloze", "objective.infilling_ratio": 0.25}
CASES["cloze"] = ("bert", CLOZE | {"table": "choice", "objective.pattern": "[PROMPT:2] {context} [MASK]"})
CASES["cloze-causal"] = ("gpt", CLOZE | {"table": "choice", "objective.loss": "mix"})
CASES["cloze-glm"] = (
    "cloze",
    CLOZE | {"table": "choice", "base": "glm", "optim.lr": 0.01},
)
# With `teacher`, the case learns from a model of that recipe. `distill` itself only chooses among these.
del CASES["distill"]
DISTILLED = {"objective.kl_weight": 0.05, "objective.temperature": 2}
INNER = {"objective.hidden_weight": 0.02, "objective.attention_weight": 0.02}
CASES["distill_causal"] = ("distill", DISTILLED | INNER | {"teacher": "gpt"})
CASES["distill_masked"] = ("distill", DISTILLED | {"teacher": "bert", "objective.stored_logits": 300})
CASES["distill_classify"] = (
    "distill",
    DISTILLED | INNER | {"teacher": "gpt", "table": "classify", "optim.name": "muon"},
)
CASES["supernet"] = ("supernet", {"objective.hidden": [24, 32]})
CASES["supernet-taught"] = ("supernet", {"teacher": "bert", "objective.samples": 3})
CASES["debias"] = (
    "debias",
    {"base": "bert", "words": True, "data.seq_len": 32, "optim.lr": 1e-3, "objective.keep_logits": True},
)
CASES["lora"] = (
    "finetune",
    {"base": "gpt2", "model.lora.rank": 6, "optim.lr": 0.01, "tokenizer.add_tokens": "otter"},
)
CASES["transformers"] = ("finetune", {"base": "gpt", "model.family": "transformers", "optim.lr": 0.01})
# With `hums`, the case reads recordings.
AUDIO = {"hums": True, "model.audio.bands": 12}
CASES["tera"] = (
    "tera",
    AUDIO
    | {
        "objective.noise_probability": 0.5,
        "objective.span_width": 2,
        "data.long_recordings": "crop",
        "data.seq_len": 32,
    },
)
CASES["mockingjay"] = (
    "mockingjay",
    AUDIO | {"model.audio.stack": 2, "objective.span_width": [1, 3], "objective.loss": "mse"},
)
CASES["classify_audio"] = ("classify", AUDIO | {"objective.layer": "mix", "optim.lr": 0.01})
# With `stock`, the case starts from that model of `stock_models`.
CASES["seq2seq"] = (
    "seq2seq",
    {"table": "translations", "stock": "bart", "optim.lr": 0.01, "objective.beams": 2},
)
CASES["seq2seq-lora"] = (
    "seq2seq",
    {"table": "translations", "stock": "flan", "model.lora.rank": 8, "optim.lr": 0.005, "objective.beams": 1},
)
SPOKEN = {"hums": True, "data.label_column": "label", "data.seq_len": 48, "optim.lr": 0.01}
CASES["transcribe"] = ("transcribe", AUDIO | SPOKEN)
CASES["transcribe-wav2vec2"] = ("transcribe", SPOKEN | {"stock": "wav2vec2", "model.lora.rank": 4})
CASES["transcribe_whisper"] = ("transcribe", SPOKEN | {"stock": "whisper", "data.seq_len": 25})
EXAMPLES = Path(__file__).parents[1] / "examples"
LOOK_AHEAD, GOOD_ENOUGH = f"{EXAMPLES}/look_ahead.py:LookAhead", f"{EXAMPLES}/good_enough.py:GoodEnough"
CASES["examples"] = ("gpt", {"objective.name": LOOK_AHEAD, "callbacks": GOOD_ENOUGH})
# Variants that only `make test-full` runs.
SLOW = ("causal-gpt2", "glm-xl", "cloze-causal", "cloze-glm", "mockingjay")
SLOW += ("distill_masked", "distill_classify", "supernet-taught", "multi-label")
SLOW += ("dpo-lora", "grpo-lora", "grpo-reference", "embedder-scored")
SLOW += ("seq2seq-lora", "transcribe-wav2vec2", "transcribe_whisper")
# Those that ask the most of the trainer.
AWKWARD_CASES = ("SeveralPasses", "electra", "xl", "experts")


def runnable(settings):
    """With a case's table written, and its base model trained for a step."""
    settings = dict(settings)
    if table := settings.pop("table", None):
        settings["data.train"] = task_rows.file_of(table, 140)
    if settings.pop("hums", None):
        settings["data.train"] = (
            Path("hums.csv").absolute() if Path("hums.csv").exists() else tones.table(".")
        )
        del settings["tokenizer.vocab_size"]
    if task := settings.pop("task", None):
        path = str(task_rows.file_of(task, 40))
        settings["objective.tasks"] = [{"path": path, "pattern": "{text} [MASK]"}]
    if settings.pop("words", None):
        settings |= task_rows.word_lists()
    if teacher := settings.pop("teacher", None):
        start = {
            key: value for key, value in settings.items() if key.startswith(("model.", "tokenizer.", "data."))
        }
        start |= {"train.steps": 1, "optim.lr": 0, "model.init": "classic", "seed": 1}
        if table:  # two untrained classifiers agree so well that their divergence is mostly rounding
            start |= {"objective.name": "classify", "train.steps": 20, "optim.lr": None}
        settings["objective.teacher"] = train(start, teacher).folder
        del settings["tokenizer.vocab_size"]
    if stock := settings.pop("stock", None):
        kept = ("model.lora.rank", "model.dropout", "model.attention_dropout")
        settings = {
            k: v for k, v in settings.items() if k in kept or not k.startswith(("model.", "tokenizer."))
        }
        settings["model.pretrained"] = stock_models.folder_of(stock)
    if base := settings.pop("base", None):
        own = (
            "model.family",
            "model.lora.rank",
            "model.dropout",
            "model.attention_dropout",
            "tokenizer.add_tokens",
        )
        shape = [key for key in settings if key.startswith(("model.", "tokenizer.")) and key not in own]
        start = {key: settings.pop(key) for key in shape} | {
            key: settings[key] for key in ("data.train", "data.seq_len")
        }
        if table:
            start["data.train"] = write_rows("base.jsonl", stories(60))
        settings["model.pretrained"] = train(start | {"train.steps": 1, "optim.lr": 0}, base).folder
    return settings


def refuses(case, settings):
    """Return whether Etude refuses to train the case with these keys."""
    keys = {
        "supernet": ("parallel.tensor", "model.experts", "train.compile"),  # its shape changes at every step
        "embedder": ("train.compile",),  # whose dropout would differ between its two passes
    }.get(case.partition("-")[0], ())
    if case == "transformers" or "stock" in CASES[case][1]:  # its layers are not ours
        keys = "parallel.tensor", "parallel.context", "model.experts"
    return any(key in settings for key in keys)


def on_cuda(precision):
    """fp16 starts at a loss scale that skips no step, so that its losses compare with the CPU's."""
    scale = {"train.loss_scale": 128} if precision == "fp16" else {}
    return {"train.device": "cuda", "train.precision": precision} | scale


def case_named(name, tiny):
    recipe, own = CASES[name]
    return Case(name, recipe, tiny | COMMON, own, runnable)
