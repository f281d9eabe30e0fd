"""CoNLL files, with a word a line and a blank line after each sentence, and the BIO tags that they use."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

from etude.data.io import limits
from etude.data.io.rows import Row
from etude.data.io.text_files import content_suffix, numbered_lines, open_text
from etude.errors import DataError

_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2")
_COMMENT = re.compile(r"# ?[\w .-]+ = |# new(doc|par)|-DOCSTART-|#(begin|end) document")
_WORD_TITLE = re.compile(r"(word|token)s?|form", re.IGNORECASE)
_TAG_TITLE = re.compile(r"(.*[\W_])?(tag|label|ner|u?pos)s?", re.IGNORECASE)
_ENTITY_TAG = re.compile(r"O|[BIESLU][-_]\S+")
_TAGGED_LINE = re.compile(r"\S+(\s+\S+){0,3}\s+(O|[BIES]-\S+)\s*|(O|[BIES]-\S+)\s+\S+\s*")
_ID = re.compile(r"[A-Za-z]{0,8}[\d\W_]*\d[\d\W_]*|[_-]")  # 7, 2-14, w12, or a placeholder
_SAMPLED_SENTENCES = 200

Sentence = tuple[int, list[list[str]]]  # the number of its first line, and the cells of each line
OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])-(.+)")
Extent = tuple[int, int]  # characters, the end excluded


def is_conll(path: Path, encoding: str | None = None) -> bool:
    """Return whether the file is CoNLL, by its name or by first lines that each have an entity's tag."""
    if content_suffix(path) not in (".txt", ".tsv", ""):
        return content_suffix(path) in _SUFFIXES
    with open_text(path, encoding) as file:
        lines = [line for _, line in islice(numbered_lines(file, path), 1, 50) if not line.isspace()]
    return len(lines) > 1 and all(_TAGGED_LINE.fullmatch(line) or _COMMENT.match(line) for line in lines)


def read_conll(
    path: Path, tag_column: int | None = None, word_column: int | None = None, encoding: str | None = None
) -> Iterator[Row]:
    """Yield rows of `tokens` and `tags`. Columns count from 1, and are found by content unless given."""
    if content_suffix(path) == ".conllu":
        word_column, tag_column = word_column or 2, tag_column or 4
    sentences = _read_sentences(path, encoding, max(word_column or 0, tag_column or 0))
    sample = list(islice(sentences, _SAMPLED_SENTENCES))
    if not sample:
        return
    word_column, tag_column = _find_columns([lines for _, lines in sample], word_column, tag_column)
    for number, lines in chain(sample, sentences):
        fields = {"tokens": [cells[word_column - 1] for cells in lines]}
        if tag_column:
            fields["tags"] = [cells[tag_column - 1] for cells in lines]
        yield Row(path, number, fields)


def _read_sentences(path: Path, encoding: str | None, min_columns: int) -> Iterator[Sentence]:
    universal, columns = content_suffix(path) == ".conllu", 0
    with open_text(path, encoding) as file:
        for blank, group in groupby(numbered_lines(file, path), key=lambda line: line[1].isspace()):
            first, lines, size = 0, list[list[str]](), 0
            for number, line in () if blank else group:
                separator = r"\t+" if "\t" in line else " +"
                cells = [cell.strip() for cell in re.split(separator, line.strip(" \t\n"))]
                is_no_word = universal and not cells[0].isdecimal()  # a range of words, or an empty node
                if _COMMENT.match(line) or (number == 1 and _is_header(cells)) or is_no_word:
                    continue
                columns = columns or len(cells)
                if len(cells) != columns or columns < min_columns:
                    raise DataError(
                        f"{path}, line {number}: {len(cells)} column(s), "
                        f"where {max(columns, min_columns)} are expected."
                    )
                first, size = first or number, size + len(line)
                lines.append(cells)
                if size > limits.RECORD:
                    raise DataError(
                        f"{path}, line {first}: {limits.record_problem()}. "
                        "Put a blank line after each sentence."
                    )
            if lines:
                yield first, lines


