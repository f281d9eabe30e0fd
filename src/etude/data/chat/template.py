"""A tokenizer's chat template: rendering it, and finding by trial what it expects and how it ends a turn."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import date
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

import tokenizers

from etude.data.chat.messages import Conversation, Message
from etude.data.io.rows import format_names
from etude.data.text.encode import token_pattern
from etude.data.text.tokenizer import Tokenizer
from etude.errors import DataError, ModelError
from etude.utils.logging import quote_data

_ANY_DAY = date(2025, 1, 1)  # a template that prints today's would change a run that continues tomorrow
# `transformers` lets no function into a template, so a macro shadows its `strftime_now`.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for directive, value in fixed_date.items() %}"
    "{% set date.text = date.text.replace(directive, value) %}{% endfor %}{{ date.text }}{% endmacro %}\n"
)
_ANY_ID, _SHORT_ID = ".+", "[a-zA-Z0-9]{9}"  # of a tool call; Mistral's templates take only the second
_THINKING_SWITCHES = ("enable_thinking", "thinking")

# Trial conversations are made of words that no template prints of itself.
_QUESTION: Message = {"role": "user", "content": "TrialQuestion"}
_ANSWER: Message = {"role": "assistant", "content": "TrialAnswer"}
_SYSTEM: Message = {"role": "system", "content": "TrialSystem"}
_ONE_CALL = {"type": "function", "function": {"name": "TrialName", "arguments": {"key": "TrialValue"}}}
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_ONE_CALL]}
_RESULT: Message = {"role": "tool", "content": "TrialResult"}
_REASONING = {"reasoning_content": "TrialReasoning"}
_TOOL = {"name": "TrialTool", "description": "", "parameters": {"type": "object", "properties": {}}}


class _CallStyle(NamedTuple):
    """How a template needs tool calls to be written."""

    ids: str | None = None  # a pattern that the id of each call must match, if it needs one
    arguments_as_text: bool = False
    no_content: str | None = ""  # what a message holds that is only calls


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        template = tokenizer.settings.get("chat_template")
        if not template:
            raise ModelError("The tokenizer has no chat template. `etude train instruct` gives a model one.")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        self._tokenizer = tokenizer
        self._sources: dict[str, str] = template if isinstance(template, dict) else {"default": template}

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def render(self, conversation: Conversation, opened: bool = False) -> str:
        """The text that `transformers` gives. If `opened`, it ends where the next answer begins."""
        messages = conversation.messages
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = _with_calls_in(self._call_style, messages)
        tools = [self._schema(tool) for tool in conversation.tools]
        return self._apply([self._in_own_terms(m) for m in messages], opened, tools, conversation.options)

    @cached_property
    def prompt_ending(self) -> str:
        """What it writes between a user's last words and the answer, without the white space around it."""
        _, found, rest = self._trial([_QUESTION], opened=True).rpartition("TrialQuestion")
        return rest.strip() if found else ""

    # How it ends an answer.

    @cached_property
    def turn_end(self) -> str | None:
        """The token with which it ends an answer, if it has one."""
        tokens = self._added_tokens(self.after_answer)
        # Leave out one that only ends the whole text, and one that also ends the reasoning.
        lasting = [token for token in tokens if token in self._between_turns] or tokens
        reasoned = self._trial([_QUESTION, {**_ANSWER, **_REASONING}]).partition("TrialReasoning")[2]
        final = [token for token in lasting if token not in reasoned.partition("TrialAnswer")[0]] or lasting
        specials = self._tokenizer.special_tokens.values()
        return min(final, key=lambda token: (token not in self._stops, token not in specials), default=None)

    @cached_property
    def call_end(self) -> str | None:
        """The token with which it ends a tool call, where that is not how it ends an answer."""
        # Two calls, since the token that closes each one does not end the turn.
        calls = self._trial([_QUESTION, {**_CALL, "tool_calls": [_ONE_CALL, _ONE_CALL]}])
        _, found, rest = (calls or self._trial([_QUESTION, _CALL])).rpartition("TrialValue")
        if not (found and self.turn_end) or self.turn_end in rest:
            return None
        return next((token for token in self._added_tokens(rest) if rest.rstrip().endswith(token)), None)

    @cached_property
    def after_answer(self) -> str:
        """All that follows the last answer of a conversation."""
        _, found, rest = self._trial([_QUESTION, _ANSWER]).rpartition("TrialAnswer")
        return rest if found else ""

    def next_turn_stop(self, calls: bool) -> str | None:
        """The token that opens the next turn, if the model stops there, as GLM does."""
        following = self._after_call if calls else self._between_turns
        return next((token for token in self._added_tokens(following) if token in self._stops), None)

    @cached_property
    def control_tokens(self) -> list[str]:
        """The added tokens that it writes."""
        trials = [_SYSTEM, _QUESTION], [_QUESTION, {**_ANSWER, **_REASONING}], [_QUESTION, _CALL, _RESULT]
        texts = [
            self._trial(messages, opened) for messages in (*trials, [_QUESTION]) for opened in (False, True)
        ]
        return list(dict.fromkeys(self._added_tokens("\n".join(texts))))

    # How it writes reasoning.

    def prints_reasoning(self, calls: bool) -> bool:
        """Whether it has a place for `reasoning_content` in the last answer, or in the last tool call."""
        return self._prints_reasoning[calls]

    def reasoning_by_default(self) -> str | dict[str, str] | None:
        """Its source, with reasoning on unless a caller turns it off; None if its prompt allows reasoning."""

        def opening(**options: bool) -> str:
            return self._trial([_QUESTION], True, options=options).rpartition("TrialQuestion")[2]

        for name in _THINKING_SWITCHES:
            switched = opening(**{name: True})
            if switched and not switched.startswith(opening()):
                default = f"{{% if {name} is not defined %}}{{% set {name} = true %}}{{% endif %}}\n"
                sources = {key: default + source for key, source in self._sources.items()}
                return sources if len(sources) > 1 else next(iter(sources.values()))
        return None

    @cached_property
    def _prints_reasoning(self) -> dict[bool, bool]:
        return {
            calls: "TrialReasoning" in self._trial([_QUESTION, {**message, **_REASONING}])
            for calls, message in ((False, _ANSWER), (True, _CALL))
        }

    # What it expects of messages.

    def _in_own_terms(self, message: Message) -> Message:
        own = dict(message)
        if "reasoning_content" in own:  # templates read it under either name
            own["thinking"] = own["reasoning_content"]
        if own["role"] == "developer" and not self._knows_developer:
            own["role"] = "system"
        if self._wants_parts and own["content"] is not None:
            own["content"] = [{"type": "text", "text": own["content"]}]
        return own

    def _schema(self, tool: Any) -> Any:
        return (
            tool if "function" in tool or self._takes_bare_tools else {"type": "function", "function": tool}
        )

    @cached_property
    def _wants_parts(self) -> bool:
        """Templates for text with images may read a content only as a list of parts."""
        parts = {"role": "user", "content": [{"type": "text", "text": "TrialQuestion"}]}
        as_text, as_parts = ("TrialQuestion" in self._attempt([message]) for message in (_QUESTION, parts))
        return as_parts and not as_text

    @cached_property
    def _knows_developer(self) -> bool:
        return "TrialSystem" in self._attempt([{**_SYSTEM, "role": "developer"}, _QUESTION])

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return "TrialTool" in self._attempt([self._in_own_terms(_QUESTION)], tools=[_TOOL])

    @cached_property
    def _call_style(self) -> _CallStyle:
        """The first under which it prints a call and its result, and the arguments not as a Python dict."""
        for style in map(_CallStyle._make, product((None, _ANY_ID, _SHORT_ID), (False, True), ("", None))):
            messages = _with_calls_in(style, [_QUESTION, _CALL, _RESULT])
            text = self._attempt([self._in_own_terms(message) for message in messages], opened=True)
            if (
                all(word in text for word in ("TrialName", "TrialValue", "TrialResult"))
                and "{'key'" not in text
            ):
                return style
        return _CallStyle()

    # Trials.

    @cached_property
    def _between_turns(self) -> str:
        text = self._trial([_QUESTION, _ANSWER, _QUESTION], opened=True)
        return text.partition("TrialAnswer")[2].partition("TrialQuestion")[0]

    @cached_property
    def _after_call(self) -> str:
        text = self._trial([_QUESTION, _CALL, _RESULT], opened=True)
        return text.partition("TrialValue")[2].partition("TrialResult")[0]

    def _trial(
        self, messages: list[Message], opened: bool = False, options: dict[str, Any] | None = None
    ) -> str:
        """The text, or nothing if the template refuses these messages with a system message and without."""
        for tried in (messages, [_SYSTEM, *messages]):
            try:
                return self.render(Conversation(tried, options=options or {}), opened)
            except DataError:
                continue
        return ""

    def _attempt(self, messages: Sequence[Message], opened: bool = False, tools: Sequence[Any] = ()) -> str:
        """As `_trial`, for messages that are to reach the template exactly as they are."""
        try:
            return self._apply(messages, opened, tools, {})
        except DataError:
            return ""

    @cached_property
    def _stops(self) -> list[str]:
        tokens = (self._tokenizer.backend.id_to_token(id_) for id_ in self._tokenizer.stop_ids if id_ >= 0)
        return [token for token in tokens if token]

    def _added_tokens(self, text: str) -> list[str]:
        return self._added_pattern.findall(text)

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        added = self._tokenizer.backend.get_added_tokens_decoder().values()
        return token_pattern(token.content for token in added if token.content.strip())

    # Rendering.

    def _apply(
        self, messages: Sequence[Message], opened: bool, tools: Sequence[Any], options: dict[str, Any]
    ) -> str:
        source = self._sources.get("tool_use" if tools and "tool_use" in self._sources else "default")
        if source is None:
            raise ModelError(
                f"None of the tokenizer's chat templates is the default: {format_names(self._sources)}."
            )
        renderer, variables = _renderer(), self._variables | options
        try:
            return renderer.apply_chat_template(
                list(messages),
                list(tools) or None,
                chat_template=_FIXED_DATE + source if "strftime_now" in source else source,
                tokenize=False,
                add_generation_prompt=opened,
                **variables,
            )
        except Exception as error:  # a template may raise anything
            raise DataError(f"the chat template refuses the conversation: {quote_data(str(error))}") from None

    @cached_property
    def _variables(self) -> dict[str, Any]:
        """The tokens by their roles, such as `bos_token`, and the fixed date for each directive."""
        settings = self._tokenizer.settings
        roles = [name.removesuffix("_token") for name in settings if name.endswith("_token")]
        named = settings.get("extra_special_tokens")
        tokens = {f"{role}_token": self._tokenizer.special_token(role) for role in roles}
        tokens |= named if isinstance(named, dict) else {}
        variables: dict[str, Any] = {name: token for name, token in tokens.items() if isinstance(token, str)}
        if self.mentions("strftime_now"):
            directives = re.findall(r"%-?[aAbBcdDeFHIjmMpSTuwxXyYzZ]", "".join(self._sources.values()))
            variables["fixed_date"] = {directive: _fixed_date(directive) for directive in directives}
        return variables


