"""Continuous batching: the loop of generation, in which finished rows leave and waiting ones join at once."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

import torch

from etude.inference.decoding import build_decoder
from etude.inference.precision import without_overflow_checks
from etude.inference.sampling import TokenSampler
from etude.inference.sequences import Generated
from etude.model.layout import Layout
from etude.model.networks import TokenPredictor
from etude.tasks.replicas import in_lockstep

_MOST_ROWS = {"cpu": 64, "mps": 64, "cuda": 256}  # with more, a token takes no less time
# Beyond the first rows, another joins only if all of them together cannot grow past this many tokens.
_FIRST_ROWS, _MOST_TOKENS = 32, 2**16


def generating_own_rows(network: TokenPredictor) -> AbstractContextManager[None]:
    """Return a context in which each replica may generate rows of its own, even if they share weights."""

    @torch.no_grad()
    def idle_pass() -> None:
        token = torch.zeros(1, dtype=torch.long, device=network.device)
        with without_overflow_checks():
            network.logits(token, Layout.of([1], causal=True).to(network.device))

    return in_lockstep(network.token_embedding, idle_pass)


@torch.no_grad()
def extend_rows(
    network: TokenPredictor, rows: Sequence[Generated], sampler: TokenSampler
) -> Iterator[list[Generated]]:
    """Generate until every row has ended. After each token, yield the rows that it ended."""
    decoder, waiting, running, kept = build_decoder(network), deque(rows), list[Generated](), list[int]()
    most_rows, context = _MOST_ROWS[network.device.type], network.architecture.context
    while waiting or running:
        if waiting and (decoder.takes_new_rows or not running):
            room = _MOST_TOKENS - sum(min(context, row.most_tokens) for row in running)
            while waiting and len(running) < most_rows:
                room -= min(context, waiting[0].most_tokens)
                if room < 0 and len(running) >= _FIRST_ROWS:
                    break
                running.append(waiting.popleft())
        seen, draws = [row.tokens for row in running], [row.random.random() for row in running]
        with without_overflow_checks():
            logits = decoder.step(running, kept)
        for row, token in zip(running, sampler.choose(logits, seen, draws), strict=True):
            row.add(token)
        has_ended = [row.ended for row in running]
        yield [row for row, ended in zip(running, has_ended, strict=True) if ended]
        kept = [index for index, ended in enumerate(has_ended) if not ended]
        running = [running[index] for index in kept]
