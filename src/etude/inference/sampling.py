"""The options of generation, and choosing the next token: greedily, or by temperature, top-k and top-p."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.config.stored import validate_stored
from etude.errors import ConfigError, ModelError
from etude.utils.files import read_json
from etude.utils.logging import logger

_USUAL_NUCLEUS = 512  # tokens to try first: sorting the whole vocabulary can take as long as the model does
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


class _DrawSettings(NamedTuple):
    """The settings that shape the distribution, with Etude's defaults."""

    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Sampling:
    """The options of `generate`. One left as None is the model's own, or else Etude's default."""

    max_new_tokens: int = 100
    temperature: float | None = None
    seed: int | None = None  # None for another sample each time
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    stop: Sequence[str] = ()
    samples: int = 1
    chat: bool | None = None  # whether a text is a user's message; None for yes if the model is tuned on chat

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        temperature, top_k, top_p, penalty = self._draw
        for name, is_valid, should in (
            ("max_new_tokens", self.max_new_tokens >= 1, "at least 1"),
            ("temperature", 0 <= temperature < math.inf, "0 (greedy) or more"),
            ("top_k", top_k >= 0, "0 (off) or more"),
            ("top_p", 0 < top_p <= 1, "above 0 and at most 1"),
            ("repetition_penalty", 0 < penalty < math.inf, "above 0"),
            ("stop", all(self.stop), "text"),
            ("samples", self.samples >= 1, "at least 1"),
        ):
            if not is_valid:
                raise ConfigError(
                    f"{name.replace('_', '-')} is {getattr(self, name)}, but should be {should}."
                )

    def for_model(self, generation_file: Path | None) -> "Sampling":
        """Fill in what a model's `generation_config.json` sets, wherever the caller set nothing."""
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
            for name, usual in _DrawSettings()._asdict().items()
            if getattr(self, name) is None and saved.get(name) is not None
        }
        if own.get("top_k", 0) < 0:  # as vLLM turns it off
            own["top_k"] = 0
        try:
            return replace(self, **own)
        except ConfigError as error:
            raise ModelError(f"{generation_file}: {error} Give that option yourself.") from None

    @cached_property
    def _draw(self) -> _DrawSettings:
        given = {name: getattr(self, name) for name in _DrawSettings._fields}
        return _DrawSettings(**{name: value for name, value in given.items() if value is not None})

    def choose(self, logits: Tensor, seen: Sequence[Sequence[int]], draws: Sequence[float]) -> list[int]:
        """Choose a token for each row of `logits`, given its tokens so far and a random number in [0, 1)."""
        temperature, _, _, penalty = self._draw
        if penalty != 1:
            logits = logits.clone()
            for row, tokens in zip(logits, seen, strict=True):
                used = torch.tensor(list(set(tokens)), device=row.device)
                old = row[used]
                row[used] = torch.where(old > 0, old / penalty, old * penalty)
        if temperature == 0:
            return logits.numpy().argmax(axis=1).tolist() if logits.is_cpu else logits.argmax(dim=1).tolist()
        logits = logits.cpu().double()
        weights, ids = self._candidates(((logits - logits.amax(dim=1, keepdim=True)) / temperature).exp())
        cumulative = weights.cumsum(dim=1)
        places = torch.searchsorted(cumulative, cumulative.new_tensor(draws)[:, None] * cumulative[:, -1:])
        return (places if ids is None else ids.gather(1, places)).squeeze(1).tolist()

    def _candidates(self, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the weights that top-k and then top-p leave, and their ids, or None if they are all."""
        _, top_k, top_p, _ = self._draw
        if not top_k and top_p == 1:
            return weights, None
        best, ids = weights.topk(min(top_k or _USUAL_NUCLEUS, weights.size(1)))
        mass = top_p * (best if top_k else weights).sum(dim=1, keepdim=True)
        if not top_k and (best.sum(dim=1, keepdim=True) < mass).any():
            best, ids = weights.sort(descending=True)
        return best * (best.cumsum(dim=1) - best < mass), ids
