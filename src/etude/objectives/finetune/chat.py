"""What the objectives on prompts and answers share: their options, their length and their encoder."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from heapq import nlargest
from typing import Any, ClassVar, TypeVar

from etude.config.schema import Config, ObjectiveConfig
from etude.config.settings import Settings
from etude.data.chat.answers import AnswerEncoder
from etude.data.chat.dataset import ChatRecord, ConversationBuilder
from etude.data.chat.prompt_format import PromptFormat
from etude.data.chat.template import TUNED_ON_CHAT
from etude.data.labelled.dataset import RowDataset, RowDatasetBuilder
from etude.errors import ModelError
from etude.hf.import_model import SavedModel
from etude.model.config import TransformerConfig
from etude.objectives.base import BatchT
from etude.objectives.finetune.base import Example, TaskObjective
from etude.utils.logging import report_progress

_MAX_DEFAULT_SEQ_LEN = 16384  # beyond this, one stray row could decide how much memory a run needs
_MEASURED_ROWS = 16
_TEMPLATE_TOKENS = 512  # about the most that a template adds of its own, such as a default system message
_ROWS_PER_REPORT = 256

Record = TypeVar("Record", bound=ChatRecord)


class ChatOptions(ObjectiveConfig):
    """The keys that say how a row becomes a conversation, and that becomes tokens."""

    chat: bool | None = None
    """Write rows with the tokenizer's chat template. Default: on for messages, and for a plain prompt if the
    model is tuned on chat. If off, the prompt and its answer are joined as they are."""
    extra_column: list[str] | None = None
    """The other columns that belong to a row's conversation. Default: whichever the table has of system,
    history, tools, documents, reasoning and chat_template_kwargs."""
    pattern: str | None = None
    """How a row's columns make its prompt, as in 'Summarise: {dialogue}'. The model remembers it. Default:
    the starting model's, if the table has its columns."""
    system: str | None = None
    """The system prompt of each row that has none. The model remembers it. Default: the starting model's."""


class ChatObjective(TaskObjective[Record, Example, BatchT]):
    """An objective whose rows are conversations, or prompts with their answers."""

    Options: ClassVar[type[ObjectiveConfig]] = ChatOptions
    default_seq_len = 2048
    default_batch_size = 8
    default_steps = 100
    prepares = True  # so that `etude prepare` checks the rows against the template
    fixed_options: ClassVar[tuple[str, ...]] = ("pattern", "system")

    @classmethod
    def adopt_model_settings(cls, saved: SavedModel, files: RowDatasetBuilder[Any]) -> None:
        """Offer the rows the pattern and the system prompt that the starting model remembers."""
        assert isinstance(files, ConversationBuilder)
        with suppress(ModelError):  # a folder of weights alone
            files.model_format = PromptFormat.of(saved.tokenizer())

    @classmethod
    def length_defaults(
        cls, config: Config, architecture: TransformerConfig, data: RowDataset[Record]
    ) -> tuple[Settings, float]:
        """Make a sequence as long as the rows need, since an answer that is cut never learns to end."""
        settings, epochs = super().length_defaults(config, architecture, data)
        needed = 1 << (_estimate_longest_row(data) + cls.room_to_answer(config) - 1).bit_length()
        seq_len = min(max(cls.default_seq_len, needed), _MAX_DEFAULT_SEQ_LEN, architecture.context)
        chat = bool(data.tokenizer.settings.get(TUNED_ON_CHAT))  # as `ChatDatasetBuilder.fitted` decided
        return settings | {"data.seq_len": seq_len, "objective.chat": chat}, epochs

    @classmethod
    def room_to_answer(cls, config: Config) -> int:
        """Return how many tokens the model may add to a row."""
        return 0

    @property
    def chats(self) -> bool:
        """Whether rows are written with the chat template."""
        return bool(self.options.chat)

    @cached_property
    def encoder(self) -> AnswerEncoder:
        """What turns the run's conversations into tokens."""
        return AnswerEncoder(self.tokenizer, self.chats, infills=self.setup.architecture.span_positions)

    @cached_property
    def shares_prefixes(self) -> bool:
        """Whether a batch may hold once what its rows begin with. A compiled block has no kernel for that."""
        return self.model.capabilities.shared_prefixes and not self.setup.config.train.compile


def with_progress(records: Sequence[Record]) -> Iterator[Record]:
    """Yield the records, and show how far the caller has come in checking them."""
    for done, record in enumerate(records, start=1):
        yield record
        if done % _ROWS_PER_REPORT == 0 or done == len(records) > _ROWS_PER_REPORT:
            report_progress("Checking rows", done, len(records))


def _estimate_longest_row(data: RowDataset[Any]) -> int:
    """Overestimate the longest row's tokens. The keys of its JSON stand in for the template's markers."""
    records = (record for sources in data.splits.values() for source in sources.values() for record in source)
    conversations = (each for record in records for each in record.conversations)
    texts = (json.dumps(vars(each), ensure_ascii=False, default=str) for each in conversations)
    longest = [text[: 16 * _MAX_DEFAULT_SEQ_LEN] for text in nlargest(_MEASURED_ROWS, texts, key=len)]
    return max(map(len, data.tokenizer.encode_pieces(longest))) + _TEMPLATE_TOKENS
