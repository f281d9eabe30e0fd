"""What a data file may ask of memory."""

import gzip
import json
import os
import time
from pathlib import Path

import pytest
from table_files import PACKERS, as_csv, as_lines, as_parquet, as_workbook, grid, read, records, with_xml

from etude import DataError
from etude.data.chat.given_prompts import Prompts
from etude.data.io import limits
from etude.data.io.tables import read_table, read_table_or_lines
from etude.data.labelled.conll import read_conll
from etude.data.text.pieces import ReadOptions, read_pieces

from support import write, write_rows

LONG = [{"text": "a", "label": "x"}, {"text": "b\n" * 600, "label": "y"}]
REPEATS = [{"text": "the same again " * 2000}] * 200


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(limits, "RECORD", 1000)


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.csv", as_csv(grid(LONG)), "line 3"),
        ("a.jsonl", as_lines(LONG), "line 2"),
        ("a.json", json.dumps(LONG), "item 2"),
        ("open.json", '[{"text": "' + "a" * 10**5, "item 1"),
        ("a.parquet", as_parquet(LONG), "row 2"),
        ("a.xlsx", as_workbook(Rows=grid(LONG)), "row 3"),
        ("a.txt", "a\n" + "b" * 1001, "line 2"),
        ("a.conll", "a O\n\n" + "b O\n" * 300, "line 3"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_record_past_the_limit_is_refused_by_its_place(small, name, content, place):
    with pytest.raises(DataError, match=f"{name}, {place}: longer than the limit of 1,000"):
        list((read_conll if name == "a.conll" else read_table_or_lines)(write(name, content)))


def test_a_line_to_pretrain_on_and_a_whole_array_have_no_limit(small):
    path = write("a.txt", "word " * 9000)
    assert (
        "".join(piece.text for piece in read_pieces([path], ReadOptions(documents="line"))) == "word " * 9000
    )
    assert read("a.json", json.dumps(LONG[:1] * 5000))[0] == LONG[:1] * 5000
    with pytest.raises(DataError, match="line 1: longer than the limit"):
        Prompts.read(path)


@pytest.mark.parametrize("depth", [limits.NESTING, 10**5])
@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_nesting(depth, form):
    def nested(depth):
        return form.format('{"a": ' + "[" * depth + "]" * depth + "}")

    assert len(read("a.json", nested(limits.NESTING - 1))[0]) == 1
    with pytest.raises(DataError, match=r"a\.json, \w+ 1: .*the limit is 100 levels"):
        read("a.json", nested(depth))


@pytest.mark.parametrize("cell", ["[" * 150 + "]" * 150, "[{(1, 2): 3}]", "[0x" + "f" * 5000 + "]", "[b'a']"])
def test_a_cell_that_spells_no_ordinary_list_is_refused(cell):
    with pytest.raises(DataError, match="line 1: 'tags' should be a list"):
        next(read_table(write_rows("a.jsonl", [{"tags": cell}]))).items("tags")


def test_a_long_list_must_be_json(monkeypatch):
    monkeypatch.setattr(limits, "PYTHON_LIST", 20)
    [row] = read_table(write_rows("a.jsonl", [{"python": str(["a"] * 9), "json": json.dumps(["a"] * 9)}]))
    assert row.items("json") == ["a"] * 9
    with pytest.raises(DataError, match="above 20 characters it must be spelled as JSON"):
        row.items("python")


def test_columns_and_the_rows_of_a_sheet(monkeypatch):
    monkeypatch.setattr(limits, "COLUMNS", 3)
    monkeypatch.setattr(limits, "SHEET_ROWS", 1000)
    with pytest.raises(DataError, match="line 1: more than the limit of 3 columns"):
        read("a.csv", "a,b,c,d\n1,2,3,4\n")
    with pytest.raises(DataError, match="more than Excel's 1,000 rows"):
        read("a.xlsx", with_xml(as_workbook(Rows=grid(LONG)), b'<row r="3"', b'<row r="99999999999"'))


@pytest.mark.parametrize(
    ("name", "made"),
    [
        *((f"a.jsonl{suffix}", lambda s=suffix: PACKERS[s](b" " * 10**6)) for suffix in list(PACKERS)[1:]),
        ("a.parquet.zst", lambda: PACKERS[".zst"](bytes(10**6))),
        ("declared.parquet", lambda: as_parquet(REPEATS, use_dictionary=False, compression="zstd")),
        ("repeated.parquet", lambda: as_parquet(REPEATS, compression="zstd", write_statistics=False)),
        (
            "a.xlsx",
            lambda: with_xml(as_workbook(Rows=[["a"]]), b"<sheetData>", b" " * 10**7 + b"<sheetData>"),
        ),
    ],
)
def test_a_file_that_unpacks_too_far_is_refused(monkeypatch, name, made):
    monkeypatch.setattr(limits, "ANY_EXPANSION_BYTES", 10**5)
    with pytest.raises(DataError, match=f"{name}.*: it unpacks to more than the limit of 500 times"):
        read(name, made())


def test_a_small_file_may_unpack_to_any_multiple_and_a_workbook_only_so_far(monkeypatch):
    assert read("a.parquet", as_parquet(REPEATS, compression="zstd"))[0] == REPEATS
    monkeypatch.setattr(limits, "WORKBOOK_BYTES", 1000)
    with pytest.raises(DataError, match="limit of 1,000 bytes"):
        read("a.xlsx", as_workbook(Rows=grid(LONG)))


def test_a_workbook_may_not_declare_entities():
    content = with_xml(as_workbook(Rows=[["a"]]), b"<worksheet", b'<!DOCTYPE w [<!ENTITY a "b">]><worksheet')
    with pytest.raises(DataError, match="as a workbook: "):
        read("a.xlsx", content)


@pytest.mark.parametrize("suffix", list(PACKERS)[1:])
def test_a_download_that_was_cut_short_is_refused(suffix):
    content = PACKERS[suffix](as_lines([{"text": str(number**3)} for number in range(999)]).encode())
    with pytest.raises(DataError, match=rf"Cannot read .*a\.jsonl\{suffix}"):
        read(f"a.jsonl{suffix}", content[:-20])


def test_any_damaged_byte_in_a_parquet_footer_is_survived():
    content, refused = as_parquet([{"tags": [1, 2]}, {"tags": []}], store_schema=False), 0
    for at in range(len(content) - int.from_bytes(content[-8:-4], "little"), len(content)):
        try:
            read("a.parquet", content[:at] + bytes([content[at] ^ 2]) + content[at + 1 :])
        except DataError:
            refused += 1
    assert refused > 20


def refused_within(seconds, name, content, problem):
    path, start = write(name, content), time.process_time()
    with pytest.raises(DataError, match=f"{name}.*{problem}"):
        for _ in read_table(path):
            assert time.process_time() - start < seconds
    assert time.process_time() - start < seconds


def test_a_table_of_too_many_columns_is_refused_at_once():
    names = ",".join(f"column{index}" for index in range(70_000))
    refused_within(2, "wide.csv", f"{names}\n" * 100, "limit of 65,536 columns")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.jsonl.gz"])
def test_gigabytes_of_packed_newlines_are_refused_at_once(name):
    refused_within(4, name, gzip.compress(b"\n" * 2**24) * 180, "more than the limit")


def test_megabytes_that_unpack_to_gigabytes_of_rows_are_refused_at_once():
    member = gzip.compress(b'{"text": "the same row again", "label": "a"}\n' * 2**18)
    assert len(gzip.decompress(member)) < limits.EXPANSION * len(member)
    refused_within(4, "a.jsonl.gz", member * 250, "more than the limit of 100 times")


def test_rows_that_would_not_fit_in_memory_are_refused(monkeypatch):
    monkeypatch.setattr("etude.data.io.tables.free_host_memory", lambda: -(2**40))
    with pytest.raises(DataError, match=r"a\.jsonl, line 1: .*half of the free memory"):
        records("classify", write_rows("a.jsonl", LONG))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="Windows has no named pipes in folders")
def test_a_pipe_is_refused_since_its_first_rows_would_be_lost():
    os.mkfifo("rows.csv")
    with pytest.raises(DataError, match=r"rows\.csv is a pipe.*Save it to a file"):
        list(read_table(Path("rows.csv")))
