"""The entries of `eval.tasks`, and the shorter ways to write them."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, TypeAdapter, model_validator

from etude.config.fields import LocalPath, ModelName, Section

_FORMS = "should give a task and its data, as in 'lambada test.jsonl' or {task: lambada, data: test.jsonl}"
_PATH_OPTIONS = {"shots_from": LocalPath, "fit_on": LocalPath, "generator": ModelName}
_PAIRED_SWITCHES = {"--chat": "chat=true", "--no-chat": "chat=false"}


class EvalTaskConfig(Section):
    """One entry of `eval.tasks`: a task of `etude eval`, its data, and as further keys its options."""

    model_config = ConfigDict(extra="allow")
    task: str
    data: LocalPath
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, entry: Any) -> Any:
        entry = _parse_words(entry) if isinstance(entry, str) else entry
        if not (isinstance(entry, Mapping) and {"task", "data"} <= entry.keys()):
            raise ValueError(_FORMS)
        entry = {str(key).replace("-", "_"): value for key, value in entry.items() if value is not None}
        if not re.fullmatch(r"[\w.-]+", str(entry.get("name", "unnamed"))):
            raise ValueError("a name should have only letters, digits, dots, hyphens and underscores")
        paths = entry.keys() & _PATH_OPTIONS.keys()
        return entry | {key: TypeAdapter(_PATH_OPTIONS[key]).validate_python(entry[key]) for key in paths}


def _parse_words(text: str) -> dict[str, Any]:
    """Parse what would follow MODEL in `etude eval`. An option may also be written as `shots=5`."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # a path may have backslashes
    words = list(lexer)
    if len(words) < 2 or any(word.startswith("--") for word in words[:2]):
        raise ValueError(_FORMS)
    given: dict[str, list[Any]] = {"task": [words.pop(0)], "data": [words.pop(0)]}
    while words:
        word = words.pop(0)
        word = _PAIRED_SWITCHES.get(word, word)
        key, equals, value = word.removeprefix("--").partition("=")
        if not (equals or word.startswith("--")):
            raise ValueError(f"{word} is no option. Write one as --shots 5, and quote a path with spaces")
        is_switch = not words or words[0].startswith("--") or key in ("wikitext", "per-frame", "per_frame")
        if word == "--no-chat":
            key, equals, value = "chat", "=", "false"
        given.setdefault(key, []).append(value if equals else is_switch or words.pop(0))
    return {key: values[0] if len(values) == 1 else values for key, values in given.items()}


def _as_entries(value: Any) -> Any:
    """Accept one entry without its list, and a mapping of tasks to their data."""
    entries: list[Any] = []
    for entry in value if isinstance(value, list | tuple) else [] if value in (None, "") else [value]:
        is_short = isinstance(entry, Mapping) and not entry.keys() & {"task", "data"}
        entries += [{"task": task, "data": data} for task, data in entry.items()] if is_short else [entry]
    return entries


def name_tasks(entries: Sequence[EvalTaskConfig]) -> dict[str, EvalTaskConfig]:
    """Return the entries by name. By default that is the task, and if it is repeated its data's name too."""
    repeats, named = Counter(entry.task for entry in entries if not entry.name), {}
    for entry in entries:
        stem = re.sub(r"[^\w-]+", "-", PurePath(entry.data).name.partition(".")[0]).strip("-")
        name = entry.name or (f"{entry.task}-{stem}" if repeats[entry.task] > 1 else entry.task)
        if name in named:
            raise ValueError(f"two entries are called {name}. Give each a name of its own")
        named[name] = entry
    return named


def _check_names(entries: list[EvalTaskConfig]) -> list[EvalTaskConfig]:
    return list(name_tasks(entries).values())


EvalTasks = Annotated[list[EvalTaskConfig], BeforeValidator(_as_entries), AfterValidator(_check_names)]
