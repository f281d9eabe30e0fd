"""`predict` and `embed` give one result for every row, in bounded memory."""

import csv
import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import transformers
from table_files import as_csv, as_lines, as_workbook

import etude
from etude import DataError
from etude.data.io.tables import read_table
from etude.data.io.writers import write_table
from etude.data.text.encode import encode_texts
from etude.data.text.tokenizer import Tokenizer
from etude.tasks.tagging import TaggedText, split_into_windows

import support
import task_rows
from support import write, write_rows

FIRST, LAST = "The cat follows the river.", "The wren wakes the hill."
TEXTS = [FIRST, "", LAST, "Total"]
CELLS = [["text", "count"], [FIRST, 2], [], [LAST, 4], ["Total", 6]]
FILES = {
    "blank.csv": as_csv(CELLS) + "\n\n",
    "commas.csv": as_csv([cells or ["", ""] for cells in CELLS]),
    "doubled.csv": as_csv([cells or ["", ""] for cells in CELLS], end="\r\r\n"),
    "one.csv": as_csv([cells[:1] for cells in CELLS]),
    "book.xlsx": as_workbook(Rows=CELLS),
    "lines.txt": "\n".join(TEXTS),
    "rows.jsonl": as_lines([{"text": text} if text else {} for text in TEXTS]),
}


