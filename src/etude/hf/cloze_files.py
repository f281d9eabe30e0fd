"""A cloze model's pattern and prompts, in files beside a language model that stays as it is."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from etude.config.stored import StoredInt, validate_stored
from etude.data.labelled.cloze import ClozeTask
from etude.errors import ModelError, error_context
from etude.hf.tensor_files import LazyTensor, open_tensors, write_tensors
from etude.model.lazy_weights import swap_values
from etude.model.networks import ClozeHead, Network, PromptEncoder
from etude.utils.files import read_json, to_json, write_files

CLOZE_FILE = "etude_cloze.json"
_PROMPTS = "etude_prompts.safetensors"


@dataclass(frozen=True)
class _Description:
    task: ClozeTask
    seq_len: StoredInt
    length_penalty: float
    width: int
    encoder: PromptEncoder


def write_cloze(folder: Path, head: ClozeHead | None) -> None:
    if head is not None:
        write_files(folder, {CLOZE_FILE: to_json(head.description(folded=True))})
        if head.prompts is not None:
            write_tensors(folder / _PROMPTS, {"vectors": LazyTensor.of(head.prompts.final_vectors())})


def read_cloze(folder: Path, network: Network) -> ClozeHead | None:
    if not (folder / CLOZE_FILE).is_file():
        return None
    description = read_json(folder / CLOZE_FILE, ModelError)
    with error_context(CLOZE_FILE):
        head = build_cloze_head(description, network)
        if head.prompts is not None and head.prompts.encoder != "none":
            raise ModelError("encoder should be none, since a model folder holds the prompts themselves.")
    if head.prompts is not None:
        vectors, shape = open_tensors(folder / _PROMPTS).get("vectors"), head.prompts.vectors.shape
        if vectors is None or vectors.shape != shape:
            raise ModelError(f"{_PROMPTS} lacks the {list(shape)} vectors that {CLOZE_FILE} implies.")
        swap_values(head.prompts.vectors, vectors.read().to(torch.float32, copy=True))
    return head


def build_cloze_head(description: Any, network: Network) -> ClozeHead:
    """One that fits the network, with its prompts yet to be filled."""
    own: _Description = validate_stored(_Description, description, "cloze")
    table: Any = network.token_embedding.weight
    if (
        network.architecture.task
        or network.architecture.audio
        or network.kind in ("headless", "discriminator")
    ):
        raise ModelError("A cloze pattern needs a language model.")
    if own.width != table.size(1) or not 1 < own.seq_len <= network.architecture.context:
        raise ModelError("The cloze pattern's width or seq_len does not fit the model.")
    if len(own.task.labels) != len(own.task.words) or not (own.task.labels or own.task.choice_columns):
        raise ModelError("The cloze pattern needs a word for each label, or columns of choices.")
    return ClozeHead.described(asdict(own))
