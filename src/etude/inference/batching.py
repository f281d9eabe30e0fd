"""Continuous batching: the loop of generation, in which finished rows leave and waiting ones join at once."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain

import torch

from etude.inference.decoding import build_decoder
from etude.inference.precision import without_overflow_checks
from etude.inference.sampling import TokenSampler
from etude.inference.sequences import Generated
from etude.model.config import TransformerConfig
from etude.model.kv_cache import GROWTH
from etude.model.layout import Layout
from etude.model.networks import TokenPredictor
from etude.tasks.base import in_row_order
from etude.tasks.replicas import in_lockstep, is_filler, map_batches
from etude.utils.logging import report_progress

_MOST_ROWS = {"cpu": 64, "mps": 64, "cuda": 256}  # with more, a token takes no less time
# Beyond the first rows, another joins only if all of them together cannot grow past this many tokens.
_FIRST_ROWS, _MOST_TOKENS = 32, 2**16


def count_cache_bytes(
    model: TransformerConfig, rows: int, length: float, device: str, itemsize: int
) -> float:
    """Return the most that the key-value cache takes, for so many rows that may each grow to `length`."""
    running = min(rows, _MOST_ROWS[device], max(_FIRST_ROWS, _MOST_TOKENS / length))
    return GROWTH * running * length * model.layers * 2 * model.kv_heads * model.head_dim * itemsize


def generate_on_replicas(
    network: TokenPredictor, groups: Sequence[Sequence[Generated]], sampler: TokenSampler, task: str | None
) -> list[list[list[int]]]:
    """Return every row's new tokens, on every rank, and show the progress under the name of any `task`.

    A group's rows stay together, to share their prompt. A replica gets all of its rows at once.
    """

    @torch.no_grad()
    def idle_pass() -> None:
        token = torch.zeros(1, dtype=torch.long, device=network.device)
        with without_overflow_checks():
            network.logits(token, Layout.of([1], causal=True).to(network.device))

    def run(batch: list[int]) -> list[list[list[int]]]:
        own = [] if is_filler() else [groups[index] for index in batch]
        starts, done = {row: len(row.tokens) for row in chain(*own)}, 0
        with in_lockstep(network.token_embedding, idle_pass):
            for ended in extend_rows(network, list(starts), sampler):
                done += len(ended)
                if task:
                    report_progress(task, done, len(starts))
        return [[row.tokens[starts[row] :] for row in group] for group in own]

    # Rows of like length waste the least where a cache pads them.
    longest_first = sorted(range(len(groups)), key=lambda index: -len(groups[index][0].tokens))
    return in_row_order(map_batches(run, [longest_first]))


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
