"""`generate`: continuations from a model in one process or several."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch

from etude.data.prompts import Prompt
from etude.inference.filling import Filling, has_blanks
from etude.inference.generate import generate
from etude.inference.model import Model
from etude.inference.sampling import Sampling
from etude.observer import Observer
from etude.workflows.tensor_parallel import Shared, model_over


@contextmanager
def writer_of(name: str, sampling: Sampling, tensor: int, observer: Observer) -> Iterator["Writer"]:
    with model_over(name, tensor, observer) as shared:
        yield Writer(shared, sampling)


class Writer:
    def __init__(self, shared: Shared, sampling: Sampling) -> None:
        self._shared, self._sampling, self._network = shared, sampling, shared.model.language_model

    @torch.inference_mode()
    def results(self, prompts: Sequence[Prompt]) -> Iterator[dict[str, Any]]:
        """Each prompt's samples in turn: the `text`, and for one with blanks, their `fills`."""
        prompts, sampling = self._agree(prompts)
        for row in generate(self._network, self._shared.model.tokenizer, prompts, Sampling(**sampling)):
            yield {"text": row.text} | (
                {"fills": row.fills} if isinstance(row, Filling) and row.fills else {}
            )

    def opening(self, prompt: Prompt) -> str:
        """What a reader would want to see before the text."""
        if self._sampling.chat or not isinstance(prompt, str):
            return ""
        return "" if self._network.kind == "infilling" and has_blanks(prompt) else prompt

    def pieces(self, prompt: Prompt) -> Iterator[str]:
        (prompt,), sampling = self._agree([prompt])
        return self._shared.model.stream(prompt, **sampling)

    def _agree(self, prompts: Sequence[Prompt]) -> tuple[list[Prompt], dict[str, Any]]:
        seed = secrets.randbits(63) if self._sampling.seed is None else self._sampling.seed
        sampling = asdict(replace(self._sampling, seed=seed))
        agreed = self._shared.agree("generate", prompts=list(prompts), sampling=sampling)
        return agreed["prompts"], agreed["sampling"]


def follow_generation(model: Model, prompts: list[Prompt], sampling: dict[str, Any]) -> None:
    model.generate(prompts, **sampling)
