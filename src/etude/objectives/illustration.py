"""One training example as a person can read it, with its targets marked. `etude plan` prints it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import tokenizers
from torch import Tensor

from etude.data.collate import ScoredInputs
from etude.data.text.tokenizer import Tokenizer
from etude.tasks.cloze import PROMPT

_REPLACEMENT = "\ufffd"  # what a decoder makes of part of a character
_BYTE_FALLBACK = re.compile(r"<0x(\w\w)>")
# A byte-level vocabulary writes a printable byte as itself, and the others in turn from U+0100.
_BYTE_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_BYTE_ORDER = sorted(range(256), key=lambda byte: chr(byte) not in _BYTE_ALPHABET)
_BYTES = dict(zip(_BYTE_ALPHABET, _BYTE_ORDER, strict=True))


class Piece(NamedTuple):
    """A stretch of an example. If it has a `target`, the model reads `text` and is trained to give that.

    The two are equal for text that it learns to write. `text` is empty for an answer to the whole example.
    """

    text: str
    target: str | None = None


class Illustration(NamedTuple):
    """An example in pieces, with a caption."""

    pieces: Sequence[Piece]
    caption: str  # one sentence on what the targets are


def decoded(tokenizer: Tokenizer, tokens: Tensor) -> str:
    """Return the text of `tokens`, special tokens included."""
    return _to_text(decode_to_bytes(tokenizer, tokens.tolist()))


def token_pieces(
    tokenizer: Tokenizer, tokens: Tensor, scored: Tensor | None, targets: Tensor, causal: bool
) -> list[Piece]:
    """Split a row into pieces, marking each target. `scored` has their positions, or is None for all.

    A `causal` target follows its token, and any other takes its place. Tokens of one character share a piece.
    """
    positions = range(len(tokens)) if scored is None else scored.tolist()
    ids, target_at = tokens.tolist(), dict(zip(positions, targets.tolist(), strict=True))
    if causal:
        ids, target_at = _merge_causal_targets(ids, target_at)
    input_bytes = decode_to_bytes(tokenizer, ids)
    target_bytes = decode_to_bytes(tokenizer, [target_at.get(at, id_) for at, id_ in enumerate(ids)])
    marked = [at in target_at for at in range(len(ids))]
    return _merge_unmarked(
        Piece(_to_text(input_bytes[run]), _to_text(target_bytes[run]) if any(marked[run]) else None)
        for run in _character_runs(target_bytes)
    )


def scored_pieces(tokenizer: Tokenizer, inputs: ScoredInputs) -> list[Piece]:
    """Return the `token_pieces` of inputs that carry their own targets."""
    return token_pieces(tokenizer, inputs.tokens, inputs.scored, inputs.targets, inputs.layout.causal)


def labelled_pieces(tokenizer: Tokenizer, tokens: Tensor, labels: Mapping[int, str]) -> list[Piece]:
    """Split a row into pieces, marking the positions in `labels`. Tokens of one character share a piece."""
    token_bytes = decode_to_bytes(tokenizer, tokens.tolist())
    token_labels = [labels.get(at) for at in range(len(tokens))]
    return _merge_unmarked(
        Piece(_to_text(token_bytes[run]), next(filter(None, token_labels[run]), None))
        for run in _character_runs(token_bytes)
    )


def illustrate_next_tokens(tokenizer: Tokenizer, inputs: object, targets: object) -> Illustration | None:
    """Illustrate next-token prediction, or return None if that is not what these tensors are for.

    Each input but the first must be the target before it, or start a document.
    """
    if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor) and tokenizer.vocab_size):
        return None
    if inputs.ndim != 1 or inputs.shape != targets.shape or inputs.is_floating_point():
        return None
    if not ((inputs[1:] == targets[:-1]) | (inputs[1:] == tokenizer.start_id)).all():
        return None
    pieces = token_pieces(tokenizer, inputs, None, targets, causal=True)
    return Illustration(pieces, "Each marked token is predicted from those before it.")


def decode_to_bytes(tokenizer: Tokenizer, ids: Sequence[int]) -> list[bytes]:
    """Return the UTF-8 that each token adds to those before it. A negative id is a continuous prompt."""
    backend, token_bytes, before = tokenizer.backend, [], list[int]()
    added = backend.get_added_tokens_decoder()
    for id_ in ids:
        if id_ < 0:
            token_bytes.append(PROMPT.encode())
            continue
        token = backend.id_to_token(id_) or ""
        text = backend.decode([*before, id_], False).removeprefix(backend.decode(before, False))
        if _REPLACEMENT not in text or _REPLACEMENT in token:
            encoded, before = text.encode(), [id_]
        elif id_ in added:
            encoded = token.encode()
        elif fallback := _BYTE_FALLBACK.fullmatch(token):
            encoded = bytes.fromhex(fallback[1])
        else:
            encoded = bytes(_BYTES[character] for character in token)
        token_bytes.append(encoded)
    return token_bytes


def _character_runs(token_bytes: Sequence[bytes]) -> Iterator[slice]:
    """Yield the shortest runs of tokens that do not split a UTF-8 character."""
    starts = [at for at, part in enumerate(token_bytes) if not (at and part and part[0] & 0xC0 == 0x80)]
    return (slice(*bounds) for bounds in pairwise([*starts, len(token_bytes)]))


def _to_text(token_bytes: Sequence[bytes]) -> str:
    """Join the bytes. Where a mask or the end of the row took part of a character, the rest is escaped."""
    return b"".join(token_bytes).decode(errors="backslashreplace")


def _merge_causal_targets(ids: list[int], target_at: dict[int, int]) -> tuple[list[int], dict[int, int]]:
    """Interleave inputs and targets as one text, in which a target that is the next input stands once."""
    text, moved = list[int](), dict[int, int]()
    for at, id_ in enumerate(ids):
        if id_ != target_at.get(at - 1):
            text.append(id_)
        if at in target_at:
            moved[len(text)] = target_at[at]
            text.append(target_at[at])
    return text, moved


def _merge_unmarked(pieces: Iterable[Piece]) -> list[Piece]:
    """Join neighbouring pieces that have no target."""
    joined = list[Piece]()
    for piece in pieces:
        both_unmarked = joined and joined[-1].target is None and piece.target is None
        joined.append(Piece(joined.pop().text + piece.text) if both_unmarked else piece)
    return joined
