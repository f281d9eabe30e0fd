"""A text file is read as its byte-order mark or its user says, or as UTF-8. Nothing is guessed."""

import numpy as np
import pytest
from table_files import PACKERS, as_csv, as_lines, grid, read, records, with_shared_text

import etude
from etude import DataError
from etude.data.io.text_files import open_text

import support
import task_rows
from support import build_corpus, decode_documents, write

TURKISH = [{"text": "Yazık oldu", "label": "kötü"}, {"text": "Çok güzel", "label": "iyi"}]
REFUSAL = r", line 2: not valid UTF-8.*data\.encoding.*--encoding.*cp1252"


def documents(**data):
    corpus = build_corpus(valid=0, **data)
    return [text for view in corpus.train.values() for text in decode_documents(view, corpus.tokenizer)]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Yazık", "cp1254"), ("It’s £5", "cp1252"), ("Это фильм", "cp1251"), ("これはペンです", "shift_jis")],
)
def test_a_file_that_is_not_utf8_is_refused_until_its_encoding_is_named(text, encoding):
    path = write("a.txt", f"plain\n{text}\n".encode(encoding))
    with pytest.raises(DataError, match=rf"a\.txt{REFUSAL}"):
        documents(train=path)
    assert documents(train=path, encoding=encoding) == [f"plain\n{text}\n"]


def test_the_cache_keeps_encodings_apart():
    path = write("a.txt", "Yazık".encode("cp1254"))
    assert [documents(train=path, encoding=name) for name in ("cp1252", "cp1254")] == [["Yazýk"], ["Yazık"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", as_csv(grid(TURKISH), ";")),
        ("a.jsonl.gz", as_lines(TURKISH)),
        ("a.tsv", as_csv(grid(TURKISH), "\t")),
    ],
    ids=["csv", "jsonl", "tsv"],
)
def test_tables_are_read_in_the_named_encoding(name, content):
    path = write(name, PACKERS[".gz" if name.endswith(".gz") else ""](content.encode("cp1254")))
    rows = records("classify", path, data__encoding="cp1254")["train"]
    assert [row.texts for row in rows] == [("Yazık oldu",), ("Çok güzel",)]


def test_conll_is_read_in_the_named_encoding():
    path = write("a.conll", "Işık B-PER\ngeldi O\n".encode("cp1254"))
    assert records("tag", path, data__encoding="cp1254")["train"][0].text == "Işık geldi"


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrides_the_named_encoding(marked):
    assert documents(train=write("a.txt", "Yazık".encode(marked)), encoding="cp1252") == ["Yazık"]


def test_utf16_without_a_mark_is_neither_guessed_nor_left_out_of_a_folder():
    write("notes/a.txt", "第三行\nвторая line".encode("utf-16-le"))
    with pytest.raises(DataError, match=r"a\.txt is not a text file.*data\.encoding.*utf-16-le"):
        documents(train="notes")
    write("notes/b.md", "more".encode("utf-16-le"))
    assert documents(train="notes", encoding="utf-16") == ["第三行\nвторая line", "more"]


def test_a_bad_byte_far_into_a_file_is_found_by_its_line():
    path = write("a.txt", "café\n".encode() * 60000 + b"caf\xe9\n")
    with pytest.raises(DataError, match="line 60001: not valid UTF-8"), open_text(path) as file:
        file.read()


def test_every_command_takes_the_encoding(tune, trained, command):
    rows = [row | {"text": f"Yazık. {row['text']}"} for row in task_rows.classify(8)]
    content = as_csv(grid(rows))
    plain, turkish = write("plain.csv", content), write("turkish.csv", content.encode("cp1254"))
    model, writer = tune("classify", train__steps=2).folder, trained().folder
    commands = [
        ["predict", model],
        ["eval", model, "classify", "--json"],
        ["eval", writer, "perplexity", "--json"],
        ["generate", writer, "--temperature", 0, "--max-new-tokens", 2, "--input"],
    ]
    for words in commands:
        refused = command(*words, turkish)
        assert refused.returncode == 2 and "--encoding" in refused.stderr
        assert command(*words, turkish, "--encoding", "cp1254").stdout == command(*words, plain).stdout != ""
    assert command("embed", model, turkish, "--output", "a.npy", "--encoding", "cp1254").returncode == 0
    np.testing.assert_array_equal(np.load("a.npy"), etude.embed(model, plain, quiet=True))
    assert etude.predict(model, turkish, encoding="windows-1254", quiet=True)[0]["text"] == rows[0]["text"]
    assert "name of an encoding" in command("predict", model, plain, "--encoding", "turkish").stderr


def test_data_from_python_is_not_read_in_the_files_encoding(tiny):
    valid = write("valid.txt", " ".join(["Yazık.", *support.stories(3)]).encode("cp1254"))
    texts = [f"Yazık. {story}" for story in support.stories(20)]
    found = etude.prepare(data={"train": texts, "valid": valid, "encoding": "cp1254"}, quiet=True)
    expected = etude.prepare(data={"train": texts, "valid": 0}, quiet=True)
    assert [own["tokens"] for own in found["train"].values()] == [
        own["tokens"] for own in expected["train"].values()
    ]


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("First_x005F_x0020_Name", "First_x0020_Name"),  # as Excel guards it
        ("First_x0020_Name", "First_x0020_Name"),  # as openpyxl and pandas write it
        ("a_x005F_x000D_b_x000D_", "a_x000D_b\r"),
        ("0x005F_1", "0x005F_1"),
    ],
)
def test_a_workbooks_text_is_as_it_was_typed(stored, typed):
    assert read("a.xlsx", with_shared_text(stored))[0] == [{"text": typed}]
