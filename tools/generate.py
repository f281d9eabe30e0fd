"""Write the files that follow from the code. `make docs` runs this, and a test fails until it has."""

import json
import re
from pathlib import Path

from etude.assembly.recipe_schema import (
    OBJECTIVES,
    Schema,
    alternatives,
    json_type,
    key_schemas,
    option_schemas,
)
from etude.cli.arguments import first_sentence
from etude.cli.completion import WORDS_FILE, Word
from etude.config.other_trainers import read_equivalents
from etude.config.recipes import built_in_recipes, load_recipe
from etude.evaluation.registry import EVAL_TASKS
from tools.reference import reference

REFERENCE_FILE = Path(__file__).parents[1] / "docs" / "reference" / "keys-and-commands.md"
MIGRATION_FILE = Path(__file__).parents[1] / "docs" / "guides" / "migrating.md"


def generated() -> dict[Path, str]:
    """Return the text that each generated file should have."""
    return {
        REFERENCE_FILE: reference(),
        MIGRATION_FILE: _with_fresh_tables(MIGRATION_FILE.read_text(encoding="utf-8")),
        WORDS_FILE: "".join(json.dumps(word) + "\n" for word in _completion_words()),
    }


def _with_fresh_tables(guide: str) -> str:
    """Return the migration guide with the rows of each library's table as the errors have them."""
    for library, rows in read_equivalents().items():
        header = f"| {library} | Etude | Note |\n|---|---|---|\n"
        before, after = guide.split(header)
        table = "".join(f"| {' | '.join(row)} |\n".replace("|  |", "| |") for row in rows)
        guide = before + header + table + re.sub(r"\A(\|.*\n)*", "", after)
    return guide


def _completion_words() -> list[Word]:
    words = [
        Word("RECIPE", name, summary, [load_recipe(name).config().objective.name])
        for name, summary in built_in_recipes().items()
    ]
    words += [Word("TASK", task) for task in EVAL_TASKS]
    for group, keys in {"KEY": key_schemas(), **{name: option_schemas(name) for name in OBJECTIVES}}.items():
        words += [_key_word(group, key, schema) for key, schema in keys.items()]
    return words


def _key_word(group: str, key: str, schema: Schema) -> Word:
    forms = list(alternatives(schema))
    values = [str(value) for form in forms for value in form.get("enum", ())]
    if any(json_type(form) == "boolean" for form in forms):
        values += ["true", "false"]
    paths = any("format" in form for form in forms)
    return Word(group, key, first_sentence(schema["description"]), list(dict.fromkeys(values)), paths)


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_bytes(text.encode())
