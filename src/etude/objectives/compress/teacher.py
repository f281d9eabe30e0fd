"""Running a teacher over the data once, so that any number of runs can learn from what it said.

A teacher's largest logits for each example, as files in the cache.

A student's losses on a teacher's inner workings: its hidden states and its attention scores.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from etude.config.settings import FREE_KEYS, to_settings
from etude.data.dataset import DatasetBuilder
from etude.data.io.cache import Cache
from etude.data.labelled.dataset import RowDataset
from etude.data.sampler import Mixture, Shuffled, Splits
from etude.data.text.packing import LazySequence
from etude.errors import ConfigError, DataError
from etude.hf.backend import HFModel
from etude.inference.batching import rows_at_once
from etude.model.inputs import ModelInput
from etude.model.layout import Layout, select
from etude.model.networks import Network
from etude.model.transformer import Trace
from etude.objectives.setup import FrozenModel, Setup
from etude.utils.logging import report_progress
from etude.utils.rng import Stream

Top = tuple[NDArray[np.float16], NDArray[np.int32]]  # [scored, k]: the logits, and their ids


def write_top_logits(folder: Path, batches: Iterable[tuple[Sequence[int], Top]]) -> None:
    """Each batch comes with how many scored positions each of its examples has."""
    counts = [0]
    with (folder / "logits.bin").open("wb") as logits, (folder / "ids.bin").open("wb") as ids:
        for own, (values, places) in batches:
            counts += own
            logits.write(values.tobytes())
            ids.write(places.tobytes())
    np.save(folder / "offsets.npy", np.cumsum(counts, dtype=np.int64))


class TopLogits:
    def __init__(self, folder: Path, k: int) -> None:
        try:
            self._offsets = np.load(folder / "offsets.npy", mmap_mode="r")
            shape = int(self._offsets[-1]), k
            self._logits = np.memmap(folder / "logits.bin", np.float16, "r", shape=shape)
            self._ids = np.memmap(folder / "ids.bin", np.int32, "r", shape=shape)
        except (OSError, ValueError, EOFError):
            raise DataError(
                f"The teacher's stored logits in {folder} are damaged. Delete that folder."
            ) from None

    def of(self, examples: Sequence[int]) -> Top:
        rows = np.concatenate([np.arange(*self._offsets[index : index + 2]) for index in examples])
        return self._logits[rows], self._ids[rows]


_LOGITS_AT_ONCE = 2**24


class IndexedExample(NamedTuple):
    example: Any
    number: int

    @property
    def stream(self) -> Stream:
        """Its masks must be those that the teacher saw, in every epoch and run."""
        return Stream(0).fork("stored", self.number)


class StoredTeacher:
    def __init__(self, splits: Splits[Any], setup: Setup) -> None:
        """Its own `splits` have the same examples, each cut in one fixed way and numbered."""
        assert isinstance(splits.train, Mixture)
        self._setup, self._parts = setup, list[Sequence[IndexedExample]]()
        feeds = [
            Shuffled.of(self._numbered(own), setup.order.fork(index))
            for index, own in enumerate(splits.sources)
        ]
        valid, test = (
            {name: self._numbered(own) for name, own in part.items()} for part in (splits.valid, splits.test)
        )
        self.splits = Splits(Mixture(feeds, splits.train.weights), valid, test, splits.tokens_per_example)

    def key(self, teacher_digest: str, files: DatasetBuilder, ignored_options: Iterable[str]) -> Any:
        """All that the logits depend on. The `ignored_options` have no say in what the teacher reads."""
        config, corpus = self._setup.config, self._setup.corpus
        ignored = {*FREE_KEYS, *(f"objective.{name}" for name in ignored_options)}
        reading = {
            key: value
            for key, value in (to_settings(config) | files.fingerprints()).items()
            if key.startswith(("data.", "objective.")) and key not in ignored
        }
        # Validation rows are reordered when only some of them are scored.
        reordered = bool(config.eval.max_batches) and isinstance(corpus, RowDataset)
        return [
            teacher_digest,
            corpus.tokenizer.digest,
            reading,
            reordered,
            corpus.split.digest,
            corpus.headline(),
        ]

    def open(
        self,
        key: Any,
        k: int,
        load: Callable[[], Network],
        inputs_of: Callable[[Sequence[IndexedExample]], ModelInput],
        logits_of: Callable[[Network, ModelInput], Callable[[slice], Tensor]],
    ) -> TopLogits:
        """The teacher is loaded only if the logits are not cached."""

        @torch.no_grad()
        def batches() -> Iterator[tuple[list[int], Top]]:
            teacher, done, total = load(), 0, sum(map(len, self._parts))
            size = rows_at_once(round(self.splits.tokens_per_example), teacher.device)
            for examples in (
                part[at : at + size] for part in self._parts for at in range(0, len(part), size)
            ):
                inputs = inputs_of(examples)
                counts = _scored_in_each(inputs)
                yield counts, _top(logits_of(teacher, inputs.to(teacher.device)), sum(counts), k, teacher)
                report_progress("Running the teacher", done := done + len(examples), total)

        cache = Cache(self._setup.config.data.cache)
        return TopLogits(
            cache.entry("teachers", [key, k], lambda folder: write_top_logits(folder, batches())), k
        )

    def _numbered(self, examples: Sequence[Any]) -> Sequence[IndexedExample]:
        first = sum(map(len, self._parts))
        self._parts.append(
            LazySequence(len(examples), lambda index: IndexedExample(examples[index], first + index))
        )
        return self._parts[-1]


def expand_top_logits(top: tuple[Tensor, Tensor], size: int) -> Callable[[slice], Tensor]:
    """As whole rows of logits, in which what was not stored is impossible."""
    return partial(_spread, *top, size)


def _spread(logits: Tensor, ids: Tensor, size: int, rows: slice) -> Tensor:
    return logits.new_full((len(logits[rows]), size), -torch.inf).scatter_(1, ids[rows], logits[rows])


def _scored_in_each(inputs: ModelInput) -> list[int]:
    layout = inputs.layout
    rows = layout.unpad(torch.arange(layout.rows)[:, None].expand(-1, layout.width))
    return select(rows, inputs.read).bincount(minlength=layout.rows).tolist()


def _top(logits: Callable[[slice], Tensor], count: int, k: int, teacher: Network) -> Top:
    """A vocabulary's are shifted to peak at zero, where 16 bits are finest. A task's mean what they are."""
    size = max(1, _LOGITS_AT_ONCE // teacher.architecture.vocab_size)
    parts = [logits(slice(at, at + size)).float().topk(k) for at in range(0, max(1, count), size)]
    values, ids = (torch.cat(own).cpu().numpy() for own in zip(*parts, strict=True))
    shifted = values if teacher.architecture.task else values - values[:, :1]
    return shifted.astype(np.float16), ids.astype(np.int32)


Depths = Sequence[tuple[int, int]]  # the student's, and the teacher's that it is to match


class Matched(NamedTuple):
    states: Depths
    scores: Depths  # of attention


class Projection(nn.Linear):
    """From the student's width to the teacher's. A narrower student uses its leading columns."""

    def __init__(self, inputs: int, outputs: int, stream: Stream) -> None:
        self._stream = stream
        super().__init__(inputs, outputs)

    @classmethod
    def to_width_of(cls, teacher: Network, setup: Setup) -> "Projection":
        return cls(
            setup.architecture.hidden, teacher.architecture.hidden, setup.stream.fork("init", "projection")
        )

    def reset_parameters(self) -> None:
        """A student that began as its teacher matches it from the start."""
        nn.init.zeros_(self.bias)
        if self.in_features == self.out_features:
            nn.init.eye_(self.weight)
        else:
            generator = torch.Generator().manual_seed(self._stream.key)
            nn.init.normal_(self.weight, std=0.5 * self.in_features**-0.5, generator=generator)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight[:, : input.size(1)], self.bias)


def open_teacher(setup: Setup, headless: bool = False) -> FrozenModel:
    name = setup.options.teacher
    teacher, tokenizer = setup.open_frozen("objective.teacher", headless), setup.corpus.tokenizer
    if not (tokenizer.includes(teacher.tokenizer) and teacher.tokenizer.includes(tokenizer)):
        raise ConfigError(
            f"The student's vocabulary, of {tokenizer.vocab_size:,} tokens, is not that of {name}, of "
            f"{teacher.tokenizer.vocab_size:,}. Each id must mean the same to both."
        )
    architecture = teacher.network.architecture
    if setup.seq_len > architecture.context:
        raise ConfigError(
            f"data.seq_len={setup.seq_len}, but the teacher reads at most {architecture.context}."
        )
    if architecture.causal != setup.architecture.causal:
        raise ConfigError(f"One of the student and {name} is an encoder, and the other a decoder.")
    return teacher


def check_attention(student: Network, teacher: Network) -> None:
    for network in (student, teacher):
        if isinstance(network, HFModel) or network.architecture.positions == "relative":
            raise ConfigError(
                "objective.attention_weight must be 0: this architecture does not give its scores."
            )
    if (own := student.architecture.heads) != teacher.architecture.heads:
        raise ConfigError(
            f"objective.attention_weight needs the teacher's {teacher.architecture.heads} heads, "
            f"but the student has {own}."
        )


def matched_depths(teacher: Network, setup: Setup) -> Matched:
    """Evenly spread. But a block that was cut from the teacher imitates its own attention there."""
    own, theirs = setup.architecture.layers, teacher.architecture.layers
    states = [(depth, -(-depth * theirs // own)) for depth in range(own + 1)]
    scores = states[1:]
    uncut = setup.pretrained.saved_architecture.layers if setup.pretrained else 0
    if (kept := setup.config.model.keep_layers) and uncut == theirs:
        scores = [(depth, block + 1) for depth, block in enumerate(kept, start=1)]
    first = -1 if setup.options.matched == "last" else 0
    return Matched(states[first:], scores[first:] if setup.options.attention_weight else [])


def hidden_loss(student: Trace, teacher: Trace, depths: Depths, projection: Projection) -> Tensor:
    """Summed over the tokens, and averaged over the features and the depths."""
    errors = [
        projection(student.states[own]).float() - teacher.states[theirs].float() for own, theirs in depths
    ]
    return torch.stack([error.square().sum() / error.size(1) for error in errors]).mean()


def attention_loss(student: Trace, teacher: Trace, depths: Depths, layout: Layout) -> Tensor:
    """Summed over the pairs of a query and a key that it sees, and averaged over the heads and the depths."""
    seen, losses = visible_pairs(layout)[:, None], []
    for own, theirs in depths:
        error = student.heads[own].scores(layout).float() - teacher.heads[theirs].scores(layout).float()
        losses.append((error * seen).square().sum() / error.size(1))
    return torch.stack(losses).mean()


def visible_pairs(layout: Layout) -> Tensor:
    """[rows, queries, keys], without the padding."""
    real = layout.pad(torch.ones_like(layout.positions, dtype=torch.bool))
    return layout.visible() & real[:, :, None] & real[:, None, :]
