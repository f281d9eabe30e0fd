"""Every command but `train`, beside the tools that a user would pick instead."""

import json
import math
import os
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import agreement, rows
from benchmarks.job import EXPORT, RESULTS, VECTORS, Job
from benchmarks.llama_cpp import write_gguf
from benchmarks.models import RANDOM_ADAPTER, RANDOM_LLAMA, SMOL_CHAT, fetch_model
from benchmarks.peer_commands import write_onnx
from benchmarks.process import in_own_process
from benchmarks.results import BUSY, ETUDE, Result, print_results
from benchmarks.rows import Row, Sampler, write_rows
from benchmarks.turns import ColdSide, Side

_GENERATE, _ONNXRUNTIME, _LLAMA_CPP = "generate", "onnxruntime, in fp32", "llama.cpp"
_WARM_UP_SHARE = 0.25  # of the rows, for the turn that is not timed


class Peer(NamedTuple):
    function: str  # as `module:name`
    convert: Callable[[Path, Path, str], None] | None = None  # writes the model in the peer's own format
    package: str | None = None  # without which it is skipped


_PEERS = {
    _GENERATE: Peer("peer_commands:generate"),
    _LLAMA_CPP: Peer("llama_cpp:generate", write_gguf, "gguf"),
    "sentence-transformers": Peer("peer_commands:embed"),
    _ONNXRUNTIME: Peer("peer_commands:embed_with_onnxruntime", write_onnx, "onnxruntime"),
    "pipeline": Peer("peer_commands:predict"),
    "Plain loop": Peer("peer_commands:perplexity"),
    "datasets.map": Peer("peer_commands:prepare"),
    "save_pretrained": Peer("peer_commands:export"),
}


@dataclass(frozen=True)
class Command:
    """A command's workload. Its fields have the usual size, and `sizes` has those that differ in another."""

    title: str
    function: str  # of `etude_commands`
    line: str  # the same as a command line, with the fields of a `Job`
    pretrained: str
    draw: Callable[[Sampler, int], Iterable[Row]]
    count: int  # of `unit`, in a turn
    unit: str
    peers: tuple[str, ...]
    agreement: Callable[[Path, Path], str]
    sizes: dict[str, dict[str, Any]] = field(default_factory=dict)
    batch_size: int = 32
    max_new_tokens: int = 0
    device: str = "cpu"
    precision: str = "fp32"


def _chats(sources: list[rows.Source], system: str) -> Callable[[Sampler, int], Iterable[Row]]:
    return lambda sampler, count: sampler.chats(sources, count, system, answered=False)


def _texts(source: rows.Source) -> Callable[[Sampler, int], Iterable[Row]]:
    return lambda sampler, count: sampler.texts(source, count)


def _documents(source: rows.Source, paragraphs: int) -> Callable[[Sampler, int], Iterable[Row]]:
    return lambda sampler, kilobytes: sampler.documents(source, kilobytes, paragraphs)


