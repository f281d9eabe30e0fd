"""The sources of a run's data: how much of each it reads, and how much each counts in a held-out score."""

from collections.abc import Mapping
from typing import Any, Literal

from etude.config.schema import DataConfig
from etude.data.corpus import Corpus
from etude.data.data_files import Data
from etude.data.order import Feed
from etude.data.row_files import Records
from etude.summary import Source


def training_sources(data: Data, feed: Feed[Any], epochs: float) -> dict[str, Source]:
    """Each source after this many epochs of the whole feed. Empty if the feed does not tell them apart."""
    sizes = _sizes(data)
    if len(feed.source_epochs) != len(sizes):
        return {}
    total, each = sum(sizes.values()), zip(sizes.items(), feed.source_epochs, strict=True)
    return {name: Source(share=size / total, epochs=epochs * own) for (name, size), own in each}


def held_out_weights(
    config: DataConfig, data: Data, split: Literal["valid", "test"], sources: Mapping[str, Any]
) -> dict[str, float] | None:
    """The share of the tokens that each of a split's sources is to stand for, or None to pool them.

    A score has to measure what training optimises, and the amounts that are held out do not follow the
    mixture: a small source gives a larger part of itself. So sources count by their own weights if they were
    given some, and else as they do in training.
    """
    given = getattr(config, split)
    if len(sources) < 2 or not isinstance(data, Corpus | Records):
        return None
    if isinstance(given, list) and len(given) == len(sources) and all(source.weight for source in given):
        return {name: source.weight for name, source in zip(sources, given, strict=True)}
    sizes = _sizes(data)
    if not sources.keys() <= sizes.keys():
        return None
    if data.weights:
        return dict(zip(sizes, data.weights, strict=True))
    # Rows are held out in proportion already, and files that were named count by their own size.
    return dict(sizes) if isinstance(data, Corpus) and not isinstance(given, list) else None


def _sizes(data: Data) -> dict[str, int]:
    """Of each training source, in tokens or in rows."""
    if isinstance(data, Corpus):
        return {name: len(view) for name, view in data.train.items()}
    if isinstance(data, Records):
        return {name: len(rows) for name, rows in data.splits["train"].items()}
    return {}
