"""Model folders as `transformers` reads and writes them.

A config that ties the output layer to the token table, beside weights that have two different ones.

An export's config, generation config and tokenizer: the base model's, but for what training changed.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from etude.data.text.tokenizer import GENERIC_CLASS, TEMPLATE_FILE, Tokenizer
from etude.errors import ModelError, error_context
from etude.hf.backend import HFModel
from etude.hf.backend_loading import find_tied_tensors, transformers_errors
from etude.hf.convert import (
    canonical_names,
    check_depth,
    export_config,
    export_tensors,
    import_tensors,
    network_from_config,
)
from etude.hf.download import GENERATION_FILE, WEIGHT_FILES
from etude.hf.families.registry import FAMILIES, is_headless, read_kind, why_not_native
from etude.hf.inheritance import PROCESSOR_FILES
from etude.hf.model_config import CONFIG_FILE, FORMAT, read_model_config
from etude.hf.task_config import read_cloze, write_cloze
from etude.hf.tensor_files import LazyTensor, name_suffix, open_weights, write_tensors
from etude.model.attachments import Inheritance, Inherited
from etude.model.freezing import merge_lora
from etude.model.networks import NativeNetwork, Network
from etude.tasks.registry import TASKS
from etude.utils.files import display_path, to_json, write_files

_UNIT_STEPS = 20  # the fewest values that a regression's outputs must be able to take within one deviation
_FARTHEST_OUTPUT = 10  # in deviations from the mean


def tied_as_saved(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
    """The config, untied if the weights are. `transformers` too believes the weights."""
    pair = find_tied_tensors(config, tensors) if why_not_native(config) else _own_pair(config, tensors)
    if len(pair) != 2 or torch.equal(*(tensor.read().float() for tensor in pair)):
        return dict(config)
    untied = {"tie_word_embeddings": False}
    nested = {"text_config": config["text_config"] | untied} if config.get("text_config") else {}
    return {**config, **untied, **nested}


def _own_pair(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> list[LazyTensor]:
    family = FAMILIES[config["model_type"]]
    if not family.read_config(config).tie_embeddings:
        return []
    saved = canonical_names(family, tensors)
    return [tensors[saved[name]] for name in family.tied_names() if name in saved]


def exported_config(network: Network, tokenizer: Tokenizer) -> dict[str, Any]:
    config = export_config(network)
    if network.architecture.audio:
        return config
    ids = _token_ids(tokenizer)
    # With the end token as its pad id, `transformers` would freeze that token's embedding. But a
    # decoder's classifier finds the end of each row by that id.
    finds_ends = network.architecture.causal and network.architecture.task is not None
    if ids["pad_token_id"] == ids["eos_token_id"] and network.architecture.task is None:
        ids["pad_token_id"] = None
    text = config.get("text_config") or config  # a multimodal model keeps its token ids there
    own = _within(text, network.architecture.vocab_size)
    text |= {name: id_ for name, id_ in ids.items() if own.get(name) is None}
    if finds_ends and ids["pad_token_id"] is not None:
        text["pad_token_id"] = ids["pad_token_id"]
    if network.kind == "causal" and (end := ids["eos_token_id"]) is not None:
        several = isinstance(text["eos_token_id"], list)
        text["eos_token_id"] = _with_ends(text["eos_token_id"], [end]) if several else end
    return config


def exported_generation_config(network: Network, tokenizer: Tokenizer) -> dict[str, Any]:
    """With every token that ends an answer, whether the base model or the training made it one."""
    inherited: Any = network.inheritance.inherited.files.get(GENERATION_FILE) if network.inheritance else None
    given = _within(inherited or {}, network.architecture.vocab_size)
    # That mark lets `transformers` rebuild the file from config.json, which lacks the added end tokens.
    given.pop("_from_model_config", None)
    stops = [id_ for id_ in tokenizer.stop_ids if id_ < network.architecture.vocab_size]
    ends = _with_ends(given.get("eos_token_id"), stops)
    return _token_ids(tokenizer) | given | {"eos_token_id": ends}


def export_tokenizer(network: Network, tokenizer: Tokenizer) -> Tokenizer:
    """It names its base's class, unless the model reads pairs that the run parted with an end token.

    Some classes, such as GPT-NeoX's, build their own rule for pairs as they load, and would drop that token.
    """
    task = network.architecture.task
    reads_pairs = task is not None and (TASKS[task.kind].reads_pairs or len(task.text_columns) > 1)
    if reads_pairs and tokenizer.affixes == ([], []):
        return tokenizer.with_settings(tokenizer_class=GENERIC_CLASS)
    return tokenizer


def _token_ids(tokenizer: Tokenizer) -> dict[str, int | None]:
    return {f"{role}_token_id": tokenizer.special_id(role) for role in ("bos", "eos", "pad")}


def _within(fields: Mapping[str, Any], vocab_size: int) -> dict[str, Any]:
    """Those that are set, but for the ids of tokens that do not exist, which a class's defaults can be."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None
        and not (name.endswith("_token_id") and isinstance(value, int) and value >= vocab_size)
    }


