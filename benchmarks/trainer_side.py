"""One workload under Hugging Face Trainer, with default arguments."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.turns import end_turn
from benchmarks.workloads import WORKLOADS, Workload


class TakingTurns(transformers.TrainerCallback):
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        end_turn(0)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        end_turn(self.tokens)


def model_for(workload: Workload) -> Any:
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


def main(name: str, store: str, steps: int, out: Path) -> None:
    workload = WORKLOADS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(Path(store).parent) if workload.masked else None
    tokens = np.fromfile(f"{store}.bin", dtype=np.uint16).astype(np.int64)
    blocks = tokens[: len(tokens) // workload.seq_len * workload.seq_len].reshape(-1, workload.seq_len)
    arguments = transformers.TrainingArguments(
        out,
        max_steps=steps,
        per_device_train_batch_size=workload.batch_size,
        save_strategy="no",
        use_cpu=True,
    )
    transformers.Trainer(
        model_for(workload),
        arguments,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer) if workload.masked else None,
        train_dataset=[
            {"input_ids": block} | ({} if workload.masked else {"labels": block}) for block in blocks
        ],
        callbacks=[TakingTurns(workload.batch_size * workload.seq_len)],
    ).train()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
