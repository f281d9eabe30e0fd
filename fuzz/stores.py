"""Fuzz token stores, checkpoints, model folders and run folders: valid ones, with one file changed.

An input's first byte chooses the file. The rest is an index itself, or edits to the values of a JSON file or
of a safetensors header, since random bytes would seldom get past the JSON parser.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import atheris
import torch
from safetensors.torch import save_file

with atheris.instrument_imports(
    include=["etude.hf", "etude.runs", "etude.assembly", "etude.data.text.token_store", "etude.workflows"]
):
    import etude
    from etude.assembly.load_model import load_model
    from etude.assembly.open_run import BranchParent
    from etude.data.text.token_store import StoreWriter, TokenStore, TokenView
    from etude.runs.checkpoint import Checkpoint
    from etude.runs.run_folder import RunFolder
    from etude.utils.files import file_digest

from fuzz import run

_VALUES = (
    *(None, True, False, 0, 1, -1, 2, 3, 7, 8, 64, 2**20, 2**31, 2**63, 10**30, 0.5, 1e300, float("nan")),
    *("", "1", "..", "../x", "\0", "mix", "lstm", "tagging", "choice", "bert", "gpt2", "mixtral", "etude_xl"),
    *([], [0], [-1, 2], ["a"], [[]], {}, {"a": 1}, {"0": "a"}),
)
_CHECKPOINT = Path("classify/checkpoints/step-1")
_CASES: list[tuple[Path, Callable[[], object]]] = []


def _read_store() -> None:
    store = TokenStore(Path("store"))
    store.verify()
    assert store.document_lengths().sum() == len(store)
    if len(store):
        view = TokenView.of(store)
        assert view.read(0, len(view))[1].sum() == len(view.document_lengths())


def _use_model(folder: Path) -> None:
    model = load_model(str(folder), "cpu")
    if model.network.architecture.task or model.network.cloze:
        model.predict(["a cat"])
    else:
        model.generate("a", max_new_tokens=2, temperature=0)


def _use_checkpoint(folder: Path) -> None:
    """Use a checkpoint under checksums that agree with it, or no change would get past them."""
    manifest = folder / "manifest.json"
    valid = manifest.read_bytes()
    checksums = {name: file_digest(folder / name) for name in json.loads(valid)["sha256"]}
    manifest.write_text(json.dumps({"format": 1, "sha256": checksums}))
    try:
        parent = BranchParent.find(folder)
        parent.schedule.factor(parent.progress.step)
        _use_model(folder)
    finally:
        manifest.write_bytes(valid)


def _read_shards() -> None:
    for tensor in Checkpoint(Path("split")).tensors("weights").values():
        assert tensor.read().shape == tensor.shape


def _read_run() -> None:
    folder = RunFolder(Path("classify"))
    folder.record(), folder.summary(), folder.config()
    etude.train(folder.config_file, quiet=True)


def _edit_value(value: Any, choices: atheris.FuzzedDataProvider) -> Any:
    """Return a JSON value with one value somewhere inside it replaced or left out."""
    if not (isinstance(value, dict | list) and value) or choices.ConsumeIntInRange(0, 15) == 15:
        return choices.PickValueInList(list(_VALUES))
    key = choices.PickValueInList(list(value) if isinstance(value, dict) else list(range(len(value))))
    value = value.copy()
    if choices.ConsumeIntInRange(0, 7) == 7:
        del value[key]
    elif key == "DCP_SHARDING_INFO" and str(value[key]).startswith("{") and isinstance(value[key], str):
        value[key] = json.dumps(_edit_value(json.loads(value[key]), choices))
    else:
        value[key] = _edit_value(value[key], choices)
    return value


def _edit_file(path: Path, valid: bytes, content: bytes) -> bytes:
    """Return a file's `valid` bytes, changed as the fuzzer's `content` says."""
    if path.suffix == ".idx":
        return content
    start, end = (0, len(valid)) if path.suffix == ".json" else (8, 8 + int.from_bytes(valid[:8], "little"))
    value, choices = json.loads(valid[start:end]), atheris.FuzzedDataProvider(content)
    for _ in range(choices.ConsumeIntInRange(1, 2)):
        value = _edit_value(value, choices)
    text = json.dumps(value).encode()
    return text if path.suffix == ".json" else len(text).to_bytes(8, "little") + text + valid[end:]


def target(content: bytes) -> None:
    """Change one file, use it, and restore it."""
    if content:
        path, use = _CASES[content[0] % len(_CASES)]
        valid = path.read_bytes()
        path.write_bytes(_edit_file(path, valid, content[1:]))
        try:
            use()
        finally:
            path.write_bytes(valid)


def _write_valid_files() -> None:
    rows = [{"text": f"a {word} {n}", "label": word} for n in range(20) for word in ("cat", "dog")]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    quick = {"data.train": "rows.jsonl", "data.seq_len": 16, "train.steps": 1, "train.device": "cpu"}
    small = {"model.layers": 1, "model.hidden": 8, "model.heads": 2, "tokenizer.vocab_size": 260}
    cloze = {"objective.pattern": "[PROMPT] {text} [MASK]", "objective.label_words": "cat=c,dog=d"}
    for recipe, settings in {
        "gpt": small | {"model.experts": 2},
        "xl": small,
        "bert": small,
        "classify": {"model.pretrained": "bert", "model.lora.rank": 1},
        "cloze": {"model.pretrained": "bert"} | cloze,
    }.items():
        etude.train(recipe, quiet=True, out=recipe, **quick, **settings)
    with StoreWriter(Path("store"), 100) as writer:
        for document in ([1, 2, 3], [4], [5, 6]):
            writer.extend(document)
            writer.end_document()
    Path("split/weights").mkdir(parents=True)
    for index in range(2):
        header = {"DCP_SHARDING_INFO": json.dumps({"table": {"saved_offsets": [2 * index, 0]}})}
        save_file({"table": torch.ones(2, 3)}, f"split/weights/{index}.safetensors", header)
    indexed = shutil.copytree("gpt/model", Path("indexed"))
    (indexed / "model.safetensors").rename(indexed / "part.safetensors")
    (indexed / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part.safetensors"}}')


def prepare() -> Iterator[bytes]:
    """Train the tiny runs whose files are fuzzed, and yield an input for each file."""
    _write_valid_files()
    _CASES.extend([(Path("store.idx"), _read_store), (Path("split/weights/1.safetensors"), _read_shards)])
    _CASES.extend((Path("classify", name), _read_run) for name in ("etude-run.json", "summary.json"))
    _CASES.append((_CHECKPOINT / "manifest.json", Checkpoint(_CHECKPOINT).verify))
    for path in (_CHECKPOINT / "state.json", *Path().glob("c*/checkpoints/step-1/model.json")):
        _CASES.append((path, partial(_use_checkpoint, path.parent)))
    models = ["gpt/model/config.json", "xl/model/config.json", "classify/model/config.json"]
    models += [f"gpt/model/{name}.json" for name in ("tokenizer", "tokenizer_config", "generation_config")]
    models += [
        "xl/model/model.safetensors",
        "cloze/model/etude_cloze.json",
        "indexed/model.safetensors.index.json",
    ]
    _CASES.extend((path, partial(_use_model, path.parent)) for path in map(Path, models))
    for _, use in _CASES:  # or a fault of this file would pass for a refusal
        use()
    yield b"\0" + Path("store.idx").read_bytes()
    yield from (bytes([case, *[fill] * 12]) for case in range(1, len(_CASES)) for fill in (1, 2))


if __name__ == "__main__":
    run(prepare, target, "-max_len=128", "-len_control=0", "-rss_limit_mb=3000")
