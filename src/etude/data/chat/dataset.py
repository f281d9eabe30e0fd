"""Tables whose rows are conversations, or prompts with their completions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TypeVar

from etude.config.settings import Settings
from etude.data.chat.columns import EXTRA_KEY, PAIRED_ANSWERS, PATTERN_KEY, ChatColumns
from etude.data.chat.messages import (
    Conversation,
    has_reasoning,
)
from etude.data.chat.prompt_format import NO_FORMAT, PromptFormat
from etude.data.chat.template import (
    ChatTemplate,
    are_templated,
    is_chat_model,
    prepare_for_chat,
    with_stop_tokens,
)
from etude.data.io.columns import ColumnChoice, find_columns
from etude.data.io.rows import Row, format_names
from etude.data.labelled.dataset import RowDataset, RowDatasetBuilder
from etude.data.text.encode import SpecialTokenMatcher
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError
from etude.utils.logging import logger

Prompt = str | Conversation


@dataclass(frozen=True)
class ChatRecord:
    """One row of conversations."""

    conversation: Conversation
    place: str  # in its file, for messages
    texts: list[str]  # by which rows are grouped for splitting

    @property
    def conversations(self) -> Sequence[Conversation]:
        """All that the model reads of the row."""
        return (self.conversation,)


Record = TypeVar("Record", bound=ChatRecord)


class ConversationBuilder(RowDatasetBuilder[Record]):
    """The base class of the builders whose rows are conversations. It decides on the chat template."""

    _records: list[Record]  # of every split, once the rows are read
    _format: PromptFormat  # likewise
    model_format = NO_FORMAT  # what a new run's starting model remembers

    def tokenize(self, tokenizer: Tokenizer) -> RowDataset[Record]:
        """Return the dataset, with a tokenizer that remembers the pattern and the system prompt."""
        dataset = super().tokenize(tokenizer)
        return replace(dataset, tokenizer=self._format.save_in(tokenizer))

    def inferred_settings(self) -> Settings:
        settings = super().inferred_settings()
        return settings | {PATTERN_KEY: self._format.pattern, "objective.system": self._format.system}

    def _choose_format(self, rows: Sequence[Row]) -> PromptFormat:
        """Return the user's pattern and system prompt, or else those of the starting model's that apply."""
        pattern, system = self._options.get("pattern"), self._options.get("system")
        chosen = self.model_format.overridden(pattern, system)
        if pattern:
            chosen_columns = find_columns(rows, ColumnChoice(chosen.columns, PATTERN_KEY), ())
            if self._text.names and find_columns(rows, self._text, ()) != chosen_columns:
                raise ConfigError(f"{PATTERN_KEY} names the prompt's columns. Leave out data.text_column.")
        elif chosen.pattern and (self._text.names or not chosen.fits(rows)):
            logger.warning(
                f"the model's pattern reads {format_names(chosen.columns)}, unlike this run. So the rows are "
                f"read as they are, and the new model has no pattern, unless you set {PATTERN_KEY}"
            )
            chosen = replace(chosen, pattern=None)
        self._format = chosen
        return chosen

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        """Set the stop tokens, and record whether the chat template is used: plain rows may go without."""
        chat, matcher = self.inferred_settings().get("objective.chat"), SpecialTokenMatcher(tokenizer)
        plain = [record for record in self._records if record.conversation.plain]
        # A template wrote the rows already if most look so. A few only quote its markers.
        prompts = (without_last_answer(record.conversation).text for record in plain)
        templated = list(compress(plain, are_templated(tokenizer, prompts)))
        answered = (record.conversation for record in plain if record.conversation.answers)
        ends = Counter(matcher.ending(each.messages[-1]["content"]) for each in answered)
        end = max(ends, key=ends.__getitem__, default=None)
        mostly_templated = len(templated) > len(self._records) / 2
        if chat and mostly_templated:
            raise DataError(
                f"{templated[0].place}: the prompt has a chat template's markers, so a template has "
                "written it already. Set objective.chat=false."
            )
        if chat is None and not mostly_templated and is_chat_model(tokenizer):
            logger.info(
                "The model is tuned on chat, so each prompt is a user's message; "
                "objective.chat=false joins prompt and completion as they are"
            )
            chat = True
        if chat:
            return self._allow_reasoning(prepare_for_chat(tokenizer))
        if end or tokenizer.settings.get("chat_template"):  # the completions' own end must stop generation
            return with_stop_tokens(tokenizer, end, chat=False)
        return tokenizer

    def _allow_reasoning(self, tokenizer: Tokenizer) -> Tokenizer:
        """Turn reasoning on if the rows teach it, or a prompt that closes it would never let it begin."""
        conversations = (each for record in self._records for each in record.conversations)
        if not any(has_reasoning(each.messages[index]) for each in conversations for index in each.answers):
            return tokenizer
        source = ChatTemplate(tokenizer).source_with_reasoning_enabled()
        if source is None:
            return tokenizer
        logger.info("The answers have reasoning, so the model's chat template turns it on by default")
        return tokenizer.with_settings(chat_template=source)

    def _choose_chat(self, records: Sequence[ChatRecord], columns: "ChatColumns") -> bool | None:
        """Return `objective.chat` as far as the rows decide it, which they do unless all are plain."""
        structured = next((each for each in records if not each.conversation.plain), None)
        chat: bool | None = self._options["chat"]
        if structured and chat is False:
            if columns.has_messages:
                raise ConfigError(f"objective.chat=false, but {columns.prompt[0]!r} holds messages.")
            if not columns.extras:
                raise ConfigError(f"objective.chat=false, but {structured.place} holds messages.")
            raise ConfigError(
                f"objective.chat=false, but {structured.place} has {format_names(columns.extras)}, which "
                f"only a chat template can write. {EXTRA_KEY}=[] trains without."
            )
        return True if structured else chat

    def _texts(self, record: Record) -> Sequence[str]:
        return record.texts


class ChatDatasetBuilder(ConversationBuilder[ChatRecord]):
    """Builds a dataset of conversations whose answers are to be learned."""

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[ChatRecord | None], Settings]:
        # A run whose stored options lack the key read no such column.
        extras = ColumnChoice(self._options.get("extra_column", []), EXTRA_KEY)
        prompt_format = self._choose_format(rows)
        try:
            columns = ChatColumns.find(rows, self._text, self._label, extras, prompt_format=prompt_format)
        except DataError:
            if self._label.names or not (pair := find_columns(rows, self._label, PAIRED_ANSWERS)):
                raise
            raise DataError(
                f"{rows[0].path} has pairs of answers, which the dpo and reward recipes train on. To learn "
                f"the better answers alone, give their prompts a column and set {self._label.key}={pair[0]}."
            ) from None
        records = [ChatRecord(columns.conversation(row), row.place, columns.texts(row)) for row in rows]
        chat = self._choose_chat(records, columns)
        what = repr(columns.completion) if columns.completion else "the assistant's turns"
        how = ", through the chat template" if chat else ""
        logger.info(f"Reading {format_names(columns.prompt + columns.extras)} to predict {what}{how}")
        found: Settings = {
            "data.text_column": columns.prompt,
            "data.label_column": columns.completion,
            EXTRA_KEY: columns.extras,
            "objective.chat": chat,
        }
        usable = [each if has_answer(each.conversation) else None for each in records]
        self._records = [each for each in usable if each]
        return usable, found

    def _other_texts(self, record: ChatRecord) -> Sequence[str]:
        """Return the prompt, so that post-training does not hold out one whose answer was learned here."""
        prompt = record.conversation.until(record.conversation.answers[-1])
        return self._format.own_texts(prompt.messages)


def has_answer(conversation: Conversation) -> bool:
    """Return whether any answer has text, or a third field: a tool call, reasoning, or a template's own."""
    answers = (conversation.messages[index] for index in conversation.answers)
    return any(answer["content"].strip() or len(answer) > 2 for answer in answers)


def without_last_answer(conversation: Conversation) -> Conversation:
    """Return the conversation up to its last message, if that is an answer, and else all of it."""
    answered = len(conversation.messages) > 1 and conversation.messages[-1]["role"] == "assistant"
    return conversation.until(-1) if answered else conversation
