"""One training example as a person can read it, with its targets marked.

The text of each token in a row, for a person to read.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import tokenizers
from torch import Tensor

from etude.data.labelled.cloze import PROMPT
from etude.data.text.tokenizer import Tokenizer
from etude.model.inputs import ScoredInputs

_BROKEN = "\ufffd"  # what a decoder makes of part of a character
_FALLBACK = re.compile(r"<0x(\w\w)>")
# A byte-level vocabulary writes a printable byte as itself, and the others in turn from U+0100.
_SHOWN = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_BYTES = dict(zip(_SHOWN, sorted(range(256), key=lambda byte: chr(byte) not in _SHOWN), strict=True))


def decode_to_bytes(tokenizer: Tokenizer, ids: Sequence[int]) -> list[bytes]:
    """The UTF-8 that each token adds to those before it. A negative id is a continuous prompt."""
    backend, spellings, before = tokenizer.backend, [], list[int]()
    added = backend.get_added_tokens_decoder()
    for id_ in ids:
        if id_ < 0:
            spellings.append(PROMPT.encode())
            continue
        token = backend.id_to_token(id_) or ""
        text = backend.decode([*before, id_], False).removeprefix(backend.decode(before, False))
        if _BROKEN not in text or _BROKEN in token:
            spelling, before = text.encode(), [id_]
        elif id_ in added:
            spelling = token.encode()
        elif fallback := _FALLBACK.fullmatch(token):
            spelling = bytes.fromhex(fallback[1])
        else:
            spelling = bytes(_BYTES[shown] for shown in token)
        spellings.append(spelling)
    return spellings


def whole_characters(spellings: Sequence[bytes]) -> Iterator[slice]:
    """The shortest runs of tokens that part no character."""
    starts = [at for at, own in enumerate(spellings) if not (at and own and own[0] & 0xC0 == 0x80)]
    return (slice(*bounds) for bounds in pairwise([*starts, len(spellings)]))


def text_of(spellings: Sequence[bytes]) -> str:
    """Where a mask or the end of the row took part of a character, the rest shows as bytes."""
    return b"".join(spellings).decode(errors="backslashreplace")


class Piece(NamedTuple):
    """With a `target`, the loss is taken here: the model reads `text` and is to give `target`.

    The two are equal for text that it learns to write. `text` is empty for an answer to the whole example.
    """

    text: str
    target: str | None = None


class Illustration(NamedTuple):
    pieces: Sequence[Piece]
    caption: str  # one sentence on what the targets are


def decoded(tokenizer: Tokenizer, tokens: Tensor) -> str:
    """With the special tokens."""
    return text_of(decode_to_bytes(tokenizer, tokens.tolist()))


def token_pieces(
    tokenizer: Tokenizer, tokens: Tensor, scored: Tensor | None, targets: Tensor, causal: bool
) -> list[Piece]:
    """A piece for each target, which is predicted at a `scored` token; None stands for all.

    A `causal` target follows its token, and any other takes its place. Tokens of one character share a piece.
    """
    places = range(len(tokens)) if scored is None else scored.tolist()
    read, wanted = tokens.tolist(), dict(zip(places, targets.tolist(), strict=True))
    if causal:
        read, wanted = _written(read, wanted)
    given = decode_to_bytes(tokenizer, read)
    true = decode_to_bytes(tokenizer, [wanted.get(at, id_) for at, id_ in enumerate(read)])
    marked = [at in wanted for at in range(len(read))]
    return _joined(
        Piece(text_of(given[run]), text_of(true[run]) if any(marked[run]) else None)
        for run in whole_characters(true)
    )


def scored_pieces(tokenizer: Tokenizer, inputs: ScoredInputs) -> list[Piece]:
    return token_pieces(tokenizer, inputs.tokens, inputs.scored, inputs.targets, inputs.layout.causal)


def labelled_pieces(tokenizer: Tokenizer, tokens: Tensor, labels: Mapping[int, str]) -> list[Piece]:
    """A piece for each token that `labels` has the place of. Tokens of one character share a piece."""
    spellings, each = (
        decode_to_bytes(tokenizer, tokens.tolist()),
        [labels.get(at) for at in range(len(tokens))],
    )
    return _joined(
        Piece(text_of(spellings[run]), next(filter(None, each[run]), None))
        for run in whole_characters(spellings)
    )


def illustrate_next_tokens(tokenizer: Tokenizer, inputs: object, targets: object) -> Illustration | None:
    """None unless each input but the first is the target before it, or starts a document."""
    if not (isinstance(inputs, Tensor) and isinstance(targets, Tensor) and tokenizer.vocab_size):
        return None
    if inputs.ndim != 1 or inputs.shape != targets.shape or inputs.is_floating_point():
        return None
    if not ((inputs[1:] == targets[:-1]) | (inputs[1:] == tokenizer.start_id)).all():
        return None
    pieces = token_pieces(tokenizer, inputs, None, targets, causal=True)
    return Illustration(pieces, "Each marked token is predicted from those before it.")


def _written(read: list[int], wanted: dict[int, int]) -> tuple[list[int], dict[int, int]]:
    """As one text, in which a target that the model goes on to read stands only once."""
    text, written = list[int](), dict[int, int]()
    for at, id_ in enumerate(read):
        if id_ != wanted.get(at - 1):
            text.append(id_)
        if at in wanted:
            written[len(text)] = wanted[at]
            text.append(wanted[at])
    return text, written


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Each stretch without a target as one."""
    joined = list[Piece]()
    for piece in pieces:
        continues = joined and joined[-1].target is piece.target is None
        joined.append(Piece(joined.pop().text + piece.text) if continues else piece)
    return joined
