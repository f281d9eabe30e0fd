"""Exporting a network as a model folder that `transformers` loads, and a supernet's sub-model as a network.

An export's config, generation config and tokenizer are its base model's, but for what training changed.
"""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Size, Tensor

from etude.data.text.tokenizer import GENERIC_CLASS, TEMPLATE_FILE, Tokenizer
from etude.errors import ModelError
from etude.hf.backend.loading import read_backend_config, transformers_errors
from etude.hf.convert import export_config, export_tensors
from etude.hf.download import CONFIG_FILE, GENERATION_FILE, WEIGHTS_FILE
from etude.hf.families.encoders import BERT
from etude.hf.families.etude_only import SLICED_BERT
from etude.hf.families.registry import FAMILIES, why_not_native
from etude.hf.import_model import FORMAT, SavedModel
from etude.hf.inheritance import PROCESSOR_FILES, to_id_list
from etude.hf.task_config import write_cloze
from etude.hf.tensor_files import LazyTensor, name_suffix, write_tensors
from etude.hf.text_section import text_section
from etude.hf.vocabulary_files import ctc_files, marian_files
from etude.model.config import WAVE_ENCODER, TransformerConfig
from etude.model.encoder_decoder import EncoderDecoder
from etude.model.lazy_weights import Source, build_on_meta, defer
from etude.model.lora import merge_lora
from etude.model.networks import Inheritance, Inherited, NativeNetwork, Network
from etude.model.supernet import Shape, slice_parameter
from etude.tasks.registry import TASKS, network_class
from etude.utils.files import to_json, write_files

# What a dtype must allow a regression's outputs, in standard deviations of the target.
_MIN_VALUES_PER_DEVIATION = 20
_MAX_DEVIATIONS_FROM_MEAN = 10


class ConvertedModel(SavedModel):
    """A model that is kept in another form, and gets the Hugging Face format by being exported."""

    def tensors(self) -> dict[str, LazyTensor]:
        return export_tensors(self.network())

    @contextmanager
    def as_folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="etude-", ignore_cleanup_errors=True) as folder:
            write_model(Path(folder), self.network(), self.tokenizer(), torch.float32)
            yield Path(folder)


def write_model(
    folder: Path, network: Network, tokenizer: Tokenizer, dtype: torch.dtype | None = None
) -> None:
    """Write a model folder: the weights, the config, the tokenizer, and all that the network inherited.

    Without a `dtype`, the weights take `default_export_dtype`, but for those that the base model had in fp32.
    """
    folder.mkdir(exist_ok=True)
    inheritance = network.inheritance or Inheritance({}, Inherited())
    kept_in_fp32 = () if dtype else inheritance.inherited.kept_in_fp32
    dtype = dtype or default_export_dtype(network)
    _write_weights(folder, network, inheritance.tensors().get(WEIGHTS_FILE, {}), dtype, kept_in_fp32)

    config = _config_with_token_ids(network, tokenizer)
    config |= {"dtype": str(dtype).removeprefix("torch."), "etude_format": FORMAT}
    for name, section in config.items():  # the parts of a multimodal model
        if name.endswith("_config") and isinstance(section, dict) and "dtype" in section:
            section["dtype"] = config["dtype"]
    files = {CONFIG_FILE: to_json(dict(sorted(config.items()))), **tokenizer_files(network, tokenizer)}
    write_inherited_files(folder, inheritance)
    template = tokenizer.settings.get("chat_template")
    if isinstance(template, str) and inheritance.inherited.files.keys() & PROCESSOR_FILES:
        # A processor reads its template from one of these two files, and not from the tokenizer's settings.
        (folder / "chat_template.json").unlink(missing_ok=True)
        files[TEMPLATE_FILE] = template
    write_files(folder, files)
    write_cloze(folder, network.cloze)


def write_inherited_files(folder: Path, inheritance: Inheritance) -> None:
    """Write the files that the base model had for other libraries or modalities."""
    files = {name: to_json(value) for name, value in inheritance.inherited.files.items()}
    files.pop(GENERATION_FILE, None)  # which only a causal model has, and training may change
    modules = {name: tensors for name, tensors in inheritance.tensors().items() if name != WEIGHTS_FILE}
    for name in (*files, *modules):
        (folder / name).parent.mkdir(exist_ok=True)
    write_files(folder, files)
    for name, tensors in modules.items():
        write_tensors(folder / name, {key: LazyTensor.of(values) for key, values in tensors.items()})


