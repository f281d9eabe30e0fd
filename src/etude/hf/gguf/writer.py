"""Writing `model.gguf`, one tensor at a time, and the Modelfile beside it."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from etude.data.text.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.hf.convert import export_config
from etude.hf.gguf import MODEL_FILE, Metadata, refusal
from etude.hf.gguf.architectures import Graph
from etude.hf.gguf.modelfile import MODELFILE, build_modelfile
from etude.hf.gguf.vocabulary import convert_tokenizer
from etude.hf.tensor_files import LazyTensor
from etude.model.networks import Network
from etude.utils.files import write_files
from etude.utils.logging import logger

GGUF_DTYPES = {"fp32": "F32", "bf16": "BF16", "fp16": "F16", "q8_0": "Q8_0"}  # with GGUF's names
_POOLINGS = {"mean": 1, "cls": 2, "lasttoken": 3}  # with GGUF's numbers
_Q8_BLOCK = 32  # weights of a row that share a scale
_SMALL_TABLES = ("position_embd.weight", "token_types.weight")  # llama.cpp's own files keep them in fp32
_MAX_CHAT_CONTEXT = 4096  # Ollama allocates the cache of its whole context at once


@dataclass(frozen=True)
class Generating:
    """The use of a model that generates text, with these settings of its sampler."""

    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float


@dataclass(frozen=True)
class Embedding:
    """The use of a model that gives a vector for each text."""

    pooling: str
    max_tokens: int


def write_gguf(
    folder: Path, network: Network, tokenizer: Tokenizer, dtype: str, use: Generating | Embedding
) -> None:
    """Write the model and its Modelfile. Whatever llama.cpp would run wrongly is refused first."""
    graph, generates = Graph.of(export_config(network)), isinstance(use, Generating)
    tensors = graph.tensors(network)
    vocabulary = convert_tokenizer(tokenizer, graph.config.vocab_size, generates)
    metadata, parameters = _describe_use(use, graph.config.context)
    modelfile = build_modelfile(vocabulary, parameters, generates)
    if graph.family.towers:
        logger.warning("only the text model is exported, so it will read no images")
    if tokenizer.is_wordpiece:
        logger.warning(
            "llama.cpp's WordPiece gives other tokens for Korean and for text with combining marks, such as "
            "Hindi, and Ollama's also for accented letters. Such texts get other vectors."
        )
    folder.mkdir(exist_ok=True)
    _write_file(folder / MODEL_FILE, graph, graph.metadata() | metadata | vocabulary.metadata, tensors, dtype)
    if modelfile is None:
        logger.warning(
            "there is no Modelfile, since the chat template does more than put fixed text around each "
            "message. llama.cpp runs the template itself, but for Ollama you must write one."
        )
    else:
        write_files(folder, {MODELFILE: modelfile})


def _describe_use(use: Generating | Embedding, context: int) -> tuple[Metadata, dict[str, float]]:
    """Return the use as llama.cpp's metadata, and as Ollama's parameters."""
    if isinstance(use, Embedding):
        if use.pooling not in _POOLINGS:
            raise refusal(f"its pooling is {use.pooling}, and llama.cpp has {', '.join(_POOLINGS)}")
        return {"{arch}.pooling_type": _POOLINGS[use.pooling]}, {"num_ctx": min(context, use.max_tokens)}
    context = min(context, _MAX_CHAT_CONTEXT)
    # Both have filters that are on by default, so those that the model lacks are written too, as off.
    settings = [
        ("temp", "temperature", float(use.temperature)),
        ("top_k", "top_k", use.top_k),
        ("top_p", "top_p", float(use.top_p)),
        ("min_p", "min_p", 0.0),
        ("penalty_repeat", "repeat_penalty", float(use.repetition_penalty)),
        ("penalty_last_n", "repeat_last_n", 0 if use.repetition_penalty == 1 else context),
    ]
    metadata = {f"general.sampling.{key}": value for key, _, value in settings}
    return metadata, {name: value for _, name, value in settings} | {"num_ctx": context}


def _write_file(
    path: Path, graph: Graph, metadata: Metadata, tensors: Mapping[str, LazyTensor], dtype: str
) -> None:
    import gguf

    architecture = graph.architecture.name
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], graph.config.layers)
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if dtype == "fp32" else f"MOSTLY_{GGUF_DTYPES[dtype]}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in metadata.items():
            kind = gguf.GGUFValueType.get_type(value)
            if kind == gguf.GGUFValueType.INT32 and not key.startswith("general.sampling."):
                kind = gguf.GGUFValueType.UINT32
            if value != []:
                writer.add_key_value(key.format(arch=architecture), value, kind)
        # The table of tensors comes first in the file, so it is made from their shapes alone.
        dtypes = {}
        for name, tensor in tensors.items():
            own = names.get_name(name, try_suffixes=(".weight", ".bias"))
            assert own, f"{architecture} has no name for {name}"
            dtypes[name] = _choose_dtype(own, tensor.shape, dtype)
            stored = gguf.GGMLQuantizationType[GGUF_DTYPES[dtypes[name]]]
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, stored)
            writer.add_tensor_info(own, shape, np.dtype(np.uint8), int(np.prod(shape)), stored)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            writer.write_tensor_data(_encode(name, tensor, dtypes[name]))


def _choose_dtype(name: str, shape: tuple[int, ...], dtype: str) -> str:
    """Return the dtype of one tensor. Only matrices are narrowed, and only whole blocks quantized."""
    if len(shape) == 1 or name in _SMALL_TABLES:
        return "fp32"
    return "fp16" if dtype == "q8_0" and shape[-1] % _Q8_BLOCK else dtype


def _encode(name: str, tensor: LazyTensor, dtype: str) -> NDArray[Any]:
    """Read a tensor, and return the bytes that the file holds for it."""
    import gguf

    target = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(dtype, torch.float32)
    values = tensor.read().detach().to("cpu", target).contiguous()
    if dtype == "q8_0":
        return gguf.quantize(values.numpy(), gguf.GGMLQuantizationType.Q8_0)
    if dtype == "fp16" and values.isinf().any():
        raise ModelError(f"{name} has values beyond the range of fp16. Export it with --dtype bf16.")
    return values.view(torch.uint8).numpy()
