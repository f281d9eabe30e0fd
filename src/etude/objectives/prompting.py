"""Giving a language model a cloze task, and starting its continuous prompts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.config.fields import settled
from etude.data.class_names import ClassName
from etude.data.cloze import ClozeRow, ClozeTask
from etude.data.columns import in_table_order, names_of
from etude.data.labels import in_order
from etude.data.numerals import is_numeral
from etude.data.patterns import Pattern
from etude.errors import ConfigError
from etude.hub.cloze_files import CLOZE_FILE
from etude.hub.saved import SavedModel
from etude.model.cloze import ClozeHead
from etude.model.deferred import defer, source_of
from etude.model.networks import Network
from etude.objectives.base import MODEL_FILE
from etude.objectives.setup import Setup
from etude.randomness import Stream

_COMMON_IDS = 5000
_ROWS_FOR_WORDS = 100  # where each has candidates of its own


def cloze_task_of(setup: Setup, first: ClozeRow) -> ClozeTask:
    """As the options have it. The `first` row shows the order of the table's columns."""
    options, words = setup.options, setup.options.label_words or {}
    pattern = f"[PROMPT:{options.prompts}]" * bool(options.prompts) + (options.pattern or "")
    label_column = names_of(setup.config.data.label_column)[0]
    label = first.row.value(label_column)
    task = ClozeTask(
        pattern,
        list(words),
        list(words.values()),
        names_of(options.choice_column),
        label_column,
        in_table_order([first.row], Pattern(pattern, "objective.pattern").columns),
        first.answers_from,
        numbered=isinstance(label, ClassName) or is_numeral(label) or list(words) != in_order(words),
    )
    task.check_words(setup.corpus.tokenizer)
    return task


def saved_cloze(saved: SavedModel | None) -> ClozeHead | None:
    """The pattern and prompts of a model or a checkpoint that was fine-tuned with them."""
    if saved and (saved.companion_file(CLOZE_FILE) or Path(saved.name, MODEL_FILE).is_file()):
        return saved.network().cloze
    return None


def add_cloze(network: Network, task: ClozeTask, setup: Setup, rows: Sequence[ClozeRow]) -> None:
    """With prompts to train, `model.freeze=all` keeps the head too."""
    config, options, tokenizer = setup.config, setup.options, setup.corpus.tokenizer
    if task.pattern.prompts_after_blank and network.architecture.causal:
        raise ConfigError(
            "objective.pattern has a [PROMPT] after its blank, where a causal model cannot see it."
        )
    if task.pattern.prompts and config.model.freeze == "all" and not config.tokenizer.add_tokens:
        network.requires_grad_(False)
    table: Any = network.token_table.weight
    stream = setup.stream.fork("init", "prompts")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(stream.key)
        head = ClozeHead(
            task,
            setup.seq_len,
            settled(options.length_penalty),
            table.size(1),
            settled(options.prompt_encoder),
        )
    earlier = saved_cloze(setup.pretrained.saved) if setup.pretrained and head.prompts else None
    kept = earlier.prompts if earlier and options.prompt_encoder == "none" else None
    if head.prompts and kept and len(kept.vectors) == len(head.prompts.vectors):
        defer(head.prompts.vectors, kept.folded)
    elif head.prompts is not None:
        blanks = [task.blank(row, tokenizer, setup.seq_len) for row in rows[:_ROWS_FOR_WORDS]]
        words = sorted({id_ for blank in blanks for ids in blank.candidates for id_ in ids})
        common = min(_COMMON_IDS, tokenizer.vocab_size)
        start = partial(_between, words, common) if options.prompt_init == "label_words" else _normal
        defer(head.prompts.vectors, partial(start, table, task.pattern.prompts, stream))
    network.cloze = head


def _between(words: list[int], common: int, table: Tensor, count: int, stream: Stream) -> Tensor:
    random, embeddings = stream.generator(), source_of(table)().float().cpu()
    shares = torch.from_numpy(random.random((count, 1))).float()
    ids, label_ids = random.integers(common, size=count).tolist(), random.choice(words, count).tolist()
    return shares * embeddings[ids] + (1 - shares) * embeddings[label_ids]


def _normal(table: Tensor, count: int, stream: Stream) -> Tensor:
    """As large as the embeddings are."""
    draws = torch.from_numpy(stream.generator().standard_normal((count, table.size(1))))
    return draws.float() * float(source_of(table)().float().std())
