"""Continuing prompts, or filling their blanks, in batches."""

import secrets
from collections.abc import Iterator, Sequence

import torch

from etude.data.chat import Chat
from etude.data.prompts import Prompt
from etude.data.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.inference.continuation import Continuation
from etude.inference.filling import Filling
from etude.inference.readers import reader_for
from etude.inference.sampling import Sampling
from etude.model.networks import InfillingLM, Network, TokenPredictor
from etude.randomness import Stream

_BATCH_SIZE = 32

Written = Continuation | Filling


def generate(
    network: TokenPredictor, tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling
) -> Iterator[Written]:
    """Each prompt's samples, in order. None depends on the prompts beside it."""
    rows = begin(network, tokenizer, prompts, sampling)
    for first in range(0, len(rows), _BATCH_SIZE):
        batch = rows[first : first + _BATCH_SIZE]
        for _ in _extend(network, batch, sampling):
            pass
        yield from batch


@torch.inference_mode()
def stream(
    network: TokenPredictor, tokenizer: Tokenizer, prompt: Prompt, sampling: Sampling
) -> Iterator[str]:
    """One continuation, a piece at a time."""
    (row,), shown = begin(network, tokenizer, [prompt], sampling), ""
    for _ in _extend(network, [row], sampling):
        if (text := row.settled_text).startswith(shown) and text != shown:
            yield text[len(shown) :]
            shown = text
    if rest := row.whole_characters[len(shown) :]:
        yield rest


def begin(
    network: Network, tokenizer: Tokenizer, prompts: Sequence[Prompt], sampling: Sampling
) -> list[Written]:
    random = Stream(secrets.randbits(63) if sampling.seed is None else sampling.seed)
    chat, rows, infills = None, list[Written](), isinstance(network, InfillingLM)
    for index, prompt in enumerate(prompts):
        stop_ids: set[int | None] = set(tokenizer.stop_ids)
        if isinstance(prompt, str) and not sampling.chat:
            tokens = [] if infills else tokenizer.encode(prompt) or [tokenizer.start_id]
        elif infills:
            raise ModelError("An infilling model takes plain prompts, and cannot chat.")
        else:
            chat = chat or Chat(tokenizer)
            tokens = chat.prompt([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
            stop_ids.add(tokenizer.backend.token_to_id(chat.stop_token or ""))
        for sample in range(sampling.samples):
            generator, limit = random.fork(index, sample).generator(), sampling.max_new_tokens
            row = Continuation(
                list(tokens), len(tokens), generator, tokenizer, stop_ids, sampling.stop, limit
            )
            rows.append(Filling(str(prompt), row, network.architecture.context) if infills else row)
    return rows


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