@cache
def _renderer() -> Any:
    """A tokenizer of `transformers` with no vocabulary, since it only makes text."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))


def _fixed_date(directive: str) -> str:
    """Not every platform knows the `-` that drops a leading zero."""
    text = _ANY_DAY.strftime(directive.replace("-", ""))
    return text.removeprefix("0") if "-" in directive else text


def _with_calls_in(style: _CallStyle, messages: Iterable[Message]) -> list[Message]:
    """If the template needs ids, calls that lack a valid one are numbered, and results name their calls."""
    written: list[Message] = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []  # the id that each call came with, and the call
    count = 0
    for message in messages:
        if "tool_calls" in message:
            unanswered = []
            for call in message["tool_calls"]:
                count += 1
                unanswered.append((call.get("id"), _call_in(style, call, count)))
            calls = [call for _, call in unanswered]
            message = {**message, "content": message["content"] or style.no_content, "tool_calls": calls}
        elif message["role"] == "tool" and style.ids and unanswered:
            ids = [id_ for id_, _ in unanswered]
            answered = message.get("tool_call_id")
            _, call = unanswered.pop(ids.index(answered) if answered in ids else 0)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        written.append(message)
    return written


def _call_in(style: _CallStyle, call: Message, number: int) -> dict[str, Any]:
    written = dict(call)
    if style.ids and not re.fullmatch(style.ids, str(call.get("id", ""))):
        written["id"] = f"call_{number}" if style.ids == _ANY_ID else f"call{number:05}"
    if style.arguments_as_text:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        written["function"] = {**call["function"], "arguments": arguments}
    return written
