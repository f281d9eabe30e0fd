"""Held-out data that is in the training data too."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from table_files import records

from etude.config.schema import DataConfig, TokenizerConfig
from etude.data import documents, overlap, text_source
from etude.data.cache import Cache
from etude.data.corpus import RawCorpus
from etude.json_files import write_json

import support
import tones
from support import Messages, corpus_of, documents_in, write, write_rows

NUMBERED = [f"{number} {story}" for number, story in enumerate(support.stories(60))]
FLATTER = "so the scores will flatter the model"


def warnings_for(**data):
    corpus_of(observer=(messages := Messages()), **data)
    return messages.warnings


def labelled(name, texts):
    return write_rows(name, [{"text": t, "label": "ab"[n % 2], "patient": n} for n, t in enumerate(texts)])


def test_labelled_rows():
    train, valid = labelled("a.jsonl", NUMBERED[:9]), labelled("b.jsonl", ["new", f" {NUMBERED[2]}", "fresh"])
    records(
        "classify", train, messages := Messages(), data__valid=valid, data__test=labelled("c.jsonl", "xy")
    )
    assert messages.warnings == [
        f"1 of 3 validation rows also occur in the training data, such as {valid}, line 2, {FLATTER}"
    ]


def test_rows_that_a_split_by_group_puts_on_both_sides():
    path = labelled("a.jsonl", ["the same"] * 10)
    records("classify", path, messages := Messages(), data__test=0.2, data__group_column="patient")
    assert messages.warnings[0].startswith("2 of 2 test rows also occur")


def test_recordings_under_other_names():
    for name, pitch in (("train/a", 200), ("train/b", 300), ("valid/c", 300), ("valid/d", 400)):
        tones.write_wave(f"{name}.wav", tones.hum(pitch, 0.2))
    records("tera", "train", messages := Messages(), data__valid="valid")
    [warning] = messages.warnings
    assert warning.startswith("1 of 2 validation recordings also occur")
    assert "c.wav" in warning


@pytest.mark.parametrize("at_once", [3, 2**20])
def test_documents_held_out_of_their_source(monkeypatch, at_once):
    monkeypatch.setattr(overlap, "_READ_AT_ONCE", at_once)
    monkeypatch.setattr(overlap, "_SOUGHT_AT_ONCE", at_once)
    path = write_rows("a.jsonl", NUMBERED + NUMBERED[:30])
    corpus = corpus_of(train=path, valid=0.3, cache="cache", observer=(messages := Messages()))
    train, valid = (documents_in(views["a"], corpus.tokenizer) for views in (corpus.train, corpus.valid))
    repeats = sum(text in train for text in valid)
    assert messages.warnings == [
        f"{repeats} of {len(valid)} validation documents also occur in the training data, {FLATTER}"
    ]


def test_a_long_document_repeats_only_if_it_has_a_copy(monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARS", 50)
    book = write("book.txt", "\n".join(NUMBERED) + "\n")
    assert warnings_for(train=book) == []
    [warning] = warnings_for(train=book, test=write_rows("b.jsonl", ["\n".join(NUMBERED), "another"]))
    assert warning.startswith("1 of 2 test documents")


def test_the_warning_comes_again_without_reading_anything(monkeypatch):
    data = {"train": write_rows("a.jsonl", NUMBERED), "valid": write_rows("b.jsonl", NUMBERED[:2])}
    [warning] = warnings_for(**data, cache="cache")
    monkeypatch.delattr(text_source, "read_pieces")
    monkeypatch.delattr(overlap, "_documents")
    assert warnings_for(**data, cache="cache") == [warning]


@pytest.mark.parametrize(("closing", "reused"), [("", True), ("Total,\n", False)])
def test_an_earlier_releases_tokens_are_used_only_if_the_file_reads_as_it_did(closing, reused):
    """That release named its surveys and tokens by the inputs alone, and took the totals for a row."""
    path = write("a.csv", "text,id\none,1\ntwo,2\n" + closing)
    raw = RawCorpus(DataConfig(train=path, valid=0, cache="new"), Messages())
    tokenizer = raw.train_tokenizer(TokenizerConfig(vocab_size=300))
    raw.tokenize(tokenizer)
    reading = {"text_column": "text", "group_column": None, "documents": "file"}
    key, cache = (
        [raw.fingerprints()["data.train"][0][0], reading, {"valid": 0.0, "test": 0.0}, 0],
        Cache("old"),
    )

    def survey(folder):
        np.save(folder / "runs.npy", np.array([[11, 0]]))
        write_json(folder / "size.json", {"bytes": 11, "characters": 11, "documents": 3, "empty_rows": 0})

    cache.entry("splits", key, survey)
    [stores] = (file.parent for file in Path("new/tokens").glob("*/train.bin"))
    old = cache.entry(
        "tokens", [key, tokenizer.digest], lambda to: shutil.copytree(stores, to, dirs_exist_ok=True)
    )
    corpus = RawCorpus(DataConfig(train=path, valid=0, cache="old"), Messages()).tokenize(tokenizer)
    assert documents_in(corpus.train["a"], tokenizer) == ["one", "two"]
    assert (corpus.describe()["train"]["a"]["stores"] == [str(old / "train")]) == reused
