"""Peak memory on each rank under FSDP, against one rank: `python -m benchmarks.memory`."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.made_up_data import write_text
from benchmarks.process import machine, measure, peak_bytes

_MAKE_MODEL = """
import sys, transformers as hf
model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=24, n_embd=1024, n_head=16))
model.save_pretrained(sys.argv[1])
hf.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(sys.argv[1])
print(model.num_parameters())
"""
_TRAIN = "import etude, json, sys; etude.train('finetune', quiet=True, **json.loads(sys.argv[1]))"


def measure_peak(settings: dict[str, object]) -> int:
    """Return the peak of the command's largest process, which is what the system reports for a parent."""
    process = subprocess.Popen([sys.executable, "-c", _TRAIN, json.dumps(settings, default=str)])
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{settings} failed")
    return peak_bytes(usage.ru_maxrss)


def compare(counts: list[int], folder: Path) -> None:
    parameters = int(measure("-c", _MAKE_MODEL, folder / "model").stdout)
    print(f"GPT-2 medium's architecture, {parameters:,} parameters, AdamW, 4 x 128 tokens a step")
    settings = {
        "model.pretrained": folder / "model",
        "data.train": write_text(folder / "text.txt"),
        "data.cache": folder / "cache",
        "data.seq_len": 128,
        "train.steps": 4,
        "train.batch_size": 4,
        "train.micro_batch_size": 1,
        "train.precision": "fp32",
        "eval.every": 0,
        "eval.max_batches": 1,
        "checkpoint.every": 1,
        "checkpoint.keep": 1,
        "out": folder / "run",
    }
    unsharded = 0
    for count in [1, *counts]:
        layout = settings | {"parallel.processes": count, "parallel.shard": count > 1}
        first, second = measure_peak(layout | {"train.stop_at": 2}), measure_peak(layout)
        unsharded = unsharded or max(first, second)
        print(
            f"  {count} shard(s): {first / 1e9:.2f} GB to load, train and save; "
            f"{second / 1e9:.2f} GB to resume, train, save and export; {max(first, second) / unsharded:.0%}",
            flush=True,
        )
        shutil.rmtree(folder / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs="*", type=int, default=[2, 4])
    counts = parser.parse_args().shards
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        compare(counts, Path(folder))


if __name__ == "__main__":
    main()
