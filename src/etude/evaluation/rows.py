"""The data that an evaluation reads: its rows, its few-shot examples, and how much of it is unknown tokens.

Text that a tokenizer cannot spell is lost before the model reads it. A language model's score even improves,
since one token that comes again and again is easy to predict.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from etude.config.schema import SourceConfig
from etude.data.audio.clips import read_audio_rows, without_audio_bytes
from etude.data.io.rows import Row, logging_remarks
from etude.data.io.sources import find_audio_files, find_files
from etude.data.io.tables import load_rows, read_table
from etude.data.io.writers import merge_fields
from etude.data.text.token_store import Ids
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError
from etude.evaluation.registry import EvalOptions
from etude.inference.model import Model
from etude.tasks.replicas import gather_replicas, is_filler
from etude.utils.logging import logger
from etude.utils.rng import Stream

Item = TypeVar("Item")

Reader = Callable[[Path, str | None], Iterator[Row]]  # of a file in an encoding
_WARNING_FRACTION = 0.01


@dataclass(frozen=True)
class EvalRows:
    """The rows of an evaluation, which of them to score, and the few-shot examples to put before each."""

    rows: list[Row]  # all of them, whatever the limit, since they show what the columns mean
    scored: list[int]  # indices into `rows`
    shots: list[Row]

    @classmethod
    def read(
        cls, data: str, options: EvalOptions, reader: Reader = read_table, audio: bool = False
    ) -> "EvalRows":
        """Read the rows and draw the shots. Without `shots_from`, those are rows that then go unscored."""
        rows = pool = read_eval_rows(data, "DATA", reader, audio, options.encoding)
        if options.shots_from:
            pool = read_eval_rows(options.shots_from, "--shots-from", reader, encoding=options.encoding)
        if options.shots > (len(rows) - 1 if pool is rows else len(pool)):
            raise DataError(f"{pool[0].path} has too few rows for {options.shots} shots.")
        order = Stream(options.seed).fork("shots")
        drawn = [order.permute(index, len(pool)) for index in range(options.shots)]
        if drawn and pool is rows:
            logger.info(f"Took {len(drawn)} row(s) as examples, which are not scored; see --shots-from")
        scored = [index for index in range(len(rows)) if pool is not rows or index not in drawn]
        return cls(rows, scored[: options.limit], [pool[index] for index in drawn])

    def select_answered(self, answers: Sequence[Any]) -> list[int]:
        """Return the indices of the rows to score, leaving out those whose entry in `answers` is None."""
        kept = [index for index in self.scored if answers[index] is not None]
        if not kept:
            raise DataError(f"{self.rows[0].path} has no row with an answer to score against.")
        if len(kept) < len(self.scored):
            logger.warning(f"left out {len(self.scored) - len(kept):,} row(s) that lack an answer")
        return kept

    def keep_answered(self, read: Sequence[Item | None]) -> tuple[list[int], list[Item]]:
        """Return what `select_answered` does, and the entries of `read` for those rows."""
        scored = self.select_answered(read)
        return scored, [cast(Item, read[index]) for index in scored]

    def merge_answers(
        self, indices: Sequence[int], answers: Iterable[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        """Return these rows' own fields together with the model's answers, for `--output`."""
        return [
            merge_fields(without_audio_bytes(self.rows[index]).fields, answer)
            for index, answer in zip(indices, answers, strict=True)
        ]


def find_eval_files(data: str, called: str, encoding: str | None = None) -> Sequence[Path]:
    """Find the files that a path names. `called` is what messages call the argument."""
    return find_files(SourceConfig(path=data).path, called, encoding)[0]


def read_eval_rows(
    data: str, called: str, reader: Reader = read_table, audio: bool = False, encoding: str | None = None
) -> list[Row]:
    """Read all the rows of the files that a path names, or with `audio` a row for each recording."""
    files: Sequence[Path]
    if audio:
        files, reader = find_audio_files(SourceConfig(path=data).path, called)[0], read_audio_rows
    else:
        files = find_eval_files(data, called, encoding)
    with logging_remarks():
        rows = load_rows(row for path in files for row in reader(path, encoding))
    if not rows:
        raise DataError(f"{data} holds no rows.")
    return rows


def count_unknown_tokens(model: Model, documents: Iterable[Ids]) -> dict[str, float]:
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
    _warn_of_unknown(model, unknown, total, "They are easy to predict, so the score looks better than it is")
    return {"unknown_tokens": unknown, "unknown_token_share": unknown / total}


@contextmanager
def count_unknown_inputs(model: Model) -> Iterator[dict[str, float]]:
    """Count the unknown tokens among all that the model reads inside the block, whatever the task.

    The dictionary that it yields is filled as the block ends, and stays empty if there were none.
    """
    metrics: dict[str, float] = {}
    unknown_id = _unknown_id(model.tokenizer)
    if unknown_id is None:
        yield metrics
        return
    # Padding and the special tokens around a text are no part of the data.
    ids = torch.arange(model.network.architecture.vocab_size)
    special = torch.tensor(sorted(model.tokenizer.special_tokens.keys() - {unknown_id}), dtype=torch.int64)
    # A table to look ids up in, since `isin` on a GPU may wait for it.
    kinds = torch.stack([ids == unknown_id, torch.isin(ids, special, invert=True)], dim=1)
    kinds, counts = kinds.to(model.network.device), list[Tensor]()

    def count(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if not is_filler():
            counts.append(kinds.index_select(0, inputs[0].flatten()).sum(dim=0))

    with model.network.token_embedding.register_forward_pre_hook(count):
        yield metrics
    own = torch.stack(counts).sum(dim=0).tolist() if counts else [0, 0]
    unknown, total = map(sum, zip(*gather_replicas(own), strict=True))
    if unknown:
        effect = "The model never sees that text, so the score says little of it"
        _warn_of_unknown(model, unknown, total, effect)
        metrics["unknown_token_share"] = unknown / total


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    """Return the unknown token's id, or None if any text can be spelled and it only pads or ends texts."""
    unknown_id = tokenizer.special_id("unk")
    if unknown_id is None or unknown_id == tokenizer.special_id("eos"):
        return None
    return None if getattr(tokenizer.backend.model, "byte_fallback", False) else unknown_id


def _warn_of_unknown(model: Model, unknown: int, total: int, effect: str) -> None:
    if unknown >= _WARNING_FRACTION * total:
        logger.warning(
            f"{unknown:,} of {total:,} tokens ({unknown / total:.0%}) are unknown to the tokenizer of "
            f"{model.source}, which reads them as {model.tokenizer.special_token('unk')}. {effect}. "
            "Use a model whose vocabulary covers this text."
        )
