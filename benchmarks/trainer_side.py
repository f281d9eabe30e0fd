"""One workload under Hugging Face Trainer, with default arguments or one of its options for speed."""

import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from benchmarks.made_up_data import read_blocks
from benchmarks.rows import read_rows
from benchmarks.runs import pace
from benchmarks.turns import end_turn
from benchmarks.workloads import COMPILED, GROUPED, Workload


class TakingTurns(transformers.TrainerCallback):
    def __init__(self, count: int, stepped: Callable[[int], object]) -> None:
        self.count, self.stepped = count, stepped

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        end_turn(0)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.stepped(self.count)


def build_model(workload: Workload) -> Any:
    if workload.is_classification:
        return transformers.AutoModelForSequenceClassification.from_pretrained(workload.pretrained)
    if workload.pretrained:  # its own dropout is the workload's
        return transformers.AutoModelForCausalLM.from_pretrained(workload.pretrained)
    shape = {
        "vocab_size": workload.vocab_size,
        "max_position_embeddings": workload.seq_len,
        "num_hidden_layers": workload.layers,
        "hidden_size": workload.hidden,
        "num_attention_heads": workload.heads,
    }
    if workload.masked:
        dropout = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), workload.dropout)
        return transformers.BertForMaskedLM(
            transformers.BertConfig(**shape, **dropout, intermediate_size=4 * workload.hidden)
        )
    dropout = dict.fromkeys(("embd_pdrop", "resid_pdrop", "attn_pdrop"), workload.dropout)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**shape, **dropout, bos_token_id=0, eos_token_id=0)
    )


def load_data(workload: Workload, store: str) -> tuple[list[Any], Any]:
    """Return the examples and their collator."""
    if workload.is_classification:
        tokenizer = transformers.AutoTokenizer.from_pretrained(workload.pretrained)
        examples = [{**tokenizer(row["text"]), "label": row["label"]} for row in read_rows(Path(store))]
        return examples, transformers.DataCollatorWithPadding(tokenizer)
    blocks = read_blocks(store, workload.seq_len)
    if not workload.masked:
        return [{"input_ids": block, "labels": block} for block in blocks], None
    tokenizer = transformers.AutoTokenizer.from_pretrained(Path(store).parent)
    return [{"input_ids": block} for block in blocks], transformers.DataCollatorForLanguageModeling(tokenizer)


def training_arguments(workload: Workload, steps: int, out: Path) -> dict[str, Any]:
    return {
        "output_dir": str(out),
        "max_steps": steps,
        "per_device_train_batch_size": workload.batch_size,
        "save_strategy": "no",
        "use_cpu": workload.device == "cpu",
        "bf16": workload.precision == "bf16",
    }


def main(run_steps: int, peer: str, workload: Workload, store: str, steps: int, out: Path) -> None:
    model, (examples, collator) = build_model(workload), load_data(workload, store)
    examples *= math.ceil(steps * workload.batch_size / len(examples))  # no epoch ends in a short batch
    arguments = transformers.TrainingArguments(
        **training_arguments(workload, steps, out),
        torch_compile=peer == COMPILED,
        train_sampling_strategy="group_by_length" if peer == GROUPED else "random",
    )
    turns = TakingTurns(workload.batch_size * workload.seq_len, pace(run_steps))

    class Counting(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, *others: Any) -> Any:
            # Other batches are full, and counting would make a GPU's host wait.
            if workload.is_classification:
                turns.count = int(inputs["attention_mask"].sum())
            return super().training_step(model, inputs, *others)

    trainer = Counting(model, arguments, data_collator=collator, train_dataset=examples, callbacks=[turns])
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    run_steps, peer, workload_json, store, steps, out = sys.argv[1:]
    main(int(run_steps), peer, Workload(**json.loads(workload_json)), store, int(steps), Path(out))
