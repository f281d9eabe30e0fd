"""Fuzz the readers of data files. An input's first byte chooses the suffix, and the rest is the file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["etude.data"]):
    from etude.data.audio.dataset import read_frame_labels
    from etude.data.chat.columns import ChatColumns
    from etude.data.chat.given_prompts import Prompts
    from etude.data.io.columns import ColumnChoice, find_label_columns, find_text_columns
    from etude.data.io.rows import Row
    from etude.data.io.tables import read_table_or_lines
    from etude.data.io.writers import to_json_line
    from etude.data.labelled.conll import is_conll
    from etude.data.labelled.labels import LabelEncoder, find_label_names, find_problem
    from etude.data.text.pieces import ReadOptions, read_pieces
    from etude.errors import InputError
    from etude.tasks.choice import QuestionColumns, find_answer_column, read_answers
    from etude.tasks.tagging import TagColumns, read_tagged

from fuzz import run

ANY = ColumnChoice(None, "KEY")
SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".conll", ".conllu", ".txt")
SEEDS = [
    (".csv", b'Title\n\ntext,label\n"a, ""b""",Good\nc,bad|good\nTotal,\n'),
    (".csv", b"sep=;\ntext;score\ncaf\xe9;1.234,5\nb;-2,25\nc;1 000\nTotal;9\n"),
    (".csv", b"text,labels\na,\"['x', 'y']\"\nb,\"[0, 1.5, (2, 3), {'k': None}]\"\n"),
    (".csv", b"question,A,B,answer\nwhy,yes,no,B\nhow,1,2,1\n"),
    (".tsv", "tokens\ttags\n['New', 'York']\t['B-LOC', 'i-loc']\n['a']\t[0]\n".encode("utf-16-le")),
    (".jsonl", b'{"text": "In Rome", "spans": [[3, 7, "X"], {"start": 0, "end": 2, "label": 1}]}\n'),
    (".jsonl", b'{"messages": [{"role": "user", "content": "a"}, {"from": "gpt", "value": "b"}]}\n'),
    (".jsonl", b'{"text": "a", "label": [[0, 0.1, "x"]]}\n{"text": "b", "label": [0, 1]}\n'),
    (".json", b'[{"question": "q", "choices": {"text": ["a", 2]}, "label": 1e0},\n {"prompt": "\\ud83d"}]'),
    (".conll", b"-DOCSTART- O\n\nNew B-LOC\nYork I-LOC\n\nis O\n"),
    (".conllu", b"# text = del\n1-2\tdel\t_\t_\n1\tde\tde\tADP\n"),
    (".txt", "\ufeffone „groß“\r\n\r\nдва\r三\n".encode()),
]


def _as_labelled(rows: Sequence[Row]) -> None:
    texts = find_text_columns(rows, ANY)
    columns = find_label_columns(rows, ANY, texts)
    for row in rows:
        row.text(texts[0])
    for problem in (find_problem(rows, columns), "regression", "multi_label"):
        with suppress(InputError):
            LabelEncoder(columns, problem, find_label_names(rows, columns, problem)[0]).targets(rows)


def _as_questions(rows: Sequence[Row]) -> None:
    read_answers(rows, QuestionColumns.find(rows, ANY, ANY), find_answer_column(rows, ANY))


def _as_chat(rows: Sequence[Row]) -> None:
    list(map(ChatColumns.find(rows, ANY, ANY, ANY).conversation, rows))


def _as_frame_labels(rows: Sequence[Row]) -> None:
    read_frame_labels(rows[0], "label", 4, 100)


def _as_json(rows: Sequence[Row]) -> None:
    to_json_line(rows[0].fields)


def _read_tagged(path: Path) -> None:
    if rows := list(read_tagged(path, ANY)):
        list(map(TagColumns.find(rows, ANY, ANY).read_row, rows))


def _read_table(path: Path) -> None:
    if rows := list(read_table_or_lines(path)):
        for interpret in (_as_labelled, _as_questions, _as_chat, _as_frame_labels, _as_json):
            with suppress(InputError):
                interpret(rows)


def _read_prompts(path: Path) -> None:
    Prompts.read(path).formatted()


def _read_documents(path: Path) -> None:
    for piece in read_pieces([path], ReadOptions(documents="paragraph")):
        piece.text.encode()


def target(data: bytes) -> None:
    """Write an input to a file, and read it in every way. Each reader may refuse it on its own."""
    if data:
        path = Path(f"input{SUFFIXES[data[0] % len(SUFFIXES)]}")
        path.write_bytes(data[1:])
        for reader in (_read_table, _read_tagged, _read_documents, _read_prompts, is_conll):
            with suppress(InputError):
                reader(path)


def seeds() -> Iterator[bytes]:
    """Yield a small valid file of each kind."""
    return (bytes([SUFFIXES.index(suffix)]) + content for suffix, content in SEEDS)


if __name__ == "__main__":
    run(seeds, target)
