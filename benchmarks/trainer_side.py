"""One workload under Hugging Face Trainer, with default arguments."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.turns import end_turn
from benchmarks.workloads import WORKLOADS


class TakingTurns(transformers.TrainerCallback):
    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        end_turn(0)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        end_turn(self.tokens)


def main(name: str, store: str, steps: int, out: Path) -> None:
    workload = WORKLOADS[name]
    config = transformers.GPT2Config(
        vocab_size=workload.vocab_size,
        n_positions=workload.seq_len,
        n_layer=workload.layers,
        n_embd=workload.hidden,
        n_head=workload.heads,
        embd_pdrop=workload.dropout,
        resid_pdrop=workload.dropout,
        attn_pdrop=workload.dropout,
        bos_token_id=0,
        eos_token_id=0,
    )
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
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": block, "labels": block} for block in blocks],
        callbacks=[TakingTurns(workload.batch_size * workload.seq_len)],
    ).train()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
