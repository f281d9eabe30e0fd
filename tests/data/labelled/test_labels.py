"""Labels, answers and words are read as the data means them, or refused by their row."""

import json
from pathlib import Path

import datasets
import pytest
from table_files import records

import etude
from etude.data.io.rows import Row
from etude.data.labelled.conll import read_conll
from etude.data.labelled.labels import LabelEncoder, find_label_names, find_problem
from etude.errors import DataError

import task_rows
from support import Messages, write, write_rows

TEXTS = [row["text"] for row in task_rows.classify(40)]
ONE_STEP = {"train__steps": 1}


def labels_of(run):
    return list(json.loads((run.folder / "model" / "config.json").read_text())["id2label"].values())


def reviews(ids):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["terrible", "great"])}
    return datasets.Dataset.from_dict({"text": TEXTS, "label": ids}, datasets.Features(features))


@pytest.mark.parametrize("stored", [False, True])
def test_a_data_sets_classes_keep_their_names_and_ids(tune, stored):
    data = reviews([0, 0, 1, -1] * 10)
    if stored:
        data.to_parquet("rows.parquet")
        data = Path("rows.parquet")
    run = tune("classify", data, **ONE_STEP)
    assert labels_of(run) == ["terrible", "great"]
    numbers = write_rows("numbers.jsonl", [{"text": "A cat.", "label": label} for label in [0, 0, 1] * 10])
    for table in (data, numbers):
        classes = etude.eval(run, "classify", table, quiet=True)["classes"]
        assert {name: own["support"] for name, own in classes.items()} == {"terrible": 20, "great": 10}


@pytest.mark.parametrize("labels", [["bad", "good"], ["0", "1"]])
def test_a_model_may_have_other_names_for_a_data_sets_ids(tune, labels):
    reviews([0, 0, 0, 1] * 10).to_parquet("rows.parquet")
    run = tune("classify", Path("rows.parquet"), objective__labels=labels, **ONE_STEP)
    assert etude.eval(run, "classify", "rows.parquet", quiet=True)["classes"][labels[0]]["support"] == 30


def test_a_data_sets_tags_keep_their_names_and_ids(tune):
    names = ["O", "B-PLACE", "I-PLACE", "B-ANIMAL", "I-ANIMAL"]
    features = {"tokens": [datasets.Value("string")], "ner_tags": [datasets.ClassLabel(names=names)]}
    columns = {"tokens": [text.split()[:5] for text in TEXTS], "ner_tags": [[0, 3, 0, 1, 2]] * 40}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet("rows.parquet")
    assert labels_of(tune("tag", Path("rows.parquet"), **ONE_STEP)) == names


@pytest.mark.parametrize(
    "line",
    [
        "{number} {word} {tag}",
        "{number}\t{word}\t{lemma}\tNOUN\t{tag}\t_",
        "news/one 0 {number} {word} {tag}",
        "1-{number} {word} {tag}",
        "{tag} {word}",
        "NOUN {word} {tag}",
    ],
)
def test_the_words_of_conll_are_found_in_any_column(line):
    words, tags = ["Ada", "saw", "3", "cats"], ["B-PER", "O", "O", "O"]
    lines = [
        line.format(number=at + 1, word=word, lemma=word.lower(), tag=tag)
        for at, (word, tag) in enumerate(zip(words, tags, strict=True))
    ]
    rows = read_conll(write("a.conll", "\n".join([*lines, "", *lines, ""])))
    assert [row.fields for row in rows] == [{"tokens": words, "tags": tags}] * 2


def test_conll_columns_can_be_chosen(tune):
    lines = "".join(f"1 the {text.split()[1]} B-ANIMAL\n2 a {text.split()[2]} O\n\n" for text in TEXTS)
    run = tune("tag", write("a.conll", lines), data__text_column="2", data__valid=0, **ONE_STEP)
    etude.eval(run, "tag", "a.conll", text_column="2", output="out.jsonl", quiet=True)
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["tokens"] == ["the", "a"]


