"""A config as YAML with each key's help above it."""

import textwrap

from etude.config.keys import FIELDS, fields_of, nest, settings_of
from etude.config.schema import Config, ObjectiveConfig
from etude.config.yaml_text import to_yaml


def explain(config: Config, options: ObjectiveConfig) -> str:
    fields = FIELDS | dict(fields_of(type(options), "objective."))
    tree = nest(settings_of(config)) | {"objective": options.model_dump(mode="json")}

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
