"""Tables in, however they were saved, and tables out."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etude import DataError
from etude.data.chat.columns import ChatColumns
from etude.data.chat.given_prompts import Prompts, prompt_to_json
from etude.data.io.columns import ColumnChoice, find_label_columns, find_text_columns
from etude.data.io.rows import Row
from etude.data.io.tables import read_table
from etude.data.io.writers import merge_fields, write_table
from etude.data.labelled.conll import read_conll
from etude.data.labelled.labels import LabelEncoder, find_label_names, find_problem
from etude.data.splits import draw_row_splits
from etude.tasks.choice import QuestionColumns, read_answers
from etude.tasks.tagging import TagColumns, read_tagged

from support import write, write_rows

ROWS = [
    {"text": 'She said "no", twice; then left', "label": "NA"},
    {"text": "Café\nau lait", "label": "01"},
    {"text": "plain", "label": "None"},
]
NOTHING = ColumnChoice(None, "KEY")


def delimited(delimiter=",", rows=ROWS, **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n", **options).writerows(
        [list(rows[0]), *(r.values() for r in rows)]
    )
    return file.getvalue()


def fields(path):
    return [row.fields for row in read_table(path)]


def table(**columns):
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return [Row(Path("t.csv"), number, row) for number, row in enumerate(rows, start=2)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", delimited()),
        ("excel.CSV", ("\ufeff" + delimited(";").replace("\n", "\r\n")).encode()),
        ("declared.csv", "sep=;\n" + delimited(";")),
        ("tabs.csv", delimited("\t").encode("utf-16")),
        ("quoted.tsv", delimited("\t", quoting=csv.QUOTE_ALL)),
        ("titled.csv", "Survey of May,\n\n" + delimited()),
        ("fenced.csv", "```csv\n" + delimited() + "```\n"),
        ("gaps.csv", delimited().replace("label\n", " label ,\n,\n\n") + ",\n"),
        ("packed.csv.gz", gzip.compress(delimited().encode(), mtime=0)),
        ("lines.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("array.json", json.dumps(ROWS, indent=2)),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(name, content):
    assert [{key: row.text(key) for key in row.fields} for row in read_table(write(name, content))] == ROWS


def test_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    assert fields(Path("rows.parquet")) == ROWS


@pytest.mark.parametrize(
    "texts", [['"Open quote', "middle", 'close" here'], ['"Open', "middle", 'close"'], ['"A" b', "c", "d"]]
)
def test_a_tsv_with_bare_quotes_loses_no_row(texts):
    content = "text\tlabel\n" + "".join(f"{text}\tx\n" for text in texts)
    assert [row["text"] for row in fields(write("bare.tsv", content))] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wide.csv", "text,label\na,x\nb,x\nc, d,x\n", "line 4: 3 cells, but the header has 2"),
        ("open.csv", 'text,label\na,x\n"b,x\nc,x\n', "line 3: a quoted cell is not closed"),
        ("twice.csv", "text,text\na,b\n", "line 1: two columns are named 'text'"),
        ("array.json", '[{"a": 1},\n 3]', "item 2: not a JSON object"),
        ("broken.parquet", "text", "Cannot read .*broken.parquet as Parquet"),
    ],
)
def test_a_broken_table_is_refused_by_its_place(name, content, message):
    with pytest.raises(DataError, match=message):
        fields(write(name, content))


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=8).map("a{}".format)


@given(st.lists(st.fixed_dictionaries({"text": CELLS, "label": CELLS}), min_size=1, max_size=5))
def test_what_is_written_reads_back(tmp_path_factory, rows):
    for suffix in ("csv", "jsonl", "json", "parquet"):
        write_table(path := tmp_path_factory.mktemp("rows") / f"rows.{suffix}", rows)
        assert fields(path) == rows


def test_no_cell_becomes_a_formula():
    texts = ["=1+1", "@SUM(A1)", "+cmd", "-2+3", " =A1", "-2.5", "a=b"]
    write_table(Path("out.csv"), [{"=name": text, "probabilities": {"x": 0.5}} for text in texts])
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["'=name", "probability_x"]
    assert [row[0] for row in rows] == [f"'{text}" for text in texts[:5]] + texts[5:]


def test_an_input_column_is_never_overwritten():
    assert merge_fields({"prediction": 1, "input_prediction": 2}, {"prediction": 3}) == {
        "input_input_prediction": 1,
        "input_prediction": 2,
        "prediction": 3,
    }


SENTENCES = [f"this is sentence {number}" for number in range(9)]


@pytest.mark.parametrize(
    ("columns", "texts", "label"),
    [
        ({"ID": range(9), "Text": SENTENCES, "LABEL": "aab" * 3, "topic": "xyz" * 3}, ["Text"], "LABEL"),
        (
            {"Sentence 2": SENTENCES, "Sentence 1": SENTENCES, "gold": "aab" * 3},
            ["Sentence 1", "Sentence 2"],
            "gold",
        ),
        ({"id": range(9), "complaint": SENTENCES, "desk": "aab" * 3}, ["complaint"], "desk"),
    ],
)
def test_plain_columns_are_found(columns, texts, label):
    rows = table(**columns)
    assert find_text_columns(rows, NOTHING) == texts
    assert find_label_columns(rows, NOTHING, texts) == [label]


def test_unclear_columns_are_asked_about():
    rows = table(title=SENTENCES, body=SENTENCES, desk="aab" * 3, mood="xyy" * 3)
    with pytest.raises(DataError, match=r"which column holds the text\? It has 'title', 'body'.*Set KEY"):
        find_text_columns(rows, NOTHING)
    with pytest.raises(DataError, match="which column holds the label"):
        find_label_columns(rows, NOTHING, ["title", "body"])


@pytest.mark.parametrize(
    ("values", "problem", "names", "targets"),
    [
        (["Good", "good ", "bad", "good", ""], "single_label", ["bad", "good"], [1, 1, 0, 1, None]),
        (["10", 2, "2.0", 10.0], "single_label", ["2", "10"], [1, 0, 0, 1]),
        (["01", "1", "NA"], "single_label", ["01", "1", "NA"], [0, 1, 2]),
        (["a|b", "a", "b; a", "b", ""], "multi_label", ["a", "b"], [(0, 1), (0,), (0, 1), (1,), ()]),
        (["['x', 'y']", '["y"]', []], "multi_label", ["x", "y"], [(0, 1), (1,), ()]),
        ([[0, 1, 0], "[1.0, 0.0, 1.0]"], "multi_label", ["0", "1", "2"], [(1,), (0, 2)]),
        ([[0, 1], [1], [0]], "multi_label", ["0", "1"], [(0, 1), (1,), (0,)]),
        (
            ["1,2", "2,1", "1", "2", "1,2,3"],
            "multi_label",
            ["1", "2", "3"],
            [(0, 1), (0, 1), (0,), (1,), (0, 1, 2)],
        ),
        (["Caf\u00e9", "Cafe\u0301", "tea"], "single_label", ["Caf\u00e9", "tea"], [0, 0, 1]),
        (["1,5", "4,25", "3,1"], "regression", ["label"], [1.5, 4.25, 3.1]),
        (["Food, drink", "Sport"], "single_label", ["Food, drink", "Sport"], [0, 1]),
        (["-1,5", "2", "0.25"], "regression", ["label"], [-1.5, 2.0, 0.25]),
    ],
)
def test_labels(values, problem, names, targets):
    rows = table(label=values)
    assert find_problem(rows, ["label"]) == problem
    assert find_label_names(rows, ["label"], problem)[0] == names
    assert LabelEncoder(["label"], problem, names).targets(rows) == targets


@pytest.mark.parametrize("values", [[1900 + 3 * year for year in range(30)], ["1,2", "2", "3"]])
def test_labels_that_could_be_two_things_are_asked_about(values):
    with pytest.raises(DataError, match=r"Set objective\.problem"):
        find_problem(table(label=values), ["label"])


@pytest.mark.parametrize("labels", [[0, 2], ["1", "3"], ["a", "C"], ["yes", "maybe"]])
def test_answers_are_numbers_letters_or_text(labels):
    rows = table(
        question="qq", option_a=["yes"] * 2, option_b=["no"] * 2, option_c=["", "maybe"], answer=labels
    )
    questions, _ = read_answers(rows, QuestionColumns.find(rows, NOTHING, NOTHING), "answer")
    assert [(len(question.choices), question.answer) for question in questions] == [(2, 0), (3, 2)]


def test_a_word_among_decimals_is_refused_by_its_row():
    rows = table(label=["1.5", "2.5", "n/a", "4"])
    with pytest.raises(DataError, match="line 4: 'label' should be a number"):
        LabelEncoder(["label"], find_problem(rows, ["label"]), ["label"]).targets(rows)


def test_a_single_column_keeps_its_header_and_spans_their_line_ends():
    assert fields(write("one.tsv", "text\nGreat film, loved it\nNot for me, sadly")) == [
        {"text": "Great film, loved it"},
        {"text": "Not for me, sadly"},
    ]
    rows = list(read_tagged(write("spans.csv", 'text,spans\r\n"Hi\r\nBob","[[4, 7, \'X\']]"\r\n'), NOTHING))
    text, _, [(start, end, _)], _ = TagColumns.find(rows, NOTHING, NOTHING).read_row(rows[0])
    assert text[start:end] == "Bob"


@pytest.mark.parametrize(
    ("first", "second", "label"), [("B", "I", "ENTITY"), ("B_X", "I_X", "X"), ("I-X", "L-X", "X")]
)
def test_other_spellings_of_entity_tags(first, second, label):
    rows = list(read_tagged(write("a.tsv", f"word\ttag\nNew\t{first}\nYork\t{second}\nis\tO\n"), NOTHING))
    assert TagColumns.find(rows, NOTHING, NOTHING).read_row(rows[0]).spans == [(0, 8, label)]


def test_prompts_are_read_as_training_reads_them():
    talk = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [{"system": "s", "instruction": "i", "input": "x"}, {"Messages": talk}, {"prompt": talk[:1]}]
    assert [prompt_to_json(p) for p in Prompts.read(write_rows("p.jsonl", rows)).formatted()] == [
        "s\n\ni\n\nx",
        talk[:1],
        talk[:1],
    ]
    rows = [{"instruction": "i", "output": "o"}, {"instruction": "i", "input": "x", "output": "o"}]
    rows = list(read_table(write_rows("alpaca.jsonl", rows)))
    columns = ChatColumns.find(rows, NOTHING, NOTHING, NOTHING)
    assert [columns.conversation(row).messages[0]["content"] for row in rows] == ["i", "i\n\nx"]


def test_parquet_takes_what_json_can_hold():
    write_table(Path("out.parquet"), [{"meta": {}, "id": 1}, {"meta": {}, "id": "b"}])
    assert fields(Path("out.parquet")) == [{"meta": "{}", "id": "1"}, {"meta": "{}", "id": "b"}]


def test_a_large_group_is_not_held_out():
    groups = ["large"] * 900 + list("abcd") * 25
    for seed in range(6):
        assert (
            draw_row_splits(groups, [None] * 1000, {"valid": None, "test": 0}, seed, 1000).count("valid")
            == 100
        )


def test_conll_and_conllu():
    content = "-DOCSTART- -X- O\n\n#fun NN O\nRome NNP B-LOC\n\t\nGo VB O\n"
    assert [row.fields for row in read_conll(write("a.conll", content))] == [
        {"tokens": ["#fun", "Rome"], "tags": ["O", "B-LOC"]},
        {"tokens": ["Go"], "tags": ["O"]},
    ]
    assert next(read_conll(Path("a.conll"), 2)).fields["tags"] == ["NN", "NNP"]
    content = "# text = del\n1-2\tdel\t_\t_\n1\tde\tde\tADP\n2\tel\tel\tDET\n"
    assert next(read_conll(write("b.conllu", content))).fields == {
        "tokens": ["de", "el"],
        "tags": ["ADP", "DET"],
    }
    with pytest.raises(DataError, match="line 2: 1 column"):
        list(read_conll(write("c.conll", "a O\nb\n")))


def test_a_split_is_stratified_and_ignores_the_order_of_rows():
    strata = ["common"] * 900 + ["rare"] * 30 + ["lone"]
    groups, fractions = [f"row {index}" for index in range(931)], {"valid": None, "test": 0.2}
    splits = draw_row_splits(groups, strata, fractions, 0, 931)
    counts = {
        pair: list(zip(strata, splits, strict=True)).count(pair) for pair in zip(strata, splits, strict=True)
    }
    assert [counts["rare", split] for split in ("train", "valid", "test")] == [21, 3, 6]
    assert (counts["common", "valid"], counts["lone", "train"]) == (90, 1)
    assert draw_row_splits(groups[::-1], strata[::-1], fractions, 0, 931) == splits[::-1]
    assert draw_row_splits(groups, strata, fractions, 1, 931) != splits


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.booleans()), min_size=1, max_size=40))
def test_a_group_stays_on_one_side(rows):
    groups, strata = zip(*rows, strict=True)
    splits = draw_row_splits(groups, strata, {"valid": 0.3, "test": 0.3}, 0, len(rows))
    assert len(set(zip(groups, splits, strict=True))) == len(set(groups))
    assert "train" in splits
