"""A pattern and a system prompt: the text that goes around a row's own, and that a model remembers.

Both are settings of the tokenizer, and so go with every checkpoint, adapter and export. A chat model's
template also gets the system prompt as its default, so that other programs use it too.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from string import Formatter

from etude.data.chat.messages import Conversation, Message
from etude.data.chat.template import TUNED_ON_CHAT, ChatTemplate
from etude.data.io.rows import Row, format_names
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, DataError

PATTERN, SYSTEM = "etude_pattern", "etude_system"  # the tokenizer's settings


@dataclass(frozen=True)
class PromptFormat:
    """How a row becomes a prompt. The `pattern` names columns in braces, as in `Summarise: {dialogue}`."""

    pattern: str | None = None
    system: str | None = None

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "PromptFormat":
        """Return the format that a model was trained with."""
        return cls(tokenizer.settings.get(PATTERN), tokenizer.settings.get(SYSTEM))

    def overridden(self, pattern: str | None, system: str | None) -> "PromptFormat":
        """Return the format with whichever of the two is given. An empty text stands for none."""
        return PromptFormat(
            self.pattern if pattern is None else pattern, self.system if system is None else system
        )

    def save_in(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer with this format, in place of any that it had."""
        earlier = PromptFormat.of(tokenizer)
        if not (self.pattern or self.system or earlier.pattern or earlier.system):
            return tokenizer
        settings = {key: value for key, value in tokenizer.settings.items() if key not in (PATTERN, SYSTEM)}
        settings |= {key: text for key, text in ((PATTERN, self.pattern), (SYSTEM, self.system)) if text}
        if settings.get("chat_template"):
            default = self.system if settings.get(TUNED_ON_CHAT) else None
            settings["chat_template"] = ChatTemplate(tokenizer).source_with_system(default, earlier.system)
        return Tokenizer(tokenizer, settings)

    @property
    def columns(self) -> list[str]:
        """The columns that the pattern names, each once."""
        return list(dict.fromkeys(self._parts[1]))

    def fits(self, rows: Iterable[Row]) -> bool:
        """Return whether there is a pattern, and some row has all of its columns."""
        return bool(self.pattern) and any(all(map(row.has, self.columns)) for row in rows)

    def fill(self, row: Row) -> str:
        """Return the pattern with a row's cells in it."""
        return self._join({name: row.as_answer(row.value(name), name) for name in self.columns})

    def wrap(self, text: str) -> str:
        """Return a text as the pattern's one column, unless it is written in the pattern already."""
        if not (self.pattern and text) or self.find_cells(text) is not None:
            return text
        if len(self.columns) > 1:
            raise DataError(
                f"The model's pattern, {self.pattern!r}, needs the columns {format_names(self.columns)}. "
                "Give a table that has them, or an empty pattern (--pattern '') to use a prompt as it is."
            )
        return self._join({self.columns[0]: text})

    def find_cells(self, text: str) -> list[str] | None:
        """Return what stands for each column in a text that is written in the pattern, or else None."""
        literals = self._parts[0]
        if not self.pattern or not text.startswith(literals[0]):
            return None
        rest, cells = text.removeprefix(literals[0]), []
        if not rest.endswith(literals[-1]):
            return None
        rest = rest.removesuffix(literals[-1])
        for literal in filter(None, literals[1:-1]):
            cell, found, rest = rest.partition(literal)
            if not found:
                return None
            cells.append(cell)
        return [*cells, rest]

    def with_system(self, conversation: Conversation) -> Conversation:
        """Return the conversation with the system prompt, unless it has one of its own."""
        if not self.system or conversation.messages[0]["role"] in ("system", "developer"):
            return conversation
        return replace(
            conversation, messages=[{"role": "system", "content": self.system}, *conversation.messages]
        )

    def own_texts(self, messages: Iterable[Message]) -> list[str]:
        """Return what messages say without the format, which must not change which rows are held out."""
        texts = []
        for message in messages:
            cells = self.find_cells(message["content"]) if message["role"] == "user" else None
            if not (self.system and (message["role"], message["content"]) == ("system", self.system)):
                texts.append(message["content"] if cells is None else "\n\n".join(filter(None, cells)))
        return texts

    def _join(self, cells: Mapping[str, str]) -> str:
        literals, names = self._parts
        return literals[0] + "".join(
            cells[name] + text for name, text in zip(names, literals[1:], strict=True)
        )

    @cached_property
    def _parts(self) -> tuple[list[str], list[str]]:
        """The pattern's own texts, and the name of the column between each two of them."""
        literals, names = [""], list[str]()
        remedy = "Name each column in braces, as in 'Summarise: {dialogue}', and write any other brace twice."
        try:
            for literal, name, spec, conversion in Formatter().parse(self.pattern or ""):
                literals[-1] += literal
                if spec or conversion or name == "":
                    raise ValueError
                if name:
                    literals.append("")
                    names.append(name)
        except ValueError:
            raise ConfigError(f"The pattern {self.pattern!r} has a stray brace. {remedy}") from None
        if self.pattern and not names:
            raise ConfigError(f"The pattern {self.pattern!r} names no column. {remedy}")
        return literals, names


NO_FORMAT = PromptFormat()
