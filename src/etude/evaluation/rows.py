"""The rows that a task scores, and the worked examples that go before each.

How much of the data a model's tokenizer cannot spell, and so replaces with its unknown token.

Such text is lost before the model reads it. A language model's score even improves, since one token
that comes again and again is easy to predict.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from etude.utils.logging import logger
from etude.utils.rng import Stream

Reader = Callable[[Path, str | None], Iterator[Row]]  # of a file in an encoding


@dataclass(frozen=True)
class EvalRows:
    rows: list[Row]  # all of them, whatever the limit, since they show what the columns mean
    scored: list[int]
    shots: list[Row]

    @classmethod
    def read(
        cls,
        data: str,
        options: EvalOptions,
        reader: Reader = read_table,
        audio: bool = False,
    ) -> "EvalRows":
        """Without a file of their own, the examples are drawn from the rows, and those are not scored."""
        rows = read_eval_rows(data, "DATA", reader, audio, options.encoding)
        pool = rows
        if options.shots_from:
            pool = read_eval_rows(options.shots_from, "--shots-from", reader, encoding=options.encoding)
        if options.shots > len(pool) - (pool is rows):
            raise DataError(f"{pool[0].path} has too few rows for {options.shots} shots.")
        drawn = [
            Stream(options.seed).fork("shots").permute(index, len(pool)) for index in range(options.shots)
        ]
        if drawn and pool is rows:
            logger.info(f"Took {len(drawn)} row(s) as examples, which are not scored; see --shots-from")
        scored = [index for index in range(len(rows)) if pool is not rows or index not in drawn]
        return cls(rows, scored[: options.limit], [pool[index] for index in drawn])

    def select_answered(self, answers: Sequence[Any]) -> list[int]:
        """The rows to score, given each one's answer or None."""
        kept = [index for index in self.scored if answers[index] is not None]
        if not kept:
            raise DataError(f"{self.rows[0].path} has no row with an answer to score against.")
        if len(kept) < len(self.scored):
            logger.warning(f"left out {len(self.scored) - len(kept):,} row(s) that lack an answer")
        return kept

    def merge_answers(
        self, indices: Sequence[int], answers: Iterable[Mapping[str, Any]]
    ) -> list[dict[str, Any]]:
        return [
            merge_fields(without_audio_bytes(self.rows[index]).fields, answer)
            for index, answer in zip(indices, answers, strict=True)
        ]


def find_eval_files(data: str, called: str, encoding: str | None = None) -> Sequence[Path]:
    return find_files(SourceConfig(path=data).path, called, encoding)[0]


def read_eval_rows(
    data: str,
    called: str,
    reader: Reader = read_table,
    audio: bool = False,
    encoding: str | None = None,
) -> list[Row]:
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


_SHARE_WORTH_A_WARNING = 0.01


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
    _warn(model, unknown, total, "They are easy to predict, so the score looks better than it is")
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
    # Padding and the marks around a text are no part of the data.
    marks = torch.tensor(sorted(model.tokenizer.special_tokens.keys() - {unknown_id}), dtype=torch.int64)
    marks, counts = marks.to(model.network.device), list[Tensor]()

    def count(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        tokens = inputs[0]
        counts.append(
            torch.stack([(tokens == unknown_id).sum(), torch.isin(tokens, marks, invert=True).sum()])
        )

    with model.network.token_embedding.register_forward_pre_hook(count):
        yield metrics
    unknown, total = torch.stack(counts).sum(dim=0).tolist() if counts else (0, 0)
    if unknown:
        _warn(model, unknown, total, "The model never sees that text, so the score says little of it")
        metrics["unknown_token_share"] = unknown / total


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    """None for a tokenizer that can spell any text, in which that id only pads or ends a document."""
    unknown_id = tokenizer.special_id("unk")
    if unknown_id is None or unknown_id == tokenizer.special_id("eos"):
        return None
    return None if getattr(tokenizer.backend.model, "byte_fallback", False) else unknown_id


def _warn(model: Model, unknown: int, total: int, effect: str) -> None:
    if unknown >= _SHARE_WORTH_A_WARNING * total:
        logger.warning(
            f"{unknown:,} of {total:,} tokens ({unknown / total:.0%}) are unknown to the tokenizer of "
            f"{model.source}, which reads them as {model.tokenizer.special_token('unk')}. {effect}. "
            "Use a model whose vocabulary covers this text."
        )