def rows_with(labels):
    return [Row(Path("t.csv"), at + 2, {"label": label}) for at, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (
            ["bug", "bug|urgent", "feature|ui", "docs"],
            [["bug"], ["bug", "urgent"], ["feature", "ui"], ["docs"]],
        ),
        (["a; b", "b; c"], [["a", "b"], ["b", "c"]]),
        (["bug", "bug,urgent", "feature,ui"], [["bug"], ["bug", "urgent"], ["feature", "ui"]]),
        (["Food, drink|Travel", "Food, drink"], [["Food, drink", "Travel"], ["Food, drink"]]),
        (["a|b", "a,c"], [["a", "b"], ["a", "c"]]),
        (["['a' 'b, c']", "['a']", "[]"], [["a", "b, c"], ["a"], []]),
        (["[ 3 12]", "[3]"], [["3", "12"], ["3"]]),
        (["('a', 'b')", "('b',)"], [["a", "b"], ["b"]]),
        (["{'a', 'b'}", "{'c'}"], [["a", "b"], ["c"]]),
        (["[a, b]", "[c]"], [["a", "b"], ["c"]]),
    ],
)
def test_joined_labels_are_several(labels, expected):
    rows = rows_with(labels)
    assert find_problem(rows, ["label"]) == "multi_label"
    names = find_label_names(rows, ["label"], "multi_label")[0]
    targets = LabelEncoder(["label"], "multi_label", names).targets(rows)
    assert [[names[index] for index in own] for own in targets] == expected


@pytest.mark.parametrize(
    "labels", [["[deleted]", "[kept]"], ["(1)", "(2)"], ["(0, 5)", "(6, 9)"], ["(0, 5]", "(6, 9]"]]
)
def test_brackets_may_belong_to_a_name(labels):
    assert find_problem(rows_with(labels), ["label"]) == "single_label"


@pytest.mark.parametrize("labels", [["0", "1", "nan"], ["pos", "neg", "#N/A"]])
def test_a_mark_for_a_missing_label_is_no_class(labels):
    with pytest.raises(DataError, match=f"line 4: the label '{labels[2]}' marks a missing value"):
        find_label_names(rows_with(labels), ["label"], "single_label")
    assert "nan" in find_label_names(rows_with(["eng", "nan"]), ["label"], "single_label")[0]  # a language


@pytest.mark.parametrize("form", ["{}.5%", "${}.99", "{},50 €"])
def test_formatted_numbers_are_not_taken_for_classes(form):
    with pytest.raises(DataError, match="numbers with a unit"):
        find_problem(rows_with([form.format(number) for number in range(30)]), ["label"])
    assert find_problem(rows_with(["0%", "50%", "100%"]), ["label"]) == "single_label"


def test_a_row_for_each_of_a_texts_labels_is_told():
    path = write_rows("long.jsonl", [{"text": f"text {n // 2}", "label": "abc"[n % 3]} for n in range(40)])
    with Messages() as messages:
        records("classify", path)
    [warning] = messages.warnings
    assert warning.startswith("20 of 20 texts have different labels in different rows")


def test_a_comma_may_belong_to_a_name():
    assert find_problem(rows_with(["Portland, OR", "Salem, OR", "Boise, ID"]), ["label"]) == "single_label"
    with pytest.raises(DataError, match=r"objective\.problem to single_label or multi_label"):
        find_problem(rows_with(["bug", "bug, urgent", "feature, ui"]), ["label"])


def questions(answers, name="rows.jsonl"):
    rows = [{"context": text, "choices": ["cat", "dog", "fox", "owl"]} for text in TEXTS]
    return write_rows(name, [row | {"label": answers[at % len(answers)]} for at, row in enumerate(rows)])


