"""`generate`: continuations from a model in one process or several."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch

from etude.data.chat.dataset import Prompt
from etude.data.chat.messages import Conversation
from etude.hf.download import GENERATION_FILE
from etude.inference.decoding import Filling, has_blanks
from etude.inference.generate import count_unread_tokens, find_plain_texts, generate, stream
from etude.inference.model import Model
from etude.inference.sampling import Sampling
from etude.utils.logging import logger
from etude.workflows.multiprocess import SharedModel, open_parallel_model


@contextmanager
def open_generator(name: str, sampling: Sampling, tensor: int) -> Iterator["TextGenerator"]:
    with open_parallel_model(name, tensor) as shared:
        yield TextGenerator(shared, sampling)


class TextGenerator:
    def __init__(self, shared: SharedModel, sampling: Sampling) -> None:
        self._shared = shared
        self._sampling = sampling.for_model(shared.model.companion_file(GENERATION_FILE))
        self._network, self._tokenizer = shared.model.language_model, shared.model.tokenizer
        self._told_of_template = sampling.chat is not None

    @torch.inference_mode()
    def results(self, prompts: Sequence[Prompt]) -> Iterator[dict[str, Any]]:
        """Each prompt's samples in turn: the `text`, and any `fills` of blanks or `cut_tokens`."""
        prompts, sampling = self._agree(prompts)
        for row in generate(self._network, self._tokenizer, prompts, sampling):
            fills = row.fills if isinstance(row, Filling) else None
            extras = {"fills": fills, "cut_tokens": count_unread_tokens(self._network, row)}
            yield {"text": row.text} | {name: value for name, value in extras.items() if value}

    def pieces(self, prompt: Prompt) -> Iterator[str]:
        (prompt,), sampling = self._agree([prompt])
        return stream(self._network, self._tokenizer, prompt, sampling)

    def openings(self, prompts: Sequence[Prompt]) -> list[str]:
        """What a reader would want to see before the text of each."""
        fills = self._network.kind == "infilling"
        texts = find_plain_texts(self._tokenizer, prompts, self._sampling)
        return ["" if text is None or (fills and has_blanks(text)) else text for text in texts]

    def chats(self, prompts: Sequence[Prompt]) -> bool:
        """Whether any of these goes through the chat template."""
        return None in find_plain_texts(self._tokenizer, prompts, self._sampling)

    def _agree(self, prompts: Sequence[Prompt]) -> tuple[list[Prompt], Sampling]:
        """The leader's prompts and settings, which travel to the other ranks as JSON."""
        texts = [prompt for prompt in prompts if isinstance(prompt, str) or prompt.plain]
        if not self._told_of_template and texts and self.chats(texts):
            logger.info("Using the model's chat template; --no-chat continues the text as it is")
            self._told_of_template = True
        seed = secrets.randbits(63) if self._sampling.seed is None else self._sampling.seed
        agreed = self._shared.agree(
            "generate",
            prompts=[prompt if isinstance(prompt, str) else asdict(prompt) for prompt in prompts],
            sampling=asdict(replace(self._sampling, seed=seed)),
        )
        return _from_json(agreed["prompts"]), Sampling(**agreed["sampling"])


@torch.inference_mode()
def follow_generation(model: Model, prompts: list[Any], sampling: dict[str, Any]) -> None:
    for _ in generate(model.language_model, model.tokenizer, _from_json(prompts), Sampling(**sampling)):
        pass


def _from_json(prompts: Sequence[Any]) -> list[Prompt]:
    return [prompt if isinstance(prompt, str) else Conversation(**prompt) for prompt in prompts]
