"""The README.md of a model's folder. It reads no clock, so the same run always has the same card.

What a folder holds and how to load it, read from its files, so that it is true of any export.
"""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from etude.errors import InputError
from etude.hf.backend_loading import read_backend_config
from etude.hf.convert import config_of
from etude.hf.families.base import OWN_PREFIX
from etude.hf.families.registry import FAMILIES, is_bare, kind_of, why_not_native
from etude.hf.model_config import read_model_config
from etude.hf.peft import FOLDER as LORA_FOLDER
from etude.hf.task_config import read_task_config
from etude.hf.tensor_files import LazyTensor, open_tensors, open_weights
from etude.model.config import TransformerConfig
from etude.model.task import CHOICE, CLASSIFICATION, TAGGING, TaskConfig
from etude.objectives.base import Objective
from etude.reporting.provenance import Provenance, block, front_matter, to_code_span
from etude.runs.run_folder import RunFolder
from etude.utils.files import MODEL_CARD, is_sealed, read_json, remove_own, seal, write_files
from etude.utils.summary import Summary

_KINDS = {  # what each is called, and its task on the Hugging Face hub
    "causal": ("causal language model", "text-generation"),
    "masked": ("masked language model", "fill-mask"),
    "pairs": ("masked language model", "fill-mask"),
    "infilling": ("blank-filling language model", None),
    "discriminator": ("replaced-token detector", "feature-extraction"),
    "speech": ("speech encoder", "feature-extraction"),
    CLASSIFICATION: ("text classifier", "text-classification"),
    CHOICE: ("multiple-choice model", "multiple-choice"),
    TAGGING: ("token tagger", "token-classification"),
}
_ENCODER = "text encoder", "feature-extraction"
_MOST_LABELS = 30
_FOLDER = 'folder = "."  # the path to this folder'
_TOKENIZER = "tokenizer = AutoTokenizer.from_pretrained(folder)"


class Contents(NamedTuple):
    paragraphs: list[str]  # from the card's title on
    library: str | None = None
    pipeline: str | None = None


class _Model(NamedTuple):
    model_type: str
    stock_class: str | None  # in `transformers`
    architecture: TransformerConfig
    kind: str
    task: TaskConfig | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "_Model":
        model_type, name = config["model_type"], "".join(config.get("architectures") or ())
        return cls(
            model_type,
            None if model_type.startswith(OWN_PREFIX) else name if name.isidentifier() else "AutoModel",
            read_backend_config(config)
            if why_not_native(config)
            else FAMILIES[model_type].read_config(config),
            "headless" if is_bare(config) else kind_of(config),
            read_task_config(config),
        )


def contents_of(folder: Path, merged: Mapping[str, Any] | None) -> Contents:
    try:
        model = _Model.of(merged or read_model_config(folder))
        library, form, loading = _form(folder, model, is_adapter=merged is not None)
    except InputError:  # a user's objective may export anything
        return Contents(["# Weights from Etude"])
    architecture, (name, pipeline) = model.architecture, _kind(model)
    experts = f", {architecture.experts} experts" if architecture.experts else ""
    unit = "frames" if architecture.audio else "tokens"
    description = (
        f"A {name} of the {to_code_span(model.model_type)} architecture, with {architecture.layers} "
        f"layer{'s' * (architecture.layers > 1)} of width {architecture.hidden}{experts} and a context of "
        f"{architecture.context:,} {unit}. {form}"
    )
    title = f"# {name[0].upper()}{name[1:]}" + (": LoRA adapter" if merged else "")
    return Contents([title, description, *_labels(model), *loading], library, pipeline)


def _kind(model: _Model) -> tuple[str, str | None]:
    task = model.task
    name, pipeline = _KINDS.get(model.kind, _ENCODER)
    if task and model.architecture.audio:
        name, pipeline = "speech classifier", "audio-classification"
    if task and task.problem == "regression":
        name = name.replace("classifier", "regression model")
    return name, pipeline


def _labels(model: _Model) -> list[str]:
    task = model.task
    if task is None or task.kind == CHOICE or task.problem == "regression":
        return []
    rest = f", and {len(task.labels) - _MOST_LABELS:,} more" if len(task.labels) > _MOST_LABELS else ""
    several = ", of which a row may have several" if task.problem == "multi_label" else ""
    paragraphs = [f"Its labels{several}: {', '.join(map(to_code_span, task.labels[:_MOST_LABELS]))}{rest}."]
    if task.thresholds:
        paragraphs.append(
            "A label is chosen where its probability is above its own threshold, which was chosen on the "
            "validation data. `config.json` lists them in the labels' order, as `etude_task.thresholds`."
        )
    return paragraphs


def _form(folder: Path, model: _Model, is_adapter: bool) -> tuple[str, str, list[str]]:
    """The library that loads it, a sentence on its weights, and the paragraphs that say how."""
    is_stock = model.stock_class is not None
    has_pattern = (folder / "etude_cloze.json").is_file()
    if (folder / "model.onnx").is_file():
        output = "logits" if model.task else "last hidden states, and has no head"
        return "onnx", f"This is its ONNX graph, in float32, which gives its {output}.", [_with_onnx()]
    tensors = open_tensors(folder / "adapter_model.safetensors") if is_adapter else open_weights(folder)
    weights = _weights(tensors.values())
    if is_adapter:
        loading = (
            [_with_peft(model, folder)] if is_stock else ["`peft` has no class for it: use the merged model."]
        )
        loading += ["Only Etude applies its cloze pattern, and only in the merged model."] * has_pattern
        return "peft" if is_stock else "etude", f"This folder has only what LoRA trained: {weights}", loading
    if is_stock and not has_pattern:
        return "transformers", f"It has {weights}", [_with_transformers(model)]
    reason = "Only Etude applies its cloze pattern." if is_stock else "`transformers` has no class for it."
    snippet = block("python", ["import etude", "", _FOLDER, "model = etude.load(folder)"])
    return "etude", f"It has {weights}", [reason, snippet]


