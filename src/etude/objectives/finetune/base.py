"""The base classes of the objectives that learn from rows."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from statistics import fmean
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from etude.config.schema import Config
from etude.config.settings import Settings
from etude.data.audio.dataset import detect_media
from etude.data.io.columns import to_name_list
from etude.data.io.rows import format_names
from etude.data.labelled.dataset import Record, RowDataset, RowDatasetBuilder
from etude.data.labelled.saved_head import match_head_rows
from etude.data.sampler import Bucketed, Feed, Shuffled, Splits, mix_by_tokens
from etude.errors import DataError, ModelError
from etude.hf.import_model import SavedModel
from etude.hf.pretrained import Pretrained
from etude.hf.task_config import read_saved_head
from etude.model.config import TaskConfig, TransformerConfig
from etude.model.heads import TaskNetwork
from etude.objectives.base import BatchT, Objective, Tensors
from etude.objectives.setup import Setup
from etude.tasks.base import Task
from etude.utils.logging import logger
from etude.utils.metrics import Metric
from etude.utils.rng import Stream

_SPLIT_NAMES = {"train": "training", "valid": "validation", "test": "test"}
BUCKETED_BATCHES = 16


class Sized(Protocol):
    """An example that knows its length in tokens, and whether it was cut to fit."""

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads for this example."""

    @property
    def truncated(self) -> bool:
        """Whether any of the example was cut to fit."""


Example = TypeVar("Example", bound=Sized)