def test_answers_that_could_count_from_0_or_1_are_refused(tune, base):
    path = questions([1, 2, 3])
    with pytest.raises(DataError, match=r"could count from 0 or from 1.*objective\.answers_from"):
        tune("choice", path, **ONE_STEP)
    with pytest.raises(DataError, match=r"could count from 0 or from 1.*--answers-from"):
        etude.eval(base("gpt"), "choice", path, quiet=True)
    told = etude.eval(base("gpt"), "choice", path, answers_from=1, quiet=True)
    assert told == etude.eval(base("gpt"), "choice", questions(["A", "B", "C"]), quiet=True)


def test_choices_are_predicted_as_the_file_counts(tune, base):
    path = questions([1, 2, 3, 4])
    run = tune("choice", path, **ONE_STEP)
    for name, model in {"head": run, "likelihood": base("gpt")}.items():
        found = etude.eval(model, "choice", path, output=f"{name}.jsonl", quiet=True)
        rows = [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]
        assert found["accuracy"] == sum(row["label"] == row["prediction"] for row in rows) / 40
        for row in rows:
            scores = row.get("probabilities") or row["log_likelihoods"]
            assert row["prediction"] == 1 + scores.index(max(scores))
    unanswered = [{"context": TEXTS[0], "choices": ["cat", "dog"]}]
    for first, rows in ((1, unanswered), (1, path), (0, questions([0, 1], "zero.jsonl"))):
        for row in etude.predict(run, rows, quiet=True):
            assert row["choices"][row["prediction"] - first] == row["choice"]


def test_questions_beyond_the_context_are_counted(base, command):
    rows = [{"context": TEXTS[0] * copies, "choices": ["cat", "dog"], "label": 0} for copies in (1, 40, 40)]
    path = write_rows("long.jsonl", rows)
    assert etude.eval(base("gpt"), "choice", path, quiet=True)["cut_rows"] == 2
    assert "2 of 3 row(s) are longer" in command("eval", base("gpt"), "choice", path).stderr


def sheet(labels, last):
    lines = [f"{text},{labels[at % len(labels)]}" for at, text in enumerate(TEXTS)]
    return write("sheet.csv", "\n".join(["text,score", *lines, last, ""]))


SCORES = [0.5, 1.25, 3, 4.75, 5]


@pytest.mark.parametrize(
    ("labels", "last"),
    [
        (SCORES, "Average,187.4"),
        (SCORES, "Mean:,2.9"),
        (SCORES, "Average score,187.4"),
        (SCORES, "Yhteensä,116"),
        (range(6), "Average,2.4"),
        ([0, 1], "Subtotal,20"),
        ([0, 1], "Average,50%"),
        (["bad", "good"], "Count,40"),
    ],
)
def test_a_summary_row_is_refused(tune, labels, last):
    with pytest.raises(DataError, match=r"sheet\.csv, line 42: .* look like a summary"):
        tune("classify", sheet(labels, last), **ONE_STEP)


@pytest.mark.parametrize(
    ("labels", "last"),
    [
        (range(6), "Average,3"),
        (SCORES, "Total garbage,0"),
        (SCORES, "Superb,5.5"),
        (["bad", "good"], "Mean,bad"),
    ],
)
def test_a_short_review_is_no_summary(labels, last):
    from etude.data.io.tables import read_table
    from etude.data.labelled.targets import refuse_summary_rows

    rows = list(read_table(sheet(labels, last)))
    assert len(rows) == 41
    assert refuse_summary_rows(rows, ["text"], "score", "") is None


def test_a_summary_row_can_be_kept_and_is_never_scored(tune):
    path = sheet(SCORES, "Average,187.4")
    run = tune("classify", path, objective__summary_rows="keep", **ONE_STEP)
    with pytest.raises(DataError, match=r"line 42: .* look like a summary"):
        etude.eval(run, "classify", path, quiet=True)


def test_a_number_with_no_text_is_no_class(tune):
    rows = [{"text": text, "label": at % 2} for at, text in enumerate(TEXTS)] + [{"text": "", "label": 20}]
    assert labels_of(tune("classify", write_rows("rows.jsonl", rows), **ONE_STEP)) == ["0", "1"]
