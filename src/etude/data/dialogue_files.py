"""Tables in which each row is a prompt with its completion, or a conversation."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from etude.config.keys import Settings
from etude.data.chat import already_templated, is_chat_model, ready_for_chat, stopping_at
from etude.data.chat_messages import Conversation, has_reasoning
from etude.data.chat_template import ChatTemplate
from etude.data.columns import Asked
from etude.data.dialogues import EXTRA_KEY, DialogueColumns
from etude.data.row_files import RowFiles
from etude.data.rows import Row, listed
from etude.data.spelled_tokens import SpelledTokens
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError


class Dialogue(NamedTuple):
    conversation: Conversation
    place: str
    texts: list[str]  # by which rows are grouped for splitting


class DialogueFiles(RowFiles[Dialogue]):
    _dialogues: list[Dialogue]  # of every split, once the rows are read

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        """It also records whether the run uses the template, which for plain rows depends on the model."""
        chat, spelled = self.found_settings().get("objective.chat"), SpelledTokens(tokenizer)
        plain = [dialogue for dialogue in self._dialogues if dialogue.conversation.plain]
        # A template wrote the rows already if most look so. A few only quote its markers.
        prompts = (dialogue.conversation.until(-1).text for dialogue in plain)
        opened = list(compress(plain, already_templated(tokenizer, prompts)))
        ends = Counter(spelled.ending(dialogue.conversation.messages[-1]["content"]) for dialogue in plain)
        end = max(ends, key=ends.__getitem__, default=None)
        written = len(opened) > len(self._dialogues) / 2
        if chat and written:
            raise DataError(
                f"{opened[0].place}: the prompt has a chat template's markers, so a template has written it "
                "already. Set objective.chat=false."
            )
        if chat is None and not written and is_chat_model(tokenizer):
            self._observer.note(
                "The model is tuned on chat, so each prompt is a user's message; "
                "objective.chat=false joins prompt and completion as they are"
            )
            chat = True
        if chat:
            return self._allowing_reasoning(ready_for_chat(tokenizer))
        if end or tokenizer.settings.get("chat_template"):  # the completions' own end must stop generation
            return stopping_at(tokenizer, end, chat=False)
        return tokenizer

    def _allowing_reasoning(self, tokenizer: Tokenizer) -> Tokenizer:
        """A prompt that closes the reasoning would never let the model write what these rows teach."""
        conversations = (dialogue.conversation for dialogue in self._dialogues)
        if not any(has_reasoning(each.messages[index]) for each in conversations for index in each.answers):
            return tokenizer
        if (source := ChatTemplate(tokenizer).reasoning_by_default()) is None:
            return tokenizer
        self._observer.note("The answers have reasoning, so the model's chat template turns it on by default")
        return tokenizer.with_settings(chat_template=source)

    def _interpret(self, rows: Sequence[Row], given: int) -> tuple[list[Dialogue | None], Settings]:
        # A run whose stored options lack the key read no such column.
        extras = Asked(self._options.get("extra_column", []), EXTRA_KEY)
        columns = DialogueColumns.find(rows, self._text, self._label, extras)
        dialogues = [Dialogue(columns.conversation(row), row.place, columns.texts(row)) for row in rows]
        structured = next((each for each in dialogues if not each.conversation.plain), None)
        chat = self._options["chat"]
        if structured and chat is False:
            if columns.of_messages:
                raise ConfigError(f"objective.chat=false, but {columns.prompt[0]!r} holds messages.")
            raise ConfigError(
                f"objective.chat=false, but {structured.place} has {listed(columns.extras)}, which only a "
                f"chat template can write. {EXTRA_KEY}=[] trains without."
            )
        chat = True if structured else chat
        what = repr(columns.completion) if columns.completion else "the assistant's turns"
        how = ", through the chat template" if chat else ""
        self._observer.note(f"Reading {listed(columns.prompt + columns.extras)} to predict {what}{how}")
        found: Settings = {
            "data.text_column": columns.prompt,
            "data.label_column": columns.completion,
            EXTRA_KEY: columns.extras,
            "objective.chat": chat,
        }
        usable = [each if _has_answer(each.conversation) else None for each in dialogues]
        self._dialogues = [each for each in usable if each]
        return usable, found

    def _texts(self, record: Dialogue) -> Sequence[str]:
        return record.texts


def _has_answer(conversation: Conversation) -> bool:
    """A field beside the role and the content is a tool call, reasoning, or one of the template's own."""
    answers = (conversation.messages[index] for index in conversation.answers)
    return any(answer["content"].strip() or len(answer) > 2 for answer in answers)
