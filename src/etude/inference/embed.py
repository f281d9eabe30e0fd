"""Embedding texts and recordings: pooling a model's hidden states into vectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from etude.data.audio.clips import Clip
from etude.data.collate import collate_rows
from etude.data.io.columns import ColumnChoice, find_text_columns
from etude.data.io.rows import CHUNK_ROWS, Row
from etude.data.text.encode import EncodedText
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError, suggest
from etude.inference.pooling import PooledTokens, pool
from etude.inference.sentence_transformers import DOCUMENT, QUERY, SentenceModules
from etude.model.config import TransformerConfig
from etude.model.networks import Network
from etude.tasks.audio import ClipFinder, chunk_states, frame_states, mean_state, usable_clips
from etude.tasks.base import (
    Pipeline,
    check_each_row,
    check_header,
    check_text,
    encode_rows,
    in_row_order,
    join_batches,
    map_by_length,
)
from etude.utils.logging import silenced

Vectors = NDArray[np.float32]

ALL = "all"
_DEFAULT_CONTEXT = 2048
_UNPOOLED_ROWS = 32  # at a time: each has a vector for every token
_NO_VECTOR = "so they get no vector: NaN in an array, and null in a table"

# The choices of `--pooling`, each with its name in `pooling.py`.
POOLINGS = {"mean": "mean", "first": "cls", "last": "lasttoken", "max": "max", "none": "none"}


@dataclass(frozen=True)
class EmbedOptions:
    """The options of `embed`.

    A row's vectors are [hidden]; unpooled [tokens, hidden]; of all layers [layers + 1, hidden], or
    unpooled [tokens, layers + 1, hidden]. Those of an empty row are NaN, or unpooled have no tokens.
    """

    pooling: str | None = None  # by default a sentence-transformers model's own, and otherwise the mean
    layer: int | str = -1
    normalize: bool = False
    context: int | None = None
    prompt: str | None = None  # the name of one of a sentence-transformers model's
    dimensions: int | None = None  # how many of each vector's first to keep

    def __post_init__(self) -> None:
        if self.dimensions is not None and self.dimensions < 1:
            raise ConfigError(f"dimensions is {self.dimensions}, but should be at least 1.")
        if self.pooling is not None and self.pooling not in POOLINGS:
            raise ConfigError(f"There is no pooling {self.pooling}. {suggest(self.pooling, POOLINGS)}")

    def uses_model_pooling(self, architecture: TransformerConfig) -> bool:
        """Return whether these options ask for the model's own vector, not for a pooling of some layer."""
        return self.pooling is None and parse_layer(self.layer, architecture) == [architecture.layers]

    def embedder(
        self,
        network: Network,
        tokenizer: Tokenizer,
        sample: Sequence[Row],
        named: ColumnChoice,
        encoder: "SentenceEncoder | None" = None,
    ) -> Pipeline[Vectors]:
        """Return the pipeline that embeds the rows of a table like `sample`, by `encoder` if given."""
        if not encoder and self.prompt not in (None, QUERY, DOCUMENT):
            raise ConfigError(
                f"There is no prompt {self.prompt}: only a sentence-transformers model has any."
            )
        if network.architecture.audio:
            return self._audio_embedder(network, sample, named)
        check_text(sample, named)
        columns, task = find_text_columns(sample, named), network.architecture.task
        check_header(sample, columns, task.text_columns if task else (), named)
        embed: Callable[[Sequence[Sequence[str]]], list[Vectors]]
        if encoder:
            embed, empty = encoder.embed, encoder.empty_vector.copy()
        else:
            embed = partial(self.embed_texts, network, tokenizer)
            empty = self._empty_vectors(network.architecture)

        def texts(row: Row) -> list[str]:
            return [row.text(column, named.key) for column in columns]

        def run(rows: Sequence[Row]) -> list[Vectors]:
            return embed(list(map(texts, rows)))

        chunk_rows = _UNPOOLED_ROWS if self.pooling == "none" else CHUNK_ROWS
        return Pipeline(columns, run, empty, f"no text, {_NO_VECTOR}", chunk_rows, check_each_row(texts))

    def embed_texts(
        self, network: Network, tokenizer: Tokenizer, rows: Sequence[Sequence[str]]
    ) -> list[Vectors]:
        """Return the vectors of each text or pair of texts."""
        depths = parse_layer(self.layer, network.architecture)
        encoded = encode_rows(tokenizer, rows, self.max_tokens(network.architecture))
        if self.pooling == "none":
            return list(map(self._finish, _token_states(network, encoded, depths)))
        return list(
            self._finish(_pooled_states(network, encoded, depths, [POOLINGS[self.pooling or "mean"]]))
        )

    def stack(self, vectors: list[Vectors]) -> Vectors | list[Vectors]:
        """Stack the rows' vectors into one array, unless they are unpooled and so differ in length."""
        return np.stack(vectors) if vectors and self.pooling != "none" else vectors

    def max_tokens(self, architecture: TransformerConfig, default: int = _DEFAULT_CONTEXT) -> int:
        """Return how many tokens of a text to read, after checking that the model can."""
        if self.context is not None and not 1 <= self.context <= architecture.context:
            raise ConfigError(
                f"context is {self.context}, but the model reads at most {architecture.context}."
            )
        return self.context or min(architecture.context, default)

    def _audio_embedder(
        self, network: Network, sample: Sequence[Row], named: ColumnChoice
    ) -> Pipeline[Vectors]:
        depths = parse_layer(self.layer, network.architecture)
        context = self.max_tokens(network.architecture)
        finder, pooling = ClipFinder(network, sample, named), self.pooling or "mean"

        def pooled(clip: Clip, chunks: Iterator[Tensor]) -> Tensor:
            if pooling == "none":
                return frame_states(network, clip, chunks)
            if pooling == "mean":
                return mean_state(chunks)
            return pool_row(torch.stack(list(map(pool_row, chunks))))

        def pool_row(states: Tensor) -> Tensor:
            return pool(states, PooledTokens.of([len(states)]), [POOLINGS[pooling]])[0]

        def read_clips(rows: Sequence[Row]) -> list[Clip]:
            found, report = finder.clips(rows)
            if report:
                raise DataError(f"{report}\nEvery row gets a vector, so mend these or leave them out.")
            return list(usable_clips(found).values())

        def run(rows: Sequence[Row]) -> Iterator[Vectors]:
            clips = read_clips(rows)
            states = chunk_states(network, clips, depths, context)
            return (self._finish(pooled(*each)) for each in zip(clips, states, strict=True))

        empty = self._empty_vectors(network.architecture)
        return Pipeline([finder.column], run, empty, f"no recording, {_NO_VECTOR}", check=read_clips)

    def _empty_vectors(self, architecture: TransformerConfig) -> Vectors:
        tokens = [0] if self.pooling == "none" else []
        layers = [architecture.layers + 1] if self.layer == ALL else []
        return np.full([*tokens, *layers, self.dimensions or architecture.hidden], np.nan, np.float32)

    def _finish(self, pooled: Tensor) -> Vectors:
        return self.to_array(pooled if self.layer == ALL else pooled.squeeze(-2))

    def to_array(self, vectors: Tensor) -> Vectors:
        """Return the vectors on the host, cut and normalized as the options ask."""
        if (self.dimensions or 0) > vectors.size(-1):
            raise ConfigError(f"dimensions is {self.dimensions}, but the vectors have {vectors.size(-1)}.")
        vectors = vectors[..., : self.dimensions].float()
        return (F.normalize(vectors, dim=-1) if self.normalize else vectors).numpy()


