"""`etude recipes RECIPE`: print a recipe as YAML, with each key's help above it."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic.fields import FieldInfo

from etude.config.recipes import allow_user_code, load_recipe
from etude.config.schema import OWN_OBJECTIVE, ObjectiveConfig
from etude.config.settings import FIELDS, build_options, list_fields, nest, to_settings
from etude.config.yaml_io import to_yaml


def explain_recipe(name: str) -> str:
    """Return every key of a recipe as YAML, with its help as a comment."""
    from etude.objectives.registry import find_objective  # which imports PyTorch

    config = load_recipe(name).config()
    allow_user_code(config)
    options = ObjectiveConfig(name=OWN_OBJECTIVE)  # whose other options depend on the model
    if config.objective.name != OWN_OBJECTIVE:
        options = build_options(find_objective(config.objective.name).Options, config)
    fields = FIELDS | dict(list_fields(type(options), "objective."))
    tree = nest(to_settings(config)) | {"objective": options.model_dump(mode="json")}
    return "\n".join(_commented_lines(tree, "", fields)) + "\n"


def _commented_lines(tree: Mapping[str, Any], prefix: str, fields: Mapping[str, FieldInfo]) -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for name, value in tree.items():
        if prefix + name not in fields and isinstance(value, dict):
            yield from ["", f"{indent}{name}:", *_commented_lines(value, f"{prefix}{name}.", fields)]
            continue
        help_text = " ".join((fields[prefix + name].description or "").split())
        yield from (f"{indent}# {line}" for line in textwrap.wrap(help_text, 96))
        inline = to_yaml([value], default_flow_style=True, width=10**6)
        yield f"{indent}{name}: {inline.strip()[1:-1]}"
