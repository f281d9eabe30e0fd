"""`etude generate`: continuations of prompts, from a model on one rank or split over several."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from etude.data.chat.dataset import Prompt
from etude.data.chat.given_prompts import Answered, Prompts
from etude.data.chat.messages import Conversation
from etude.data.io.writers import merge_fields, write_table
from etude.distributed.environment import is_rank_zero
from etude.hf.download import GENERATION_FILE
from etude.inference.generate import Sampling, count_unread_tokens, find_plain_texts, generate, stream
from etude.inference.model import Model
from etude.inference.seq2seq import answer_prompts
from etude.inference.sequences import Filling, has_blanks
from etude.utils.logging import logger, report_progress
from etude.workflows.multiprocess import ModelOptions, Ranks, open_ranks
from etude.workflows.predict import exhaust


@contextmanager
def open_generator(
    name: str, sampling: Sampling, tensor: int, quantize: str | None, precision: str
) -> Iterator["Generator"]:
    """Load a model over `tensor` ranks, and yield a generator that samples from it."""
    with open_ranks(ModelOptions(tensor, tensor, quantize, precision)) as ranks:
        model = ranks.load(name)
        if sampling.pattern is None and (pattern := sampling.prompt_format(model.tokenizer).pattern):
            logger.info(f"Using the model's pattern, {pattern!r}; --pattern '' does without")
        yield (
            TargetGenerator(model, sampling)
            if model.text_to_text_model
            else TextGenerator(ranks, model, sampling)
        )


def answer_prompts_with(generator: "Generator", prompts: Prompts) -> Iterator[Answered[dict[str, Any]]]:
    """Yield each prompt with the result of each of its samples in turn."""
    return prompts.answer(generator.results, generator.prompt_format, generator.sampling.samples)


def write_answers(output: Path, answered: Iterable[Answered[dict[str, Any]]], total: int) -> None:
    """Write a row for each sample: the columns that its prompt came with, and its `prediction`."""

    def rows() -> Iterator[dict[str, Any]]:
        for done, each in enumerate(answered, 1):
            result = dict(each.result or {"text": None})
            yield merge_fields(each.fields, {"prediction": result.pop("text"), **result})
            report_progress("Generating", done, total)

    if is_rank_zero():
        write_table(output, rows())
    else:  # the other ranks of torchrun still have their part in each pass
        exhaust(answered)


class TargetGenerator:
    """Has the methods of `TextGenerator` for an encoder-decoder, which runs on one rank and has no chat."""

    def __init__(self, model: Model, sampling: Sampling) -> None:
        assert model.text_to_text_model
        self.sampling, self.prompt_format = sampling, sampling.prompt_format(model.tokenizer)
        self._answer = partial(answer_prompts, model.text_to_text_model, model.tokenizer, sampling=sampling)

    def results(self, prompts: Sequence[Prompt]) -> Iterator[dict[str, Any]]:
        """Yield each prompt's samples in turn."""
        return ({"text": text} for text in self._answer(prompts))

    def stream(self, prompt: Prompt) -> Iterator[str]:
        """Yield one answer whole, since a beam search knows no word for sure before its last."""
        return iter(self._answer([prompt]))

    def prefixes(self, prompts: Sequence[Prompt]) -> list[str]:
        """Return nothing for each prompt, since an answer does not continue it."""
        return [""] * len(prompts)

    def uses_chat_template(self, prompts: Sequence[Prompt]) -> bool:
        """Return False."""
        return False


class TextGenerator:
    """Generates text, and keeps the other ranks of a tensor-parallel model in step."""

    def __init__(self, ranks: Ranks, model: Model, sampling: Sampling) -> None:
        self._ranks = ranks
        self.sampling = sampling.for_model(model.companion_file(GENERATION_FILE))
        self.prompt_format = sampling.prompt_format(model.tokenizer)
        self._network, self._tokenizer = model.language_model, model.tokenizer
        self._noted_template = sampling.chat is not None

    @torch.inference_mode()
    def results(self, prompts: Sequence[Prompt]) -> Iterator[dict[str, Any]]:
        """Yield each prompt's samples in turn: the `text`, and any `fills` of blanks or `cut_tokens`."""
        prompts, sampling = self._broadcast(prompts)
        for row in generate(self._network, self._tokenizer, prompts, sampling):
            fills = row.fills if isinstance(row, Filling) else None
            extras = {"fills": fills, "cut_tokens": count_unread_tokens(self._network, row)}
            yield {"text": row.text} | {name: value for name, value in extras.items() if value}

    def stream(self, prompt: Prompt) -> Iterator[str]:
        """Yield one continuation in pieces, as it is made."""
        (prompt,), sampling = self._broadcast([prompt])
        return stream(self._network, self._tokenizer, prompt, sampling)

    def prefixes(self, prompts: Sequence[Prompt]) -> list[str]:
        """Return what to print before each continuation: the prompt, unless it is a chat or has blanks."""
        fills = self._network.kind == "infilling"
        texts = find_plain_texts(self._tokenizer, prompts, self.sampling)
        return ["" if text is None or (fills and has_blanks(text)) else text for text in texts]

    def uses_chat_template(self, prompts: Sequence[Prompt]) -> bool:
        """Return whether any of the prompts goes through the chat template."""
        return None in find_plain_texts(self._tokenizer, prompts, self.sampling)

    def _broadcast(self, prompts: Sequence[Prompt]) -> tuple[list[Prompt], Sampling]:
        """Send rank 0's prompts and settings to the other ranks, and return them."""
        texts = [prompt for prompt in prompts if isinstance(prompt, str) or prompt.plain]
        if not self._noted_template and texts and self.uses_chat_template(texts):
            logger.info("Using the model's chat template; --no-chat continues the text as it is")
            self._noted_template = True
        seed = secrets.randbits(63) if self.sampling.seed is None else self.sampling.seed
        plain = [prompt if isinstance(prompt, str) else asdict(prompt) for prompt in prompts]
        plain, options = self._ranks.agree_on([plain, asdict(replace(self.sampling, seed=seed))])
        agreed = [prompt if isinstance(prompt, str) else Conversation(**prompt) for prompt in plain]
        self._ranks.call_workers(_follow_generation, agreed, Sampling(**options))
        return agreed, Sampling(**options)


Generator = TextGenerator | TargetGenerator


@torch.inference_mode()
def _follow_generation(model: Model, prompts: Sequence[Prompt], sampling: Sampling) -> None:
    """Do a worker rank's part in generating: the same forward passes as rank 0, with no output."""
    for _ in generate(model.language_model, model.tokenizer, prompts, sampling):
        pass
