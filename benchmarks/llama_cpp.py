"""Generation by llama.cpp: a GGUF of the same weights, in `llama-server` with a slot for each chat."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.job import Job
from benchmarks.llama_programs import HOST, Request, free_port, running
from benchmarks.rows import Row

_GGUF = "model.gguf"
_SLOT_TOKENS = 256  # enough for the longest prompt and its answer


def write_gguf(model: Path, folder: Path, precision: str) -> None:
    import etude  # not at the top, where the peer's own process would pay for it

    exported = Path(etude.export(model, folder / "gguf", format="gguf", dtype=precision, quiet=True))
    shutil.move(exported / _GGUF, folder)


def generate(job: Job) -> None:
    port = free_port()
    options = {
        "--model": Path(job.model, _GGUF),
        "--host": HOST,
        "--port": port,
        "--parallel": job.batch_size,
        "--ctx-size": job.batch_size * _SLOT_TOKENS,
        "--threads": os.environ.get("OMP_NUM_THREADS", -1),
        "--gpu-layers": 0,
    }
    # One key-value cache for all the slots is faster on a CPU than one for each.
    command = [
        job.llama_server,
        "--offline",
        "--kv-unified",
        *(str(word) for pair in options.items() for word in pair),
    ]
    with running(command, port, "/health") as ask:
        for _ in job.turns():
            with ThreadPoolExecutor(job.batch_size) as pool:
                job.write(pool.map(partial(_answer, ask, job.max_new_tokens), job.column("messages")))


def _answer(ask: Request, max_new_tokens: int, messages: list[Row]) -> Row:
    answer = ask("/v1/chat/completions", messages=messages, max_tokens=max_new_tokens, temperature=0)
    return {"text": answer["choices"][0]["message"]["content"]}
