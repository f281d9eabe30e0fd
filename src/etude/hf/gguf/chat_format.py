"""Reducing a Jinja chat template to the fixed texts around its messages, for Ollama, which runs no Jinja.

The texts are found by rendering conversations of marker words. They are then checked against the template on
other conversations, so a template that does more than they can say gets no format, and never a wrong one.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from etude.data.chat.messages import Conversation
from etude.data.chat.template import ChatTemplate
from etude.errors import DataError

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_MARKER = re.compile(r"Probe\d+Text")


@dataclass(frozen=True)
class ChatFormat:
    """The texts around a chat's messages. A chat is any system message, and then turns from the user's on."""

    opening: str  # before the first question, when there is no system message
    before_system: str  # with one, this takes the place of `opening`
    after_system: str
    before_answer: str  # between a question and its answer
    after_answer: str  # between an answer and the next question
    ending: str  # after the last question, where the model goes on
    default_system: str = ""
    system_comes_last: bool = False  # it goes before the last question and not the first, as Mistral's does
    trimmed: tuple[str, ...] = ()  # the roles whose text loses the white space around it

    def render(self, system: str, turns: Sequence[str]) -> str:
        """Return the prompt for these turns, which begin and end with the user's."""
        system = system or self.default_system
        texts = [self._trim(ASSISTANT if index % 2 else USER, text) for index, text in enumerate(turns)]
        if system:
            place = -1 if self.system_comes_last else 0
            texts[place] = self._trim(SYSTEM, system) + self.after_system + texts[place]
        prompt = (self.before_system if system else self.opening) + texts[0]
        for index, text in enumerate(texts[1:]):
            prompt += (self.after_answer if index % 2 else self.before_answer) + text
        return prompt + self.ending

    def _trim(self, role: str, text: str) -> str:
        return text.strip() if role in self.trimmed else text


def find_chat_format(template: ChatTemplate) -> ChatFormat | None:
    """Return the format that gives the template's own prompts, or None if there is none."""
    chats = [
        (system, [f"{pad}Turn {index}: a <b> & 'c'\n\né{pad}" for index in range(length)])
        for pad in ("", " ", "\n")
        for system in ("", f"{pad}Be brief.{pad}")
        for length in (1, 3, 5)
    ]
    prompts = [(chat, prompt) for chat in chats if (prompt := _render(template, *chat))]
    fitting = (each for each in _candidates(template) if all(each.render(*c) == text for c, text in prompts))
    return next(fitting, None) if prompts else None


def _candidates(template: ChatTemplate) -> Iterator[ChatFormat]:
    system, *turns = (f"Probe{index}Text" for index in range(4))
    plain, _, ending = _render(template, "", turns[:1]).partition(turns[0])
    around = _MARKER.split(_render(template, system, turns[:1]))
    if len(around) != 3:  # it takes no system message. Ollama cannot refuse one, so it joins the question.
        around, system = [plain, "\n\n", ending], ""
    before_system, after_system, ending = around
    unpadded = _render(template, system, turns)
    _, found, rest = unpadded.partition(turns[0])
    between = _MARKER.split(rest)
    if not found or len(between) < 3:
        return
    padded = _render(template, system and f" {system} ", [f" {turn} " for turn in turns])
    trimmed = tuple(
        role
        for role, marker in ((SYSTEM, system), (USER, turns[0]), (ASSISTANT, turns[1]))
        if marker and _spaces_after(marker, padded) == _spaces_after(marker, unpadded)
    )
    own = ChatFormat(plain, before_system, after_system, between[0], between[1], ending, trimmed=trimmed)
    default = plain.removeprefix(before_system).removesuffix(after_system)
    for default_system in dict.fromkeys((default, "")):
        for system_comes_last in (False, True):
            yield replace(own, default_system=default_system, system_comes_last=system_comes_last)


def _spaces_after(marker: str, text: str) -> int:
    rest = text.partition(marker)[2]
    return len(rest) - len(rest.lstrip(" "))


def _render(template: ChatTemplate, system: str, turns: Sequence[str]) -> str:
    """Return the template's prompt for a chat, or "" if it refuses the chat."""
    messages = [{"role": SYSTEM, "content": system}] if system else []
    messages += [{"role": ASSISTANT if at % 2 else USER, "content": text} for at, text in enumerate(turns)]
    try:
        return template.render(Conversation([*messages]), generation_prompt=True)
    except DataError:
        return ""
