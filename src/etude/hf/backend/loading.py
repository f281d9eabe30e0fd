"""For the transformers backend: reading a model's config, and having `transformers` build or load it.

No code from the hub is ever run, and the library's failures become `ModelError`s.
"""

import math
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from etude.config.schema import BACKEND_FAMILY
from etude.config.settings import validate_stored
from etude.errors import EtudeError, ModelError, first_line
from etude.hf.backend.deferred import defer_stand_ins, make_stand_ins, parameters_on_meta
from etude.hf.limits import FINITE, validate_option
from etude.hf.task_config import CLASS_ENDINGS, read_task_config
from etude.hf.tensor_files import (
    LazyTensor,
    is_in_a_block,
    is_mtp_tensor,
    name_suffix,
    open_weights,
    without_constants,
)
from etude.hf.text_section import text_section
from etude.model.config import CHOICE, CLASSIFICATION, CTC, SEQ2SEQ, SPEECH_SEQ2SEQ, WAVE, TransformerConfig
from etude.model.lazy_weights import defer, get_source, set_values, swap_values
from etude.model.networks import NativeNetwork
from etude.ops.storage import import_bitsandbytes
from etude.tasks.registry import TASKS, find_only_task
from etude.utils.formatting import format_count

INHERITANCE = "etude_inheritance"  # a field of the configs that runs store, and of no model folder's
_TIED = "tie_word_embeddings"  # T5's config class sets it to true, whatever it was
_DROPOUT_FIELD = re.compile(r".*(dropout(_prob|_rate)?|pdrop)")
# What `transformers` may make beyond a folder's weights: a new head; masks and position encodings.
_SPARE_PARAMETERS = 2**24
_SPARE_BUFFERS = 2**28
# The first T5 checkpoints have it, though no T5 has ever read it.
_STRAY_T5_TENSOR = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"


def language_kind(config: Mapping[str, Any]) -> str:
    """Return whether the architecture is a `causal` or a `masked` language model, or else its only task."""
    if task := find_only_task(config):
        return task.kind
    from transformers.models.auto import modeling_auto

    classes, model_type = config.get("architectures") or (), config.get("model_type")
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    masked = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(model_type)
    if is_multimodal(config):
        return "causal"
    if config.get("is_encoder_decoder") or not (causal or masked):
        others = ", ".join(name for task in TASKS.values() for name in task.model_types)
        if model_type in others.split(", "):
            raise ModelError(
                f"Etude runs {model_type} whole and with its usual head, and not as {''.join(classes)}."
            )
        raise ModelError(
            f"{model_type} is not a causal or masked language model of transformers, nor one of {others}."
        )
    saved_as_causal = config.get("causal") if causal == masked else causal in classes  # XLM has one class
    return "causal" if causal and (not masked or saved_as_causal or config.get("is_decoder")) else "masked"


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Return whether the model was saved as a causal language model that also reads images."""
    if "text_config" not in config or config.get("is_encoder_decoder"):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as classes

    return config.get("architectures") == [classes.get(config.get("model_type"))]


def read_backend_config(config: Mapping[str, Any]) -> TransformerConfig:
    """Return a config with only the model's sizes and task, which are all that defaults and limits need."""
    kind = language_kind(config)
    with transformers_errors():
        hf_config = to_hf_config(config).get_text_config()
        vocab_size = validate_option("vocab_size", hf_config.vocab_size, "vocab_size")
        layers = validate_option("layers", hf_config.num_hidden_layers, "num_hidden_layers")
        hidden = validate_option("hidden", hf_config.hidden_size, "hidden_size")
        heads = validate_option("heads", count_heads(hf_config, 1), "num_attention_heads")
        side = "target" if kind == "causal" else "source"  # Whisper's decoder alone is a causal model
        limits = ("max_position_embeddings", f"max_{side}_positions")
        positions = next(filter(None, (getattr(hf_config, name, None) for name in limits)), 2048)
        positions = 2048 if positions == -1 else positions  # XLNet's way of saying that it has no limit
        counts_from_pad = re.search("roberta|camembert|mpnet|longformer|data2vec", hf_config.model_type)
        pad_id = (
            validate_option("positions_after", hf_config.pad_token_id, "pad_token_id")
            if counts_from_pad
            else -1
        )
    return TransformerConfig(
        family=BACKEND_FAMILY,
        vocab_size=vocab_size,
        max_positions=int(validate_stored(FINITE, positions, "max_position_embeddings")),
        positions_after=pad_id,
        layers=layers,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        ffn=4 * hidden,
        causal=kind == "causal",
        decoder_layers=_count_decoder_layers(hf_config) if kind in (SEQ2SEQ, SPEECH_SEQ2SEQ) else 0,
        features=WAVE if kind in (CTC, SPEECH_SEQ2SEQ) else None,
        normalise=kind == CTC and bool(config.get("do_normalize", True)),
        task=read_task_config(config),
    )


