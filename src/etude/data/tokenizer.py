"""A `tokenizers` pipeline together with the settings that `transformers` needs to load it."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, trainers

from etude.errors import ModelError
from etude.files import read_json, to_json, value_digest

END_OF_TEXT = "<|endoftext|>"
PIPELINE_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is, in transformers 4 and 5


class Tokenizer:
    def __init__(self, pipeline: str, settings: dict[str, Any]) -> None:
        self._pipeline = pipeline
        self.settings = settings
        self._backend = tokenizers.Tokenizer.from_str(pipeline)
        self._backend.no_truncation()
        self._backend.no_padding()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        return cls.from_file(folder / PIPELINE_FILE, read_json(folder / SETTINGS_FILE, ModelError))

    @classmethod
    def from_file(cls, path: Path, settings: dict[str, Any]) -> "Tokenizer":
        try:
            return cls(path.read_text(encoding="utf-8-sig"), settings)
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"Cannot read the tokenizer in {path}: {error}.") from None

    def files(self) -> dict[str, str]:
        return {PIPELINE_FILE: self._pipeline, SETTINGS_FILE: to_json(self.settings)}

    @cached_property
    def digest(self) -> str:
        return value_digest([self._pipeline, self.special_id("eos")])

    def special_id(self, role: str) -> int | None:
        """The id of the `bos`, `eos` or `pad` token, if there is one."""
        token = self.settings.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        return None if token is None else self._backend.token_to_id(token)

    @property
    def end_id(self) -> int:
        """What follows each document."""
        if (end := self.special_id("eos")) is None:
            raise ModelError("The tokenizer has no end-of-text token.")
        return end

    @property
    def start_id(self) -> int:
        """What the model sees before the first token of a document."""
        start = self.special_id("bos")
        return self.end_id if start is None else start

    def includes(self, other: "Tokenizer") -> bool:
        """Whether each id of `other` means the same here."""
        return other._backend.get_vocab().items() <= self._backend.get_vocab().items()

    def extended(self, tokens: Sequence[str] = ()) -> "Tokenizer":
        """This tokenizer with more tokens, and with an end-of-text token if it had none."""
        if not tokens and self.special_id("eos") is not None:
            return self
        backend, settings = tokenizers.Tokenizer.from_str(self._pipeline), dict(self.settings)
        if self.special_id("eos") is None:
            backend.add_special_tokens([END_OF_TEXT])
            settings["eos_token"] = END_OF_TEXT
        backend.add_tokens(list(tokens))
        return Tokenizer(backend.to_str(), settings)

    def encode(self, text: str) -> list[int]:
        """As `transformers` encodes a prompt: special tokens are added, and recognised if spelled out."""
        return self._backend.encode(text).ids

    def encode_pieces(self, texts: Sequence[str], opens: Sequence[bool]) -> list[list[int]]:
        """Corpus text, in parallel. A special token that it spells out stays text."""
        if self._adds_leading_space:
            texts = [
                text if first else text.removeprefix(" ") for text, first in zip(texts, opens, strict=True)
            ]
        return [encoding.ids for encoding in self._literal.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=True)

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        """The UTF-8 bytes of text that each id stands for; none for special tokens."""
        sizes = np.zeros(self.vocab_size, dtype=np.int64)
        vocabulary = self._backend.get_vocab(with_added_tokens=False)
        if '"ByteLevel"' in json.dumps(json.loads(self._pipeline)["decoder"]):
            for token, id_ in vocabulary.items():
                sizes[id_] = len(token)  # one character a byte
        else:
            # Decoding after another token keeps the space that a word-initial token implies.
            anchor = self._literal.encode("a", add_special_tokens=False).ids
            texts = self._backend.decode_batch([[*anchor, id_] for id_ in vocabulary.values()], False)
            base = len(self._backend.decode(anchor, False).encode())
            for (token, id_), text in zip(vocabulary.items(), texts, strict=True):
                sizes[id_] = 1 if re.fullmatch(r"<0x\w\w>", token) else len(text.encode()) - base
        for id_, added in self._backend.get_added_tokens_decoder().items():
            stands_for_text = not added.special or id_ == self.special_id("unk") != self.special_id("eos")
            sizes[id_] = len(added.content.encode()) if stands_for_text else 0
        return sizes

    @cached_property
    def _literal(self) -> Any:
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _adds_leading_space(self) -> bool:
        """SentencePiece-style tokenizers do, which would double the space at the head of a later piece."""
        whole, head, spaced, bare = (
            self._literal.encode(text, add_special_tokens=False).ids for text in ("a b", "a", " b", "b")
        )
        return whole != head + spaced and whole == head + bare


def train_byte_level_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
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
    backend.train_from_iterator(texts, trainer)
    settings = {
        "tokenizer_class": GENERIC_CLASS,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "bos_token": END_OF_TEXT,
        "eos_token": END_OF_TEXT,
        "pad_token": END_OF_TEXT,
    }
    return Tokenizer(backend.to_str(), settings)