def default_export_dtype(network: Network) -> torch.dtype:
    """Return the dtype of the network's base model, or fp32 for a regression that needs it.

    A regression's shift and scale are merged into its head, so the dtype must hold the outputs themselves.
    In bf16 a year such as 1995 is a multiple of 8, and in fp16 a price of 70,000 is infinite.
    """
    inherited = network.inheritance.inherited if network.inheritance else Inherited()
    dtype: torch.dtype = getattr(torch, inherited.dtype)
    if task := network.architecture.task:
        limits, mean = torch.finfo(dtype), abs(task.shift)
        too_coarse = _MIN_VALUES_PER_DEVIATION * limits.eps * mean > task.scale
        if too_coarse or mean + _MAX_DEVIATIONS_FROM_MEAN * task.scale > limits.max:
            return torch.float32
    return dtype


def export_tokenizer(network: Network, tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer to export: of the generic class, if the run joined text pairs with an end token.

    Some classes, such as GPT-NeoX's, build their own rule for pairs as they load, and would drop that token.
    """
    task = network.architecture.task
    reads_pairs = task is not None and (TASKS[task.kind].reads_pairs or len(task.text_columns) > 1)
    if reads_pairs and tokenizer.affixes == ([], []):
        return tokenizer.with_settings(tokenizer_class=GENERIC_CLASS)
    return tokenizer


def tokenizer_files(network: Network, tokenizer: Tokenizer) -> dict[str, str | bytes]:
    """Return the tokenizer's files, and the generation config of a model that generates.

    The tokenizer truncates at what the network reads, unless it has a lower limit that still applies.
    """
    base, architecture = network.inheritance.config if network.inheritance else {}, network.architecture
    if "model_type" in base and not architecture.audio:
        read = read_backend_config if why_not_native(base) else FAMILIES[base["model_type"]].read_config
        if architecture.context > read(base).context:
            tokenizer = tokenizer.with_settings(model_max_length=architecture.context)
    if architecture.body == WAVE_ENCODER:
        return ctc_files(architecture, masks_padding=network.hf_model.config.feat_extract_norm == "layer")
    tokenizer = tokenizer.with_max_length(network.seq_len)
    files = marian_files(tokenizer) if tokenizer.sentencepiece else dict[str, str | bytes](tokenizer.files())
    if isinstance(network, EncoderDecoder):
        files[GENERATION_FILE] = to_json(network.generation)
    if network.kind == "causal":
        files[GENERATION_FILE] = to_json(_generation_config(network, tokenizer))
    return files


def _write_weights(
    folder: Path, network: Network, extra: dict[str, Tensor], dtype: torch.dtype, kept_in_fp32: Sequence[str]
) -> None:
    """Write the weights with LoRA merged, and beside them the `extra` tensors as they are."""
    tensors = {
        name: tensor._replace(dtype=torch.float32 if name_suffix(name) in kept_in_fp32 else dtype)
        for name, tensor in export_tensors(network).items()
    }
    model = network.hf_model
    if model is None:
        write_tensors(folder / WEIGHTS_FILE, tensors | {name: LazyTensor.of(t) for name, t in extra.items()})
        return
    # `save_pretrained` undoes any renaming that it did on loading. It needs the buffers and tied names too.
    merged = {
        model.get_parameter(name): tensor.read().to("cpu", tensor.dtype) for name, tensor in tensors.items()
    }
    live = model.state_dict(keep_vars=True)
    state = {name: merged.get(value, value) for name, value in live.items() if ".lora." not in name}
    with transformers_errors():
        model.save_pretrained(folder, state_dict=state | extra)


def _config_with_token_ids(network: Network, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the network's HF config, with the tokenizer's special tokens where it lacks them."""
    config, architecture = export_config(network), network.architecture
    if architecture.audio:
        return config
    ids = _special_token_ids(tokenizer)
    end, pad = ids["eos_token_id"], ids["pad_token_id"]
    if pad == end and architecture.task is None:
        ids["pad_token_id"] = None  # or `transformers` would freeze the end token's embedding
    text = text_section(config)  # a multimodal model keeps its token ids there
    given = _valid_fields(text, architecture.vocab_size)
    text |= {name: id_ for name, id_ in ids.items() if name not in given}
    if architecture.causal and architecture.task and pad is not None:
        text["pad_token_id"] = pad  # by which a decoder's classifier finds the end of each row
    if network.kind == "causal" and end is not None:
        ends = text["eos_token_id"]
        text["eos_token_id"] = _add_end_ids(ends, [end]) if isinstance(ends, list) else end
    return config


def _generation_config(network: Network, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the base model's generation config, with every token that it or the training ends answers on."""
    vocab_size = network.architecture.vocab_size
    inherited: Any = network.inheritance.inherited.files.get(GENERATION_FILE) if network.inheritance else None
    given = _valid_fields(inherited or {}, vocab_size)
    # That mark lets `transformers` rebuild the file from config.json, which lacks the added end tokens.
    given.pop("_from_model_config", None)
    ends = _add_end_ids(given.get("eos_token_id"), [id_ for id_ in tokenizer.stop_ids if id_ < vocab_size])
    return _special_token_ids(tokenizer) | given | {"eos_token_id": ends}


def _special_token_ids(tokenizer: Tokenizer) -> dict[str, int | None]:
    return {f"{role}_token_id": tokenizer.special_id(role) for role in ("bos", "eos", "pad")}


def _valid_fields(fields: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Drop the fields that are None, and token ids beyond the vocabulary, which a class's defaults can be."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None
        and not (name.endswith("_token_id") and isinstance(value, int) and value >= vocab_size)
    }


def _add_end_ids(eos_token_id: Any, ends: Sequence[int]) -> Any:
    """Return an `eos_token_id`, which is one id or a list of them, extended to include `ends`."""
    known = to_id_list(eos_token_id)
    lacking = [id_ for id_ in ends if id_ not in known]
    if not lacking:
        return eos_token_id
    return lacking + known if len(lacking + known) > 1 else lacking[0]


def can_be_sliced(architecture: TransformerConfig) -> bool:
    """Return whether sub-models can be cut from this architecture, as from a BERT without experts."""
    return architecture.family in (BERT.model_type, SLICED_BERT.model_type) and not architecture.experts


def sub_model_config(supernet: TransformerConfig, shape: Shape) -> TransformerConfig:
    """Return the config of the sub-model of this shape: a stock BERT if its heads add up to `hidden`."""
    return replace(
        supernet,
        family=BERT.model_type if shape.qkv == shape.hidden else SLICED_BERT.model_type,
        layers=shape.layers,
        hidden=shape.hidden,
        ffn=shape.ffn,
        heads=shape.heads,
        kv_heads=shape.heads,
        head_dim=shape.qkv // shape.heads,
        task=supernet.task and replace(supernet.task, shift=0.0, scale=1.0),
    )


def extract_sub_model(network: Network, shape: Shape) -> NativeNetwork:
    """Return the sub-model of this shape. Its weights are deferred slices of the network's exported ones."""
    if not can_be_sliced(network.architecture) or network.cloze:
        raise ModelError("Only a BERT without experts or a cloze pattern has sub-models.")
    architecture, sources = sub_model_config(network.architecture, shape), merge_lora(network)
    sub_model = build_on_meta(network_class(network.kind, architecture), architecture)
    head_dims = network.architecture.head_dim, architecture.head_dim
    for name, parameter in sub_model.named_parameters():
        source = sources[network.get_parameter(name)]
        defer(parameter, partial(_read_slice, name, source, parameter.shape, head_dims))
    inheritance = network.inheritance
    if inheritance and shape.hidden != network.architecture.hidden:
        # A pooler and the modules of sentence-transformers fit only the hidden size that they were made for.
        inheritance = Inheritance(inheritance.config, replace(inheritance.inherited, files={}, companions=()))
    sub_model.inheritance = inheritance
    return sub_model


def _read_slice(name: str, source: Source, shape: Size, head_dims: tuple[int, int]) -> Tensor:
    return slice_parameter(name, source(), shape, head_dims)