def _count_decoder_layers(hf_config: Any) -> int:
    name = "decoder_layers" if hasattr(hf_config, "decoder_layers") else "num_decoder_layers"
    return int(validate_option("layers", getattr(hf_config, name), name))


def count_heads(hf_config: Any, default: int | None = None) -> Any:
    """Return the config's number of attention heads. Its attribute would raise if some layers have others."""
    fields = vars(hf_config)
    name = "num_attention_heads"
    return fields[name] if name in fields else getattr(hf_config, name, default)


def with_dropout(config: Mapping[str, Any], dropout: float | None, attention: float | None) -> dict[str, Any]:
    """Return the config with these dropouts. Architectures name the fields differently, but recognisably."""
    with transformers_errors():
        full = to_hf_config(config).to_dict() | ({_TIED: False} if config.get(_TIED) is False else {})
    text = text_section(full)  # only that part of a multimodal model trains
    for name, value in text.items():
        probability = attention if name.startswith(("attention", "attn")) else dropout
        if probability is not None and isinstance(value, float | int) and _DROPOUT_FIELD.fullmatch(name):
            text[name] = probability
    return full


def to_hf_config(config: Mapping[str, Any]) -> Any:
    """Build the `transformers` config object, without any field that would fetch code or choose a file."""
    from transformers import CONFIG_MAPPING

    for name, value in config.items():
        if name.endswith(("_implementation", "_implementation_internal")) and "/" in str(value):
            raise ModelError(f"{name} names code on the hub, which is never run. Remove that field.")
    kept = {
        name: value
        for name, value in config.items()
        if name not in (INHERITANCE, "transformers_weights")  # the last may name any file as the weights
        # For another implementation, such as flash attention, it fetches a kernel that is not installed.
        and (not name.endswith("_implementation") or value in ("eager", "sdpa"))
    }
    return CONFIG_MAPPING[config["model_type"]].from_dict(_with_infinities(deepcopy(kept)))


