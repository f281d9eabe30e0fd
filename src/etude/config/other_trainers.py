"""What Trainer, peft and TRL call Etude's keys, for the migration guide and the error for an unknown key."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from etude.config.yaml_io import read_yaml

_VERDICTS = {
    "None": "Etude has no such key",
    "Not needed": "Etude does not need it",
    "Always on": "In Etude it is always on",
}


class Equivalent(NamedTuple):
    """A row of the migration guide, whose cells are Markdown."""

    theirs: str
    ours: str  # keys, or the words for having none
    note: str

    def advice(self) -> str:
        """Return what to do in Etude, as plain sentences."""
        sentences = _VERDICTS.get(self.ours, f"Use {self.ours}"), self.note.removesuffix(".")
        text = " ".join(f"{sentence}." for sentence in sentences if sentence)
        return re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", text).replace("`", "")


@cache
def read_equivalents() -> dict[str, list[Equivalent]]:
    """Return the rows of each library's table."""
    tables = read_yaml(Path(__file__).with_suffix(".yaml"))
    return {library: [Equivalent(*row) for row in rows] for library, rows in tables.items()}


def advise_on(name: str) -> str | None:
    """Return what to use in place of another trainer's name, or None if it is none of theirs."""
    rows = (row for table in read_equivalents().values() for row in table)
    advice = [row.advice() for row in rows if name in re.findall(r"(?<![\w\"])`(\w+)", row.theirs)]
    return " ".join([f"{name} is another trainer's name.", *advice]) if advice else None
