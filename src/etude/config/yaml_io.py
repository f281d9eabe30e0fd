"""Reading and writing YAML. Reading has limits, since a few lines of aliases can stand for gigabytes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from etude.errors import ConfigError

# These count an alias as all that it stands for.
MAX_BYTES = 2**24
MAX_VALUES = 500_000
MAX_DEPTH = 32

_TOO_DEEP = f"it nests deeper than the limit of {MAX_DEPTH} levels"
_LONGEST_NUMBER = 100
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!", *(_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:  # many times as fast
    from yaml import CSafeLoader as SafeLoader


class YamlError(Exception):
    """A text is not valid YAML, or is past a limit. Callers add its file or key to the message."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line  # from 1


def read_yaml(path: Path) -> Any:
    """Parse a YAML file, or raise a `ConfigError` that names the file and the line."""
    try:
        with path.open("rb") as file:
            return parse_yaml(_decode(file.read(MAX_BYTES + 1)))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except YamlError as error:
        place = f"{path}, line {error.line}" if error.line else path
        raise ConfigError(f"{place}: {error}.") from None


def parse_yaml(text: str, as_typed: bool = False) -> Any:
    """Parse YAML. `1e-4` stays a string, and with `as_typed` every scalar does, for the schema to convert."""
    try:
        _check_limits(text)
        return yaml.load(text, Loader=_StringLoader if as_typed else _Loader)
    except yaml.MarkedYAMLError as error:
        raise _to_yaml_error(error, text) from None
    except (yaml.YAMLError, UnicodeError):
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        raise YamlError("not valid YAML: it has a character that is not text", line) from None


def to_yaml(value: Any, **style: Any) -> str:
    """Return a value as YAML, with its keys in their order. `style` goes to `yaml.safe_dump`."""
    # Written as they are, some characters would not be read back, and others would drive a terminal.
    plain = json.dumps(value, ensure_ascii=False).isprintable()
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=plain, **style)


def _to_yaml_error(error: yaml.MarkedYAMLError, text: str) -> YamlError:
    lines = text.splitlines() or [""]
    line = min(error.problem_mark.line + 1, len(lines)) if error.problem_mark else None
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may meet a limit of its size first
        return YamlError(_TOO_DEEP, line)
    if line and "\t" in lines[line - 1].partition("#")[0]:
        return YamlError("not valid YAML: it has a tab. Indent with spaces", line)
    return YamlError(f"not valid YAML: {error.problem}", line)


def _decode(content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise YamlError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a recipe")
    encoding = json.detect_encoding(content)  # by a byte-order mark, or by where the zeros are
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise YamlError("it is not UTF-8 text. Save it as UTF-8", line) from None


@dataclass
class _Size:
    anchor: str | None = None
    values: int = 1
    characters: int = 0
    depth: int = 0


def _check_limits(text: str) -> None:
    """Check tags, depth and expanded size on the parser's events, before anything is built from them."""
    anchors: dict[str | None, _Size] = {}
    parents, total = [_Size()], _Size(values=0)
    for event in yaml.parse(text, Loader=SafeLoader):
        line = _line(event)
        tag = getattr(event, "tag", None)
        if tag not in _PLAIN_TAGS:
            raise YamlError(f"the tag {tag} has no meaning here. Put the value in quotes", line)
        if isinstance(event, yaml.CollectionEndEvent):
            _add_child(parents.pop(), parents[-1], anchors)
            continue
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise YamlError(f"*{event.anchor} names no complete anchor. Put a glob in quotes", line)
            size = anchors[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            size = _Size(event.anchor, characters=len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            size = _Size(event.anchor, depth=1)
        else:
            continue
        total.values += size.values
        total.characters += size.characters
        if len(parents) - 1 + size.depth > MAX_DEPTH:
            raise YamlError(_TOO_DEEP, line)
        if total.values > MAX_VALUES or total.characters > MAX_BYTES:
            limits = f"{MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB"
            raise YamlError(f"with its aliases written out, it is past the limit of {limits}", line)
        if isinstance(event, yaml.CollectionStartEvent):
            parents.append(size)
        else:
            _add_child(size, parents[-1], anchors)


def _add_child(inner: _Size, outer: _Size, anchors: dict[str | None, _Size]) -> None:
    anchors[inner.anchor] = inner
    outer.values += inner.values
    outer.characters += inner.characters
    outer.depth = max(outer.depth, inner.depth + 1)


class _Loader(SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and self._is_text(node):
            return node.value
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):  # `0x_`, `!!bool maybe`
            raise YamlError(f"{node.value!r} is no {node.tag.removeprefix(_TAG)}", _line(node)) from None

    def _is_text(self, node: yaml.ScalarNode) -> bool:
        """Return whether a scalar stays text. No key takes a date, but a folder may be named after one."""
        return node.tag == f"{_TAG}timestamp" or len(node.value) > _LONGEST_NUMBER

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:  # PyYAML would silently keep the last
                    raise YamlError(f"not valid YAML: {key.value} is given twice", _line(key))
                seen.add(key.value)
                if key.value.endswith("label_words") and not isinstance(value, yaml.ScalarNode):
                    _keep_as_typed(value)
        return super().construct_mapping(node, deep)


class _StringLoader(_Loader):
    def _is_text(self, node: yaml.ScalarNode) -> bool:
        return True


def _line(part: Any) -> int:
    return part.start_mark.line + 1


def _keep_as_typed(words: yaml.Node) -> None:
    """Tag label words as strings, since YAML would read `Yes` as true and `01` as 1."""
    for entry in words.value:
        for node in entry if isinstance(entry, tuple) else [entry]:
            if isinstance(node, yaml.ScalarNode):
                node.tag = f"{_TAG}str"
