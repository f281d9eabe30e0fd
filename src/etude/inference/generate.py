"""Text from a language model: its options, continuing prompts and chats, and filling blanks."""

import math
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from etude.config.settings import validate_stored
from etude.data.chat.dataset import Prompt
from etude.data.chat.encode import ChatEncoder
from etude.data.chat.messages import to_conversation
from etude.data.chat.prompt_format import NO_FORMAT, PromptFormat
from etude.data.chat.template import are_templated, is_chat_model
from etude.data.text.encode import SpecialTokenMatcher
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, ModelError
from etude.inference.batching import extend_rows
from etude.inference.sampling import TokenSampler
from etude.inference.sequences import Continuation, Filling, Generated
from etude.model.networks import Network, TokenPredictor
from etude.utils.files import read_json
from etude.utils.logging import logger
from etude.utils.rng import Stream

_NEW_TOKENS = 100
# The fields of a generation config that change the text and that Etude lacks, each with its value for off.
_UNSUPPORTED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
}


@dataclass(frozen=True)
class Sampling:
    """The options of `generate`. One left as None is the model's own, or else Etude's default."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None  # None for another sample each time
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    stop: Sequence[str] = ()
    samples: int = 1
    chat: bool | None = None  # whether a text is a user's message; None for yes if the model is tuned on chat
    beams: int | None = None  # of an encoder-decoder's search
    system: str | None = None  # for each prompt that has no system message of its own
    pattern: str | None = None  # around each prompt's text, or a row's columns

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        temperature, top_k, top_p, penalty = self.sampler
        for name, is_valid, should in (
            ("max_new_tokens", self.max_new_tokens is None or self.max_new_tokens >= 1, "at least 1"),
            ("beams", self.beams is None or self.beams >= 1, "at least 1"),
            ("temperature", 0 <= temperature < math.inf, "0 (greedy) or more"),
            ("top_k", top_k >= 0, "0 (off) or more"),
            ("top_p", 0 < top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", 0 < penalty < math.inf, "above 0"),
            ("stop", all(self.stop), "text"),
            ("samples", self.samples >= 1, "at least 1"),
        ):
            if not is_valid:
                flag = name.replace("_", "-")
                raise ConfigError(f"{flag} is {getattr(self, name)}, but should be {should}.")

    def for_model(self, generation_file: Path | None) -> "Sampling":
        """Fill in what a model's `generation_config.json` sets, wherever the caller set nothing."""
        if self.beams not in (None, 1):
            raise ConfigError(
                "Beam search is for encoder-decoders. A temperature of 0 makes this model greedy."
            )
        if generation_file is None:
            return self
        saved = read_json(generation_file, ModelError)
        if unsupported := [name for name, off in _UNSUPPORTED.items() if saved.get(name) not in (None, off)]:
            logger.warning(
                f"Etude does not follow {', '.join(unsupported)} in the model's {generation_file.name}, "
                "so transformers may give other text"
            )
        if saved.get("do_sample") is False and self.samples == 1:  # several greedy samples would be the same
            saved["temperature"] = 0.0
        own: dict[str, Any] = {
            name: validate_stored(type(usual), saved[name], f"{generation_file}: {name}")
            for name, usual in TokenSampler()._asdict().items()
            if getattr(self, name) is None and saved.get(name) is not None
        }
        if own.get("top_k", 0) < 0:  # as vLLM turns it off
            own["top_k"] = 0
        try:
            return replace(self, **own)
        except ConfigError as error:
            raise ModelError(f"{generation_file}: {error} Give that option yourself.") from None

    def prompt_format(self, tokenizer: Tokenizer) -> PromptFormat:
        """Return the pattern and the system prompt: those given here, or else the model's own."""
        return PromptFormat.of(tokenizer).overridden(self.pattern, self.system)

    @cached_property
    def sampler(self) -> TokenSampler:
        """What chooses each token, with Etude's default for any option that is still None."""
        given = {name: getattr(self, name) for name in TokenSampler._fields}
        return TokenSampler(**{name: value for name, value in given.items() if value is not None})


