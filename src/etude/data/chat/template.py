"""A model's chat template: the Jinja program, stored with its tokenizer, that turns messages into one text.

`ChatTemplate.render` runs it through `transformers`. Templates declare nothing about themselves, so the rest
of the class finds out by probing: it renders tiny conversations of marker words, such as `ProbeAnswer`, and
looks at what is printed around them. That shows which token ends a turn, whether there is a place for
reasoning, and in what form the template expects tool calls.

`prepare_for_chat` gives a tokenizer a template if it has none, and makes generation stop where a turn ends.
`encode.py` turns the rendered text into tokens and a loss mask.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

import tokenizers

from etude.data.chat.messages import Conversation, Message
from etude.data.io.rows import format_names
from etude.data.text.encode import SpecialTokenMatcher, token_pattern
from etude.data.text.tokenizer import STOP_IDS, Tokenizer
from etude.errors import ConfigError, DataError, ModelError
from etude.utils.logging import quote_data

_FIXED_DAY = date(2025, 1, 1)  # printing today's date would change a run that resumes tomorrow
# `transformers` lets no function into a template, so a macro shadows its `strftime_now`.
_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for directive, value in fixed_date.items() %}"
    "{% set date.text = date.text.replace(directive, value) %}{% endfor %}{{ date.text }}{% endmacro %}\n"
)
_ANY_ID, _SHORT_ID = ".+", "[a-zA-Z0-9]{9}"  # patterns of a tool call's id; Mistral takes only the second
THINKING_SWITCHES = ("enable_thinking", "thinking")  # the variables that turn reasoning on

# Probes are made of marker words that no template prints by itself.
_QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
_ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
_SYSTEM: Message = {"role": "system", "content": "ProbeSystem"}
_ONE_CALL = {"type": "function", "function": {"name": "ProbeName", "arguments": {"key": "ProbeValue"}}}
_CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_ONE_CALL]}
_RESULT: Message = {"role": "tool", "content": "ProbeResult"}
_REASONING = {"reasoning_content": "ProbeReasoning"}
_TOOL = {"name": "ProbeTool", "description": "", "parameters": {"type": "object", "properties": {}}}

TUNED_ON_CHAT = "etude_chat"  # a tokenizer's setting: whether SFT used the chat template
# The template for a model that has none. It needs no new token, so the embeddings can stay frozen.
_DEFAULT_TEMPLATE = (
    "{% if tools %}{{ '### Tools\n' + tools | map('tojson') | join('\n') + '\n\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '### ' + message['role'] | capitalize + '\n' + (message['content'] or '') }}"
    "{% for call in message['tool_calls'] or [] %}"
    "{{ '<tool_call>' + call['function'] | tojson + '</tool_call>' }}{% endfor %}"
    "{{ eos_token + '\n' if message['role'] == 'assistant' else '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant\n' }}{% endif %}"
)


class _CallStyle(NamedTuple):
    """The form in which a template expects tool calls."""

    ids: str | None = None  # a pattern that the id of each call must match, if it needs one
    arguments_as_text: bool = False
    empty_content: str | None = ""  # the content of a message that has nothing but calls


class ChatTemplate:
    """Renders conversations with a tokenizer's chat template, and probes how that template behaves."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        template = tokenizer.settings.get("chat_template")
        if not template:
            raise ModelError("The tokenizer has no chat template. `etude train instruct` gives a model one.")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        self._tokenizer = tokenizer
        self._prints_reasoning: dict[bool, bool] = {}
        # A tokenizer may have several templates by name, such as `default` and `tool_use`.
        self._sources: dict[str, str] = template if isinstance(template, dict) else {"default": template}

    def mentions(self, text: str) -> bool:
        """Return whether the template's source contains `text`."""
        return any(text in source for source in self._sources.values())

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        """Return the conversation as text. With `generation_prompt`, it ends where the next answer begins.

        Messages are first put in the form that the template expects. Raises `DataError` if it refuses them.
        """
        messages = conversation.messages
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            messages = _convert_calls(self._call_style, messages)
        tools = [self._convert_tool(tool) for tool in conversation.tools]
        messages = [self._convert_message(message) for message in messages]
        return self._apply(messages, generation_prompt, tools, conversation.options)

    @cached_property
    def prompt_ending(self) -> str:
        """The text between a user's last words and the answer, without the white space around it."""
        _, found, rest = self._probe([_QUESTION], generation_prompt=True).rpartition("ProbeQuestion")
        return rest.strip() if found else ""

    # How a turn ends.

    @cached_property
    def turn_end(self) -> str | None:
        """The token that ends an answer, such as `<|im_end|>`, if the template has one."""
        tokens = self._find_added_tokens(self.after_answer)
        # Prefer a token that also ends a turn in mid-conversation, and that does not end the reasoning.
        recurring = [token for token in tokens if token in self._between_turns] or tokens
        reasoned = self._probe([_QUESTION, {**_ANSWER, **_REASONING}]).partition("ProbeReasoning")[2]
        after_reasoning = reasoned.partition("ProbeAnswer")[0]
        final = [token for token in recurring if token not in after_reasoning] or recurring
        # Of those, prefer one at which generation stops already, and then a special token.
        stops, specials = self._stop_tokens, self._tokenizer.special_tokens.values()
        return min(final, key=lambda token: (token not in stops, token not in specials), default=None)

    @cached_property
    def call_end(self) -> str | None:
        """The token that ends a tool call, if it is not the one that ends an answer."""
        # Two calls, since the token that closes each one does not end the turn.
        calls = self._probe([_QUESTION, {**_CALL, "tool_calls": [_ONE_CALL, _ONE_CALL]}])
        _, found, rest = (calls or self._probe([_QUESTION, _CALL])).rpartition("ProbeValue")
        if not (found and self.turn_end) or self.turn_end in rest:
            return None
        return next((token for token in self._find_added_tokens(rest) if rest.rstrip().endswith(token)), None)

    @cached_property
    def after_answer(self) -> str:
        """All the text that follows the last answer of a conversation."""
        _, found, rest = self._probe([_QUESTION, _ANSWER]).rpartition("ProbeAnswer")
        return rest if found else ""

    def next_turn_stop(self, calls: bool) -> str | None:
        """Return the token that opens the next turn if the model stops there, as GLM does.

        `calls` says whether the turn before it is a tool call or an answer.
        """
        following = self._find_added_tokens(self._after_call if calls else self._between_turns)
        return next((token for token in following if token in self._stop_tokens), None)

    @cached_property
    def control_tokens(self) -> list[str]:
        """The added tokens that the template prints."""
        probes = [_SYSTEM, _QUESTION], [_QUESTION, {**_ANSWER, **_REASONING}], [_QUESTION, _CALL, _RESULT]
        texts = [self._probe(*arguments) for arguments in product((*probes, [_QUESTION]), (False, True))]
        return list(dict.fromkeys(self._find_added_tokens("\n".join(texts))))

    # How reasoning is printed.

    def prints_reasoning(self, calls: bool) -> bool:
        """Return whether `reasoning_content` is printed for the last answer, or tool call if `calls`."""
        if calls not in self._prints_reasoning:
            message = {**(_CALL if calls else _ANSWER), **_REASONING}
            self._prints_reasoning[calls] = "ProbeReasoning" in self._probe([_QUESTION, message])
        return self._prints_reasoning[calls]

    def source_with_reasoning_enabled(self) -> str | dict[str, str] | None:
        """Return the source with reasoning on by default, or None if the prompt allows reasoning already."""

        def opening(**options: bool) -> str:
            text = self._probe([_QUESTION], generation_prompt=True, options=options)
            return text.rpartition("ProbeQuestion")[2]

        for name in THINKING_SWITCHES:
            switched = opening(**{name: True})
            if switched and not switched.startswith(opening()):
                default = f"{{% if {name} is not defined %}}{{% set {name} = true %}}{{% endif %}}\n"
                return self._edit_sources(lambda source, default=default: default + source)
        return None

    def source_with_system(self, system: str | None, earlier: str | None) -> str | dict[str, str]:
        """Return the source with `system` as its default system message, in place of an `earlier` one."""
        if system and "ProbeSystem" not in self._probe([_SYSTEM, _QUESTION]):
            raise ConfigError(
                "The model's chat template has no place for a system prompt. Put it in objective.pattern."
            )
        new, old = map(self._default_system_source, (system, earlier))
        return self._edit_sources(lambda source: new + source.replace(old, "", 1))

    def _default_system_source(self, system: str | None) -> str:
        if not system:
            return ""
        message = json.dumps(self._convert_message({"role": "system", "content": system}), ensure_ascii=False)
        return (
            "{% if messages[0]['role'] not in ['system', 'developer'] %}"
            f"{{% set messages = [{message}] + messages %}}{{% endif %}}\n"
        )

    def _edit_sources(self, edit: Callable[..., str]) -> str | dict[str, str]:
        sources = {name: edit(source) for name, source in self._sources.items()}
        return sources if len(sources) > 1 else next(iter(sources.values()))

    # The form in which the template expects messages.

    def _convert_message(self, message: Message) -> Message:
        """Return a message with the fields, role and kind of content that this template reads."""
        message = dict(message)
        if "reasoning_content" in message:  # templates read it under either name
            message["thinking"] = message["reasoning_content"]
        if message["role"] == "developer" and not self._knows_developer:
            message["role"] = "system"
        if self._needs_parts and message["content"] is not None:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _convert_tool(self, tool: Any) -> Any:
        """Return a tool's schema, in OpenAI's wrapper unless the template takes it bare."""
        is_ready = "function" in tool or self._takes_bare_tools
        return tool if is_ready else {"type": "function", "function": tool}

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether content must be a list of parts, as in some templates for text with images."""
        parts = {"role": "user", "content": [{"type": "text", "text": "ProbeQuestion"}]}
        as_text, as_parts = ("ProbeQuestion" in self._probe_raw([message]) for message in (_QUESTION, parts))
        return as_parts and not as_text

    @cached_property
    def _knows_developer(self) -> bool:
        return "ProbeSystem" in self._probe_raw([{**_SYSTEM, "role": "developer"}, _QUESTION])

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return "ProbeTool" in self._probe_raw([self._convert_message(_QUESTION)], tools=[_TOOL])

    @cached_property
    def _call_style(self) -> _CallStyle:
        """The first style that prints a call and its result, with the arguments not as a Python dict."""
        for style in map(_CallStyle._make, product((None, _ANY_ID, _SHORT_ID), (False, True), ("", None))):
            messages = _convert_calls(style, [_QUESTION, _CALL, _RESULT])
            text = self._probe_raw(list(map(self._convert_message, messages)), generation_prompt=True)
            prints_all = all(word in text for word in ("ProbeName", "ProbeValue", "ProbeResult"))
            if prints_all and "{'key'" not in text:
                return style
        return _CallStyle()

    # Probing.

    @cached_property
    def _between_turns(self) -> str:
        text = self._probe([_QUESTION, _ANSWER, _QUESTION], generation_prompt=True)
        return text.partition("ProbeAnswer")[2].partition("ProbeQuestion")[0]

    @cached_property
    def _after_call(self) -> str:
        text = self._probe([_QUESTION, _CALL, _RESULT], generation_prompt=True)
        return text.partition("ProbeValue")[2].partition("ProbeResult")[0]

    def _probe(
        self, messages: list[Message], generation_prompt: bool = False, options: dict[str, Any] | None = None
    ) -> str:
        """Render messages, after a system message if need be. Return "" if the template refuses them."""
        for tried in (messages, [_SYSTEM, *messages]):
            try:
                return self.render(Conversation(tried, options=options or {}), generation_prompt)
            except DataError:
                continue
        return ""

    def _probe_raw(
        self, messages: Sequence[Message], generation_prompt: bool = False, tools: Sequence[Any] = ()
    ) -> str:
        """Render messages exactly as they are, unconverted. Return "" if the template refuses them."""
        try:
            return self._apply(messages, generation_prompt, tools, {})
        except DataError:
            return ""

    @cached_property
    def _stop_tokens(self) -> list[str]:
        tokens = (self._tokenizer.backend.id_to_token(id_) for id_ in self._tokenizer.stop_ids if id_ >= 0)
        return [token for token in tokens if token]

    def _find_added_tokens(self, text: str) -> list[str]:
        return self._added_pattern.findall(text)

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        added = self._tokenizer.backend.get_added_tokens_decoder().values()
        return token_pattern(token.content for token in added if token.content.strip())

    # Rendering.

    def _apply(
        self,
        messages: Sequence[Message],
        generation_prompt: bool,
        tools: Sequence[Any],
        options: dict[str, Any],
    ) -> str:
        """Run the template through `apply_chat_template`."""
        source = self._sources.get("tool_use" if tools and "tool_use" in self._sources else "default")
        if source is None:
            names = format_names(self._sources)
            raise ModelError(f"None of the tokenizer's chat templates is the default: {names}.")
        renderer, variables = _renderer(), self._variables | options
        try:
            return renderer.apply_chat_template(
                list(messages),
                list(tools) or None,
                chat_template=_DATE_MACRO + source if "strftime_now" in source else source,
                tokenize=False,
                add_generation_prompt=generation_prompt,
                **variables,
            )
        except Exception as error:  # a template may raise anything
            raise DataError(f"the chat template refuses the conversation: {quote_data(str(error))}") from None

    @cached_property
    def _variables(self) -> dict[str, Any]:
        """The template's variables: named special tokens, such as `bos_token`, and the fixed date."""
        settings = self._tokenizer.settings
        roles = [name.removesuffix("_token") for name in settings if name.endswith("_token")]
        named = settings.get("extra_special_tokens")
        tokens = {f"{role}_token": self._tokenizer.special_token(role) for role in roles}
        tokens |= named if isinstance(named, dict) else {}
        variables: dict[str, Any] = {name: token for name, token in tokens.items() if isinstance(token, str)}
        if self.mentions("strftime_now"):
            directives = re.findall(r"%-?[aAbBcdDeFHIjmMpSTuwxXyYzZ]", "".join(self._sources.values()))
            variables["fixed_date"] = {directive: _format_date(directive) for directive in directives}
        return variables


