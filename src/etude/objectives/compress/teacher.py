"""What distillation and the supernet share: a frozen teacher, and how a student learns from it.

A student may imitate the teacher's hidden states and attention scores. Or the teacher runs over the data
once, and any number of runs learn from its largest logits, which are stored in the cache.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from etude.config.recipes import Recipe
from etude.config.settings import FREE_KEYS, to_settings
from etude.data.dataset import DatasetBuilder
from etude.data.io.cache import Cache
from etude.data.sampler import Mixture, Shuffled, Splits
from etude.data.text.packing import LazySequence
from etude.errors import ConfigError
from etude.model.backbone import ModelInput
from etude.model.layout import Layout, select
from etude.model.networks import Network
from etude.model.transformer import Trace
from etude.objectives.setup import FrozenModel, Setup
from etude.objectives.stored import Part, StoredOutputs
from etude.tasks.base import rows_at_once
from etude.utils.logging import report_progress
from etude.utils.rng import Stream

TopK = tuple[NDArray[np.float16], NDArray[np.int32]]  # [positions, k]: the logits, and their ids
_LOGITS_AT_ONCE = 2**24
Depths = Sequence[tuple[int, int]]  # a depth in the student, and the one in the teacher that it is to match
Student = Literal["cut", "new"]
_SHAPE_KEYS = ("model.size", "model.hidden", "model.heads", "model.ffn", "model.family")


class MatchedLayers(NamedTuple):
    """The layers whose hidden states, and those whose attention scores, the student imitates."""

    states: Depths
    scores: Depths  # of attention


class Projection(nn.Linear):
    """Maps the student's hidden size to the teacher's. A narrower sub-model uses the leading columns."""

    def __init__(self, inputs: int, outputs: int, stream: Stream) -> None:
        self._stream = stream
        super().__init__(inputs, outputs)

    @classmethod
    def for_teacher(cls, teacher: Network, setup: Setup) -> "Projection":
        """Build the projection from this run's model to `teacher`."""
        stream = setup.stream.fork("init", "projection")
        return cls(setup.architecture.hidden, teacher.architecture.hidden, stream)

    def reset_parameters(self) -> None:
        """Start as the identity if the sizes agree, so that a copy of the teacher matches it at once."""
        nn.init.zeros_(self.bias)
        if self.in_features == self.out_features:
            nn.init.eye_(self.weight)
        else:
            generator = torch.Generator().manual_seed(self._stream.key)
            nn.init.normal_(self.weight, std=0.5 * self.in_features**-0.5, generator=generator)

    def forward(self, input: Tensor) -> Tensor:
        """Map [tokens, student's hidden] to [tokens, teacher's hidden]."""
        return F.linear(input, self.weight[:, : input.size(1)], self.bias)


def open_teacher(setup: Setup, headless: bool = False) -> FrozenModel:
    """Open `objective.teacher`, and check that it can read what the student reads."""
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
    """Raise `ConfigError` unless the two networks' attention scores can be compared."""
    if not (student.capabilities.attention_scores and teacher.capabilities.attention_scores):
        raise ConfigError("objective.attention_weight must be 0: this architecture does not give its scores.")
    if student.architecture.heads != teacher.architecture.heads:
        raise ConfigError(
            f"objective.attention_weight needs the teacher's {teacher.architecture.heads} heads, "
            f"but the student has {student.architecture.heads}."
        )


def match_layers(teacher: Network, setup: Setup) -> MatchedLayers:
    """Match the layers evenly, except that a block cut from the teacher imitates its own attention there."""
    student_layers, teacher_layers = setup.architecture.layers, teacher.architecture.layers
    states = [
        (depth, math.ceil(depth * teacher_layers / student_layers)) for depth in range(student_layers + 1)
    ]
    scores = states[1:]
    uncut = setup.pretrained.saved_architecture.layers if setup.pretrained else 0
    kept = setup.config.model.keep_layers
    if kept and uncut == teacher_layers:
        scores = [(depth, block + 1) for depth, block in enumerate(kept, start=1)]
    first = -1 if setup.options.matched == "last" else 0
    return MatchedLayers(states[first:], scores[first:] if setup.options.attention_weight else [])


def hidden_loss(student: Trace, teacher: Trace, depths: Depths, projection: Projection) -> Tensor:
    """Return the squared error of the states, summed over tokens and averaged over features and depths."""
    errors = [
        projection(student.states[depth]).float() - teacher.states[teacher_depth].float()
        for depth, teacher_depth in depths
    ]
    return torch.stack([error.square().sum() / error.size(1) for error in errors]).mean()


def attention_loss(student: Trace, teacher: Trace, depths: Depths, layout: Layout) -> Tensor:
    """Return the scores' squared error, summed over visible pairs and averaged over heads and depths."""
    visible, losses = visible_pairs(layout)[:, None], []
    for depth, teacher_depth in depths:
        error = student.attention[depth].scores(layout).float()
        error = error - teacher.attention[teacher_depth].scores(layout).float()
        losses.append((error * visible).square().sum() / error.size(1))
    return torch.stack(losses).mean()


