"""`data.limit`: reading only some rows, for a quick trial."""

import pytest

import etude

import support
import task_rows


def test_a_sorted_table_gives_rows_of_every_class(tune):
    rows = sorted(task_rows.classify(600), key=lambda row: row["label"])
    train, test = support.write_rows("sorted.jsonl", rows), task_rows.file_of("classify", 200, 1)
    run = tune("classify", train, data__limit=50, data__test=test, data__valid=0, train__steps=1)
    assert {name: own["support"] > 0 for name, own in run.details["test/classes"].items()} == dict.fromkeys(
        ["bird", "pet", "wild"], True
    )
    assert sum(own["support"] for own in run.details["test/classes"].values()) == 50
    sizes = etude.prepare("classify", data={"train": train, "limit": 50, "valid": 0}, quiet=True)
    assert sizes["train"] == {"sorted": {"rows": 50}}


def test_a_rare_label_may_be_drawn_only_for_the_test(tune):
    rare = {"text": "the one that is rare", "label": "rare"}
    train = support.write_rows("train.jsonl", [*task_rows.classify(600), rare])
    test = support.write_rows("test.jsonl", [*task_rows.classify(5, 1), rare | {"text": "another rare one"}])
    run = tune("classify", train, data__limit=20, data__test=test, train__steps=1)
    assert run.details["test/classes"]["rare"]["support"] == 1


@pytest.mark.parametrize("limit", [1, 3, 4, 5, 99])
@pytest.mark.parametrize("kind", ["rows", "line", "paragraph", "file"])
def test_a_corpus_gives_its_first_documents_or_lines(kind, limit):
    texts = [f"This is text number {index}." for index in range(8)]
    for name, own in (("a", texts[:4]), ("b", texts[4:])):
        if kind == "rows":
            support.write_rows(f"corpus/{name}.jsonl", own)
        else:
            support.write(f"corpus/{name}.txt", ("\n\n" if kind == "paragraph" else "\n").join(own) + "\n")
    documents = "file" if kind == "rows" else kind
    corpus = support.build_corpus(train="corpus", valid=0, documents=documents, limit=limit)
    read = support.decode_documents(corpus.train["corpus"], corpus.tokenizer)
    assert [line for text in read for line in text.splitlines()] == texts[:limit]
    whole = support.build_corpus(train="corpus", valid=0, documents=documents)
    assert "number 7" in support.decode_documents(whole.train["corpus"], whole.tokenizer)[-1]


def test_a_token_store_is_refused():
    support.write_store("store", [[1, 2, 3]])
    with pytest.raises(etude.ConfigError, match="store is a token store"):
        support.build_corpus(train="store", limit=1)