class TaskObjective(Objective[Example, BatchT], Generic[Record, Example, BatchT]):
    """An objective on rows. Its `Files` read each as a record, and `examples` encodes those once."""

    Files: ClassVar[type[RowDatasetBuilder[Any]]]
    independent_rows = True
    declared_metrics: Sequence[Metric] = (Metric("truncated_rows", "neither"),)
    default_seq_len: ClassVar[int] = 512
    default_batch_size: ClassVar[int] = 32
    default_steps: ClassVar[int] = 500  # about how many a small table needs
    min_epochs: ClassVar[int] = 2
    max_epochs: ClassVar[int] = 10
    # If the usual learning rates do not suit it: its own, without LoRA and with, as multiples of the first.
    lr_factors: ClassVar[tuple[float, float] | None] = None
    bucketed_batches: ClassVar[int] = 0  # how many at a time are sorted by length, if any

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert isinstance(setup.corpus, RowDataset)
        self.records: RowDataset[Record] = setup.corpus

    @classmethod
    def open_data(cls, config: Config) -> RowDatasetBuilder[Any]:
        return cls.Files(config)

    @classmethod
    def adopt_model_settings(cls, saved: SavedModel, files: RowDatasetBuilder[Any]) -> None:
        """Set `files` to read a new run's rows in the way that its starting model was trained."""
        files.use_saved_head(read_saved_head(saved.config()))

    @classmethod
    def length_defaults(
        cls, config: Config, architecture: TransformerConfig, data: RowDataset[Record]
    ) -> tuple[Settings, float]:
        """Return the default batch shape and run length, and their epochs. A small table gets more."""
        train, rows = config.train, len(data.train)
        batch_size = train.batch_size or min(cls.default_batch_size, max(4, rows // 16))
        steps, max_epochs = cls.step_budget(config)
        epochs = train.epochs or min(max_epochs, max(cls.min_epochs, math.ceil(steps * batch_size / rows)))
        settings: Settings = {
            "data.seq_len": min(cls.default_seq_len, architecture.context),
            "train.batch_size": batch_size,
        }
        return settings | ({} if train.steps or train.tokens else {"train.epochs": epochs}), epochs

    @classmethod
    def step_budget(cls, config: Config) -> tuple[int, int]:
        """Return about how many steps a run needs, and the most epochs that it may take to reach them."""
        return cls.default_steps, cls.max_epochs

    @classmethod
    def lr_defaults(cls, config: Config, pretrained: Pretrained | None) -> Settings:
        """Return the defaults that follow from the learning rate, which `config` has by now."""
        return {}

    @abstractmethod
    def examples(self, records: Sequence[Record], training: bool) -> list[Example]:
        """Encode the records of one source. A record may give several examples, or none."""

    def report_examples(self) -> None:
        """Log what `examples` has met. This runs once, when all the splits are encoded."""

    def splits(self) -> Splits[Example]:
        return self._splits

    @cached_property
    def _splits(self) -> Splits[Example]:
        splits = {
            split: {name: self.examples(records, split == "train") for name, records in sources.items()}
            for split, sources in self.records.splits.items()
        }
        for split, sources in splits.items():
            if empty := [name for name, examples in sources.items() if not examples]:
                raise DataError(
                    f"No {_SPLIT_NAMES[split]} row of {empty[0]} is usable "
                    f"at data.seq_len={self.setup.seq_len}."
                )
        self._report_truncation(splits)
        self.report_examples()
        if self.setup.config.eval.max_batches:  # the first rows of a sorted table are all of one class
            order = Stream(self.setup.config.data.split_seed).fork("valid")
            for name, examples in splits["valid"].items():
                size = len(examples)
                splits["valid"][name] = [examples[order.permute(index, size)] for index in range(size)]
        train = list(splits["train"].values())
        feeds = [Shuffled.of(examples, self.setup.order.fork(index)) for index, examples in enumerate(train)]
        sizes = [fmean(example.tokens for example in examples) for examples in train]
        feed: Feed[Example]
        feed, mean_size = mix_by_tokens(feeds, sizes, self.setup.weights)
        if self.bucketed_batches and self.setup.has_steady_batches:
            order = self.setup.order.fork("buckets")
            feed = Bucketed(feed, attrgetter("tokens"), self.setup.batch_size, self.bucketed_batches, order)
        return Splits(feed, splits["valid"], splits["test"], mean_size, train)

    def _report_truncation(self, splits: Mapping[str, Mapping[str, list[Example]]]) -> None:
        cut = {split: [e.truncated for part in splits[split].values() for e in part] for split in splits}
        if any(map(any, cut.values())):
            parts = [f"{sum(v):,} of {len(v):,} {_SPLIT_NAMES[split]} rows" for split, v in cut.items() if v]
            logger.warning(f"truncated to data.seq_len={self.setup.seq_len}: {', '.join(parts)}")
        elif not self.setup.architecture.audio:
            logger.info("No row was truncated")


class HeadObjective(TaskObjective[Record, Example, BatchT]):
    """An objective that trains the head of a registered `task`, which gives its reader and its metrics."""

    task: ClassVar[Task]
    predicts_for_metrics: ClassVar[bool] = False  # whether it `predicts` only for the sake of `eval.metrics`
    model: TaskNetwork

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.predicts = self.predicts or (self.predicts_for_metrics and bool(setup.config.eval.metrics))

    @classmethod
    def open_data(cls, config: Config) -> RowDatasetBuilder[Any]:
        return cls.task.reader(config)

    def build_network(self, labels: Sequence[str], **details: Any) -> Any:
        """Return the network with the task's head, and tell the user what becomes of the starting model's."""
        data = self.setup.config.data
        texts, answers = tuple(to_name_list(data.text_column)), tuple(to_name_list(data.label_column))
        details |= {"text_columns": texts, "label_columns": answers, "seq_len": data.seq_len}
        config = TaskConfig(self.task.kind, tuple(labels), **details)
        if labels and (saved := self.setup.saved_task):
            logger.info(_describe_head_reuse(saved, config))
        return self.setup.task_network(config)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return self.task.metrics(tallies, self.model.task) | truncation_metrics(tallies)


def _describe_head_reuse(saved: TaskConfig, task: TaskConfig) -> str:
    """Say whether the starting model's head is kept, and how the data's labels map to its own."""
    rows = match_head_rows(task, saved)
    if rows is None:
        return f"Starting a new head, since the model's is for another task: {format_names(saved.labels)}"
    parts, pairs = ["Keeping the model's head"], list(zip(task.outputs, rows, strict=True))
    kept = [(label, saved.outputs[row]) for label, row in pairs if row is not None and len(rows) > 1]
    if renamed := [f"{label!r} as {saved_label!r}" for label, saved_label in kept if label != saved_label]:
        parts.append(f"reading {', '.join(renamed[:3])}" + (" and so on" if renamed[3:] else ""))
    if new := [label for label, row in pairs if row is None]:
        parts.append(f"grown for {format_names(new)}")
    return ", ".join(parts)


def count_truncated(examples: Sequence[Sized]) -> Tensor:
    """Return the tally `truncated`: how many of the examples were cut to fit."""
    return torch.tensor(sum(example.truncated for example in examples))


def truncation_metrics(tallies: Tensors) -> dict[str, float]:
    """Return the metric `truncated_rows`, from the tally `truncated`."""
    return {"truncated_rows": round(float(tallies["truncated"]))}


def reads_audio(config: Config, model_of: Callable[[str], Pretrained]) -> bool:
    """Return whether a recipe for text or audio is given audio. If a table has both, the model decides."""
    if config.model.family == "speech" or config.data.audio_column:
        return True
    audio, text = detect_media(config.data)
    if audio and config.model.pretrained:
        with suppress(ModelError):  # a resumed run no longer needs the model
            return bool(model_of(config.model.pretrained).saved_architecture.audio)
    return audio and not text