def _with_ends(field: Any, ends: Sequence[int | None]) -> Any:
    """An `eos_token_id`, which is one id or a list of them, that includes these `ends`."""
    known = field if isinstance(field, list) else [] if field is None else [field]
    if not (lacking := [id_ for id_ in ends if id_ is not None and id_ not in known]):
        return field
    return lacking + known if len(lacking + known) > 1 else lacking[0]


def default_export_dtype(network: Network) -> torch.dtype:
    """The type that it is written in by default: that of the model which it was made from.

    A regression's unit is folded into its head, so one whose outputs that type cannot hold stays in fp32.
    In bf16 a year such as 1995 is a multiple of 8, and in fp16 a price of 70,000 is infinite.
    """
    inherited = network.inheritance.inherited if network.inheritance else Inherited()
    dtype: torch.dtype = getattr(torch, inherited.dtype)
    if task := network.architecture.task:
        limits, mean = torch.finfo(dtype), abs(task.shift)
        if _UNIT_STEPS * limits.eps * mean > task.scale or mean + _FARTHEST_OUTPUT * task.scale > limits.max:
            return torch.float32
    return dtype


def write_model(
    folder: Path, network: Network, tokenizer: Tokenizer, dtype: torch.dtype | None = None
) -> None:
    """With all that it inherited. Without a `dtype`, the weights take its `default_export_dtype`."""
    folder.mkdir(exist_ok=True)
    inheritance = network.inheritance or Inheritance({}, Inherited())
    wide = () if dtype else inheritance.inherited.kept_in_fp32
    dtype = dtype or default_export_dtype(network)

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if name_suffix(name) in wide else dtype

    companions = inheritance.tensors().get(WEIGHT_FILES[0], {})
    if network.hf_model is None:
        tensors = {
            name: each._replace(dtype=dtype_of(name)) for name, each in export_tensors(network).items()
        }
        tensors |= {name: LazyTensor.of(each) for name, each in companions.items()}
        write_tensors(folder / WEIGHT_FILES[0], tensors)
    else:
        sources = merge_lora(network)
        own = ((name, each) for name, each in network.hf_model.named_parameters() if each in sources)
        folded = {parameter: sources[parameter]().to(dtype_of(name)) for name, parameter in own}
        live = network.hf_model.state_dict(keep_vars=True).items()
        state = {name: folded.get(value, value) for name, value in live if ".lora." not in name}
        with transformers_errors():
            network.hf_model.save_pretrained(folder, state_dict=state | companions)
    config = exported_config(network, tokenizer)
    config |= {"dtype": str(dtype).removeprefix("torch."), "etude_format": FORMAT}
    for name, section in config.items():  # the parts of a multimodal model
        if name.endswith("_config") and isinstance(section, dict) and "dtype" in section:
            section["dtype"] = config["dtype"]
    files = {CONFIG_FILE: to_json(dict(sorted(config.items())))} | tokenizer.with_max_length(
        network.seq_len
    ).files()
    if network.kind == "causal":
        files[GENERATION_FILE] = to_json(exported_generation_config(network, tokenizer))
    write_inherited_files(folder, inheritance)
    template = tokenizer.settings.get("chat_template")
    if isinstance(template, str) and inheritance.inherited.files.keys() & PROCESSOR_FILES:
        # A processor reads its template from one of these two files, and not from the tokenizer's settings.
        (folder / "chat_template.json").unlink(missing_ok=True)
        files[TEMPLATE_FILE] = template
    write_files(folder, files)
    write_cloze(folder, network.cloze)


def write_inherited_files(folder: Path, inheritance: Inheritance) -> None:
    """Those that the base model had for other libraries or modalities."""
    files = {name: to_json(value) for name, value in inheritance.inherited.files.items()}
    files.pop(GENERATION_FILE, None)  # which only a causal model has, and training may change
    modules = {name: tensors for name, tensors in inheritance.tensors().items() if name != WEIGHT_FILES[0]}
    for name in (*files, *modules):
        (folder / name).parent.mkdir(exist_ok=True)
    write_files(folder, files)
    for name, tensors in modules.items():
        write_tensors(folder / name, {key: LazyTensor.of(values) for key, values in tensors.items()})


def read_network(folder: Path, headless: bool = False) -> Network:
    """Deferred, and whole: a missing weight is an error, unless it is of a head that the class lacks."""
    config = read_model_config(folder)
    try:
        with error_context(display_path(folder)):
            return _read_network(folder, config, headless)
    except ModelError:
        if not headless and is_headless(config):
            return read_network(folder, headless=True)
        raise


def _read_network(folder: Path, config: Mapping[str, Any], headless: bool) -> Network:
    network: Network
    config = tied_as_saved(config, tensors := open_weights(folder))
    kind = NativeNetwork.kind if headless else read_kind(config)
    if why_not_native(config):
        network, loading = HFModel.from_folder(folder, config, kind)
        if missing := [name for name in loading.new if not (headless and name.startswith("pooler"))]:
            raise ModelError(f"The weights lack {missing[0]}, which config.json implies.")
    else:
        check_depth(config, tensors)
        network = network_from_config(config, kind=kind)
        assert isinstance(network, NativeNetwork)
        loading = import_tensors(network, tensors)
    network.unused_tensors = loading.unused
    network.cloze = None if headless else read_cloze(folder, network)
    return network
