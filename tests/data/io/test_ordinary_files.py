"""Files as people have them give the clean file's result, or a message that says why not."""

import csv
import datetime
import io
import json
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from table_files import (
    PACKERS,
    Everything,
    as_csv,
    as_lines,
    as_parquet,
    as_workbook,
    grid,
    read,
    records,
    with_xml,
)

from etude import DataError, InputError
from etude.data.io import limits, tables
from etude.data.io.rows import logging_remarks
from etude.data.io.tables import read_table
from etude.data.io.text_files import open_text
from etude.data.io.writers import check_output, write_table
from etude.data.text.pieces import ReadOptions, read_pieces
from etude.evaluation.registry import EvalOptions
from etude.evaluation.rows import EvalRows
from etude.workflows.predict import InputRows

from support import Messages, build_corpus, write, write_rows

ROWS = [
    {"text": 'She said "no", twice; then left', "label": "NA"},
    {"text": "Café\nau lait – 3 €", "label": "01"},
    {"text": "It’s <|endoftext|> here", "label": "None"},
]
CELLS, CSV = grid(ROWS), as_csv(grid(ROWS))
SAVED = {
    "marked.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": as_csv(CELLS, end="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": as_csv(CELLS, ";"),
    "doubled.csv": as_csv(CELLS, end="\r\r\n"),
    "unicode.tsv": as_csv(CELLS, "\t").encode("utf-16"),
    "big.json": f"\ufeff{json.dumps(ROWS)}".encode("utf-16-be"),
    "headed.csv": as_csv([[" TEXT ", "Ｌabel"], [], ["", ""], *CELLS[1:]]),
    "exported.csv": as_csv([["Sentiment"], ["Exported by", "Ann"], [], *CELLS, ["Total:", 3]]),
    "joined.csv": as_csv([*CELLS[:2], CELLS[0], *CELLS[2:]]),
    "данные 一.csv.zst": PACKERS[".zst"](CSV[:30].encode()) + PACKERS[".zst"](CSV[30:].encode()),
    "rows.JSONL.BZ2": PACKERS[".bz2"](as_lines(ROWS).encode()),
    "rows.parquet.xz": PACKERS[".xz"](as_parquet(ROWS)),
    "inside.parquet.gz": as_parquet(ROWS, compression="gzip"),
    "book.xlsx": as_workbook(Cover=[["Survey"], ["Ask Ann"]], Rows=[["May"], [], *CELLS, [], ["Total"]]),
    "book.xlsx.gz": PACKERS[".gz"](as_workbook(Rows=CELLS)),
}


def text_in(path):
    with open_text(path) as file:
        return file.read()


@pytest.mark.parametrize("name", SAVED)
def test_every_command_reads_the_clean_files_rows(name):
    path, texts = write(name, SAVED[name]), [row["text"] for row in ROWS]
    assert [piece.text for piece in read_pieces([path], ReadOptions())] == texts
    assert records("classify", path)["train"] == list(zip(zip(texts), [1, 0, 2], strict=True))
    scored, predicted = (
        [{key: row.text(key) for key in ("text", "label")} for row in rows]
        for rows in (
            EvalRows.read(str(path), EvalOptions()).rows,
            InputRows(path, EvalOptions().text),
        )
    )
    assert scored == ROWS
    assert [row for row in predicted if row["text"] not in ("", "text", "Total", "Total:")] == ROWS


@pytest.mark.parametrize(
    ("name", "said"),
    [
        (
            "exported.csv",
            ["passed over 2 line(s) above the header", "left out 1 closing row of totals, line 9"],
        ),
        ("joined.csv", ["left out 1 line(s) that repeat the header"]),
    ],
)
def test_what_is_guessed_or_left_out_is_said(name, said):
    for place in ("first", "moved"):  # the second time from the cache
        path = write(f"{place}/{name}", SAVED[name])
        with Messages() as of_text:
            build_corpus(train=path, valid=0)
        with Messages() as of_rows:
            records("classify", path)
        with Messages() as of_eval:
            EvalRows.read(str(path), EvalOptions())
        for messages in (of_text, of_rows, of_eval):
            assert messages.warnings == [f"{path}: {text}" for text in said]


def test_excels_lock_file_is_hidden():
    write("rows/book.xlsx", as_workbook(Rows=CELLS))
    write("rows/~$book.xlsx", b"\3Ann")
    assert len(records("classify", "rows")["train"]) == 3


def test_many_files_with_one_remark_are_counted():
    for number in range(9):
        write(f"notes/{number}.csv", f"Notes\ntext,label\nnote {number},a\n")
    with Messages() as messages:
        build_corpus(train="notes", valid=0)
    assert messages.warnings[5:] == ["4 more file(s): passed over 1 line(s) above the header"]


@pytest.mark.parametrize(
    "content",
    [
        "text,label\nfine,1\nTotal,1\n",
        "text,label\nfine,a\nTotal,b\n",
        "text,label\nTotal,\nfine,a\n",
        "text\nfine\nTotal\n",
        "complaint,kind,desk\nlate,question,topic\nlost,question,sales\n",
    ],
)
def test_rows_that_only_resemble_totals_or_headers_stay(content):
    assert read("a.csv", content) == (list(csv.DictReader(io.StringIO(content))), [])


def test_a_workbooks_cells_read_as_they_are_shown():
    def pad(book):
        book.active["B2"].number_format = "00"

    day = datetime.datetime(2024, 3, 9)
    cells = {"a": 1984, "b": 1, "c": 2.5, "d": day, "e": day.replace(hour=8), "f": True, "g": "x_x000D_\ny"}
    content = with_xml(as_workbook(pad, Rows=grid([cells])), b"<v>1984</v>", b"<v>1984.0</v>")
    [row], _ = read("a.xlsx", content)
    assert list(row.values()) == ["1984", "01", "2.5", "2024-03-09", "2024-03-09 08:00:00", "TRUE", "x\r\ny"]


def test_a_workbook_that_understates_its_range_loses_no_row():
    assert read("a.xlsx", with_xml(as_workbook(Rows=CELLS), b'ref="A1:B4"', b'ref="A1"'))[0] == ROWS


@pytest.mark.parametrize(("cell", "problem"), [("=1+1", "a formula with no stored"), ("#REF!", ".*error")])
def test_a_cell_without_a_value_is_a_fault_only_where_it_is_read(cell, problem):
    path = write("a.xlsx", as_workbook(Rows=[["text", "label", "aside"], ["a", 1, cell], ["b", 2, 1]]))
    assert len(records("classify", path)["train"]) == 2
    with pytest.raises(DataError, match=rf"a\.xlsx, row 2: 'aside' holds {problem}"):
        records("classify", path, data__label_column="aside")


def test_a_formula_gives_its_stored_value():
    empty = b"<v></v>" if openpyxl.LXML else b"<v />"  # by which library writes the XML
    content = with_xml(as_workbook(Rows=[["text", "label"], ["a", "=1+1"]]), empty, b"<v>2</v>")
    assert read("a.xlsx", content)[0] == [{"text": "a", "label": "2"}]


def test_the_sheet_is_chosen_only_where_that_is_plain():
    rows, [warning] = read("a.xlsx", as_workbook(Key=[["label", "means"], ["01", "x"]], Rows=CELLS, Blank=[]))
    assert (rows, warning.partition(": ")[2]) == (ROWS, "read the sheet 'Rows', and not 'Key'")
    with pytest.raises(DataError, match="several sheets: 'Train', 'Test'"):
        read("b.xlsx", as_workbook(Train=CELLS, Test=CELLS[:2]))
    hidden = as_workbook(lambda book: setattr(book["Old"], "sheet_state", "hidden"), New=CELLS, Old=CELLS[:2])
    assert read("c.xlsx", hidden)[0] == ROWS


def scores(name, values):
    return write(name, as_csv([["text", "score"], *([f"t{at}", own] for at, own in enumerate(values))]))


@pytest.mark.parametrize(
    "values",
    [
        ["1,234.5", "12,500", "1,200,000", "-0.25"],
        ["1.234,5", "12.500", "1.200.000", "-0,25"],
        ["1 234,5", "12\xa0500", "1\u202f200\u202f000", "−0,25"],
        ["1'234.5", "12’500", "1.2e6", "-.25"],
    ],
)
def test_thousands_in_a_target(values):
    rows = records("classify", scores("a.csv", values))["train"]
    assert [row.target for row in rows] == [1234.5, 12500, 1200000, -0.25]


def test_a_number_that_could_be_two_is_settled_by_its_file_or_refused():
    def targets(values, split="train", **keys):
        found = records("classify", scores("a.csv", values), objective__problem="regression", **keys)
        return [row.target for row in found[split]]

    assert targets(["1,234", "2,5"]) == [1.234, 2.5]
    assert targets(["12.500", "750"]) == [12500, 750]
    assert targets(["2,5"], split="valid", data__valid=scores("b.csv", ["1,234", "2.5"])) == [1234, 2.5]
    with Messages() as messages:
        assert targets(["1.234", "7"]) == [1.234, 7]
    assert "as marking decimals" in messages.warnings[0]
    with pytest.raises(DataError, match=r"line 3: .*decimals or thousands"):
        records("classify", scores("c.csv", ["7", "2,001", "1,000", "3,015"]))
    book = write("a.xlsx", as_workbook(Rows=[["text", "score"], ["a", 1.234], ["b", "2,5"]]))
    assert [row.target for row in records("classify", book)["train"]] == [1.234, 2.5]


@pytest.mark.parametrize("recipe", ["classify", "cloze"])
def test_labels_that_differ_in_form_are_merged_and_said_to_be(recipe):
    labels = ["ｐｏｓｉｔｉｖｅ", "ｐｏｓｉｔｉｖｅ", " Positive", "negative"]
    path = write_rows("a.jsonl", [{"text": "t", "label": label} for label in labels])
    with Everything() as messages:
        rows = records(recipe, path)["train"]
    assert [row.answer if recipe == "cloze" else row.target for row in rows] == [1, 1, 1, 0]
    assert "Merged labels that differ from another only in case: 'Positive'" in messages.warnings
    assert recipe == "classify" or rows[0].candidates == ("terrible", "great")


def test_tags_and_answers_that_differ_in_form_are_merged():
    path = write("a.conll", "New B-LOC\nYork i-Loc\nis o\n\nRome B-LOC\n")
    with Everything() as messages:
        rows = records("tag", path)["train"]
    assert rows[0].tags == ["B-LOC", "I-LOC", "O"]
    assert "'i-Loc', 'o'" in messages.warnings[-1]
    for answers in (["Ｂ", "a"], ["NO", "yes "]):
        rows = [{"question": "q", "choices": ["Yes", "No"], "answer": own} for own in answers]
        assert [row.answer for row in records("choice", write_rows("a.jsonl", rows))["train"]] == [1, 0]


def test_no_cell_of_a_workbook_becomes_a_formula():
    texts = ["=1+1", "#N/A", "@SUM(A1)", "\x1b[31mred\0\r\n", "_x0041_", "01"]
    check_output(path := Path("out.xlsx"))
    write_table(path, [{"=name": text, "id": 2**60, "probabilities": {"x": 0.5}} for text in texts])
    cells = list(openpyxl.load_workbook(path).active.iter_rows())
    assert [row[0].data_type for row in cells] == ["s"] * 7
    assert [cell.value for cell in cells[1]] == ["=1+1", str(2**60), 0.5]
    assert [row.fields["=name"] for row in read_table(path)] == texts


def test_a_control_character_hides_no_formula_in_csv():
    write_table(Path("out.csv"), [{"text": "\x01=1+1"}, {"text": "＝1+1"}])
    assert text_in(Path("out.csv")) == "text\n'\x01=1+1\n'＝1+1\n"


def test_what_a_sheet_cannot_hold_is_not_lost_in_silence(monkeypatch):
    monkeypatch.setattr(limits, "SHEET_ROWS", 3)
    with Messages() as messages, logging_remarks():
        write_table(Path("out.xlsx"), [{"text": text} for text in ("a", "b", "c" * 40000)])
    first, second = ([row[0] for row in sheet.values] for sheet in openpyxl.load_workbook("out.xlsx"))
    assert (first, second) == (["text", "a", "b"], ["text", "c" * 32761 + " [cut]"])
    assert "cut 1 text(s) short" in messages.warnings[0]
    with pytest.raises(InputError, match="Excel cannot hold a list"):
        write_table(Path("vectors.xlsx"), [{"embedding": [0.125] * 9000}])


WIDE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
ENDS, SUFFIXES = st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(list(PACKERS))
TEXTS = st.text("ab ,;|'\"\\\n=éя三😀", max_size=8).map("x{}".format)
TABLES = st.lists(st.fixed_dictionaries({"text": TEXTS, "label": TEXTS}), min_size=1, max_size=6)


@given(TABLES, st.sampled_from(",;\t|"), st.booleans(), ENDS, st.sampled_from(WIDE), SUFFIXES)
def test_delimited_text_round_trips(rows, delimiter, quoted, end, encoding, suffix):
    quoting = csv.QUOTE_ALL if quoted else csv.QUOTE_MINIMAL
    content = "".join(as_csv([cells], delimiter, quoting=quoting)[:-1] + end for cells in grid(rows))
    assert read(f"a.csv{suffix}", PACKERS[suffix](content.encode(encoding))) == (rows, [])


@given(st.lists(TEXTS, min_size=2), ENDS, st.sampled_from(WIDE), SUFFIXES)
def test_text_round_trips(lines, end, encoding, suffix):
    text = "plain words\n" + "\n".join(lines)
    assert text_in(write(f"a.txt{suffix}", PACKERS[suffix](text.replace("\n", end).encode(encoding)))) == text


VALUES = st.recursive(st.none() | st.integers() | st.floats(-1, 1) | TEXTS, st.lists, max_leaves=4)


@given(st.lists(st.dictionaries(TEXTS, VALUES, max_size=3), max_size=4), st.integers(1, 9), st.booleans())
def test_an_array_reads_the_same_wherever_its_blocks_end(rows, block, indented):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "_READ_CHARS", block)
        content = json.dumps(rows, indent=1 if indented else None)
        assert read("a.json", content)[0] == rows
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(broken := content[:-1] + " x]")
        with pytest.raises(DataError, match=f"line {expected.value.lineno}: .*column {expected.value.colno}"):
            read("a.json", broken)


@settings(max_examples=15)
@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=9).map("x{}".format), min_size=1, max_size=4))
def test_a_workbook_round_trips(texts):
    write_table(Path("out.xlsx"), rows := [{"text": text, "label": "a"} for text in texts])
    assert [row.fields for row in read_table(Path("out.xlsx"))] == rows
