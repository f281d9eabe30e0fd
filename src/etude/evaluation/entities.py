"""Figures of a tagger. An entity is right if its type and both of its ends are."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from etude.data.spans import Extent, marks_entities, spans_of, tags_of, type_of
from etude.data.tagged import Tagged
from etude.evaluation.classes import micro_f1, share


def entity_tallies(
    row: Tagged, words: Sequence[Extent], tags: Sequence[str], types: Sequence[str]
) -> dict[str, Tensor]:
    """Of one row, for which `tags` were predicted."""
    chosen, true = set(spans_of(tags, words)), set(row.spans)
    counts = [[0, 0, 0] for _ in types]
    for column, spans in enumerate((chosen & true, chosen, true)):
        for span in spans:
            counts[types.index(span.label)][column] += 1
    entities = marks_entities(row.tags or ())
    given = tags_of(row.spans, words, entities)
    right = sum(
        tag == wanted if entities else type_of(tag) == wanted for tag, wanted in zip(tags, given, strict=True)
    )
    return {"counts": torch.tensor(counts), "right": torch.tensor([right, len(words)])}


def by_row(each: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The rows' tallies, as [rows, ...]."""
    return {name: torch.stack([tallies[name] for tallies in each]) for name in each[0]}


def entity_figures(tallies: Mapping[str, Tensor]) -> dict[str, float]:
    """`accuracy` is that of the words' tags."""
    right, chosen, true = tallies["counts"].sum(dim=0).tolist()
    return {
        "f1": micro_f1(tallies["counts"]),
        "precision": share(right, chosen),
        "recall": share(right, true),
        "accuracy": share(*tallies["right"].tolist()),
    }
