"""CoNLL files: a word a line, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from etude.data import limits
from etude.data.compression import content_suffix
from etude.data.rows import Row
from etude.data.text_files import numbered_lines, open_text
from etude.errors import DataError

_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2")
_COMMENT = re.compile(r"# ?[\w .-]+ = |# new(doc|par)|-DOCSTART-")
_HEADER = re.compile(r"(word|token)s?\s.*\b(tag|label|ner|pos)s?\s*", re.IGNORECASE)
_TAGGED_LINE = re.compile(r"\S+(\s+\S+){0,3}\s+(O|[BIES]-\S+)\s*")


def is_conll(path: Path) -> bool:
    """By its name, or by first lines that each end in an entity's tag."""
    if content_suffix(path) not in (".txt", ".tsv", ""):
        return content_suffix(path) in _SUFFIXES
    with open_text(path) as file:
        lines = [line for _, line in islice(numbered_lines(file, path), 1, 50) if not line.isspace()]
    return len(lines) > 1 and all(_TAGGED_LINE.fullmatch(line) or _COMMENT.match(line) for line in lines)


def read_conll(path: Path, tag_column: int | None = None) -> Iterator[Row]:
    """Rows of `tokens` and `tags`. Columns count from 1; the tags are the last, or CoNLL-U's UPOS."""
    universal = content_suffix(path) == ".conllu"
    word_column, tag_column = (2, tag_column or 4) if universal else (1, tag_column)
    width = 0
    with open_text(path) as file:
        for blank, group in groupby(numbered_lines(file, path), key=lambda line: line[1].isspace()):
            sentence, size = list[tuple[int, list[str]]](), 0
            for number, line in () if blank else group:
                cells = [
                    cell.strip() for cell in re.split(r"\t+" if "\t" in line else " +", line.strip(" \t\n"))
                ]
                if (
                    _COMMENT.match(line)
                    or (number == 1 and _HEADER.fullmatch(line))
                    or (universal and not cells[0].isdecimal())
                ):
                    continue
                width = width or len(cells)
                if len(cells) != width or width < max(word_column, tag_column or 0):
                    raise DataError(
                        f"{path}, line {number}: {len(cells)} column(s), "
                        f"where {max(width, word_column, tag_column or 0)} are expected."
                    )
                sentence.append((number, cells))
                if (size := size + len(line)) > limits.RECORD:
                    raise DataError(
                        f"{path}, line {sentence[0][0]}: {limits.record_problem()}. "
                        "Put a blank line after each sentence."
                    )
            if sentence:
                fields = {"tokens": [cells[word_column - 1] for _, cells in sentence]}
                if width > 1:
                    fields["tags"] = [cells[(tag_column or width) - 1] for _, cells in sentence]
                yield Row(path, sentence[0][0], fields)
