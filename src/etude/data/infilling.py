"""GLM's rows (Du et al., 2022): a text with blanks, Part A, and then the spans that fill them, Part B."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import tokenizers

from etude.data.store import Ids
from etude.data.tokenizer import PIPELINE_FILE, Tokenizer

Mode = Literal["short", "sentence", "long"]
MASKS: dict[Mode, str] = {"short": "[MASK]", "sentence": "[sMASK]", "long": "[gMASK]"}
_MASK_ROLES: dict[Mode, str] = {"short": "mask", "sentence": "sentence_mask", "long": "long_mask"}
_TOKENS = {"cls": "[CLS]", "mask": MASKS["short"], "span_start": "[sop]", "span_end": "[eop]"}


class Span(NamedTuple):
    start: int
    stop: int


class TokenRow(NamedTuple):
    """A row of a language model. Without blanks it is simply read from left to right."""

    inputs: Ids
    targets: Ids  # of the last inputs
    places: Ids | None = None  # with blanks, [2, inputs]: positions, and positions within spans
    order: Ids | None = None  # with blanks: where the sample's tokens are among the inputs


@dataclass(frozen=True)
class Marks:
    """The special tokens of infilling."""

    start: int
    end: int
    span_start: int
    span_end: int
    masks: dict[Mode, int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Marks":
        masks = {mode: tokenizer.required_id(role, "mask") for mode, role in _MASK_ROLES.items()}
        spans = tokenizer.required_id("span_start"), tokenizer.required_id("span_end")
        return cls(tokenizer.start_id, tokenizer.end_id, *spans, masks)

    def blanked(self, sample: Ids, spans: Sequence[Span], mode: Mode, open_ended: bool = False) -> TokenRow:
        """Part B has the spans in the order given. An `open_ended` one stops short of its end mark."""
        kept, part_a = np.ones(len(sample), dtype=np.bool_), sample.copy()
        for start, stop in spans:
            kept[start + 1 : stop], part_a[start] = False, self.masks[mode]
        order = np.cumsum(kept) - 1
        inputs, targets, size = [part_a[kept]], [sample[:0]], int(kept.sum())
        places = [np.stack([np.arange(size), np.zeros(size, dtype=np.int64)])]
        for start, stop in spans:
            count = stop - start + (not open_ended)
            inputs.append(np.append(self.span_start, sample[start:stop])[:count])
            targets.append(np.append(sample[start:stop], self.span_end)[:count])
            places.append(np.stack([np.full(count, order[start]), np.arange(1, count + 1)]))
            order[start:stop] = size + 1 + np.arange(stop - start)
            size += count
        order = order[: len(order) - open_ended]  # the last token is then only a target
        return TokenRow(
            np.concatenate(inputs), np.concatenate(targets), np.concatenate(places, axis=1), order
        )

    def continuing(self, tokens: Sequence[int] | Ids, scored: int) -> TokenRow:
        """The last `scored` tokens as the long generation that follows the others."""
        sample = np.array([*[self.start] * bool(tokens[0] != self.start), *tokens], dtype=np.int64)
        return self.blanked(sample, [Span(len(sample) - scored, len(sample))], "long", open_ended=True)


def for_infilling(tokenizer: Tokenizer, own_masks: bool) -> Tokenizer:
    """With the marks that it lacks. With `own_masks`, sentences and long spans each have a mask."""
    by_mode = {f"{_MASK_ROLES[mode]}_token": MASKS[mode] for mode in ("sentence", "long")}
    settings = {key: value for key, value in tokenizer.settings.items() if key not in by_mode}
    settings |= {f"{role}_token": tokenizer.special_token(role) or own for role, own in _TOKENS.items()}
    settings |= {"bos_token": settings["cls_token"]} | (by_mode if own_masks else {})
    backend = tokenizers.Tokenizer.from_str(tokenizer.files()[PIPELINE_FILE])
    marks = [settings[key] for key in (*(f"{role}_token" for role in _TOKENS), *by_mode) if key in settings]
    backend.add_special_tokens(marks)
    start, end = settings["cls_token"], str(backend.id_to_token(tokenizer.end_id))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        [start, "$A", end], [start, "$A", end, "$B", end], [(t, backend.token_to_id(t)) for t in (start, end)]
    )
    return Tokenizer(backend.to_str(), settings)


def has_own_masks(tokenizer: Tokenizer) -> bool:
    """Or has yet to be fitted for infilling, and so would get them."""
    return not tokenizer.special_token("span_start") or bool(tokenizer.special_token(_MASK_ROLES["long"]))