def prepare_for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer with a chat template, and set to stop at the tokens that end an answer."""
    if not tokenizer.settings.get("chat_template"):
        opening = "{{ bos_token }}" if tokenizer.affixes[0] else ""
        return tokenizer.with_settings(chat_template=opening + _DEFAULT_TEMPLATE, **{TUNED_ON_CHAT: True})
    template = ChatTemplate(tokenizer)
    return with_stop_tokens(tokenizer, template.turn_end, template.call_end, chat=True)


def is_chat_model(tokenizer: Tokenizer) -> bool:
    """Return whether the model was tuned on its template. A base model does not stop at the end of a turn."""
    if not tokenizer.settings.get("chat_template"):
        return False
    if TUNED_ON_CHAT in tokenizer.settings:
        return bool(tokenizer.settings[TUNED_ON_CHAT])
    end = ChatTemplate(tokenizer).turn_end
    return end is None or tokenizer.backend.token_to_id(end) in tokenizer.stop_ids


def are_templated(tokenizer: Tokenizer, prompts: Iterable[str]) -> list[bool]:
    """Return, for each prompt, whether it is the output of a chat template already.

    Such a prompt begins with a special token, or else ends as the prompts of the tokenizer's own template do:
    the markers of Zephyr and of Llama 2 are ordinary text.
    """
    matcher = SpecialTokenMatcher(tokenizer)
    ending = ChatTemplate(tokenizer).prompt_ending if tokenizer.settings.get("chat_template") else ""
    return [matcher.begins(text) or (ending != "" and text.rstrip().endswith(ending)) for text in prompts]


def with_stop_tokens(
    tokenizer: Tokenizer, end: str | None, extra_stop: str | None = None, *, chat: bool
) -> Tokenizer:
    """Return the tokenizer with `end` as its end token, and with a record of whether the run uses `chat`.

    Generation also stops at `extra_stop`, and wherever it did before.
    """
    settings: dict[str, object] = {TUNED_ON_CHAT: chat}
    if end:
        settings["eos_token"] = end
    stops = collect_stop_ids(tokenizer, end, extra_stop)
    if len(stops) > 1:
        settings[STOP_IDS] = stops
    return tokenizer.with_settings(**settings)


def collect_stop_ids(tokenizer: Tokenizer, *ends: str | None) -> list[int]:
    """Return the ids of these tokens, followed by the tokenizer's own stop ids."""
    ids = [tokenizer.backend.token_to_id(token) for token in ends if token]
    return list(dict.fromkeys(id_ for id_ in (*ids, *tokenizer.stop_ids) if id_ is not None))


