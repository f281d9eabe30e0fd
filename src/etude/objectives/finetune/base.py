"""What the objectives that learn from labelled rows have in common."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from etude.config.schema import Config
from etude.config.settings import Settings
from etude.data.io.columns import to_name_list
from etude.data.io.rows import format_names
from etude.data.labelled.dataset import Record, RowDataset, RowDatasetBuilder
from etude.data.sampler import Bucketed, Feed, Shuffled, Splits, mix_by_tokens
from etude.errors import DataError
from etude.hf.pretrained import Pretrained
from etude.hf.saved_model import SavedModel
from etude.hf.task_config import read_saved_head, read_task_config
from etude.model.config import TransformerConfig
from etude.model.task import TaskConfig
from etude.objectives.base import BatchT, Objective, Tensors
from etude.objectives.setup import Setup
from etude.utils.logging import logger
from etude.utils.metrics import Direction
from etude.utils.rng import Stream

_SPLIT_NAMES = {"train": "training", "valid": "validation", "test": "test"}


class Sized(Protocol):
    @property
    def tokens(self) -> int: ...

    @property
    def truncated(self) -> bool: ...


Example = TypeVar("Example", bound=Sized)


class TaskObjective(Objective[Example, BatchT], Generic[Record, Example, BatchT]):
    """Its `Files` read each row as a record, and `examples` encodes those once, before the run."""

    Files: ClassVar[type[RowDatasetBuilder[Any]]]
    independent_rows = True
    # For defaults: the longest row, the rows in a step, and about how many steps a small table needs.
    longest: ClassVar[int] = 512
    usual_batch_size: ClassVar[int] = 32
    usual_steps: ClassVar[int] = 500
    most_epochs: ClassVar[int] = 10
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
        """Before a new run reads its rows: have them read as the model that it starts from was trained."""
        files.start_from(read_saved_head(saved.config()))

    @classmethod
    def length_defaults(
        cls, config: Config, architecture: TransformerConfig, data: RowDataset[Record]
    ) -> tuple[Settings, float]:
        """With the epochs that they come to. A small table is gone through more often."""
        train, rows = config.train, len(data.train)
        batch_size = train.batch_size or min(cls.usual_batch_size, max(4, rows // 16))
        steps, most_epochs = cls.wanted_steps(config)
        epochs = train.epochs or min(most_epochs, max(2, math.ceil(steps * batch_size / rows)))
        settings: Settings = {
            "data.seq_len": min(cls.longest, architecture.context),
            "train.batch_size": batch_size,
        }
        return settings | ({} if train.steps or train.tokens else {"train.epochs": epochs}), epochs

    @classmethod
    def wanted_steps(cls, config: Config) -> tuple[int, int]:
        """About how many steps a run needs, and the most epochs that it may take to reach them."""
        return cls.usual_steps, cls.most_epochs

    @classmethod
    def lr_defaults(cls, config: Config, pretrained: Pretrained | None) -> Settings:
        """Defaults that follow from the learning rate, which `config` has by now."""
        return {}

    def metric_directions(self) -> dict[str, Direction]:
        return super().metric_directions() | {"truncated_rows": "neither"}

    @abstractmethod
    def examples(self, records: Sequence[Record], training: bool) -> list[Example]: ...

    def task(self, kind: str, labels: Sequence[str], **details: Any) -> TaskConfig:
        data = self.setup.config.data
        texts, answers = tuple(to_name_list(data.text_column)), tuple(to_name_list(data.label_column))
        task = TaskConfig(
            kind, tuple(labels), text_columns=texts, label_columns=answers, seq_len=data.seq_len, **details
        )
        if self.setup.pretrained and (saved := read_task_config(self.setup.pretrained.config)):
            logger.info(_fate_of_head(saved, task))
        return task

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
        self._report_truncation(
            {split: [e for part in parts.values() for e in part] for split, parts in splits.items()}
        )
        if self.setup.config.eval.max_batches:  # the first rows of a sorted table are all of one class
            order = Stream(self.setup.config.data.split_seed).fork("valid")
            for name, own in splits["valid"].items():
                splits["valid"][name] = [own[order.permute(index, len(own))] for index in range(len(own))]
        train = list(splits["train"].values())
        feeds = [Shuffled.of(own, self.setup.order.fork(index)) for index, own in enumerate(train)]
        sizes = [fmean(example.tokens for example in own) for own in train]
        mixture, mean_size = mix_by_tokens(feeds, sizes, self.records.weights)
        return Splits(self._bucketed(mixture), splits["valid"], splits["test"], mean_size, train)

    def _bucketed(self, feed: Feed[Example]) -> Feed[Example]:
        if not self.bucketed_batches:
            return feed
        order = self.setup.order.fork("buckets")
        return Bucketed(feed, lambda each: each.tokens, self.setup.batch_size, self.bucketed_batches, order)

    def _report_truncation(self, splits: dict[str, list[Example]]) -> None:
        counts = {split: sum(example.truncated for example in examples) for split, examples in splits.items()}
        parts = [
            f"{counts[split]:,} of {len(splits[split]):,} {name} rows"
            for split, name in _SPLIT_NAMES.items()
            if splits[split]
        ]
        if any(counts.values()):
            logger.warning(f"truncated to data.seq_len={self.setup.seq_len}: {', '.join(parts)}")
        elif not self.setup.architecture.audio:
            logger.info("No row was truncated")


def _fate_of_head(saved: TaskConfig, task: TaskConfig) -> str:
    """Tell the user whether the starting model's head is kept, and how the data's labels map to its own."""
    rows = task.rows_in(saved)
    if rows is None:
        return f"Starting a new head, since the model's is for another task: {format_names(saved.labels)}"
    news, pairs = ["Keeping the model's head"], list(zip(task.outputs, rows, strict=True))
    kept = [(label, saved.outputs[row]) for label, row in pairs if row is not None and len(rows) > 1]
    if renamed := [f"{label!r} as {own!r}" for label, own in kept if label != own]:
        news.append(f"reading {', '.join(renamed[:3])}" + (" and so on" if renamed[3:] else ""))
    if new := [label for label, row in pairs if row is None]:
        news.append(f"grown for {format_names(new)}")
    return ", ".join(news)


def count_truncated(examples: Sequence[Sized]) -> Tensor:
    """For the tally `truncated`."""
    return torch.tensor(sum(example.truncated for example in examples))


def truncation_metrics(tallies: Tensors) -> dict[str, float]:
    return {"truncated_rows": round(float(tallies["truncated"]))}