def _weights(tensors: Collection[LazyTensor]) -> str:
    """With the type of the largest, since a 16-bit model may keep its norms in fp32."""
    floats = [tensor for tensor in tensors if tensor.dtype.is_floating_point]
    largest = max(floats, key=lambda tensor: math.prod(tensor.shape), default=None)
    dtype = str(largest.dtype).removeprefix("torch.") if largest else "integers"
    return f"{sum(math.prod(tensor.shape) for tensor in tensors):,} parameters, in {dtype}."


def _with_transformers(model: _Model) -> str:
    name, kind = model.stock_class, model.kind
    lines = [
        f"from transformers import AutoTokenizer, {name}",
        "",
        _FOLDER,
        _TOKENIZER,
        f"model = {name}.from_pretrained(folder)",
    ]
    inputs = '**tokenizer("The", return_tensors="pt")'
    if kind == "causal":
        length = min(40, model.architecture.context // 2)
        lines.append(f"print(tokenizer.decode(model.generate({inputs}, max_new_tokens={length})[0]))")
    elif kind != CHOICE:  # that takes a row for each choice
        lines.append(f"outputs = model({inputs})")
    return block("python", lines)


def _with_peft(model: _Model, folder: Path) -> str:
    name, head = model.stock_class, ""
    if task := model.task:
        head = f", num_labels={len(task.outputs)}, ignore_mismatched_sizes=True"
    imports, finding = [], []
    if Path(str(read_json(folder / "adapter_config.json").get("base_model_name_or_path"))).is_dir():
        imports = ["from pathlib import Path", ""]
        finding = [
            "# That path starts where the adapter was written, which is usually a folder above this one.",
            "places = (above / base for above in Path(folder).resolve().parents)",
            "base = next((str(place) for place in places if place.is_dir()), base)",
        ]
    lines = [
        *imports,
        "from peft import PeftConfig, PeftModel",
        f"from transformers import AutoTokenizer, {name}",
        "",
        _FOLDER,
        "base = PeftConfig.from_pretrained(folder).base_model_name_or_path  # or where that is now",
        *finding,
        _TOKENIZER,
        f"model = {name}.from_pretrained(base{head})",
        *["model.config.pad_token_id = tokenizer.pad_token_id"] * bool(task),
        f"model.resize_token_embeddings({model.architecture.vocab_size})",
        "model = PeftModel.from_pretrained(model, folder)",
    ]
    return block("python", lines)


def _with_onnx() -> str:
    lines = [
        "from onnxruntime import InferenceSession",
        "from transformers import AutoTokenizer",
        "",
        _FOLDER,
        _TOKENIZER,
        'model = InferenceSession(f"{folder}/model.onnx")',
        'inputs = tokenizer(["The"], return_tensors="np", return_token_type_ids=True)',
        "(outputs,) = model.run(None, {each.name: inputs[each.name] for each in model.get_inputs()})",
    ]
    return block("python", lines)


_THEIR_CARD = "README.source.md"


class ModelCard:
    def __init__(self, folder: RunFolder, objective: Objective[Any, Any]) -> None:
        """It keeps no objective, whose memory must be free when its phase ends."""
        network = objective.networks()["model"]
        self._run, self._data = folder, objective.setup.corpus.describe()
        self._merged = config_of(network) if network.lora else None

    def write(self, name: str, folder: Path, summary: Summary) -> None:
        if (folder / MODEL_CARD).exists():  # a user's objective has written its own
            return
        origin = Provenance.from_run(
            self._run.record(), summary, self._data, is_main=name in ("model", LORA_FOLDER)
        )
        write_card(folder, origin, self._merged if name == LORA_FOLDER else None)
        keep_users_card(self._run.path / name, folder)


def write_card(folder: Path, origin: Provenance, merged: Mapping[str, Any] | None = None) -> None:
    """Last of a folder's files. An adapter has no config, and comes with that of the `merged` model."""
    contents = contents_of(folder, merged)
    metadata = {
        "library_name": contents.library,
        "pipeline_tag": contents.pipeline,
        "base_model": origin.base_model,
        "tags": ["etude"],
    }
    parts = [front_matter({key: value for key, value in metadata.items() if value}), *contents.paragraphs]
    if (folder / _THEIR_CARD).is_file():
        parts.append(f"The model that this was exported from has [a card of its own]({_THEIR_CARD}).")
    parts += [f"## {title}\n\n{text}" for title, text in origin.sections.items()]
    write_files(folder, {MODEL_CARD: seal("\n\n".join(parts) + "\n")})


def copy_users_card(source: Path, folder: Path) -> None:
    """It may have a licence, but need not be true of an export, and so goes beside the export's own."""
    for path in (source / MODEL_CARD, source / _THEIR_CARD):
        if path.is_file() and not is_sealed(path):
            (folder / _THEIR_CARD).write_bytes(path.read_bytes())
            return


def keep_users_card(replaced: Path, folder: Path) -> None:
    """Before `folder` is published as `replaced`, which would take any README.md there for an old card."""
    if (replaced / MODEL_CARD).exists() and not is_sealed(replaced / MODEL_CARD):
        remove_own(replaced, lambda name: name != MODEL_CARD and (folder / name).exists())
