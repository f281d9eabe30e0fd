"""CoNLL files: a word a line, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from etude.data.rows import Row
from etude.data.text_files import content_suffix, open_text
from etude.errors import DataError

SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2")
_COMMENT = re.compile(r"# ?[\w .-]+ = |-DOCSTART-")


def read_conll(path: Path, tag_column: int | None = None) -> Iterator[Row]:
    """Rows of `tokens` and `tags`. Columns count from 1; the tags are the last, or CoNLL-U's UPOS."""
    universal = content_suffix(path) == ".conllu"
    word_column, tag_column = (2, tag_column or 4) if universal else (1, tag_column)
    width = 0
    with open_text(path) as file:
        for blank, group in groupby(enumerate(file, start=1), key=lambda line: line[1].isspace()):
            sentence = []
            for number, line in () if blank else group:
                cells = [
                    cell.strip() for cell in re.split(r"\t+" if "\t" in line else " +", line.strip(" \t\n"))
                ]
                if _COMMENT.match(line) or (universal and not cells[0].isdecimal()):
                    continue
                width = width or len(cells)
                if len(cells) != width or width < max(word_column, tag_column or 0):
                    raise DataError(
                        f"{path}, line {number}: {len(cells)} column(s), "
                        f"where {max(width, word_column, tag_column or 0)} are expected."
                    )
                sentence.append((number, cells))
            if sentence:
                fields = {"tokens": [cells[word_column - 1] for _, cells in sentence]}
                if width > 1:
                    fields["tags"] = [cells[(tag_column or width) - 1] for _, cells in sentence]
                yield Row(path, sentence[0][0], fields)
