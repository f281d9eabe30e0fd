"""A cloze model's pattern and prompts, in files beside a language model that stays as it is."""

from pathlib import Path

import torch

from etude.errors import ModelError
from etude.files import read_json, to_json, write_files
from etude.hub.tensor_files import LazyTensor, open_tensors, write_tensors
from etude.model.cloze import ClozeHead
from etude.model.deferred import settle

_DESCRIPTION = "etude_cloze.json"
_PROMPTS = "etude_prompts.safetensors"


def write_cloze(folder: Path, head: ClozeHead | None) -> None:
    if head is not None:
        write_files(folder, {_DESCRIPTION: to_json(head.description(folded=True))})
        if head.prompts is not None:
            write_tensors(folder / _PROMPTS, {"vectors": LazyTensor.of(head.prompts.folded())})


def read_cloze(folder: Path) -> ClozeHead | None:
    if not (folder / _DESCRIPTION).is_file():
        return None
    try:
        head = ClozeHead.described(read_json(folder / _DESCRIPTION, ModelError))
        if head.prompts is not None:
            vectors = open_tensors(folder / _PROMPTS)["vectors"].read().to(torch.float32, copy=True)
            settle(head.prompts.vectors, vectors.view(head.prompts.vectors.shape))
    except (KeyError, TypeError, RuntimeError):
        raise ModelError(f"{_DESCRIPTION} or {_PROMPTS} is damaged.") from None
    return head