@pytest.fixture(scope="module")
def classifier(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    rows = write_rows(folder / "rows.jsonl", task_rows.classify(40))
    settings = {"data.train": rows, "model.pretrained": base(), "train.steps": 2, "train.device": "cpu"}
    return support.train(settings | {"out": folder / "run"}, "classify").folder


@pytest.mark.parametrize("name", FILES)
def test_every_row_has_its_result_and_an_empty_one_has_none(classifier, name):
    path, model = write(name, FILES[name]), etude.load(classifier, quiet=True)
    results = etude.predict(classifier, path, quiet=True)
    assert [result.get("text", "") for result in results] == TEXTS
    expected = [model.predict(text)[0]["prediction"] if text else None for text in TEXTS]
    assert [result["prediction"] for result in results] == expected
    vectors = etude.embed(classifier, path, quiet=True)
    np.testing.assert_allclose(vectors[[0, 2, 3]], model.embed([FIRST, LAST, "Total"]), atol=1e-5)
    assert np.isnan(vectors[1]).all()


def test_an_empty_row_in_each_kind_of_output(classifier, command):
    path = write("rows.csv", FILES["blank.csv"])
    said = command("embed", classifier, path, "--output", "a.npz", "--pooling", "none").stderr
    assert "1 of 4 rows have no text" in said and "rows.csv, line 3" in said
    with np.load("a.npz") as arrays:
        assert [size > 0 for size in np.diff(arrays["offsets"])] == [True, False, True, True]
        assert np.isfinite(arrays["vectors"]).all() and len(arrays["vectors"]) == arrays["offsets"][-1]
    for suffix in ("jsonl", "json", "parquet", "csv", "xlsx"):
        etude.embed(classifier, path, output=f"vectors.{suffix}", quiet=True)
        etude.predict(classifier, path, output=f"labels.{suffix}", quiet=True)
        for name, column in (("vectors", "embedding"), ("labels", "prediction")):
            rows = read_table(Path(f"{name}.{suffix}"), every_row=True)
            assert [bool(row.fields[column]) for row in rows] == [True, False, True, True]


@pytest.mark.parametrize("recipe", ["choice", "tag", "cloze", "masked"])
def test_no_kind_of_model_answers_for_an_empty_row(tune, base, recipe):
    table = recipe if recipe in ("choice", "tag") else "classify"
    animals = {"bird": "wren", "pet": "cat", "wild": "lynx"}
    words = {"objective__label_words": animals} if recipe == "cloze" else {}
    model = (
        base()
        if recipe == "masked"
        else tune(recipe, task_rows.file_of(table, 30), train__steps=1, **words).folder
    )
    row = getattr(task_rows, table)(1)[0]
    answers = etude.load(model, quiet=True).predict([dict.fromkeys(row), row])
    assert answers[0] == dict.fromkeys(answers[1]) and answers[1]["prediction"] is not None


def test_chunks_are_read_alike_and_counted_together(classifier, command, monkeypatch):
    """The second chunk alone would offer another column as the text."""
    monkeypatch.setattr("etude.data.io.rows._MAX_CHUNK_BYTES", 2000)
    rows = [{"words": FIRST * 50 + str(index), "aside": "no"} for index in range(2)]
    rows += [{"words": "cat", "aside": f"{LAST} {index}"} for index in range(3)] + [{"words": LAST * 50}]
    done = command("predict", classifier, write_rows("rows.jsonl", rows))
    expected = etude.load(classifier, quiet=True).predict([row["words"] for row in rows])
    for line, answer in zip(done.stdout.splitlines(), expected, strict=True):
        assert json.loads(line)["probabilities"] == pytest.approx(answer["probabilities"], abs=1e-5)
    assert done.stderr.count("truncated") == 1 and "3 of 6 texts were truncated" in done.stderr


@pytest.mark.parametrize(
    ("operation", "output"),
    [("predict", "a.csv"), *support.slow(("embed", "a.npy"), ("predict", "a.json"), ("embed", "a.parquet"))],
)
def test_the_commands_hold_only_some_of_the_rows(classifier, command, operation, output):
    """Each row brings a column that the model does not read. Few have a text, which keeps this quick."""
    rows = ({"text": "" if index % 500 else FIRST, "aside": "a" * 1000} for index in range(16_000))
    path = write("rows.jsonl", as_lines(rows))
    tracemalloc.start()
    try:
        assert command(operation, classifier, path, "--output", output).returncode == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.9 * path.stat().st_size


def test_a_fault_in_the_last_row_is_found_before_the_model_is_looked_for():
    with pytest.raises(DataError, match="line 3001: not valid JSON"):
        etude.predict("no/such/model", write("a.jsonl", as_lines([{"text": "a"}] * 3000) + "{"), quiet=True)


def test_a_cell_that_is_no_text_is_refused_before_any_result_is_printed(classifier, command):
    done = command("predict", classifier, write("a.jsonl", as_lines([{"text": "a"}] * 3000 + [{"text": 7}])))
    assert (done.stdout, "line 3001: 'text' should be a string" in done.stderr) == ("", True)


@pytest.mark.parametrize("operation", [etude.predict, etude.embed])
def test_the_first_row_is_not_taken_for_a_header(classifier, operation):
    path = write("a.csv", f"{FIRST}\n{LAST}\n")
    with pytest.raises(DataError, match=r"seems to lack a header.*--text-column"):
        operation(classifier, path, quiet=True)
    assert len(operation(classifier, path, text_column=FIRST, quiet=True)) == 1


def test_a_late_row_may_add_a_column_or_widen_its_type():
    early = {"number": 1, "mixed": 1, "later": None, "nested": {"a": 1}, "list": []}
    late = {"number": 2.5, "mixed": "b", "later": "c", "nested": {"b": "d"}, "list": [1.5], "new": True}
    for name in ("a.parquet", "a.csv"):
        write_table(Path(name), iter([early] * 5000 + [late]))
    rows = pyarrow.parquet.read_table("a.parquet").to_pylist()
    assert rows[0] == early | {"mixed": "1", "nested": {"a": 1, "b": None}, "new": None}
    assert rows[5000] == late | {"nested": {"a": None, "b": "d"}}
    with Path("a.csv").open(encoding="utf-8", newline="") as file:
        assert [row["new"] for row in csv.DictReader(file)] == [""] * 5000 + ["True"]


def test_an_output_at_a_url_is_refused(classifier):
    with pytest.raises(etude.ConfigError, match="has to be a file on this machine"):
        etude.predict(classifier, [FIRST], output="memory://bucket/a.csv", quiet=True)


class Watched:
    """A tokenizer's backend that notes the length of each text that it is given."""

    def __init__(self, backend, lengths):
        self._backend, self._lengths = backend, lengths

    def __getattr__(self, name):
        def method(*arguments, **options):
            if name.startswith("encode"):
                self._lengths.append(len(str(arguments)))
                assert self._lengths[-1] < 2**21, "it would take gigabytes"
            return getattr(self._backend, name)(*arguments, **options)

        return method


@pytest.mark.parametrize("filler", [" the hill", "a", " "])
def test_a_16_mb_line_is_cut_before_it_is_tokenized(classifier, monkeypatch, filler):
    expected = etude.predict(classifier, [FIRST + filler * 3000], quiet=True)[0]["probabilities"]
    lengths, new = [], Tokenizer._new_literal
    monkeypatch.setattr(Tokenizer, "_new_literal", lambda self: Watched(new(self), lengths))
    path = write("line.txt", FIRST + filler * (2**24 // len(filler)))
    assert etude.predict(classifier, path, quiet=True)[0]["probabilities"] == pytest.approx(expected)
    assert lengths


@pytest.mark.parametrize(
    ("recipe", "seq_len"), [("bert", 128), *support.slow(("gpt", 255))]
)  # a pair has an odd room
def test_cut_texts_have_the_tokens_that_transformers_gives_the_whole(base, recipe, seq_len):
    folder, draw = base(recipe) / "model", random.Random(0)
    texts = [" ".join(draw.choices(support.ANIMALS, k=count)) for count in (2, 100, 400, 800, 801)]
    rows = [*zip(texts), *((first, second) for first in texts for second in texts)]
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for row, own in zip(rows, encode_texts(Tokenizer.load(folder), rows, seq_len), strict=True):
        assert own.ids.tolist() == theirs(*row, truncation=True, max_length=seq_len).input_ids
        assert own.truncated == (len(theirs(*row, verbose=False).input_ids) > seq_len)


@pytest.mark.parametrize("recipe", ["bert", "gpt"])
def test_a_long_text_to_tag_has_the_tokens_of_the_whole(base, recipe):
    folder, text = base(recipe) / "model", "  ".join(row["text"] for row in task_rows.classify(2000))
    found = split_into_windows(TaggedText(text, None, []), Tokenizer.load(folder), 64)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    whole = theirs(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    assert [end for _, end in found.tokens] == [end for _, end in whole.offset_mapping]
    assert [own.ids[at + own.shift] for own in found.windows for at in own.own] == whole.input_ids
