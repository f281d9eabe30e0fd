"""One source that is tokenized already. It is read in place, and split by views."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etude.data.cache import Cache
from etude.data.document_split import DOCUMENT, DOCUMENTS
from etude.data.holdout import LEFT_OUT, SPLITS, Runs
from etude.data.sources import Source
from etude.data.store import TokenStore
from etude.data.tokenizer import PIPELINE_FILE, Tokenizer
from etude.data.view import Stretch, TokenView
from etude.errors import DataError
from etude.json_files import read_json, write_json


class TokenSource:
    def __init__(self, source: Source, cache: Cache) -> None:
        self.source, self._cache = source, cache

    @property
    def length(self) -> int:
        return sum(map(len, self._stores))

    @cached_property
    def survey(self) -> Path:
        return self._cache.entry("surveys", [self.source.digest], self._survey)

    def blocks(self) -> Iterator[NDArray[Any]]:
        return (store.tokens for store in self._stores)

    def views(self, runs: Runs, tokenizer: Tokenizer) -> dict[str, TokenView]:
        self._check_made_by(tokenizer)
        stores = self._stores
        for store, largest in zip(stores, read_json(self.survey / "size.json")["largest_ids"], strict=True):
            if largest >= tokenizer.vocab_size:
                raise DataError(
                    f"{store.prefix}.bin holds token id {largest:,}, but the tokenizer has only "
                    f"{tokenizer.vocab_size:,} tokens. Set tokenizer.pretrained to the one that made it."
                )
        whole = TokenView.of(*stores)
        stretches: dict[str, list[Stretch]] = {split: [] for split in SPLITS}
        start = 0
        for stop, split in runs.tolist():
            if split != LEFT_OUT:
                stretches[SPLITS[split]] += whole.part(start, stop)
            start = stop
        return {split: TokenView(parts) for split, parts in stretches.items()}

    def _check_made_by(self, tokenizer: Tokenizer) -> None:
        for path in {prefix.parent / PIPELINE_FILE for prefix in self.source.files}:
            if path.is_file() and not tokenizer.includes(Tokenizer.from_file(path, {})):
                raise DataError(f"{self.source.path} was made by {path}, which is not the tokenizer in use.")

    @cached_property
    def _stores(self) -> list[TokenStore]:
        return [TokenStore(prefix) for prefix in self.source.files]

    def _survey(self, folder: Path) -> None:
        write_json(folder / "size.json", {"largest_ids": [store.verify() for store in self._stores]})
        if not self.length:
            raise DataError(f"{self.source.path} holds no tokens.")
        with (folder / DOCUMENTS).open("wb") as file:
            for store in self._stores:
                _documents_of(store).tofile(file)


def _documents_of(store: TokenStore) -> NDArray[np.void]:
    lengths = store.document_lengths()
    lengths = lengths[lengths > 0]
    digests = bytearray()
    for stop, length in zip(np.cumsum(lengths), lengths, strict=True):
        digests += hashlib.blake2b(store.tokens[stop - length : stop].data, digest_size=8).digest()
    documents = np.zeros(len(lengths), DOCUMENT)
    documents["digest"], documents["length"] = np.frombuffer(digests, "<u8"), lengths
    return documents
