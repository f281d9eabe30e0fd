import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import etude
from etude.data.text.token_store import TokenStore, TokenView

import support
from support import write_store


@pytest.fixture(scope="module")
def megatron():
    from megatron.core.datasets import indexed_dataset

    return indexed_dataset


def write_with_megatron(megatron, prefix, documents, dtype):
    builder = megatron.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for sentences in documents:
        for sentence in sentences:
            builder.add_item(torch.tensor(sentence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


def test_the_format_byte_for_byte():
    write_store("s", [[5, 6, 7], [8, 9]])
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2)
    assert Path("s.idx").read_bytes() == index
    assert Path("s.bin").read_bytes() == struct.pack("<5H", 5, 6, 7, 8, 9)


def test_large_ids_do_not_wrap():
    assert write_store("s", [[70_000, 1]], vocab_size=70_001).tokens.tolist() == [70_000, 1]


@pytest.mark.filterwarnings("ignore")
def test_megatron_reads_what_prepare_writes(megatron, stories):
    prefix = etude.prepare(data={"train": stories, "valid": 0}, quiet=True)["train"]["stories"]["stores"][0]
    tokenizer = Tokenizer.from_file(str(Path(prefix).parent / "tokenizer.json"))
    dataset = megatron.IndexedDataset(prefix)
    expected = [tokenizer.encode(text + "<|endoftext|>").ids for text in support.stories(120)]
    assert [dataset[index].tolist() for index in range(len(dataset))] == expected
    assert dataset.document_indices.tolist() == list(range(121))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_we_read_what_megatron_writes(megatron, dtype):
    write_with_megatron(megatron, "m", [[[1, 2], [3]], [], [[4, 5, 6]], [[7]]], dtype)
    store = TokenStore(Path("m"))
    tokens, opens = TokenView.of(store).read(0, 7)
    assert tokens.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert opens.nonzero()[0].tolist() == [0, 3, 6]
    assert store.verify() == 7


@pytest.mark.filterwarnings("ignore")
def test_megatron_data_trains_like_the_text_it_came_from(megatron, tiny):
    from_text = support.train(tiny | {"data.valid": 0})
    tokenizer = etude.load(from_text, quiet=True).tokenizer
    documents = [[[*tokenizer.encode(text), tokenizer.end_id]] for text in support.stories(120)]
    write_with_megatron(megatron, "corpus.v1_text_document", documents, np.int32)
    settings = tiny | {"data.train": "corpus.v1_text_document", "tokenizer.vocab_size": None}
    with pytest.raises(etude.ConfigError, match=r"Set tokenizer\.pretrained"):
        support.train(settings)
    settings |= {"tokenizer.pretrained": from_text}
    support.assert_same_bytes(support.train(settings | {"data.valid": 0}), from_text)
    assert "test/loss" in support.train(settings | {"data.test": 0.1}).metrics


def test_ids_outside_the_vocabulary_are_refused(tiny, trained):
    write_store("s", [[1, 2, 999]] * 50, vocab_size=1000)
    with pytest.raises(etude.DataError, match=r"s\.bin holds token id 999"):
        support.train(
            tiny | {"data.train": "s.idx", "tokenizer.pretrained": trained(), "tokenizer.vocab_size": None}
        )


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("s.idx", lambda data: b"TNTIDX" + data[6:], "not a Megatron index"),
        ("s.idx", lambda data: b"", "not a Megatron index"),
        ("s.idx", lambda data: data[:9] + b"\2" + data[10:], "version 2"),
        ("s.idx", lambda data: data[:17] + b"\7" + data[18:], "not an integer type"),
        ("s.idx", lambda data: data[:-3], "size disagrees"),
        ("s.idx", lambda data: data[:34] + b"\1" + data[35:], "offsets disagree"),
        ("s.idx", lambda data: data[:-8] + struct.pack("<q", 9), "do not cover"),
        ("s.idx", lambda data: data[:18] + struct.pack("<Q", 2**63) + data[26:], "size disagrees"),
        ("s.idx", lambda data: data[:50] + b"\xff" * 8 + data[58:], "describes"),
        ("s.bin", lambda data: data[:-2], "describes 10 bytes"),
    ],
)
def test_damage_is_refused(file, damage, message):
    write_store("s", [[5, 6, 7], [8, 9]])
    Path(file).write_bytes(damage(Path(file).read_bytes()))
    with pytest.raises(etude.DataError, match=message):
        TokenStore(Path("s")).verify()


def test_documents_whose_differences_overflow_are_refused():
    write_store("s", [[5], [6], [7]])
    Path("s.idx").write_bytes(Path("s.idx").read_bytes()[:-24] + struct.pack("<3q", 2**63 - 1, -2, 3))
    with pytest.raises(etude.DataError, match=r"s\.idx: its documents do not cover"):
        TokenStore(Path("s")).verify()


def test_a_store_from_another_tokenizer_is_refused(trained):
    prepared = etude.prepare(data={"train": support.write("a.txt", "other words " * 99)}, quiet=True)
    with pytest.raises(etude.DataError, match="not the tokenizer in use"):
        etude.eval(trained(), "perplexity", prepared["valid"]["a"]["stores"][0])
