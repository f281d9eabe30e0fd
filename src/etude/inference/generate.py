"""Continuing prompts, or filling their blanks, in batches."""

import secrets
from collections.abc import Iterator, Sequence

import torch

from etude.data.chat import Chat, already_templated, is_chat_model
from etude.data.chat_messages import asked
from etude.data.prompts import Prompt
from etude.data.spelled_tokens import SpelledTokens
from etude.data.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.inference.continuation import Continuation
from etude.inference.filling import Filling
from etude.inference.readers import reader_for
from etude.inference.sampling import Sampling
from etude.model.networks import InfillingLM, Network, TokenPredictor
from etude.observer import Observer
from etude.randomness import Stream

_BATCH_SIZE = 32

Written = Continuation | Filling


def generate(
    network: TokenPredictor,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    observer: Observer | None = None,
) -> Iterator[Written]:
    """Each prompt's samples, in order. None depends on the prompts beside it."""
    rows = begin(network, tokenizer, prompts, sampling, observer)
    for first in range(0, len(rows), _BATCH_SIZE):
        batch = rows[first : first + _BATCH_SIZE]
        for _ in _extend(network, batch, sampling):
            pass
        yield from batch


@torch.inference_mode()
def stream(
    network: TokenPredictor,
    tokenizer: Tokenizer,
    prompt: Prompt,
    sampling: Sampling,
    observer: Observer | None = None,
) -> Iterator[str]:
    """One continuation, a piece at a time."""
    (row,), shown = begin(network, tokenizer, [prompt], sampling, observer), ""
    for _ in _extend(network, [row], sampling):
        if (text := row.settled_text).startswith(shown) and text != shown:
            yield text[len(shown) :]
            shown = text
    if rest := row.whole_characters[len(shown) :]:
        yield rest


def begin(
    network: Network,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    sampling: Sampling,
    observer: Observer | None = None,
) -> list[Written]:
    """A row for each sample of each prompt. The observer is warned of prompts beyond the model's context."""
    random = Stream(secrets.randbits(63) if sampling.seed is None else sampling.seed)
    chat, rows, infills = None, list[Written](), isinstance(network, InfillingLM)
    spelled = SpelledTokens(tokenizer)
    for index, text in enumerate(plain_texts(tokenizer, prompts, sampling)):
        prompt, stop_ids = prompts[index], tokenizer.stop_ids
        if text is not None:
            tokens = [] if infills else spelled.encode_prompt(text) or [tokenizer.start_id]
        elif infills:
            raise ModelError("An infilling model takes plain prompts, and cannot chat.")
        else:
            chat = chat or Chat(tokenizer)
            tokens, stop_ids = (
                chat.prompt(asked(prompt) if isinstance(prompt, str) else prompt),
                chat.stop_ids,
            )
        for sample in range(sampling.samples):
            generator, limit = random.fork(index, sample).generator(), sampling.max_new_tokens
            row = Continuation(
                list(tokens), len(tokens), generator, tokenizer, stop_ids, sampling.stop, limit
            )
            rows.append(Filling(text or "", row, network.architecture.context) if infills else row)
    unread = [unread_tokens(network, row) for row in rows[:: sampling.samples]]
    if observer and any(unread):
        observer.warn(
            f"{sum(map(bool, unread)):,} of {len(unread):,} prompt(s) exceed the model's context of "
            f"{network.architecture.context:,} tokens, and it reads only their ends: up to {max(unread):,} "
            "tokens are cut from the start"
        )
    return rows


def plain_texts(tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling) -> list[str | None]:
    """The text of each prompt that is continued as it is, and None for each that the chat template writes.

    By default a chat model gets its template, except for no text at all and for text that a template wrote.
    """
    texts = [each if isinstance(each, str) else each.text if each.plain else None for each in prompts]
    if sampling.chat is None and is_chat_model(tokenizer):
        written = already_templated(tokenizer, (text or "" for text in texts))
        return [
            text if not text or is_written else None for text, is_written in zip(texts, written, strict=True)
        ]
    return [None] * len(texts) if sampling.chat else texts


def unread_tokens(network: Network, row: Written) -> int:
    """How many tokens at the start of its prompt lie beyond all that the model can attend to."""
    architecture = network.architecture
    if isinstance(row, Filling):
        return max(0, len(row.earlier) - architecture.layers * architecture.memory)
    remembers = architecture.positions == "relative"  # then each layer reaches further back
    reach = architecture.layers * architecture.reach if remembers else architecture.context
    return max(0, row.prompt_length - reach)


@torch.no_grad()
def _extend(network: TokenPredictor, rows: list[Written], sampling: Sampling) -> Iterator[None]:
    """Yields after each token."""
    reader = reader_for(network)
    logits = reader.read(rows)
    while True:
        chosen = sampling.choose(logits, [row.tokens for row in rows], [row.random.random() for row in rows])
        for row, token in zip(rows, chosen, strict=True):
            row.add(token)
        yield
        if not (going_on := [index for index, row in enumerate(rows) if not row.ended]):
            return
        logits = reader.advance(rows, going_on)
        rows = [rows[index] for index in going_on]
