"""Etude's tokenizer, which wraps the `tokenizers` library, and the training of new BPE and WordPiece ones."""

import base64
import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from etude.data.io.rows import iter_chunks
from etude.errors import ConfigError, ModelError
from etude.utils.files import read_json, to_json, value_digest
from etude.utils.logging import keep_scope

END_OF_TEXT = "<|endoftext|>"
PIPELINE_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
STOP_IDS = "etude_stop_ids"  # a setting that lists further tokens at which generation stops
SENTENCEPIECE = "etude_sentencepiece"  # a setting: the models that cut Marian's two sides, in base64
GENERIC_CLASS = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is, in transformers 4 and 5
_MAX_AT_ONCE = 2**20  # characters; tokenizing takes about a hundred times a text's size in memory
_TEXTS_AT_ONCE = 2**14

PIECE_CHARS = 2**14
# A seam is a place where no common tokenizer joins the two sides. The best kind is first.
_SEAMS = (re.compile(r"(?<=\S) (?=\S)"), re.compile(r"(?<=[^\W_])[^\w']"))
Texts = Callable[[], Iterable[str]]
_BERT_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_RARE = 3  # a character that occurs no more often is cheaper to spell in bytes


class Tokenizer:
    """A `tokenizers` pipeline, as JSON, together with the settings that `transformers` needs to load it.

    It is never changed in place: the methods that add tokens or settings return a new tokenizer.
    """

    _spells_special_tokens = True  # whether its `literal` backends take them for ordinary text

    def __init__(self, pipeline: "str | Tokenizer", settings: dict[str, Any]) -> None:
        """Build the pipeline from its JSON, which is slow, or share the vocabulary of another tokenizer."""
        self.settings = settings
        if isinstance(pipeline, Tokenizer):
            self._pipeline: str = pipeline._pipeline
            self.backend: Any = pipeline._copy_backend()
            self.vocab_size: int = pipeline.vocab_size
        else:
            self._pipeline, self.backend = pipeline, tokenizers.Tokenizer.from_str(pipeline)
            self.backend.no_truncation()
            self.backend.no_padding()
            self.vocab_size = max(self.backend.get_vocab().values()) + 1
        self._truncating: dict[int, Any] = {}

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """Load a tokenizer from a folder in the layout of `transformers`."""
        settings = read_json(folder / SETTINGS_FILE, ModelError)
        if (folder / TEMPLATE_FILE).is_file():
            settings["chat_template"] = (folder / TEMPLATE_FILE).read_text(encoding="utf-8-sig")
        return cls.from_file(folder / PIPELINE_FILE, settings)

    @classmethod
    def from_file(cls, path: Path, settings: dict[str, Any]) -> "Tokenizer":
        """Load a `tokenizer.json`, and give it these settings."""
        try:
            return cls(path.read_text(encoding="utf-8-sig"), settings)
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"Cannot read the tokenizer in {path}: {error}.") from None

    def files(self) -> dict[str, str]:
        """Return the text of each file that saves this tokenizer, by name."""
        return {PIPELINE_FILE: self._pipeline, SETTINGS_FILE: to_json(self.settings)}

    @cached_property
    def digest(self) -> str:
        """A hash of everything that decides how a corpus is tokenized."""
        return value_digest([self._pipeline, self.special_id("eos", "sep")])

    def special_token(self, role: str) -> str | None:
        """Return the token for a role such as `bos`, `eos`, `pad` or `mask`, if there is one."""
        token = self.settings.get(f"{role}_token")
        return token.get("content") if isinstance(token, dict) else token

    def special_id(self, *roles: str) -> int | None:
        """Return the id for the first of these roles that has a token."""
        token = next(filter(None, map(self.special_token, roles)), None)
        return None if token is None else self.backend.token_to_id(token)

    def required_id(self, *roles: str) -> int:
        """Return what `special_id` does, but raise a `ModelError` in place of None."""
        id_ = self.special_id(*roles)
        if id_ is None:
            raise ModelError(f"The tokenizer has no {roles[0]} token, which this needs.")
        return id_

    @property
    def end_id(self) -> int:
        """The token that follows each document."""
        return self.required_id("eos", "sep")

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end generation: the end token, and any others that a model's settings name."""
        ids = [self.special_id("eos"), *self.settings.get(STOP_IDS, ())]
        return list(dict.fromkeys(id_ for id_ in ids if id_ is not None))

    @property
    def start_id(self) -> int:
        """The token that the model sees before each document."""
        return self.required_id("bos", "cls", "eos", "sep")

    def with_max_length(self, context: int) -> "Tokenizer":
        """Return a copy whose `model_max_length`, at which `transformers` truncates, is at most `context`."""
        limit = min(context, self.settings.get("model_max_length") or context)
        return self.with_settings(model_max_length=limit)

    def with_settings(self, **settings: Any) -> "Tokenizer":
        """Return a copy with these entries of `tokenizer_config.json` replaced."""
        return Tokenizer(self, self.settings | settings)

    def without_added_token(self, token: str) -> "Tokenizer":
        """Return a copy that has no such added token, and no setting that names it."""

        def without(entries: Any) -> Any:
            if isinstance(entries, list):
                return [each for each in entries if not names_it(each)]
            if isinstance(entries, dict):
                return {name: without(each) for name, each in entries.items() if not names_it(each)}
            return entries

        def names_it(entry: Any) -> bool:
            return bool(token == (entry.get("content") if isinstance(entry, dict) else entry))

        pipeline = json.loads(self._pipeline)
        pipeline["added_tokens"] = without(pipeline["added_tokens"])
        return Tokenizer(json.dumps(pipeline), without(self.settings))

    def for_labelling(self) -> "Tokenizer":
        """Return a copy that can pad, and that separates the texts of a pair. A decoder's may do neither."""
        backend, end = tokenizers.Tokenizer.from_str(self._pipeline), self.backend.id_to_token(self.end_id)
        if backend.num_special_tokens_to_add(True) == backend.num_special_tokens_to_add(False) == 0:
            separator = processors.TemplateProcessing("$A", ["$A", end, "$B"], [(end, self.end_id)])
            backend.post_processor = processors.Sequence([*filter(None, [backend.post_processor]), separator])
        return Tokenizer(backend.to_str(), self.settings | {"pad_token": self.special_token("pad") or end})

    def closing_texts(self) -> "Tokenizer":
        """Return a copy that ends each text with a token, if it did not, and has no chat template."""
        opening, closing = self.affixes
        backend = tokenizers.Tokenizer.from_str(self._pipeline)
        if not closing:
            named = [(f"token{id_}", id_) for id_ in (*opening, self.end_id)]
            *before, end = (name for name, _ in named)
            tokens = [{"id": name, "ids": [id_], "tokens": [backend.id_to_token(id_)]} for name, id_ in named]
            single = [*before, "$A", end]
            backend.post_processor = processors.TemplateProcessing(single, [*single, "$B", end], tokens)
        # A class of `transformers` would build its own rule from the first two.
        dropped = ("add_bos_token", "add_eos_token", "chat_template")
        settings = {name: value for name, value in self.settings.items() if name not in dropped}
        return Tokenizer(backend.to_str(), settings | ({} if closing else {"tokenizer_class": GENERIC_CLASS}))

    @cached_property
    def affixes(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a single text."""
        encoding = self.backend.encode("a")
        text = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids[: text[0]], encoding.ids[text[-1] + 1 :]

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of each special token, by id."""
        added = self.backend.get_added_tokens_decoder()
        return {id_: token.content for id_, token in added.items() if token.special}

    @property
    def uses_token_types(self) -> bool:
        """Whether the model is told which text of a pair each token is from."""
        return "token_type_ids" in self.settings.get("model_input_names", ())

    @cached_property
    def is_wordpiece(self) -> bool:
        """Whether it splits words with WordPiece, as BERT's tokenizer does."""
        return isinstance(self.backend.model, tokenizers.models.WordPiece)

    def includes(self, other: "Tokenizer") -> bool:
        """Return whether each id of `other` means the same here."""
        return other.backend.get_vocab().items() <= self.backend.get_vocab().items()

    def extended(self, tokens: Sequence[str] = ()) -> "Tokenizer":
        """Return a copy with these tokens added, and with an end-of-text token if it had none."""
        if not tokens and self.special_id("eos", "sep") is not None:
            return self
        backend, settings = tokenizers.Tokenizer.from_str(self._pipeline), dict(self.settings)
        if self.special_id("eos", "sep") is None:
            backend.add_special_tokens([END_OF_TEXT])
            settings["eos_token"] = END_OF_TEXT
        backend.add_tokens(list(tokens))
        return Tokenizer(backend.to_str(), settings)

    def encode(self, text: str) -> list[int]:
        """Encode as `transformers` does: special tokens are added, and recognised if spelled out."""
        return self.backend.encode(text).ids

    @cached_property
    def sentencepiece(self) -> dict[str, Any]:
        """The SentencePiece models of a translation's `source` and `target`, if it has any."""
        if SENTENCEPIECE not in self.settings:
            return {}
        from sentencepiece import SentencePieceProcessor

        stored = self.settings[SENTENCEPIECE].items()
        return {side: SentencePieceProcessor(model_proto=base64.b64decode(text)) for side, text in stored}

    def cut(self, side: str, text: str) -> str:
        """Return a `source` or a `target` to encode: as it is, or with spaces between Marian's pieces."""
        return " ".join(self.sentencepiece[side].encode(text, out_type=str)) if self.sentencepiece else text

    def encode_pieces(self, texts: Sequence[str], opens: Sequence[bool] = ()) -> list[list[int]]:
        """Encode text in parallel, with spelled-out special tokens as text.

        `opens` says whether each text begins a document, as `SplitText.opens` does. By default all do.
        """
        opens = opens or [True] * len(texts)
        if all(len(text) <= _MAX_AT_ONCE for text in texts):
            return self._encode_at_once(texts, opens)
        encoded: list[list[int]] = [[] for _ in texts]
        for ids, text, first in zip(encoded, texts, opens, strict=True):
            for index, piece in enumerate(cut_at_seams(text)):  # one at a time, cut where a corpus would be
                ids += self._encode_at_once([piece], [first and index == 0])[0]
        return encoded

    def _encode_at_once(self, texts: Sequence[str], opens: Sequence[bool]) -> list[list[int]]:
        texts = self.without_implied_spaces(texts, opens)
        return [encoding.ids for encoding in self.literal.encode_batch_fast(texts, add_special_tokens=False)]

    def without_implied_spaces(self, texts: Sequence[str], opens: Sequence[bool]) -> Sequence[str]:
        """Drop the first space of each text that continues a document, if encoding would add one."""
        if not self._adds_leading_space:
            return texts
        return [text if first else text.removeprefix(" ") for text, first in zip(texts, opens, strict=True)]

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of these ids, without special tokens."""
        return self.backend.decode(list(ids), skip_special_tokens=True)

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """The number of UTF-8 bytes of text that each id stands for, which is 0 for special tokens."""
        sizes = np.zeros(self.vocab_size, dtype=np.int64)
        vocabulary = self.backend.get_vocab(with_added_tokens=False)
        if '"ByteLevel"' in json.dumps(json.loads(self._pipeline)["decoder"]):
            for token, id_ in vocabulary.items():
                sizes[id_] = len(token)  # one character a byte
        else:
            # Decoding after another token keeps the space that a word-initial token implies.
            anchor = self.literal.encode("a", add_special_tokens=False).ids
            texts = self.backend.decode_batch([[*anchor, id_] for id_ in vocabulary.values()], False)
            base = len(self.backend.decode(anchor, False).encode())
            for (token, id_), text in zip(vocabulary.items(), texts, strict=True):
                sizes[id_] = 1 if re.fullmatch(r"<0x\w\w>", token) else len(text.encode()) - base
        for id_, added in self.backend.get_added_tokens_decoder().items():
            stands_for_text = not added.special or id_ == self.special_id("unk") != self.special_id("eos")
            sizes[id_] = len(added.content.encode()) if stands_for_text else 0
        return sizes

    def piece(self, id_: int) -> str:
        """Return one token as text, without the marks of its place in a word."""
        return self.backend.decode([id_], skip_special_tokens=False).strip().removeprefix("##")

    @cached_property
    def ordinary_ids(self) -> NDArray[np.int64]:
        """The ids that stand for text."""
        return np.flatnonzero(self.token_bytes)

    @cached_property
    def starts_word(self) -> NDArray[np.bool_]:
        """Whether each id starts a word. WordPiece marks continuations, and other models mark starts."""
        starts = np.ones(self.vocab_size, dtype=np.bool_)
        for token, id_ in self.backend.get_vocab(with_added_tokens=False).items():
            marked = token[0] in "ĠĊĉ▁" or (token[0].isascii() and not token[0].isalnum())
            starts[id_] = not token.startswith("##") if self.is_wordpiece else marked
        return starts

    @cached_property
    def ends_sentence(self) -> NDArray[np.bool_]:
        """Whether each id ends a sentence."""
        return np.array([text.rstrip("\"')”’ ").endswith(tuple(".?!。？！…")) for text in self.texts])

    @cached_property
    def texts(self) -> list[str]:
        """The text of each id, decoded alone."""
        return self.backend.decode_batch([[id_] for id_ in range(self.vocab_size)])

    @cached_property
    def literal(self) -> Any:
        """A backend that encodes a spelled-out special token as ordinary text."""
        return self._new_literal()

    @cached_property
    def reading_special_tokens(self) -> "Tokenizer":
        """A copy for which a spelled-out special token is always that token, as in `transformers`."""
        copy = self.with_settings()
        copy._spells_special_tokens = False
        return copy

    def truncating(self, length: int) -> Any:
        """Return a `literal` backend that gives at most `length` tokens."""
        if length not in self._truncating:
            self._truncating[length] = self._new_literal()
            self._truncating[length].enable_truncation(length)
        return self._truncating[length]

    def _new_literal(self) -> Any:
        backend = self._copy_backend()
        backend.encode_special_tokens = self._spells_special_tokens
        return backend

    def _copy_backend(self) -> Any:
        backend = tokenizers.Tokenizer(self.backend.model)  # shared, since building one is slow
        for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
            if (step := getattr(self.backend, stage)) is not None:
                setattr(backend, stage, step)
        backend.add_tokens([token for _, token in sorted(self.backend.get_added_tokens_decoder().items())])
        return backend

    @cached_property
    def _adds_leading_space(self) -> bool:
        """Whether encoding adds a space, as SentencePiece does. That would double a later piece's own."""
        whole, head, spaced, bare = (
            self.literal.encode(text, add_special_tokens=False).ids for text in ("a b", "a", " b", "b")
        )
        return whole != head + spaced and whole == head + bare


class NoTokenizer(Tokenizer):
    """The stand-in for a speech model's tokenizer. It has no files and no tokens, and refuses text."""

    def __init__(self) -> None:
        self.settings, self.vocab_size = {}, 0

    @property
    def backend(self) -> Any:
        """Raise an error, so that any attempt to encode text says why it cannot be done."""
        raise ModelError("The model reads audio, not text.")

    @property
    def _pipeline(self) -> str:  # type: ignore[override]
        return self.backend

    def files(self) -> dict[str, str]:
        return {}

    def required_id(self, *roles: str) -> int:
        return self.backend

    def includes(self, other: Tokenizer) -> bool:
        return not other.vocab_size

    def with_max_length(self, context: int) -> Tokenizer:
        return self


def cut_at_seams(text: str) -> list[str]:
    """Cut a text into pieces of bounded length, whose tokens together are those of the whole."""
    pieces, start = [], 0
    while len(text) - start > 2 * PIECE_CHARS:
        seam = find_seam(text, start + PIECE_CHARS, PIECE_CHARS)
        pieces.append(text[start:seam])
        start = seam
    return [*pieces, text[start:]]


def find_seam(text: str, start: int, reach: int) -> int:
    """Return a place within `reach` of `start` where a cut leaves the tokens unchanged, or else `start`."""
    for seam in _SEAMS:
        if match := seam.search(text, start, start + reach):
            return match.start()
    return start


def alphabet_size(texts: Texts, kind: str) -> int:
    """Estimate how many tokens the text's characters take, before any are left for words."""
    counts = np.zeros(sys.maxunicode + 1, np.int64)
    for batch in iter_chunks(texts(), str, _TEXTS_AT_ONCE, _MAX_AT_ONCE):
        found = np.bincount(np.frombuffer("".join(batch).encode("utf-32-le"), "<u4"))
        counts[: len(found)] += found
    if kind == "bpe":
        return int((counts > _RARE).sum())
    learner = _bert_pipeline(models.WordPiece(), lowercase=False)
    return sum(1 + _joins_words(learner, chr(code)) for code in np.flatnonzero(counts))


def train_byte_level_bpe(texts: Texts, vocab_size: int) -> Tokenizer:
    """Train a tokenizer like GPT-2's."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(keep_scope(texts()), trainer)  # it reads them in threads of its own
    settings = {
        "tokenizer_class": GENERIC_CLASS,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    roles = {f"{role}_token": END_OF_TEXT for role in ("bos", "eos", "pad")}
    return Tokenizer(backend.to_str(), settings | roles)


def train_wordpiece(texts: Texts, vocab_size: int, lowercase: bool) -> Tokenizer:
    """Train a tokenizer like BERT's."""
    learner = _bert_pipeline(models.WordPiece(), lowercase)
    # The library numbers continuing characters in the order of a hash table, and breaks ties between
    # merges by those numbers. Entering them first, sorted, makes it reproducible.
    inner: set[str] = set()
    for batch in iter_chunks(texts(), str, _TEXTS_AT_ONCE, _MAX_AT_ONCE):
        words = " ".join({word for text in batch for word in text.replace("\n", " ").split(" ")})
        inner.update(re.findall(r"(?<=\S)\S", learner.normalizer.normalize_str(words)))
    continuing = [f"##{character}" for character in sorted(inner) if _joins_words(learner, character)]
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=[*_BERT_TOKENS.values(), *continuing],
        show_progress=False,
    )
    learner.train_from_iterator(keep_scope(texts()), trainer)
    vocabulary = learner.get_vocab()
    if len(vocabulary) > vocab_size:
        raise ConfigError(f"The text's characters alone need tokenizer.vocab_size={len(vocabulary)} or more.")
    backend = _bert_pipeline(models.WordPiece(vocabulary, unk_token=_BERT_TOKENS["unk"]), lowercase)
    backend.add_special_tokens(list(_BERT_TOKENS.values()))
    backend.post_processor = processors.BertProcessing(
        ("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"])
    )
    settings = {
        "tokenizer_class": GENERIC_CLASS,
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        "do_lower_case": lowercase,
    }
    roles = {f"{role}_token": token for role, token in _BERT_TOKENS.items()}
    return Tokenizer(backend.to_str(), settings | roles)


def _bert_pipeline(model: models.WordPiece, lowercase: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _joins_words(backend: tokenizers.Tokenizer, character: str) -> bool:
    """Return whether a character can continue a word. Punctuation and Chinese characters stand alone."""
    return len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(f"a{character}"))) == 1
