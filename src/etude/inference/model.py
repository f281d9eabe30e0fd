"""A trained model, ready for use."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from etude.data.clips import AUDIO
from etude.data.columns import Asked
from etude.data.infilling import Marks
from etude.data.prompts import Prompt
from etude.data.rows import Row
from etude.data.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.inference.embed import Embedding, Vectors
from etude.inference.generate import generate, stream
from etude.inference.label import Answer
from etude.inference.listen import check_text
from etude.inference.predict import cloze_rows, fill_rows, label_rows
from etude.inference.sampling import Sampling
from etude.model.labellers import Labeller
from etude.model.networks import InfillingLM, Network, TokenPredictor
from etude.observer import Observer


@dataclass(frozen=True)
class Model:
    network: Network
    tokenizer: Tokenizer
    source: str  # where it was loaded from

    @property
    def language_model(self) -> TokenPredictor:
        return self._predictor(("causal", "infilling"), "predict the next token")

    @property
    def masked_model(self) -> TokenPredictor:
        return self._predictor(("masked", "pairs"), "fill masks or label rows")

    @property
    def marks(self) -> Marks | None:
        """Of an infilling model, which reads text from left to right as one long blank."""
        return Marks.of(self.tokenizer) if isinstance(self.network, InfillingLM) else None

    @property
    def longest(self) -> int:
        """The most tokens of text that it reads at once."""
        return self.network.architecture.context - 2 * isinstance(self.network, InfillingLM)

    def _predictor(self, kinds: tuple[str, ...], task: str) -> TokenPredictor:
        if self.network.kind not in kinds or not isinstance(self.network, TokenPredictor):
            raise ModelError(f"{self.source} is a {self.network.kind} model, and does not {task}.")
        return self.network

    @torch.inference_mode()
    def generate(self, prompt: Prompt | Sequence[Prompt] = "", **options: Any) -> Any:
        """The continuation of a text or a conversation; for a list of them, or several `samples`, a list.

        From an infilling model, a prompt with masks comes back whole, with them filled.
        The options are those of `etude generate`. A temperature of 0 is greedy.
        """
        sampling, prompts = Sampling(**options), as_prompts(prompt)
        texts = [row.text for row in generate(self.language_model, self.tokenizer, prompts, sampling)]
        return texts if prompts is prompt or sampling.samples > 1 else texts[0]

    @torch.inference_mode()
    def stream(self, prompt: Prompt = "", **options: Any) -> Iterator[str]:
        """One continuation as it is made, in pieces of whole characters."""
        yield from stream(self.language_model, self.tokenizer, prompt, Sampling(**options))

    def predict(self, rows: Sequence[str | Path | Mapping[str, Any]]) -> list[Answer]:
        """For each text, recording's path or mapping of columns, what `etude predict` adds to it."""
        table, unsaid = self._table(rows), Asked(None, "the keys")
        return self.answer(table, unsaid, unsaid, Observer()) if table else []

    def answer(self, rows: Sequence[Row], text: Asked, choices: Asked, observer: Observer) -> list[Answer]:
        if not self.network.architecture.audio:
            check_text(rows, text)
        if isinstance(self.network, Labeller):
            return label_rows(self.network, self.tokenizer, rows, text, choices, observer)
        if self.network.cloze is not None:
            return cloze_rows(self.network, self.tokenizer, rows, text, choices, observer)
        network = self.network if isinstance(self.network, InfillingLM) else self.masked_model
        return fill_rows(network, self.tokenizer, rows, text, observer)

    def embed(self, texts: Sequence[str | Path], **options: Any) -> Vectors | list[Vectors]:
        """[texts, hidden], or with `pooling="none"` a list of [tokens, hidden]; or of recordings."""
        embedding, table = Embedding(**options), self._table(texts)
        if not table:
            return []
        return embedding.stacked(
            embedding.of(self.network, self.tokenizer, table, Asked(None, "the keys"), Observer())
        )

    def _table(self, rows: Sequence[str | Path | Mapping[str, Any]]) -> list[Row]:
        column = AUDIO if self.network.architecture.audio else "text"
        return [
            Row(
                Path("rows"),
                index,
                {column: os.fspath(row)} if isinstance(row, str | os.PathLike) else dict(row),
                "item",
            )
            for index, row in enumerate([rows] if isinstance(rows, str | Path) else rows)
        ]


def as_prompts(prompt: Any) -> Sequence[Prompt]:
    """A list of prompts is returned itself."""
    return [prompt] if isinstance(prompt, str) or (len(prompt) and isinstance(prompt[0], Mapping)) else prompt
