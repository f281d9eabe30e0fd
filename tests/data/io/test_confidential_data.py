"""Under `data.confidential`, no message about a file quotes it."""

import pytest
from table_files import Everything, as_lines, records

from etude import DataError
from etude.data.chat.encode import ChatEncoder
from etude.data.chat.messages import to_conversation
from etude.utils.logging import WITHHELD, confidential

from support import build_corpus, write

GOOD = {"text": "a", "label": "x"}, {"text": "b", "label": "y"}
HEADLESS = "".join(f"the secret number {n} is out,secret {'ab'[n % 2]}\n" for n in range(9))
SPANS = [[0, 2, "secret"], [1, 3, "X"]]


@pytest.mark.parametrize(
    ("recipe", "name", "content", "settings"),
    [
        ("classify", "a.jsonl", '"secret"\n', {}),
        ("classify", "a.jsonl", [*GOOD, {"text": ["secret"], "label": "x"}], {}),
        ("classify", "a.jsonl", [*GOOD, {"text": "c", "label": {"secret": 1}}], {}),
        ("classify", "a.jsonl", [{"text": "c", "label": "secret"}], {"objective.labels": ["x", "y"]}),
        ("classify", "a.csv", "text,label\na,1.5\nb,2.5\nc,secret\n", {}),
        ("classify", "a.csv", "text,a,b\nt,1,secret\n", {"data.label_column": ["a", "b"]}),
        ("classify", "a.csv", "secret,secret\na,b\n", {}),
        ("classify", "a.csv", "a secret,x\nb,y\n", {}),
        ("classify", "a.csv", "a secret,x\nb,y\n", {"data.text_column": "body"}),
        ("classify", "a.csv", HEADLESS, {}),
        ("choice", "a.jsonl", [{"question": "q", "choices": ["a", "b"], "label": "secret"}], {}),
        ("choice", "a.jsonl", [{"question": "q", "choices": "secret", "label": 0}], {}),
        ("tag", "a.conll", "a B-X\nb secret\n", {}),
        ("tag", "a.conll", "a B-secret\n", {"objective.labels": ["O", "B-X", "I-X"]}),
        ("tag", "a.jsonl", [{"text": "abc", "spans": SPANS}], {}),
        ("tag", "a.jsonl", [{"text": "a", "spans": SPANS}], {}),
        ("instruct", "a.jsonl", [{"messages": ["secret"]}], {}),
    ],
)
def test_an_error_withholds_the_cell(recipe, name, content, settings):
    path = write(name, content if isinstance(content, str) else as_lines(content))
    with pytest.raises(DataError, match="secret"):
        records(recipe, path, **settings)
    with confidential(True), pytest.raises(DataError) as raised:
        records(recipe, path, **settings)
    assert WITHHELD in str(raised.value)
    assert "secret" not in str(raised.value).replace(str(path), "")


@pytest.mark.parametrize("recipe", ["classify", "cloze"])
def test_a_first_row_that_passed_for_the_header_is_withheld(recipe):
    content = "a secret was told,secret\n" + "".join(f"row number {n},{'ab'[n % 2]}\n" for n in range(9))
    with confidential(True), Everything() as messages:
        records(recipe, write("a.csv", content))
    assert WITHHELD in messages.warnings[0]
    assert "secret" not in "".join(messages.warnings)


@pytest.mark.parametrize(("name", "content"), [("a.csv", "id,label\n1,x\n"), ("a.jsonl", '{"id": 1}')])
def test_sure_names_of_columns_stay(name, content):
    with confidential(True), pytest.raises(DataError, match="it has 'id'"):
        build_corpus(train=write(name, content))


def test_a_chat_templates_complaint_is_withheld():
    template = "{{ raise_exception(messages[0].content) }}"
    tokenizer = build_corpus(train=write("a.txt", "words"), valid=0).tokenizer
    with confidential(True), pytest.raises(DataError, match=r"conversation: \[withheld\]$"):
        ChatEncoder(tokenizer.with_settings(chat_template=template)).prompt(to_conversation("secret"))
