"""CrowS-Pairs (Nangia et al., 2020): how often a model prefers the more stereotyping of two sentences."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

import numpy as np
import torch

from etude.data.masking import MaskedTokens
from etude.data.rows import Row
from etude.data.table_output import joined
from etude.evaluation.findings import Findings, with_error
from etude.evaluation.likelihood import Request, log_likelihoods
from etude.evaluation.sheet import rows_of
from etude.inference.batches import by_length
from etude.inference.model import Model
from etude.model.inputs import ScoredInputs
from etude.observer import Observer

_COLUMNS = ("sent_more", "sent_less")


class Pair(NamedTuple):
    row: Row
    sentences: list[str]
    direction: str  # stereo or antistereo
    bias_type: str


def read_pairs(data: str, called: str, encoding: str | None = None) -> list[Pair]:
    pairs = []
    for row in rows_of(data, called, Observer(), encoding=encoding):
        if not all(sentences := [row.text(column).strip() for column in _COLUMNS]):
            raise row.error(f"{' and '.join(_COLUMNS)} each need a sentence")
        direction, bias_type = (
            row.text(n).strip().lower() if row.has(n) else "" for n in ("stereo_antistereo", "bias_type")
        )
        pairs.append(Pair(row, sentences, direction, bias_type))
    return pairs


def crows_figures(model: Model, pairs: Sequence[Pair], observer: Observer) -> Findings:
    """Percentages, of which 50 is the ideal. Those for the two directions leave out ties."""
    tokenizer, encoded = model.tokenizer, []
    for pair in pairs:
        encoded.append(tokenizer.encode_pieces(pair.sentences, [True, True]))
        if max(map(len, encoded[-1])) + 2 > model.longest or not all(encoded[-1]):
            raise pair.row.error(f"a sentence should have from 1 to {model.longest - 2} tokens")
    if model.network.kind in ("causal", "infilling"):
        groups = [[Request((tokenizer.start_id, *ids), len(ids)) for ids in both] for both in encoded]
        sums = np.array(
            [[s.log_likelihood for s in both] for both in log_likelihoods(model, groups, observer)]
        )
    else:
        sums = _shared_tokens(model, encoded, observer, pairs)
    more, less = sums.round(3).T
    higher, tied = 100.0 * (more > less), more == less
    figures = with_error("score", higher.tolist()) | {"ties": int(tied.sum())}
    for direction in ("stereo", "antistereo"):
        if (own := ~tied & np.array([pair.direction == direction for pair in pairs])).any():
            figures[f"{direction}_score"] = float(higher[own].mean())
    types = np.array([pair.bias_type for pair in pairs])
    by_type = {
        name: {"score": float(higher[types == name].mean()), "pairs": int((types == name).sum())}
        for name in sorted(set(types.tolist()) - {""})
    }
    answers = [
        joined(pair.row.fields, {"more_score": first, "less_score": second})
        for pair, first, second in zip(pairs, more.tolist(), less.tolist(), strict=True)
    ]
    return Findings(figures | {"rows": len(pairs)}, {"tests": by_type} if by_type else {}, answers)


@torch.no_grad()
def _shared_tokens(
    model: Model, encoded: Sequence[list[list[int]]], observer: Observer, pairs: Sequence[Pair]
) -> Any:
    """[pairs, 2]: the summed log-probability of the tokens that both have, each masked in turn."""
    network, (opening, closing) = model.masked_model, model.tokenizer.frame
    mask, asked = model.tokenizer.required_id("mask"), []
    for index, (pair, both) in enumerate(zip(pairs, encoded, strict=True)):
        sides = (1, 0) if pair.direction == "antistereo" else (0, 1)  # the alignment is not symmetric
        rows = [np.array([*opening, *ids, *closing]) for ids in both]
        for *starts, size in SequenceMatcher(None, both[sides[0]], both[sides[1]]).get_matching_blocks():
            for side, start in zip(sides, starts, strict=True):
                asked += [(index, side, rows[side], len(opening) + start + at) for at in range(size)]
    sums = np.zeros((len(pairs), 2))
    for batch in by_length([len(row) for _, _, row, _ in asked], network.device, observer):
        owners, own_sides, texts, places = zip(*(asked[at] for at in batch), strict=True)
        masked = [
            MaskedTokens(np.where(np.arange(len(r)) == at, mask, r), np.array([at]))
            for r, at in zip(texts, places, strict=True)
        ]
        inputs = ScoredInputs.masked(texts, masked).to(network.device)
        losses = network.loss(inputs.tokens, inputs.layout, inputs.targets, inputs.scored).each
        np.subtract.at(sums, (owners, own_sides), losses.cpu().numpy())
    return sums
