"""An encoder's rows: one passage, or two whose relation is to be judged."""

from typing import Literal, NamedTuple

import numpy as np

from etude.data.packing import Passage
from etude.data.store import Ids
from etude.data.tokenizer import Tokenizer

Pairing = Literal["none", "next_sentence", "sentence_order"]
_SHORT_SHARE = 0.1  # of pairs, so that the model also meets short inputs
_ATTEMPTS = 10
_READ_AHEAD = 4  # lengths of the passage, in which to find where its sentences end


class EncoderRow(NamedTuple):
    tokens: Ids
    first_length: int  # through the first separator: these tokens have type 0
    label: int | None  # 1 if the second part does not follow the first; None without one


def single_row(passage: Passage, tokenizer: Tokenizer, isolated: bool = False) -> EncoderRow:
    """If `isolated`, each document packed in the row gets a start token, as it would have alone."""
    tokens, _ = passage.read()
    if len(tokens) > 1 and tokens[-1] == tokenizer.end_id:
        tokens = tokens[:-1]
    if isolated:
        tokens = np.insert(tokens, np.flatnonzero(tokens[:-1] == tokenizer.end_id) + 1, tokenizer.start_id)
    return EncoderRow(
        np.concatenate([[tokenizer.start_id], tokens, [tokenizer.end_id]]), len(tokens) + 2, None
    )


def pair_row(
    passage: Passage, room: int, tokenizer: Tokenizer, pairing: Pairing, random: np.random.Generator
) -> EncoderRow:
    """Consecutive sentences of one document, divided at a sentence's end if they have one.

    Both parts are whole sentences until the label is drawn, or a broken end would give it away.
    They are trimmed only if they exceed the `room` in a sequence.
    """
    longest = max(2, passage.length)
    wanted = int(random.integers(2, longest + 1)) if random.random() < _SHORT_SHARE else longest
    text = _sentences(passage, tokenizer, wanted, at_least=2)
    if len(text) < 2 or passage.length < 2:
        return single_row(passage._replace(length=1), tokenizer)
    ends = np.flatnonzero(tokenizer.ends_sentence[text[:-1]]) + 1
    cut = random.choice(ends) if len(ends) else random.integers(1, len(text))
    parts, label = [text[:cut], text[cut:]], int(random.random() < 0.5)
    if label and pairing == "sentence_order":
        parts.reverse()
    elif label:
        parts[1] = _sentences(_elsewhere(passage, random), tokenizer, wanted - len(parts[0]), at_least=1)
    while len(parts[0]) + len(parts[1]) > room:
        longer = int(len(parts[1]) > len(parts[0]))
        parts[longer] = parts[longer][1:] if random.random() < 0.5 else parts[longer][:-1]
    end = [tokenizer.end_id]
    return EncoderRow(
        np.concatenate([[tokenizer.start_id], parts[0], end, parts[1], end]), len(parts[0]) + 2, label
    )


def _sentences(passage: Passage, tokenizer: Tokenizer, wanted: int, at_least: int) -> Ids:
    """Whole sentences that come to `wanted` tokens, of the document that fills most of the passage."""
    tokens, opens = passage.view.read(passage.start, _READ_AHEAD * passage.length)
    bounds = np.append(np.flatnonzero(np.append(True, opens[1:])), len(tokens))
    document = int(np.argmax(np.diff(np.minimum(bounds, passage.length))))
    text = tokens[bounds[document] : bounds[document + 1]]
    text = text[text != tokenizer.end_id]
    ends = np.append(np.flatnonzero(tokenizer.ends_sentence[text[:-1]]) + 1, len(text))
    if not opens[bounds[document]] and len(ends) > at_least:  # the passage began inside a sentence
        text, ends = text[ends[0] :], ends[1:] - ends[0]
    return text[: ends[min(len(ends) - 1, max(at_least - 1, int(np.searchsorted(ends, wanted))))]]


def _elsewhere(passage: Passage, random: np.random.Generator) -> Passage:
    """In another document, or anywhere else if the text seems to have only one."""
    view = passage.view
    here = {view.document_at(passage.start), view.document_at(passage.start + passage.length - 1)}
    for start in random.integers(len(view), size=_ATTEMPTS).tolist():
        if not here & {view.document_at(start), view.document_at(start + passage.length - 1)}:
            break
    return passage._replace(start=start)
