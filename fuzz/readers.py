"""Fuzz the readers: `python -m fuzz.readers -max_total_time=60`. Anything but an InputError is a finding.

An input's first byte chooses the file's suffix, and the rest is the file.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["etude.data"]):
    from etude.data.audio.dataset import read_frame_labels
    from etude.data.chat.dataset import ChatColumns, read_prompts
    from etude.data.io.columns import ColumnChoice, find_label_columns, find_text_columns
    from etude.data.io.rows import Row
    from etude.data.io.tables import read_table_or_lines
    from etude.data.io.writers import to_json_line
    from etude.data.labelled.conll import is_conll
    from etude.data.labelled.labels import LabelEncoder, find_label_names, find_problem
    from etude.data.text.documents import ReadOptions, read_pieces
    from etude.errors import InputError
    from etude.tasks.choice import QuestionColumns, find_answer_column, read_answers
    from etude.tasks.tagging import TagColumns, read_tagged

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


def labelled(rows: Sequence[Row]) -> None:
    texts = find_text_columns(rows, ANY)
    columns = find_label_columns(rows, ANY, texts)
    for row in rows:
        row.text(texts[0])
    for problem in (find_problem(rows, columns), "regression", "multi_label"):
        with suppress(InputError):
            LabelEncoder(columns, problem, find_label_names(rows, columns, problem)[0]).targets(rows)


def questions(rows: Sequence[Row]) -> None:
    read_answers(rows, QuestionColumns.find(rows, ANY, ANY), find_answer_column(rows, ANY))


def dialogues(rows: Sequence[Row]) -> None:
    list(map(ChatColumns.find(rows, ANY, ANY, ANY).conversation, rows))


def frames(rows: Sequence[Row]) -> None:
    read_frame_labels(rows[0], "label", 4, 100)


def written(rows: Sequence[Row]) -> None:
    to_json_line(rows[0].fields)


def tagged(path: Path) -> None:
    if rows := list(read_tagged(path, ANY)):
        list(map(TagColumns.find(rows, ANY, ANY).read_row, rows))


def table(path: Path) -> None:
    if rows := list(read_table_or_lines(path)):
        for interpret in (labelled, questions, dialogues, frames, written):
            with suppress(InputError):
                interpret(rows)


def documents(path: Path) -> None:
    for piece in read_pieces([path], ReadOptions(documents="paragraph")):
        piece.text.encode()


def read(data: bytes, folder: Path) -> None:
    if data:
        path = folder / f"input{SUFFIXES[data[0] % len(SUFFIXES)]}"
        path.write_bytes(data[1:])
        readers: list[Callable[[Path], object]] = [table, tagged, documents, read_prompts, is_conll]
        for reader in readers:
            with suppress(InputError):
                reader(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, seeds = Path(name), Path(name, "seeds")
        seeds.mkdir()
        for index, (suffix, content) in enumerate(SEEDS):
            (seeds / str(index)).write_bytes(bytes([SUFFIXES.index(suffix)]) + content)
        own = [word for word in sys.argv[1:] if not word.startswith("-")]  # a corpus, or a finding to replay
        atheris.Setup([*sys.argv, *([] if own else [str(seeds)])], lambda data: read(data, folder))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
