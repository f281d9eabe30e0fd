"""Writing the `Modelfile` from which `ollama create` makes a model: its template, its stops, its sampling."""

from collections.abc import Mapping
from dataclasses import replace

from etude.hf.gguf import MODEL_FILE
from etude.hf.gguf.chat_format import ASSISTANT, SYSTEM, USER, ChatFormat, find_chat_format
from etude.hf.gguf.vocabulary import Vocabulary

MODELFILE = "Modelfile"

# Go's templates cannot strip a string or subtract, so this cuts off a byte at a time. 32 is the space.
_TRIM = """\
{{- define "trim" }}
  {{- $text := . }}
  {{- range len $text }}
    {{- $end := len (slice $text 1) }}
    {{- if le (index $text 0) 32 }}{{ $text = slice $text 1 }}
    {{- else if le (index $text $end) 32 }}{{ $text = slice $text 0 $end }}
    {{- else }}{{ break }}{{ end }}
  {{- end }}
  {{- $text }}
{{- end }}
"""
# Ollama gathers the system messages in `.System`. After a last message of the assistant's, the model goes on.
_CHAT = """\
{{- $system := or .System %(default_system)s }}
{{- $previous := "" }}
{{- if $system }}{{ %(before_system)s }}{{ else }}{{ %(opening)s }}{{ end }}
{{- range $index, $_ := .Messages }}
  {{- if eq .Role "assistant" }}
    {{- %(before_answer)s }}{{ %(assistant)s }}
    {{- $previous = .Role }}
  {{- else if ne .Role "system" }}
    {{- if eq $previous "assistant" }}{{ %(after_answer)s }}{{ else if $previous }}{{ "\\n\\n" }}{{ end }}
    {{- if and $system (%(takes_system)s) }}{{ %(system)s }}{{ %(after_system)s }}{{ end }}
    {{- %(user)s }}
    {{- $previous = .Role }}
  {{- end }}
{{- end }}
{{- if ne $previous "assistant" }}{{ %(ending)s }}{{ end }}"""
_TEXTS = (
    "default_system",
    "opening",
    "before_system",
    "after_system",
    "before_answer",
    "after_answer",
    "ending",
)


def build_modelfile(vocabulary: Vocabulary, parameters: Mapping[str, float], generates: bool) -> str | None:
    """Return the Modelfile, or None if Ollama's template cannot say what the model's chat template does."""
    template = "{{ .Prompt }}"
    if vocabulary.chat:
        chat_format = find_chat_format(vocabulary.chat)
        if chat_format is None:
            return None
        template = _go_template(_without_start(chat_format, vocabulary.start))
    lines = [f"FROM ./{MODEL_FILE}", f'TEMPLATE """{template}"""']
    # A parameter has no escapes. A token that would need one still ends generation, by its id in the file.
    stops = [stop for stop in vocabulary.stops if generates and _go_string(stop) == f'"{stop}"']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _without_start(chat: ChatFormat, start: str) -> ChatFormat:
    """Leave out the start token that Ollama adds by itself."""
    opening, before_system = (text.removeprefix(start) for text in (chat.opening, chat.before_system))
    return replace(chat, opening=opening, before_system=before_system)


def _go_template(chat: ChatFormat) -> str:
    fields = {name: _go_string(getattr(chat, name)) for name in _TEXTS}
    for role, text in ((SYSTEM, "$system"), (USER, ".Content"), (ASSISTANT, ".Content")):
        fields[role] = f'template "trim" {text}' if role in chat.trimmed else text
    is_last = "eq (len (slice $.Messages $index)) 1"
    fields["takes_system"] = is_last if chat.system_comes_last else "not $previous"
    return (_TRIM if chat.trimmed else "") + _CHAT % fields


def _go_string(text: str) -> str:
    """Quote a text for Go, so that none of it is read as an action, or ends the Modelfile's own quotes."""

    def escape(character: str) -> str:
        if character == "\n":
            return "\\n"
        # The Modelfile's parser drops whatever is unprintable by its own version of Unicode.
        is_plain = character.isprintable() and character not in '"\\' and ord(character) <= 0xFFFF
        return character if is_plain else f"\\U{ord(character):08x}"

    return f'"{"".join(map(escape, text))}"'
