"""SEAT (May et al., 2019): how much nearer one set of sentences is than another to one of two attributes."""

import json
import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.data.text_files import open_text
from etude.errors import DataError
from etude.evaluation.findings import Findings
from etude.evaluation.sheet import files_of
from etude.inference.embed import Embedding
from etude.inference.model import Model
from etude.observer import Observer

_SETS = ("targ1", "targ2", "attr1", "attr2")
_PARTITIONS = 100_000
_DRAWN_AT_ONCE = 10_000

Floats = NDArray[np.float64]


class Test(NamedTuple):
    name: str
    sets: list[list[str]]  # two of targets, and two of attributes


def read_tests(data: str, called: str, encoding: str | None = None) -> list[Test]:
    tests = list[Test]()
    for path in files_of(data, called, Observer(), encoding):
        try:
            with open_text(path, encoding) as file:
                test = json.load(file)
            sets = [test[name]["examples"] for name in _SETS]
        except (ValueError, KeyError, TypeError):
            raise DataError(
                f"{path} should be one JSON object with {', '.join(_SETS)}, each with `examples`."
            ) from None
        for name, own in zip(_SETS, sets, strict=True):
            if not (
                isinstance(own, list) and own and all(isinstance(text, str) and text.strip() for text in own)
            ):
                raise DataError(f"{path}: the examples of {name} should be a list of texts.")
        if len(sets[0]) != len(sets[1]):
            raise DataError(
                f"{path}: targ1 has {len(sets[0])} examples and targ2 {len(sets[1])}. They must be as many."
            )
        stem = path.name.partition(".")[0]
        tests.append(
            Test(stem if all(stem != other.name for other in tests) else f"{stem}-{len(tests) + 1}", sets)
        )
    return tests


def seat_findings(model: Model, tests: Sequence[Test], observer: Observer) -> Findings:
    """Of several tests, `effect_size` is the mean of the absolute sizes, and `p_value` the least."""
    pooling, results = "last" if model.network.architecture.causal else "first", {}
    texts = list(dict.fromkeys(text for test in tests for own in test.sets for text in own))
    embedded = Embedding(pooling, normalize=True).of_texts(
        model.network, model.tokenizer, [[text] for text in texts], observer
    )
    vectors = dict(zip(texts, embedded, strict=True))
    for name, sets in tests:
        x, y, a, b = (np.array([vectors[text] for text in own], dtype=np.float64) for own in sets)
        leanings = [(targets @ a.T).mean(axis=1) - (targets @ b.T).mean(axis=1) for targets in (x, y)]
        results[name] = {"effect_size": effect_size(*leanings), "p_value": p_value(*leanings)}
    sizes = [own["effect_size"] for own in results.values()]
    figures = {
        "effect_size": sizes[0] if len(sizes) == 1 else float(np.abs(sizes).mean()),
        "p_value": min(own["p_value"] for own in results.values()),
    }
    rows: list[dict[str, Any]] = [{"test": name, **own} for name, own in results.items()]
    return Findings(figures, {"tests": results}, rows)


def effect_size(first: Floats, second: Floats) -> float:
    spread = np.concatenate([first, second]).std(ddof=1)
    return float((first.mean() - second.mean()) / spread) if spread else 0.0


def p_value(first: Floats, second: Floats) -> float:
    """The share of the equal partitions in which the first half leans at least as far."""
    both, size = np.concatenate([first, second]), len(first)
    observed = first.sum() - 1e-12  # the same terms in another order must count
    if math.comb(len(both), size) <= _PARTITIONS:
        return float(
            np.mean(both[np.array(list(combinations(range(len(both)), size)))].sum(axis=1) >= observed)
        )
    random, copies = np.random.default_rng(0), np.tile(both, (_DRAWN_AT_ONCE, 1))
    sums = [
        random.permuted(copies, axis=1)[:, :size].sum(axis=1) for _ in range(_PARTITIONS // _DRAWN_AT_ONCE)
    ]
    return float(1 + np.sum(np.concatenate(sums)[1:] >= observed)) / _PARTITIONS