def visible_pairs(layout: Layout) -> Tensor:
    """Return which keys each query attends to, without the padding, as [rows, queries, keys]."""
    real = layout.pad(torch.ones_like(layout.positions, dtype=torch.bool))
    return layout.visible() & real[:, :, None] & real[:, None, :]


def find_student_origin(recipe: Recipe) -> str:
    """Return where the student comes from: `cut` from the teacher, `new`, or `pretrained`."""
    student, typed = recipe.typed.get("objective.student"), recipe.typed
    if typed.get("model.pretrained"):
        if student == "new":
            raise ConfigError(f"objective.student={student}, but model.pretrained names the student.")
        return "pretrained"
    return student or ("new" if any(typed.get(key) is not None for key in _SHAPE_KEYS) else "cut")


class IndexedExample(NamedTuple):
    """An example, and its number among the stored logits."""

    example: Any
    number: int

    @property
    def stream(self) -> Stream:
        """Its randomness, which is fixed: its masks must be those that the teacher saw."""
        return Stream(0).fork("stored", self.number)


class StoredTeacher:
    """Runs a teacher over the data once. Its `splits` number the examples, and cut each in one fixed way."""

    def __init__(self, splits: Splits[Any], setup: Setup) -> None:
        assert isinstance(splits.train, Mixture)
        self._setup, self._parts = setup, list[Sequence[IndexedExample]]()
        feeds = [
            Shuffled.of(self._numbered(examples), setup.order.fork(index))
            for index, examples in enumerate(splits.sources)
        ]
        valid, test = (
            {name: self._numbered(examples) for name, examples in part.items()}
            for part in (splits.valid, splits.test)
        )
        self.splits = Splits(Mixture(feeds, splits.train.weights), valid, test, splits.tokens_per_example)

    def key(self, teacher_digest: str, files: DatasetBuilder, ignored_options: Iterable[str]) -> Any:
        """Return all that the logits depend on. `ignored_options` have no say in what the teacher reads."""
        config, corpus = self._setup.config, self._setup.corpus
        ignored = {*FREE_KEYS, *(f"objective.{name}" for name in ignored_options)}
        ignored |= {"data.weights", "data.restart"}  # they change only the order
        settings = {
            key: value
            for key, value in (to_settings(config) | files.fingerprints()).items()
            if key.startswith(("data.", "objective.")) and key not in ignored
        }
        # Validation rows are reordered when only some of them are scored.
        reordered = bool(config.eval.max_batches) and corpus.has_rows
        digests = teacher_digest, corpus.tokenizer.digest
        return [*digests, settings, reordered, corpus.split.digest, corpus.headline()]

    def open(
        self,
        key: Any,
        k: int,
        load: Callable[[], Network],
        to_inputs: Callable[[Sequence[IndexedExample]], ModelInput],
        to_logits: Callable[[Network, ModelInput], Callable[[slice], Tensor]],
    ) -> StoredOutputs:
        """Open the `k` largest logits and their ids. Only if the cache lacks them is the teacher run."""

        @torch.no_grad()
        def compute() -> Iterator[Part]:
            teacher, done, total = load(), 0, sum(map(len, self._parts))
            size = rows_at_once(round(self.splits.tokens_per_example), teacher.device)
            batches = (part[at : at + size] for part in self._parts for at in range(0, len(part), size))
            for inputs in map(to_inputs, batches):
                outputs, logits = _count_outputs(inputs), to_logits(teacher, inputs.to(teacher.device))
                yield outputs, _top_logits(logits, sum(outputs), k, teacher)
                done += len(outputs)
                report_progress("Running the teacher", done, total)

        cache, columns = Cache(self._setup.config.data.cache), {"logits": np.float16, "ids": np.int32}
        stored = StoredOutputs(cache, "teachers", [key, k], columns, k)
        stored.fill(compute)
        return stored

    def _numbered(self, examples: Sequence[Any]) -> Sequence[IndexedExample]:
        first = sum(map(len, self._parts))
        numbered = LazySequence(len(examples), lambda index: IndexedExample(examples[index], first + index))
        self._parts.append(numbered)
        return numbered


def _count_outputs(inputs: ModelInput) -> list[int]:
    layout = inputs.layout
    rows = layout.unpad(torch.arange(layout.rows)[:, None].expand(-1, layout.width))
    return select(rows, inputs.output_positions).bincount(minlength=layout.rows).tolist()


def _top_logits(logits: Callable[[slice], Tensor], count: int, k: int, teacher: Network) -> TopK:
    """Return the `k` largest. A vocabulary's are shifted to peak at zero, where 16 bits are finest."""
    size = max(1, _LOGITS_AT_ONCE // teacher.architecture.vocab_size)
    parts = [logits(slice(at, at + size)).float().topk(k) for at in range(0, max(1, count), size)]
    values, ids = (torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True))
    # A task's logits are not shifted, since their values have a meaning.
    shifted = values if teacher.architecture.task else values - values[:, :1]
    return shifted.astype(np.float16), ids.astype(np.int32)
