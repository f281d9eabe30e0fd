"""LoRA on chats under TRL's `SFTTrainer`, or under Trainer with `peft` where TRL is not installed."""

import json
import sys
from pathlib import Path
from typing import Any

import peft
import transformers

from benchmarks.models import DTYPES
from benchmarks.rows import Row, read_rows, write_rows
from benchmarks.runs import pace
from benchmarks.trainer_side import TakingTurns, training_arguments
from benchmarks.workloads import TRL, Workload


class LoggingLoss(transformers.TrainerCallback):
    """Writes the first step's loss as Etude does."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **kwargs: Any) -> None:
        if state.global_step == 1:
            write_rows(Path(args.output_dir, "metrics.jsonl"), [{"train/loss": logs["loss"]}])


def encode(messages: list[Row], tokenizer: Any) -> dict[str, list[int]]:
    """Score the answer and the token that ends it. TRL by itself would score the line end after that too."""
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    ids = ids[: ids.index(tokenizer.eos_token_id, len(prompt)) + 1]
    return {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}


def main(run_steps: int, peer: str, workload: Workload, chats: str, steps: int, out: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.pretrained)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        workload.pretrained, dtype=DTYPES[workload.precision], use_cache=False
    )
    examples = [encode(row["messages"], tokenizer) for row in read_rows(Path(chats))]
    rank = workload.more["model.lora.rank"]
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    arguments = training_arguments(workload, steps, out) | {
        "train_sampling_strategy": "sequential",  # the file has the order
        "learning_rate": workload.settings()["optim.lr"],
        "logging_first_step": True,
    }
    callbacks = [TakingTurns(workload.batch_size, pace(run_steps)), LoggingLoss()]
    if peer == TRL:
        import datasets
        import trl

        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(**arguments, gradient_checkpointing=False, max_length=workload.seq_len),
            train_dataset=datasets.Dataset.from_list(examples),
            processing_class=tokenizer,
            peft_config=lora,
            callbacks=callbacks,
        )
    else:
        trainer = transformers.Trainer(
            peft.get_peft_model(model, lora),
            transformers.TrainingArguments(**arguments),
            data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),
            train_dataset=examples,
            callbacks=callbacks,
        )
    assert not model.is_gradient_checkpointing
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    run_steps, peer, workload_json, chats, steps, out = sys.argv[1:]
    main(int(run_steps), peer, Workload(**json.loads(workload_json)), chats, int(steps), Path(out))