def generate(
    network: TokenPredictor, tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling
) -> Iterator[Generated]:
    """Yield each prompt's finished samples, in order. None depends on the prompts beside it."""
    rows = start_sequences(network, tokenizer, prompts, sampling)
    unsent, finished = deque(rows), set[Generated]()
    for ended in extend_rows(network, rows, sampling.sampler):
        finished.update(ended)
        while unsent and unsent[0] in finished:
            yield unsent.popleft()


def stream(
    network: TokenPredictor, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling
) -> Iterator[str]:
    """Yield the text of one continuation, a piece at a time."""
    (row,) = start_sequences(network, tokenizer, [prompt], sampling)  # now, to warn in the caller's scope
    return _stream_pieces(network, row, sampling)


@torch.inference_mode()
def _stream_pieces(network: TokenPredictor, row: Generated, sampling: Sampling) -> Iterator[str]:
    sent = ""
    for _ in extend_rows(network, [row], sampling.sampler):
        text = row.stable_text
        if text.startswith(sent) and text != sent:
            yield text[len(sent) :]
            sent = text
    if rest := row.complete_text[len(sent) :]:
        yield rest


def start_sequences(
    network: Network, tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling
) -> list[Generated]:
    """Return a sequence for each sample of each prompt, and warn of prompts beyond the model's context."""
    random = Stream(secrets.randbits(63) if sampling.seed is None else sampling.seed)
    chat, rows, infills = None, list[Generated](), network.fills_blanks
    matcher, prompt_format = SpecialTokenMatcher(tokenizer), sampling.prompt_format(tokenizer)
    for index, text in enumerate(find_plain_texts(tokenizer, prompts, sampling)):
        prompt, stop_ids = prompts[index], tokenizer.stop_ids
        if text is not None:
            tokens = [] if infills else matcher.encode_prompt(text) or [tokenizer.start_id]
        elif infills:
            raise ModelError("An infilling model takes plain prompts, and cannot chat.")
        else:
            # The template may have the model's own system prompt as its default.
            chat = chat or ChatEncoder(NO_FORMAT.save_in(tokenizer) if sampling.system == "" else tokenizer)
            conversation = to_conversation(prompt) if isinstance(prompt, str) else prompt
            tokens, stop_ids = chat.prompt(prompt_format.with_system(conversation)), chat.stop_ids
        for sample in range(sampling.samples):
            rng, limit = random.fork(index, sample).generator(), sampling.max_new_tokens or _NEW_TOKENS
            row = Continuation(list(tokens), len(tokens), rng, tokenizer, stop_ids, sampling.stop, limit)
            rows.append(Filling(text or "", row, network.architecture.context) if infills else row)
    unread = [count_unread_tokens(network, row) for row in rows[:: sampling.samples]]
    if any(unread):
        logger.warning(
            f"{sum(map(bool, unread)):,} of {len(unread):,} prompt(s) exceed the model's context of "
            f"{network.architecture.context:,} tokens, and it reads only their ends: up to {max(unread):,} "
            "tokens are cut from the start"
        )
    return rows


def find_plain_texts(tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling) -> list[str | None]:
    """Return the text of each prompt that is continued as it is, and None for each that takes the template.

    By default a chat model gets its template, except for no text at all and for text that a template wrote.
    """
    texts = [each if isinstance(each, str) else each.text if each.plain else None for each in prompts]
    if sampling.chat is None and is_chat_model(tokenizer):
        written = are_templated(tokenizer, (text or "" for text in texts))
        return [text if not text or done else None for text, done in zip(texts, written, strict=True)]
    if sampling.chat:
        return [None] * len(texts)
    prompt_format = sampling.prompt_format(tokenizer)
    conversations = (to_conversation(each) if isinstance(each, str) else each for each in prompts)
    return [
        text and prompt_format.with_system(each).text for text, each in zip(texts, conversations, strict=True)
    ]


def count_unread_tokens(network: Network, row: Generated) -> int:
    """Count the tokens at the start of a prompt that lie beyond all that the model can attend to."""
    architecture = network.architecture
    if isinstance(row, Filling):
        return max(0, len(row.earlier) - architecture.layers * architecture.memory)
    is_relative = architecture.positions == "relative"  # then each layer reaches further back
    reach = architecture.layers * architecture.reach if is_relative else architecture.context
    return max(0, row.prompt_length - reach)
