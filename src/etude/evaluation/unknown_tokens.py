"""How much of the data a model's tokenizer cannot spell, and so replaces with its unknown token.

Such text is lost before the model reads it. A language model's score even improves, since one token
that comes again and again is easy to predict.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from etude.data.store import Ids
from etude.data.tokenizer import Tokenizer
from etude.inference.model import Model
from etude.observer import Observer

_SHARE_WORTH_A_WARNING = 0.01


def unknown_in_text(model: Model, documents: Iterable[Ids], observer: Observer) -> dict[str, float]:
    """Count the unknown tokens of documents that are scored token by token. Empty if there are none."""
    unknown_id = _unknown_id(model.tokenizer)
    if unknown_id is None:
        return {}
    unknown, total = 0, 0
    for document in documents:
        unknown += int(np.count_nonzero(document == unknown_id))
        total += len(document)
    if not unknown:
        return {}
    _warn(model, unknown, total, "They are easy to predict, so the score looks better than it is", observer)
    return {"unknown_tokens": unknown, "unknown_token_share": unknown / total}


@contextmanager
def unknown_in_inputs(model: Model, observer: Observer) -> Iterator[dict[str, float]]:
    """Count the unknown tokens among all that the model reads inside the block, whatever the task.

    The dictionary that it yields is filled as the block ends, and stays empty if there were none.
    """
    metrics: dict[str, float] = {}
    unknown_id = _unknown_id(model.tokenizer)
    if unknown_id is None:
        yield metrics
        return
    # Padding and the marks around a text are no part of the data.
    marks = torch.tensor(sorted(model.tokenizer.special_tokens.keys() - {unknown_id}), dtype=torch.int64)
    marks, counts = marks.to(model.network.device), list[Tensor]()

    def count(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        tokens = inputs[0]
        counts.append(
            torch.stack([(tokens == unknown_id).sum(), torch.isin(tokens, marks, invert=True).sum()])
        )

    with model.network.token_table.register_forward_pre_hook(count):
        yield metrics
    unknown, total = torch.stack(counts).sum(dim=0).tolist() if counts else (0, 0)
    if unknown:
        _warn(
            model, unknown, total, "The model never sees that text, so the score says little of it", observer
        )
        metrics["unknown_token_share"] = unknown / total


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    """None for a tokenizer that can spell any text, in which that id only pads or ends a document."""
    unknown_id = tokenizer.special_id("unk")
    if unknown_id is None or unknown_id == tokenizer.special_id("eos"):
        return None
    return None if getattr(tokenizer.backend.model, "byte_fallback", False) else unknown_id


def _warn(model: Model, unknown: int, total: int, effect: str, observer: Observer) -> None:
    if unknown >= _SHARE_WORTH_A_WARNING * total:
        observer.warn(
            f"{unknown:,} of {total:,} tokens ({unknown / total:.0%}) are unknown to the tokenizer of "
            f"{model.source}, which reads them as {model.tokenizer.special_token('unk')}. {effect}. "
            "Use a model whose vocabulary covers this text."
        )
