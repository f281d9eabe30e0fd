"""Encoding a corpus quickly, by giving the tokenizer each distinct word only once.

A "word" here is whatever lies between two word boundaries, which are the places where a pipeline provably
encodes the two sides as it would each alone. They are derived from the pipeline's definition, as a table of
the pairs of UTF-8 bytes that one lies between. Every id still comes from `tokenizers`.
"""

import json
import string
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import models

IdArray = NDArray[np.uint32]
BytePairs = NDArray[np.bool_]  # [256, 256], by the first byte and the second

_MIN_CHARS = 2**19  # less text than this is encoded sooner than the cache is set up
_MAX_NEW_SHARE = 0.6  # of a batch's bytes: if more are in new words, encoding it whole is faster
_MAX_BYTES = 2**26
_WORDS_AT_ONCE = 256  # in one input, which costs less than an input for each
_ENTRY_BYTES = 120  # two Python objects, and their place in a dict

_SPACE, _LINE_ENDS = b" ", b"\r\n"
_ALPHANUMERIC, _PUNCTUATION = (string.ascii_letters + string.digits).encode(), string.punctuation.encode()
_VISIBLE = _ALPHANUMERIC + _PUNCTUATION
_CONTINUING, _LEADING = bytes(range(0x80, 0xC0)), bytes(range(0xC2, 0xF5))  # in a character beyond ASCII
_ENDING = _VISIBLE + _CONTINUING
_CHINESE_LEADING = bytes(range(0xE5, 0xEA))  # U+5000 to U+9FFF
# What any version of Unicode has taken for white space beyond ASCII, and SentencePiece's mark for a space.
_WIDE_SPACES = [*"\x85\xa0\u1680\u180e\u2028\u2029\u202f\u205f\u3000▁", *map(chr, range(0x2000, 0x200C))]