def _with_infinities(value: Any) -> Any:
    """Decode the numbers that JSON lacks, as `transformers` writes them: Mamba 2's limit on a step is one."""
    if isinstance(value, list):
        return list(map(_with_infinities, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {name: _with_infinities(each) for name, each in value.items()}


@contextmanager
def transformers_errors() -> Iterator[None]:
    """Turn any failure in `transformers` into a `ModelError`, and silence its logs, which ours replace."""
    try:
        with quiet_transformers():
            yield
    except EtudeError:
        raise
    except Exception as error:  # each architecture meets a wrong field in its own way
        raise ModelError(f"transformers cannot use this model: {first_line(error)}") from None


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence the logs and the progress bars of `transformers`."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


class LoadReport(NamedTuple):
    """Where a network and the tensors of a model's files do not match, by their names in `transformers`."""

    new: list[str]  # what the files lack, or have for other labels
    unused: list[str]


def find_text_model(model: Any) -> nn.Module:
    """Return the body without its parts for images or sound: the innermost model with the token embedding."""
    from transformers import PreTrainedModel

    if model.config.get_text_config() is model.config:
        body: nn.Module = model.base_model
        return body
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    return [each for each in models if model.get_input_embeddings() in each.modules()][-1]


def build_hf_model(config: Mapping[str, Any], kind: str) -> Any:
    """Build the `transformers` model with this kind of head, in fp32. Its parameters are yet to be filled."""
    with parameters_on_meta():
        model = _from_config(config, kind)
    # A few classes derive a buffer from a parameter, and so need real ones.
    return _from_config(config, kind) if any(each.is_meta for each in model.buffers()) else model


def _from_config(config: Mapping[str, Any], kind: str) -> Any:
    with transformers_errors(), _without_hub_kernels():
        hf_config = to_hf_config(config)
        model = _auto_class(kind, config, hf_config).from_config(hf_config, dtype=torch.float32)
    if config.get(_TIED) is False and has_tied_output(model):
        output = model.get_output_embeddings()
        output.weight = nn.Parameter(torch.empty_like(output.weight))
    return model


def has_tied_output(model: Any) -> bool:
    """Return whether an encoder-decoder's output layer has the weight of its token embedding."""
    output = model.get_output_embeddings() if model.config.is_encoder_decoder else None
    return output is not None and output.weight is model.get_input_embeddings().weight


def load_hf_model(
    opened: AbstractContextManager[Path], config: Mapping[str, Any], kind: str
) -> tuple[Any, LoadReport, bool]:
    """Load a saved model in fp32 with this kind of head, and report the tensors that did not match.

    Its weights are deferred where they can be, and the last result says whether they had to be read whole.
    The folder, which may be temporary, is left once no weight needs it.
    """
    stack, user = ExitStack(), _FolderUser()
    folder = stack.enter_context(opened)
    weakref.finalize(user, stack.close)
    tensors = open_weights(folder)
    check_size(config, kind, tensors)
    deferred = _load_deferred(make_stand_ins(tensors, user), config, kind)
    model, loading = deferred or _load_whole(folder, config, kind)
    _check_depth(model, loading["unexpected_keys"])
    body = set(model.base_model.parameters())
    for name, saved, implied in sorted(loading["mismatched_keys"]):
        if model.get_parameter_or_buffer(name) in body:
            raise ModelError(f"{name} has shape {list(saved)}, but config.json implies {list(implied)}.")
    new = {*loading["missing_keys"], *(each[0] for each in loading["mismatched_keys"])}
    # Each class also has patterns for tensors that it drops without reporting them.
    ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    unused = {*loading["unexpected_keys"], *(name for name in tensors if is_mtp_tensor(name, config))}
    own = {name.removeprefix(f"{model.base_model_prefix}.") for name in model.state_dict()}
    for name in tensors:
        if name.removeprefix(f"{model.base_model_prefix}.") not in own and any(
            re.search(pattern, name) for pattern in ignored
        ):
            unused.add(name)
    unused.discard(_STRAY_T5_TENSOR)
    return (
        model,
        LoadReport(sorted(new - _copy_tied_biases(model, new)), without_constants(unused)),
        not deferred,
    )


class _FolderUser:
    """What the sources of a model's weights refer to, so that its end tells that none is left."""


def _load_deferred(stand_ins: dict[str, Tensor], config: Mapping[str, Any], kind: str) -> Any:
    """Load the model from stand-ins, or return None if its loader needs the values themselves."""
    if config.get("quantization_config"):
        return None
    state = torch.get_rng_state()
    try:
        model, loading = _from_pretrained(None, config, kind, state_dict=stand_ins)
    except ModelError:  # if the fault is the model's, loading it whole says so
        torch.set_rng_state(state)
        return None
    defer_stand_ins(model)
    return model, loading


def _load_whole(folder: Path, config: Mapping[str, Any], kind: str) -> Any:
    if config.get("quantization_config") and find_spec("bitsandbytes"):
        import_bitsandbytes()  # before `transformers` does, which would let it fetch a kernel
    model, loading = _from_pretrained(folder, config, kind)
    saved = {tensor.dtype for tensor in open_weights(folder).values()} & {torch.bfloat16, torch.float16}
    for parameter in model.parameters():
        # A view of the file is aligned otherwise, which changes rounding.
        parameter.data = parameter.data.clone()
    for parameter in model.parameters() if saved and not config.get("quantization_config") else ():
        narrow = parameter.detach().to(min(saved, key=str))
        if torch.equal(narrow, parameter):  # then it can stay in 16 bits if it is frozen
            swap_values(parameter, torch.empty_like(parameter, device="meta"))
            defer(parameter, narrow.detach)
    return model, loading


def _from_pretrained(folder: Path | None, config: Mapping[str, Any], kind: str, **options: Any) -> Any:
    from transformers import GenerationConfig

    shaped = _build_on_meta(config, kind)  # the automatic classes choose one only for a folder
    with transformers_errors(), _without_hub_kernels():
        hf_config = to_hf_config(config)
        model, loading = type(shaped).from_pretrained(
            folder,
            config=hf_config if type(hf_config) is type(shaped.config) else hf_config.get_text_config(),
            generation_config=GenerationConfig(),  # it loads some that it then refuses to save
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=kind in TASKS,
            trust_remote_code=False,
            use_kernels=False,
            **options,
        )
    # Loading thaws what a class freezes, such as sinusoids, which a resumed run would find frozen again.
    for name, parameter in shaped.named_parameters():
        if not parameter.requires_grad:
            model.get_parameter(name).requires_grad_(False)
    return model, loading


def check_size(config: Mapping[str, Any], kind: str, tensors: Mapping[str, LazyTensor]) -> None:
    """Refuse a config far larger than its weights. `transformers` would allocate it before noticing."""
    model = _build_on_meta(config, kind)
    saved = sum(math.prod(tensor.shape) for tensor in tensors.values())
    parameters, buffers = (sum(map(Tensor.numel, own)) for own in (model.parameters(), model.buffers()))
    # A language model's head may be as large as all the rest, and quantised weights lie several to a value.
    factor = 32 if config.get("quantization_config") else 2
    if parameters > factor * saved + _SPARE_PARAMETERS or buffers > saved + _SPARE_BUFFERS:
        raise ModelError(
            f"Its config implies {parameters + buffers:,} values, but the weights have {saved:,}."
        )


def find_tied_tensors(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> list[LazyTensor]:
    """Return the tensors saved for the token embedding and the output layer, if the config ties the two.

    `transformers` renames tensors as it loads them, so they are known by their shape: outside the blocks,
    and not named as one of the model's other weights is.
    """
    if language_kind(config) == CTC:
        return []
    model = _build_on_meta(config, language_kind(config))
    embedding, output = getattr(model.get_input_embeddings(), "weight", None), model.get_output_embeddings()
    if embedding is None or output is None or output.weight is not embedding:
        return []
    own = (*model.named_parameters(), *model.named_buffers())
    others = {name_suffix(name) for name, weight in own if weight is not embedding}
    return [
        tensor
        for name, tensor in tensors.items()
        if tensor.shape == embedding.shape and not is_in_a_block(name) and name_suffix(name) not in others
    ]


def _build_on_meta(config: Mapping[str, Any], kind: str) -> Any:
    """Build the model on the meta device, where its weights take no memory."""
    with torch.device("meta"), torch.random.fork_rng([]):
        return _from_config(config, kind)


def _copy_tied_biases(model: Any, missing: set[str]) -> set[str]:
    """Fill each missing bias from the one that it is usually tied to, and return the names filled.

    A masked head's bias has two names, and a file may have only one, though the config unties the embeddings.
    """
    pairs = (getattr(model, "_tied_weights_keys", None) or {}).items()
    copies = {
        target: source
        for pair in pairs
        for target, source in (pair, pair[::-1])
        if target.endswith(".bias") and target in missing and source not in missing
    }
    for target, source in copies.items():
        set_values(model.get_parameter(target), get_source(model.get_parameter(source)))
    return set(copies)


def check_reads_text_alone(model: Any) -> None:
    """Refuse a captioning model, such as BLIP, which needs an image with every text."""
    zeros = {name: torch.zeros((), dtype=p.dtype).expand(p.shape) for name, p in model.named_parameters()}
    try:
        with torch.no_grad():
            torch.func.functional_call(
                model, zeros, kwargs={"input_ids": torch.zeros(1, 2, dtype=torch.long)}
            )
    except Exception as error:  # each fails in its own way
        raise ModelError(f"It does not read text without an image: {first_line(error)}") from None


def check_block_index(tensor: str, index: int, layers: int, config: Mapping[str, Any]) -> None:
    """Refuse a tensor of a block beyond the config's `layers`, which would be only part of the model."""
    spare = config.get("num_nextn_predict_layers")  # which follow the model's own, and are never run
    if index >= layers + (max(spare, 0) if isinstance(spare, int) else 0):
        given = format_count(layers, "layer")
        raise ModelError(f"The weights have {tensor}, but config.json gives only {given}.")


def _check_depth(model: Any, unused: Iterable[str]) -> None:
    """Check the index of each tensor that has no place, though its name is of one of the model's lists."""
    config = model.config.to_dict()
    lists = {
        name: len(own) for name, own in model.base_model.named_modules() if isinstance(own, nn.ModuleList)
    }
    for name in sorted(unused):
        found = re.match(r"(.+?)\.(\d{1,9})\.", name.removeprefix(f"{model.base_model_prefix}."))
        if found and found[1] in lists:
            check_block_index(name, int(found[2]), lists[found[1]], config)


def _auto_class(kind: str, config: Mapping[str, Any], hf_config: Any) -> Any:
    import transformers

    if (task := find_only_task(config)) and kind != task.kind:
        raise ModelError(f"Etude runs {config['model_type']} only as a {task.title}.")
    if kind == "causal" and is_multimodal(config):  # its causal class may be the text model alone
        return transformers.AutoModelForImageTextToText
    if kind == CHOICE and type(hf_config) not in transformers.MODEL_FOR_MULTIPLE_CHOICE_MAPPING:
        kind = CLASSIFICATION
    endings = {"causal": "ForCausalLM", NativeNetwork.kind: "", **CLASS_ENDINGS}
    return getattr(transformers, "AutoModel" + endings.get(kind, "ForMaskedLM"))


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Keep `transformers` from fetching native code, so that it falls back on plain PyTorch.

    Some architectures, such as RWKV, fetch it as they are built, whatever `use_kernels` says.
    """
    from transformers.integrations import hub_kernels

    def refuse(name: str, *arguments: Any, **options: Any) -> None:
        raise FileNotFoundError(f"{name} is code on the hub, which Etude never runs.")

    fetch, hub_kernels.get_kernel = hub_kernels.get_kernel, refuse
    try:
        yield
    finally:
        hub_kernels.get_kernel = fetch