class SentenceEncoder:
    """Gives the vectors of `SentenceTransformer.encode`."""

    def __init__(
        self, network: Network, tokenizer: Tokenizer, modules: SentenceModules, options: EmbedOptions
    ) -> None:
        self._network, self._modules, self._options = network, modules, options
        own_length = modules.find_length(tokenizer) or network.architecture.context
        self._length = options.max_tokens(network.architecture, own_length)
        self._tokenizer = modules.adapt_tokenizer(tokenizer)
        self._prompt = modules.find_prompt(options.prompt)
        self.unpooled = modules.count_unpooled_tokens(self._tokenizer, self._prompt)  # of each text's tokens

    def encode(self, rows: Sequence[Sequence[str]]) -> list[EncodedText]:
        """Tokenize each text or pair of texts, after the prompt."""
        return encode_rows(
            self._tokenizer, [[self._prompt + first, *rest] for first, *rest in rows], self._length
        )

    def embed(self, rows: Sequence[Sequence[str]]) -> list[Vectors]:
        """Return the vector of each text or pair of texts."""
        modules, depths = self._modules, [self._network.architecture.layers]
        pooled = _pooled_states(self._network, self.encode(rows), depths, modules.poolings, self.unpooled)
        return list(self._options.to_array(modules.finish(pooled[:, 0])))

    @cached_property
    def empty_vector(self) -> Vectors:
        """The NaNs of a row that has no text. Only running the modules shows how many there are."""
        with silenced():
            return np.full_like(self.embed([["a"]])[0], np.nan)


@torch.no_grad()
def _pooled_states(
    network: Network,
    encoded: Sequence[EncodedText],
    depths: Sequence[int],
    poolings: Sequence[str],
    skipped: int = 0,
) -> Tensor:
    """Return [rows, depths, features] on the host, pooled without each row's first `skipped` tokens."""
    lengths = [len(row.ids) for row in encoded]

    def run(batch: list[int]) -> Tensor:
        tokens = PooledTokens.of([lengths[index] for index in batch], skipped).to(network.device)
        return pool(_batch_states(network, [encoded[index] for index in batch], depths), tokens, poolings)

    return join_batches(map_by_length(run, lengths, network.device))


@torch.no_grad()
def _token_states(network: Network, encoded: Sequence[EncodedText], depths: Sequence[int]) -> list[Tensor]:
    """Return each row's [tokens, depths, hidden]. They are large, so each batch's leave the device."""
    lengths = [len(row.ids) for row in encoded]

    def run(batch: list[int]) -> Sequence[Tensor]:
        states = _batch_states(network, [encoded[index] for index in batch], depths)
        return states.cpu().split([lengths[index] for index in batch])

    return in_row_order(map_by_length(run, lengths, network.device))


def _batch_states(network: Network, rows: Sequence[EncodedText], depths: Sequence[int]) -> Tensor:
    inputs = collate_rows(rows, network.architecture.causal)
    return network.states_at(inputs.to(network.device), depths).float()


def parse_layer(layer: int | str, architecture: TransformerConfig) -> list[int]:
    """Return the depths that `--layer` names. Layer 0 is the embeddings, and -1 the last."""
    count = architecture.layers + 1
    if layer == ALL:
        return list(range(count))
    if isinstance(layer, str) or not -count <= layer < count:
        raise ConfigError(f"layer is {layer}, but the model has 0 (the embeddings) to {architecture.layers}.")
    return [layer % count]
