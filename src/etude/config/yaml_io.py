"""YAML as users write it, within limits: a few lines of aliases can stand for gigabytes.

A config as YAML with each key's help above it.
"""

import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from etude.config.schema import Config, ObjectiveConfig
from etude.config.settings import FIELDS, fields_of, nest, to_settings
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
    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line  # from 1


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return parse_yaml(_decoded(file.read(MAX_BYTES + 1)))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except YamlError as error:
        raise ConfigError(f"{path}{f', line {error.line}' if error.line else ''}: {error}.") from None


def parse_yaml(text: str, as_typed: bool = False) -> Any:
    """`1e-4` stays a string, and with `as_typed` every scalar does: the schema knows what each key takes."""
    try:
        _check_limits(text)
        return yaml.load(text, Loader=_StringLoader if as_typed else _Loader)
    except yaml.MarkedYAMLError as error:
        raise _explained(error, text) from None
    except (yaml.YAMLError, UnicodeError):
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        raise YamlError("not valid YAML: it has a character that is not text", line) from None


def to_yaml(value: Any, **style: Any) -> str:
    # Written as they are, some characters would not be read back, and others would drive a terminal.
    plain = json.dumps(value, ensure_ascii=False).isprintable()
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=plain, **style)


def _explained(error: yaml.MarkedYAMLError, text: str) -> YamlError:
    lines = text.splitlines() or [""]
    line = min(error.problem_mark.line + 1, len(lines)) if error.problem_mark else None
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may meet a limit of its own first
        return YamlError(_TOO_DEEP, line)
    if line and "\t" in lines[line - 1].partition("#")[0]:
        return YamlError("not valid YAML: it has a tab. Indent with spaces", line)
    return YamlError(f"not valid YAML: {error.problem}", line)


def _decoded(content: bytes) -> str:
    if len(content) > MAX_BYTES:
        raise YamlError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a recipe")
    encoding = json.detect_encoding(content)  # by a byte-order mark, or by where the zeros are
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise YamlError("it is not UTF-8 text. Save it as UTF-8", line) from None


@dataclass
class _Extent:
    anchor: str | None = None
    values: int = 1
    characters: int = 0
    depth: int = 0


def _check_limits(text: str) -> None:
    """On the parser's events, before anything is built from them."""
    anchors: dict[str | None, _Extent] = {}
    opened, whole = [_Extent()], _Extent(values=0)
    for event in yaml.parse(text, Loader=SafeLoader):
        line = _line(event)
        if (tag := getattr(event, "tag", None)) not in _PLAIN_TAGS:
            raise YamlError(f"the tag {tag} has no meaning here. Put the value in quotes", line)
        if isinstance(event, yaml.CollectionEndEvent):
            _enclose(opened.pop(), opened[-1], anchors)
            continue
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise YamlError(f"*{event.anchor} names no complete anchor. Put a glob in quotes", line)
            own = anchors[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            own = _Extent(event.anchor, characters=len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            own = _Extent(event.anchor, depth=1)
        else:
            continue
        whole.values, whole.characters = whole.values + own.values, whole.characters + own.characters
        if len(opened) - 1 + own.depth > MAX_DEPTH:
            raise YamlError(_TOO_DEEP, line)
        if whole.values > MAX_VALUES or whole.characters > MAX_BYTES:
            limits = f"{MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB"
            raise YamlError(f"with its aliases written out, it is past the limit of {limits}", line)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(own)
        else:
            _enclose(own, opened[-1], anchors)


def _enclose(inner: _Extent, outer: _Extent, anchors: dict[str | None, _Extent]) -> None:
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
        """No key takes a date, but a folder may well be named after one."""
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
    """YAML would read `Yes` as true and `01` as 1."""
    for entry in words.value:
        for node in entry if isinstance(entry, tuple) else [entry]:
            if isinstance(node, yaml.ScalarNode):
                node.tag = f"{_TAG}str"


def explain(config: Config, options: ObjectiveConfig) -> str:
    fields = FIELDS | dict(fields_of(type(options), "objective."))
    tree = nest(to_settings(config)) | {"objective": options.model_dump(mode="json")}

    def lines(branch: dict[str, object], prefix: str) -> list[str]:
        indent = "  " * prefix.count(".")
        result = []
        for name, value in branch.items():
            if prefix + name not in fields and isinstance(value, dict):
                result += ["", f"{indent}{name}:", *lines(value, f"{prefix}{name}.")]
                continue
            help_text = " ".join((fields[prefix + name].description or "").split())
            result += [f"{indent}# {line}" for line in textwrap.wrap(help_text, 96)]
            inline = to_yaml([value], default_flow_style=True, width=10**6)
            result.append(f"{indent}{name}: {inline.strip()[1:-1]}")
        return result

    return "\n".join(lines(tree, "")) + "\n"