_GENERATE_LINE = (
    "generate {model} --input {rows} --max-new-tokens {max_new_tokens} --temperature 0 --json "
    "--precision {precision}"
)
COMMANDS = {
    "generate": Command(
        "SmolLM2-135M-Instruct, greedy, up to 48 new tokens",
        "generate",
        _GENERATE_LINE,
        SMOL_CHAT,
        _chats([rows.INSTRUCTIONS], rows.SHORT_SYSTEM_PROMPT),
        count=32,
        unit="chats",
        peers=(_GENERATE, _LLAMA_CPP),
        agreement=agreement.texts,
        max_new_tokens=48,
        sizes={
            "small": {"count": 1, "batch_size": 1},
            "large": {
                "title": "SmolLM2-135M-Instruct, a long system prompt, greedy, up to 64 new tokens",
                "draw": _chats([rows.INSTRUCTIONS], rows.LONG_SYSTEM_PROMPT),
                "count": 128,
                "batch_size": 64,
                "max_new_tokens": 64,
            },
        },
    ),
    "embed": Command(
        "all-MiniLM-L6-v2",
        "embed",
        f"embed {{model}} {{rows}} --output {{out}}/{VECTORS} --precision {{precision}}",
        "sentence-transformers/all-MiniLM-L6-v2",
        _texts(rows.SENTENCES),
        count=1000,
        unit="sentences",
        peers=("sentence-transformers", _ONNXRUNTIME),
        agreement=agreement.vectors,
        sizes={
            "small": {"count": 1},
            "large": {"draw": _texts(rows.LONG_PARAGRAPHS), "count": 500, "unit": "paragraphs"},
        },
    ),
    "predict": Command(
        "DistilBERT, tuned on SST-2",
        "predict",
        "predict {model} {rows} --precision {precision}",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        _texts(rows.REVIEWS),
        count=500,
        unit="sentences",
        peers=("pipeline",),
        agreement=agreement.labels,
        sizes={
            "small": {"count": 1},
            "large": {"draw": _texts(rows.LONG_PARAGRAPHS), "count": 128, "unit": "paragraphs"},
        },
    ),
    "prepare": Command(
        "paragraphs, with GPT-2's tokenizer and a cold cache",
        "prepare",
        "prepare gpt data.train={rows} data.cache={out} tokenizer.pretrained={model}",
        "openai-community/gpt2",
        _documents(rows.PARAGRAPHS, 1),
        count=40_000,
        unit="kB",
        peers=("datasets.map",),
        agreement=agreement.token_ids,
        sizes={
            "small": {"count": 40},
            "large": {
                "title": "long documents that mix scripts, with GPT-2's tokenizer and a cold cache",
                "draw": _documents(rows.ANY_SCRIPT, 50),
                "count": 80_000,
            },
        },
    ),
    "eval": Command(
        "GPT-2's perplexity",
        "perplexity",
        "eval {model} perplexity {rows} --json --precision {precision}",
        "openai-community/gpt2",
        _texts(rows.PARAGRAPHS),
        count=32,
        unit="paragraphs",
        peers=("Plain loop",),
        agreement=agreement.losses,
        sizes={
            "small": {"count": 1},
            "large": {"draw": _texts(rows.LONG_PARAGRAPHS), "count": 64, "unit": "long paragraphs"},
        },
    ),
    "export": Command(
        "SmolLM2-135M-Instruct, read and written",
        "export",
        f"export {{model}} {{out}}/{EXPORT} --dtype {{precision}}",
        SMOL_CHAT,
        lambda sampler, count: (),
        count=1,
        unit="models",
        peers=("save_pretrained",),
        agreement=agreement.weights,
        sizes={
            "small": {"title": "distilgpt2, read and written", "pretrained": "distilbert/distilgpt2"},
            "large": {
                "title": "a LoRA adapter merged into SmolLM2-135M-Instruct",
                "pretrained": RANDOM_ADAPTER,
            },
        },
    ),
    "llama-generate": Command(
        "Llama 3.2 1B's shape, prompts of mixed lengths, greedy, 128 new tokens",
        "generate",
        _GENERATE_LINE,
        RANDOM_LLAMA,
        _chats([rows.INSTRUCTIONS, rows.DIALOGUES], rows.SHORT_SYSTEM_PROMPT),
        count=64,
        unit="chats",
        peers=(_GENERATE,),
        agreement=agreement.texts,
        sizes={"small": {"count": 1}},
        batch_size=64,
        max_new_tokens=128,
        device="cuda",
    ),
}


def time_command(command: Command, options: Namespace, folder: Path) -> None:
    """Give each side a turn in every round, on rows that are new to all of them."""
    model, file, cache = fetch_model(command.pretrained, folder), folder / "rows.jsonl", folder / "cache"
    os.environ["ETUDE_CACHE"] = str(cache)
    names = [name for name in (ETUDE, *command.peers) if _is_installed(name, options)]
    outs, sides = {name: folder / f"out-{number}" for number, name in enumerate(names)}, {}
    for name, out in outs.items():
        fields = command.device, command.precision, command.batch_size, command.max_new_tokens
        job = Job(str(model), str(file), str(out), *fields, shutil.which(options.llama_server))
        sides[name] = _start_side(name, command, job, options.cold)

    sampler, turns = Sampler(options.data, options.seed), {name: [] for name in names}
    for count in (math.ceil(_WARM_UP_SHARE * command.count), *[command.count] * options.rounds):
        write_rows(file, command.draw(sampler, count))
        for name, side in sides.items():
            for emptied in (outs[name], cache):
                shutil.rmtree(emptied, ignore_errors=True)
            outs[name].mkdir()
            turns[name].append(side.step())

    results = {}
    for name, side in sides.items():
        speeds, resident = [command.count / turn.seconds for turn in turns[name][1:]], side.finish()
        peak = turns[name][-1].count if command.device == "cuda" else resident
        agreed = "" if name == ETUDE else in_own_process(command.agreement, outs[ETUDE], outs[name])
        results[name] = Result(speeds, peak, side.start_up_seconds, agreed)
    print_results(results, command.unit)


def _is_installed(name: str, options: Namespace) -> bool:
    if name == _LLAMA_CPP and not shutil.which(options.llama_server):
        print(f"  {name} is skipped: there is no {options.llama_server}. --llama-server can name it.")
    elif name in _PEERS and (package := _PEERS[name].package) and not find_spec(package):
        print(f"  {name} is skipped: it needs `pip install {package}`.")
    else:
        return True
    return False


def _start_side(name: str, command: Command, job: Job, cold: bool) -> Side | ColdSide:
    peer, busy = _PEERS.get(name), name == BUSY
    if cold and not peer:
        words = [word.format(**job._asdict()) for word in command.line.split()]
        return ColdSide("etude", *words, stdout=Path(job.out, RESULTS), busy=busy)
    if peer and peer.convert:
        (converted := Path(f"{job.out}-model")).mkdir()
        in_own_process(peer.convert, Path(job.model), converted, job.precision)
        job = job._replace(model=str(converted))
    function = peer.function if peer else f"etude_commands:{command.function}"
    return (ColdSide if cold else Side)(
        "benchmarks.job", f"benchmarks.{function}", json.dumps(job), busy=busy
    )
