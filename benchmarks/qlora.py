"""QLoRA's loss against peft's, its resume and its exports: `python -m benchmarks.qlora TRAIN VALID`."""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file

import etude
from benchmarks import peft_side
from benchmarks.process import machine
from etude.assembly.build import load_run_inputs
from etude.data.io.tables import read_table
from etude.hf.peft.export_adapter import write_lora
from etude.runs.run_folder import RunFolder
from etude.testing.comparing import assert_same_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK, BATCH_SIZE, LR, WARMUP = 16, 4, 5e-4, 2


def write_chats(table: Path, path: Path, rows: int) -> Path:
    """Write the first rows as chats, with the first column as the prompt and the second as the answer."""
    pairs = (
        zip(("user", "assistant"), row.fields.values(), strict=False)
        for row in islice(read_table(table), rows)
    )
    chats = ({"messages": [{"role": role, "content": text} for role, text in pair]} for pair in pairs)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats), encoding="utf-8")
    return path


def start_alike(run: Path, model: Any, rows: list[peft_side.Example]) -> list[peft_side.Example]:
    """Give peft's model the random factors that the run began with, and return its rows in the run's order.

    Over so few steps, either would move the loss by more than the two implementations do.
    """
    objective = load_run_inputs(RunFolder(run).config(), {}).build_objective(starting=True)
    (folder := run.with_name("untrained")).mkdir()
    write_lora(folder, objective.networks()["model"], objective.tokenizer)
    loading = peft.set_peft_model_state_dict(model, load_file(folder / "adapter_model.safetensors"))
    assert not loading.unexpected_keys
    by_tokens, feed = {tuple(row[0]): row for row in rows}, objective.splits().train
    return [by_tokens[tuple(feed[at].ids.tolist())] for at in range(len(rows))]


def compare(train: Path, valid: Path, folder: Path) -> None:
    settings = {
        "model": {"pretrained": MODEL, "quantize": "nf4", "lora": {"rank": RANK}},
        "data": {"train": train, "valid": valid, "cache": folder / "cache"},
        "optim": {"lr": LR, "warmup": WARMUP},
        "train.epochs": 1,
        "train.batch_size": BATCH_SIZE,
        "log.every": 1,
        "train.device": "cpu",
        "train.precision": "fp32",
    }
    run = etude.train("instruct", out=folder / "whole", quiet=True, **settings)
    assert run.verdict is not None
    start, ours = run.verdict.start["valid/loss"], run.metrics["valid/loss"]
    print(f"  Etude: from {start:.4f} to {ours:.4f} in {run.steps} steps", flush=True)

    held_out, model = (
        peft_side.read_chats(valid, MODEL),
        peft_side.add_lora(peft_side.load_in_nf4(MODEL), RANK),
    )
    rows = start_alike(run.folder, model, peft_side.read_chats(train, MODEL))
    start = peft_side.score(model, held_out)
    peft_side.train(model, rows, BATCH_SIZE, list(run.curve("train/lr").values()))
    theirs = peft_side.score(model, held_out)
    print(f"  peft: from {start:.4f} to {theirs:.4f}; Etude's differs by {ours - theirs:+.4f}", flush=True)

    load = transformers.AutoModelForCausalLM.from_pretrained
    exact = etude.export(run, folder / "fp32", dtype="fp32", quiet=True)
    exports = {
        "model/, in bf16": lambda: load(run.folder / "model", dtype=torch.float32),
        "--dtype fp32": lambda: load(exact),
        "adapter/ on the nf4 base": lambda: peft.PeftModel.from_pretrained(
            peft_side.load_in_nf4(MODEL), run.folder / "adapter"
        ),
    }
    for name, open_export in exports.items():
        loss = peft_side.score(open_export(), held_out)
        print(f"  {name}, scored by transformers: {loss:.4f} ({loss - ours:+.1e})", flush=True)

    for pause in ({"train.stop_at": run.steps // 2}, {}):
        twin = etude.train("instruct", out=folder / "paused", quiet=True, **settings | pause)
    assert_same_bytes(twin, run)
    print("  A run that was paused half-way ended with the same bits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "valid"):
        parser.add_argument(
            name, type=Path, help="a table whose first two columns are a prompt and its answer"
        )
    parser.add_argument("--rows", type=int, default=64, help="to train on; a quarter as many are scored")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"{machine()}\nHeld-out loss of {MODEL}: QLoRA of rank {RANK}, one epoch of {options.rows} rows")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        train = write_chats(options.train, folder / "train.jsonl", options.rows)
        compare(train, write_chats(options.valid, folder / "valid.jsonl", options.rows // 4), folder)


if __name__ == "__main__":
    main()