_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA_3_PATTERN = _QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_KNOWN_SPLITS = [
    [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
    for pattern in (_QWEN_PATTERN, _LLAMA_3_PATTERN)
]


class WordCache:
    """Encodes texts exactly as a `tokenizers` pipeline does, without adding special tokens.

    It takes about `_MAX_BYTES` of memory at most, and starts afresh when that is full.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._ids: dict[bytes, bytes] = {}  # each word's ids, as 32-bit integers
        self._bytes_held = self._chars_seen = 0

    def encode(self, texts: Sequence[str]) -> list[IdArray]:
        """Return the ids of each text."""
        self._chars_seen += sum(map(len, texts))
        if self._chars_seen < _MIN_CHARS or not any(texts) or not self._boundaries.any():
            return self._encode_whole(texts)
        if self._bytes_held > _MAX_BYTES:
            self._ids, self._bytes_held = {}, 0
        encoded = [text.encode() for text in texts]
        words, firsts = cut_into_words(encoded, self._boundaries)
        distinct = words.dictionary.to_pylist()
        new = [word for word in distinct if word not in self._ids]
        if sum(map(len, new)) > _MAX_NEW_SHARE * sum(map(len, encoded)):
            return self._encode_whole(texts)
        self._learn(new)
        known = list(map(self._ids.__getitem__, distinct))
        _, offsets, data = _binary_array(b"".join(known), _offsets(known)).take(words.indices).buffers()
        ids = np.frombuffer(data, np.uint32)
        starts = np.frombuffer(offsets, np.int64)[firsts] // ids.itemsize
        return [ids[start:stop] for start, stop in pairwise(starts.tolist())]

    def _learn(self, words: Sequence[bytes]) -> None:
        groups = [words[first : first + _WORDS_AT_ONCE] for first in range(0, len(words), _WORDS_AT_ONCE)]
        inputs = [list(map(bytes.decode, group)) for group in groups]
        encodings = self._backend.encode_batch(inputs, is_pretokenized=True, add_special_tokens=False)
        for group, encoding in zip(groups, encodings, strict=True):
            ids = np.array(encoding.ids, np.uint32).tobytes()
            starts = 4 * np.searchsorted(encoding.word_ids, np.arange(len(group) + 1))
            for word, (start, stop) in zip(group, pairwise(starts.tolist()), strict=True):
                self._ids[word] = ids[start:stop]
            self._bytes_held += sum(map(len, group)) + len(ids) + _ENTRY_BYTES * len(group)

    def _encode_whole(self, texts: Sequence[str]) -> list[IdArray]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    @cached_property
    def _boundaries(self) -> BytePairs:
        return word_boundaries(self._backend)


def cut_into_words(texts: Sequence[bytes], boundaries: BytePairs) -> tuple[Any, NDArray[np.int64]]:
    """Return the texts' words as an Arrow dictionary array, and the index at which each text's begin.

    The last index is the number of words. White space never ends a word, since how a run of it is divided
    depends on what follows. Beyond ASCII, it is recognised by its last two bytes.
    """
    data, text_starts = b"".join(texts), _offsets(texts)
    values = np.frombuffer(data, np.uint8)
    pairs = (values[:-1].astype(np.uint16) << 8 | values[1:]).astype(np.intp)
    cuts = np.zeros(len(data) + 1, np.bool_)
    cuts[1:-1] = boundaries.ravel().take(pairs)
    cuts[2:] &= ~_ENDS_WIDE_SPACE.ravel().take(pairs)
    cuts[text_starts] = True
    starts = np.flatnonzero(cuts)
    return _binary_array(data, starts).dictionary_encode(), np.searchsorted(starts, text_starts)


def _offsets(items: Sequence[bytes]) -> NDArray[np.int64]:
    return np.append(0, np.fromiter(map(len, items), np.int64, len(items)).cumsum())


def _binary_array(data: bytes, offsets: NDArray[np.int64]) -> Any:
    import pyarrow

    buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(data)]
    return pyarrow.Array.from_buffers(pyarrow.large_binary(), len(offsets) - 1, buffers)


def word_boundaries(backend: Any) -> BytePairs:
    """Return the pairs of bytes between which a word ends. A pipeline of an unknown kind has none."""
    model, normalizers = backend.model, _steps(backend, "normalizer")
    if not (isinstance(model, models.WordPiece) or (isinstance(model, models.BPE) and not model.dropout)):
        return _no_pairs()
    for step in _steps(backend, "post_processor"):
        if "single" in step and sum("Sequence" in part for part in step["single"]) != 1:
            return _no_pairs()  # a template that repeats the text, or leaves it out
    match normalizers, _steps(backend, "pre_tokenizer"):
        case [{"type": "BertNormalizer"} as normalizer], [{"type": "BertPreTokenizer"}]:
            chinese = _CHINESE_LEADING if normalizer["handle_chinese_chars"] else b""
            boundaries = _pairs(_ENDING, _SPACE + _LINE_ENDS + _PUNCTUATION + chinese)
            boundaries |= _pairs(_LINE_ENDS + _PUNCTUATION, _VISIBLE + _LEADING)
        case [] | [{"type": "NFC"}], [*earlier, {"type": "ByteLevel"} as byte_level]:
            boundaries = _byte_level_boundaries(backend, earlier, byte_level)
        case [], [{"type": "Metaspace", "replacement": "▁"}] if _spaces_only_begin_tokens(backend):
            boundaries = _pairs(_ENDING, _SPACE)
        case _:
            return _no_pairs()
    for token in backend.get_added_tokens_decoder().values():
        looks_around = token.lstrip or token.rstrip or token.single_word
        is_matched = not (token.special and backend.encode_special_tokens)
        if is_matched and (looks_around or (token.normalized and normalizers)):
            return _no_pairs()
        for first, second in pairwise(token.content.encode()):
            boundaries[first, second] = False
    return boundaries


def _byte_level_boundaries(backend: Any, earlier: list[Any], byte_level: Any) -> BytePairs:
    """Return the boundaries of a pre-tokenizer that ends in `byte_level`, after the `earlier` steps."""
    like_gpt2 = byte_level["use_regex"] and [step["type"] for step in earlier] in ([], ["Digits"])
    if not (like_gpt2 or (earlier in _KNOWN_SPLITS and not byte_level["use_regex"])):
        return _no_pairs()
    boundaries = _pairs(_ENDING, _SPACE)
    if byte_level["add_prefix_space"]:  # which a word that began otherwise would be given
        return boundaries
    boundaries |= _pairs(_ALPHANUMERIC, _PUNCTUATION + _LINE_ENDS)
    if like_gpt2:
        boundaries |= _pairs(_ENDING, _LINE_ENDS)
    if like_gpt2 and not _steps(backend, "normalizer"):
        # But for its contractions, GPT-2's pattern takes runs of one class of characters, and the rest of a
        # run is a run too. So a run can be cut where no merge would cross, which is all through Chinese.
        in_runs = _pairs(_ENDING, _LEADING) | _pairs(_CONTINUING, _VISIBLE.replace(b"'", b""))
        boundaries |= in_runs & _never_merged(backend)
    return boundaries


def _plain_bpe_vocabulary(backend: Any) -> dict[str, int]:
    """Return the vocabulary of a BPE that does nothing but join neighbouring tokens, or else an empty one."""
    model, vocabulary = backend.model, backend.get_vocab(with_added_tokens=False)
    if not isinstance(model, models.BPE) or len(set(vocabulary.values())) < len(vocabulary):
        return {}
    return (
        {}
        if model.continuing_subword_prefix or model.end_of_word_suffix or model.ignore_merges
        else vocabulary
    )


def _spaces_only_begin_tokens(backend: Any) -> bool:
    """Return whether a SentencePiece BPE never joins a space to the text before it, and drops no text."""
    vocabulary = _plain_bpe_vocabulary(backend)
    has_all = "▁" in vocabulary and backend.model.unk_token in vocabulary
    return has_all and not any("▁" in token.lstrip("▁") for token in vocabulary)


def _never_merged(backend: Any) -> BytePairs:
    """Return the pairs of bytes that no merge of a byte-level BPE joins, since no token has them."""
    vocabulary = _plain_bpe_vocabulary(backend)
    if not vocabulary or backend.model.byte_fallback:
        return _no_pairs()
    # A vocabulary spells a visible byte of Latin-1 as itself, and the others in order from U+0100.
    spellings, hidden = np.arange(256), [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    spellings[hidden] = 0x100 + np.arange(len(hidden))
    beyond = spellings.max() + 1
    characters = np.frombuffer(" ".join(vocabulary).encode("utf-32-le"), "<u4").clip(max=beyond)
    joined = np.zeros((beyond + 1, beyond + 1), np.bool_)
    joined[characters[:-1], characters[1:]] = True
    # A byte that has no token is dropped, after which its neighbours may merge.
    present = bytes(byte for byte in range(256) if chr(spellings[byte]) in vocabulary)
    return _pairs(present, present) & ~joined[np.ix_(spellings, spellings)]


def _steps(backend: Any, stage: str) -> list[Any]:
    """Return what a stage of a pipeline does, as a flat list of the steps in `tokenizer.json`."""

    def flatten(step: Any) -> list[Any]:
        if step["type"] != "Sequence":
            return [step]
        (parts,) = (value for value in step.values() if isinstance(value, list))
        return [each for part in parts for each in flatten(part)]

    if getattr(backend, stage) is None:
        return []
    alone = tokenizers.Tokenizer(models.BPE())  # a whole vocabulary is slow to write and parse
    setattr(alone, stage, getattr(backend, stage))
    return flatten(json.loads(alone.to_str())[stage])


def _pairs(firsts: bytes, seconds: bytes) -> BytePairs:
    table = np.zeros((256, 256), np.bool_)
    table[np.ix_(np.frombuffer(firsts, np.uint8), np.frombuffer(seconds, np.uint8))] = True
    return table


def _no_pairs() -> BytePairs:
    return _pairs(b"", b"")


_ENDS_WIDE_SPACE = np.any([_pairs(each[-2:-1], each[-1:]) for each in map(str.encode, _WIDE_SPACES)], axis=0)
