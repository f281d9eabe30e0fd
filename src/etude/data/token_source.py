"""One source that is tokenized already. It is read in place, and split by views."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from etude.data.cache import Cache
from etude.data.holdout import RUNS, SPLITS, choose_runs
from etude.data.sources import Source
from etude.data.store import TokenStore
from etude.data.tokenizer import PIPELINE_FILE, Tokenizer
from etude.data.view import Stretch, TokenView
from etude.errors import DataError
from etude.json_files import read_json, write_json


class TokenSource:
    def __init__(
        self, source: Source, fractions: Mapping[str, float | None], split_seed: int, cache: Cache
    ) -> None:
        self.source = source
        self._fractions, self._split_seed, self._cache = fractions, split_seed, cache

    def views(self, tokenizer: Tokenizer) -> dict[str, TokenView]:
        self._check_made_by(tokenizer)
        stores = [TokenStore(prefix) for prefix in self.source.files]
        key = [self.source.digest, dict(self._fractions), self._split_seed]
        survey = self._cache.entry("splits", key, lambda folder: self._measure(stores, folder))
        for store, largest in zip(stores, read_json(survey / "size.json")["largest_ids"], strict=True):
            if largest >= tokenizer.vocab_size:
                raise DataError(
                    f"{store.prefix}.bin holds token id {largest:,}, but the tokenizer has only "
                    f"{tokenizer.vocab_size:,} tokens. Set tokenizer.pretrained to the one that made it."
                )
        whole = TokenView.of(*stores)
        stretches: dict[str, list[Stretch]] = {split: [] for split in SPLITS}
        start = 0
        for stop, split in np.load(survey / RUNS).tolist():
            stretches[SPLITS[split]] += whole.part(start, stop)
            start = stop
        return {split: TokenView(parts) for split, parts in stretches.items()}

    def _check_made_by(self, tokenizer: Tokenizer) -> None:
        for path in {prefix.parent / PIPELINE_FILE for prefix in self.source.files}:
            if path.is_file() and not tokenizer.includes(Tokenizer.from_file(path, {})):
                raise DataError(f"{self.source.path} was made by {path}, which is not the tokenizer in use.")

    def _measure(self, stores: list[TokenStore], folder: Path) -> None:
        write_json(folder / "size.json", {"largest_ids": [store.verify() for store in stores]})
        lengths = np.concatenate([store.document_lengths() for store in stores])
        if not lengths.sum():
            raise DataError(f"{self.source.path} holds no tokens.")
        np.save(folder / RUNS, choose_runs(lengths, None, self._fractions, self._split_seed))
