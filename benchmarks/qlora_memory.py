"""QLoRA's peak memory on a 1B Llama, against LoRA and against peft: `python -m benchmarks.qlora_memory`."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.made_up_data import write_text
from benchmarks.process import machine, measure, peak_bytes

RANK, TOKENS, STEPS = 16, 512, 2
# Llama 3.2 1B's, with plain rotary positions, which any version of Etude runs natively.
_SHAPE = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_SMALL = {"vocab_size": 49152, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_MAKE_MODEL = """
import json, sys, transformers as hf
heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
config = hf.LlamaConfig(**json.loads(sys.argv[2]), **heads, tie_word_embeddings=True)
model = hf.AutoModelForCausalLM.from_config(config, dtype="bfloat16")
model.save_pretrained(sys.argv[1])
hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(sys.argv[1])
print(model.num_parameters())
"""
_TRAIN = """
import json, sys
sys.path.insert(0, sys.argv[2])
import etude
assert etude.__file__.startswith(sys.argv[2]), etude.__file__
etude.train("finetune", quiet=True, **json.loads(sys.argv[1]))
"""
_OWN_SOURCE = Path(__file__).parents[1] / "src"
SIDES = ("nf4", "16-bit", "other", "peft", "peft-bf16")


def measure_peak(*arguments: str) -> int:
    """Return the peak resident memory of Python with these arguments."""
    process = subprocess.Popen([sys.executable, *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments} failed")
    return peak_bytes(usage.ru_maxrss)


def bytes_under(*folders: Path) -> int:
    """Return the size of the folders' files. One with several hard links counts once."""
    files = [path.stat() for folder in folders for path in folder.rglob("*") if path.is_file()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def run_etude(folder: Path, keys: dict[str, object], source: Path = _OWN_SOURCE) -> tuple[int, str]:
    """Return the peak of a run that loads, trains, validates, saves and exports, and a remark on its disk."""
    settings = keys | {
        "model.pretrained": folder / "model",
        "model.lora.rank": RANK,
        "data.train": folder / "text.txt",
        "data.cache": folder / "cache",
        "data.seq_len": TOKENS,
        "train.steps": STEPS,
        "train.batch_size": 1,
        "train.activation_checkpointing": True,
        "train.device": "cpu",
        "train.precision": "fp32",
        "eval.every": 0,
        "eval.max_batches": 1,
        "checkpoint.every": 1,
        "out": folder / "run",
    }
    peak = measure_peak("-c", _TRAIN, json.dumps(settings, default=str), str(source.resolve()))
    first, last = (folder / "run" / "checkpoints" / f"step-{step}" for step in (STEPS - 1, STEPS))
    further = bytes_under(first, last) - bytes_under(first)
    adapter = (folder / "run" / "adapter" / "adapter_model.safetensors").stat().st_size
    tokenizer = sum(path.stat().st_size for path in last.glob("tokenizer*"))
    return peak, (
        f"; a further checkpoint adds {further / 1e6:,.1f} MB, of which the adapter "
        f"and AdamW's state are {3 * adapter / 1e6:,.1f} and the tokenizer {tokenizer / 1e6:.1f}"
    )


def run_peft(folder: Path, lean: bool) -> tuple[int, str]:
    job = {"model": folder / "model", "rank": RANK, "tokens": TOKENS, "steps": STEPS, "out": folder / "run"}
    return measure_peak("-m", "benchmarks.peft_side", json.dumps(job | {"lean": lean}, default=str)), ""


def compare(folder: Path, sides: list[str], other: Path | None, small: bool) -> None:
    shape = json.dumps(_SMALL if small else _SHAPE)
    parameters = int(measure("-c", _MAKE_MODEL, folder / "model", shape).stdout)
    write_text(folder / "text.txt")
    print(f"{parameters:,} parameters in bf16, rank {RANK}, {TOKENS} tokens a step, activation checkpointing")
    runs = {
        "nf4": ("Etude with nf4", lambda: run_etude(folder, {"model.quantize": "nf4"})),
        "16-bit": ("Etude in 16 bits", lambda: run_etude(folder, {})),
        "other": (f"Etude from {other}", lambda: run_etude(folder, {}, other)),
        "peft": ("peft with nf4, computing in fp32", lambda: run_peft(folder, lean=False)),
        "peft-bf16": ("peft with nf4 and double quantization, in bf16", lambda: run_peft(folder, lean=True)),
    }
    peaks = {}
    for side in (side for side in SIDES if side in sides and (other or side != "other")):
        (title, run), started = runs[side], time.perf_counter()
        peaks[side], remark = run()
        share = (
            f", of which nf4 takes {peaks['nf4'] / peaks[side]:.0%}"
            if "nf4" in peaks and side != "nf4"
            else ""
        )
        seconds = time.perf_counter() - started
        print(f"  {title}: {peaks[side] / 1e9:.2f} GB{share}{remark} ({seconds:.0f} s)", flush=True)
        shutil.rmtree(folder / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other", type=Path, help="the src folder of another checkout, to run LoRA from")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=[s for s in SIDES if s != "16-bit"])
    parser.add_argument("--small", action="store_true", help="a tiny model, to check the benchmark itself")
    options = parser.parse_args()
    if options.other and not (options.other / "etude" / "__init__.py").is_file():
        parser.error(f"{options.other} has no package etude")
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), options.sides, options.other, options.small)


if __name__ == "__main__":
    main()