@cache
def _renderer() -> Any:
    """Return a `transformers` tokenizer to run templates with. It needs no vocabulary to make text."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()))


def _format_date(directive: str) -> str:
    """Format the fixed date. Not every platform knows the `-` that drops a leading zero."""
    text = _FIXED_DAY.strftime(directive.replace("-", ""))
    return text.removeprefix("0") if "-" in directive else text


def _convert_calls(style: _CallStyle, messages: Iterable[Message]) -> list[Message]:
    """Put tool calls in this style. If it needs ids, calls get valid ones, and results name their calls."""
    converted: list[Message] = []
    unanswered: list[tuple[Any, dict[str, Any]]] = []  # the id that each call came with, and the call
    count = 0
    for message in messages:
        if "tool_calls" in message:
            unanswered = []
            for call in message["tool_calls"]:
                count += 1
                unanswered.append((call.get("id"), _convert_call(style, call, count)))
            calls = [call for _, call in unanswered]
            message = {**message, "content": message["content"] or style.empty_content, "tool_calls": calls}
        elif message["role"] == "tool" and style.ids and unanswered:
            ids = [id_ for id_, _ in unanswered]
            answered = message.get("tool_call_id")
            _, call = unanswered.pop(ids.index(answered) if answered in ids else 0)
            message = {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}
        converted.append(message)
    return converted


def _convert_call(style: _CallStyle, call: Message, number: int) -> dict[str, Any]:
    converted = dict(call)
    if style.ids and not re.fullmatch(style.ids, str(call.get("id", ""))):
        converted["id"] = f"call_{number}" if style.ids == _ANY_ID else f"call{number:05}"
    if style.arguments_as_text:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        converted["function"] = {**call["function"], "arguments": arguments}
    return converted
