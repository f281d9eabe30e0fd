"""LoRA under TRL's `DPOTrainer` or `GRPOTrainer`, with its activation checkpointing off."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import transformers
import trl

from benchmarks.models import DTYPES
from benchmarks.post_training import spaces
from benchmarks.rows import read_rows, write_rows
from benchmarks.trainer_side import training_arguments
from benchmarks.turns import end_turn
from benchmarks.workloads import EPOCHS, PRECOMPUTED, Workload

_LOGGED = {"loss": "train/loss", "completions/mean_length": "train/answer_tokens"}


class TakingTurns(transformers.TrainerCallback):
    """Ends a turn with each step, and writes what was logged under Etude's names."""

    def __init__(self, has_begun: bool) -> None:
        self.has_begun, self.logged = has_begun, list[dict[str, float]]()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if not self.has_begun:
            end_turn(0)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        end_turn(1)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        self.logged.append({ours: logs[theirs] for theirs, ours in _LOGGED.items() if theirs in logs})
        write_rows(Path(args.output_dir, "metrics.jsonl"), self.logged)


class Precomputing(trl.DPOTrainer):
    """Its first turn begins with its reference, which it runs as it is built."""

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        end_turn(0)
        return super()._precompute_ref_logps(*args, **kwargs)


def reward(completions: list[Any], **_: Any) -> list[float]:
    return [spaces(None, messages[0]["content"], None) for messages in completions]


def main(peer: str, workload: Workload, folder: str, rows: list[Any], steps: int, out: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[workload.precision])
    rank, precomputes = workload.more["model.lora.rank"], peer == PRECOMPUTED
    common = {
        # A reference that is precomputed has to see each pair only once.
        "train_dataset": datasets.Dataset.from_list(rows[: len(rows) // EPOCHS] if precomputes else rows),
        "processing_class": transformers.AutoTokenizer.from_pretrained(folder),
        "peft_config": peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
        "callbacks": [TakingTurns(has_begun=precomputes)],
    }
    arguments = training_arguments(workload, steps, out) | {
        "learning_rate": workload.settings()["optim.lr"],
        "gradient_checkpointing": False,
        "logging_steps": 1,
    }
    if workload.recipe == "dpo":
        own = {"train_sampling_strategy": "sequential", "precompute_ref_log_probs": precomputes}
        kind = Precomputing if precomputes else trl.DPOTrainer
        trainer = kind(model, args=trl.DPOConfig(**arguments, **own), **common)
    else:
        own = {
            "shuffle_dataset": False,
            "num_generations": workload.more["objective.group_size"],
            "max_completion_length": workload.more["objective.max_new_tokens"],
        }
        trainer = trl.GRPOTrainer(model, reward, trl.GRPOConfig(**arguments, **own), **common)
    assert not model.is_gradient_checkpointing
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    peer, workload_json, model, data, steps, out = sys.argv[1:]
    main(peer, Workload(**json.loads(workload_json)), model, read_rows(Path(data)), int(steps), Path(out))
