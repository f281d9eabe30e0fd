"""Token stores, checkpoints, model folders and run folders: sound ones, with one file changed.

An input's first byte chooses the file. The rest is an index itself, or edits to the values of a JSON
file or of a safetensors header, since random bytes would seldom get past the JSON parser.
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
    include=["etude.hub", "etude.engine", "etude.data.text.token_store", "etude.workflows"]
):
    import etude
    from etude.assembly.branch import BranchParent
    from etude.assembly.load_model import load_model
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


def read_store() -> None:
    store = TokenStore(Path("store"))
    store.verify()
    assert store.document_lengths().sum() == len(store)
    if len(store):
        view = TokenView.of(store)
        assert view.read(0, len(view))[1].sum() == len(view.document_lengths())


def use_model(folder: Path) -> None:
    model = load_model(str(folder), "cpu")
    if model.network.architecture.task or model.network.cloze:
        model.predict(["a cat"])
    else:
        model.generate("a", max_new_tokens=2, temperature=0)


def use_checkpoint(folder: Path) -> None:
    """Under checksums that agree, or no change would get past them."""
    manifest = folder / "manifest.json"
    sound = manifest.read_bytes()
    checksums = {name: file_digest(folder / name) for name in json.loads(sound)["sha256"]}
    manifest.write_text(json.dumps({"format": 1, "sha256": checksums}))
    try:
        parent = BranchParent.find(folder)
        parent.schedule.factor(parent.progress.step)
        use_model(folder)
    finally:
        manifest.write_bytes(sound)


def read_pieces() -> None:
    for tensor in Checkpoint(Path("split")).tensors("weights").values():
        assert tensor.read().shape == tensor.shape


def read_run() -> None:
    folder = RunFolder(Path("classify"))
    folder.record(), folder.summary(), folder.config()
    etude.train(folder.config_file, quiet=True)


def edited(value: Any, choices: atheris.FuzzedDataProvider) -> Any:
    """With one value somewhere inside replaced, or left out."""
    if not (isinstance(value, dict | list) and value) or choices.ConsumeIntInRange(0, 15) == 15:
        return choices.PickValueInList(list(_VALUES))
    key = choices.PickValueInList(list(value) if isinstance(value, dict) else list(range(len(value))))
    value = value.copy()
    if choices.ConsumeIntInRange(0, 7) == 7:
        del value[key]
    elif key == "DCP_SHARDING_INFO" and str(value[key]).startswith("{") and isinstance(value[key], str):
        value[key] = json.dumps(edited(json.loads(value[key]), choices))
    else:
        value[key] = edited(value[key], choices)
    return value


def changed(path: Path, sound: bytes, content: bytes) -> bytes:
    if path.suffix == ".idx":
        return content
    end = len(sound) if path.suffix == ".json" else 8 + int.from_bytes(sound[:8], "little")
    value, choices = (
        json.loads(sound[8 * (path.suffix != ".json") : end]),
        atheris.FuzzedDataProvider(content),
    )
    for _ in range(choices.ConsumeIntInRange(1, 2)):
        value = edited(value, choices)
    text = json.dumps(value).encode()
    return text if path.suffix == ".json" else len(text).to_bytes(8, "little") + text + sound[end:]


def target(content: bytes) -> None:
    if content:
        path, use = _CASES[content[0] % len(_CASES)]
        sound = path.read_bytes()
        path.write_bytes(changed(path, sound, content[1:]))
        try:
            use()
        finally:
            path.write_bytes(sound)


def _write_sound_files() -> None:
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
    _write_sound_files()
    _CASES.extend([(Path("store.idx"), read_store), (Path("split/weights/1.safetensors"), read_pieces)])
    _CASES.extend((Path("classify", name), read_run) for name in ("etude-run.json", "summary.json"))
    _CASES.append((_CHECKPOINT / "manifest.json", Checkpoint(_CHECKPOINT).verify))
    for path in (_CHECKPOINT / "state.json", *Path().glob("c*/checkpoints/step-1/model.json")):
        _CASES.append((path, partial(use_checkpoint, path.parent)))
    models = ["gpt/model/config.json", "xl/model/config.json", "classify/model/config.json"]
    models += [f"gpt/model/{name}.json" for name in ("tokenizer", "tokenizer_config", "generation_config")]
    models += [
        "xl/model/model.safetensors",
        "cloze/model/etude_cloze.json",
        "indexed/model.safetensors.index.json",
    ]
    _CASES.extend((path, partial(use_model, path.parent)) for path in map(Path, models))
    for _, use in _CASES:  # or a fault of this file would pass for a refusal
        use()
    yield b"\0" + Path("store.idx").read_bytes()
    yield from (bytes([case, *[fill] * 12]) for case in range(1, len(_CASES)) for fill in (1, 2))


if __name__ == "__main__":
    run(prepare, target, "-max_len=128", "-len_control=0", "-rss_limit_mb=3000")