def _is_header(cells: Sequence[str]) -> bool:
    return any(map(_WORD_TITLE.fullmatch, cells)) and any(map(_TAG_TITLE.fullmatch, cells))


def _find_columns(
    sentences: Sequence[Sequence[Sequence[str]]], words: int | None, tags: int | None
) -> tuple[int, int | None]:
    """Return the columns of the words and of the tags, where they were not given.

    The words are in the first column that is about as varied as any, leaving aside entities' tags, ids, and
    the names of documents. So they are preferred to lemmas that follow them, and to tags that precede them.
    The tags are in the last column after the words that is not blank, or else in the last before them that
    holds no ids.
    """
    columns = dict(enumerate(zip(*chain(*sentences), strict=True), start=1))
    content = [
        number
        for number, cells in columns.items()
        if not all(map(_ID.fullmatch, cells)) and not _names_documents(number, sentences)
    ]
    if words is None:
        variety = {
            number: len(set(columns[number]))
            for number in content
            if number != tags and not all(map(_ENTITY_TAG.fullmatch, columns[number]))
        }
        words = next((number for number in variety if 2 * variety[number] >= max(variety.values())), 1)
    # Tags may be numbers too, so a last column that follows the words is passed over only if it is blank.
    after = [n for n in columns if n > words and not set(columns[n]) <= {"_", "-"}]
    others = after or [number for number in content if number != words]
    return words, tags or (others[-1] if others else None)


def _names_documents(column: int, sentences: Sequence[Sequence[Sequence[str]]]) -> bool:
    """Return whether a column that is no tag stays the same throughout each sentence, though others vary."""
    cells = [{cells[column - 1] for cells in lines} for lines in sentences]
    constant = all(len(own) == 1 for own in cells) and any(len(lines) > 2 for lines in sentences)
    return constant and not all(map(_ENTITY_TAG.fullmatch, chain(*cells)))


class Entity(NamedTuple):
    """A labelled span, in characters or in words, with the end excluded."""

    start: int
    end: int
    label: str


def are_entity_tags(tags: Iterable[str]) -> bool:
    """Return whether the tags mark entities, as `B-PER` does, and not single words, as parts of speech do."""
    return all(tag == OUTSIDE or _PREFIXED.fullmatch(tag) for tag in tags)


def entity_type(tag: str) -> str:
    """Return the tag without its prefix, as `PER` for `B-PER`."""
    match = _PREFIXED.fullmatch(tag)
    return match[2] if match else tag


def tags_to_word_spans(tags: Sequence[str]) -> list[Entity]:
    """Return the entities, counted in words. As in the CoNLL scorer, a stray inside tag opens one."""
    spans: list[Entity] = []
    is_open = False
    for index, tag in enumerate(tags):
        match = _PREFIXED.fullmatch(tag)
        prefix, label = match.groups() if match else ("S", tag)
        if is_open and prefix in "IEL" and spans[-1].label == label:
            spans[-1] = spans[-1]._replace(end=index + 1)
        elif tag != OUTSIDE:
            spans.append(Entity(index, index + 1, label))
        is_open = prefix in "BI"
    return spans


def tags_to_spans(tags: Sequence[str], words: Sequence[Extent]) -> list[Entity]:
    """Return the entities that the words' tags mark, counted in characters."""
    return [
        Entity(words[first][0], words[last - 1][1], label) for first, last, label in tags_to_word_spans(tags)
    ]


def spans_to_tags(spans: Sequence[Entity], extents: Sequence[Extent], entities: bool) -> list[str]:
    """Return, for each extent in order, the tag of the first span that it touches: BIO if `entities`."""
    tags, index, begun = [], 0, -1
    for start, end in extents:
        while index < len(spans) and spans[index].end <= start:
            index += 1
        if index == len(spans) or spans[index].start >= end:
            tags.append(OUTSIDE)
        else:
            prefix = "I-" if begun == index else "B-"
            tags.append(prefix + spans[index].label if entities else spans[index].label)
            begun = index
    return tags
