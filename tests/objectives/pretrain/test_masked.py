"""Masks, pairs, WordPiece, and using a masked model."""

import json

import numpy as np
import pytest
import torch
import transformers as hf

import etude
from etude.config.schema import DataConfig, TokenizerConfig
from etude.data.text.corpus import TextDatasetBuilder
from etude.data.text.masking import Masker
from etude.data.text.packing import build_pair_row, cut_by_document
from etude.data.text.tokenizer import train_wordpiece

import support

TEXT = " ".join(support.stories(9))


@pytest.fixture(scope="module")
def tokenizer():
    return train_wordpiece(lambda: support.stories(99), 70, lowercase=False)


def test_wordpiece_is_reproducible_and_cased_by_choice(tokenizer):
    again = {train_wordpiece(lambda: support.stories(99), 70, lowercase=False).digest for _ in range(5)}
    assert again == {tokenizer.digest}
    assert tokenizer.decode(tokenizer.encode("The café")) == "The café"
    uncased = train_wordpiece(lambda: support.stories(99), 70, lowercase=True)
    assert uncased.decode(uncased.encode("The café")) == "the cafe"


@pytest.mark.parametrize("unit", ["token", "word", "ngram"])
def test_masking(tokenizer, unit):
    tokens, masker = np.array(tokenizer.encode(TEXT)), Masker(tokenizer, 0.15, unit)
    inner = ~tokenizer.starts_word[tokens]
    hidden = kept = total = split_words = neighbours = 0
    for seed in range(100):
        inputs, chosen = masker(tokens, np.random.default_rng(seed))
        is_chosen = np.isin(np.arange(len(tokens)), chosen)
        assert round(0.15 * len(tokens)) - 1 <= len(chosen) <= round(0.15 * len(tokens))
        assert not is_chosen[[0, -1]].any()
        assert (inputs == tokens)[~is_chosen].all()
        split_words += (inner[1:] & (is_chosen[1:] != is_chosen[:-1])).sum()
        neighbours += (
            (~inner[1:] & is_chosen[1:] & is_chosen[:-1]).sum() / (is_chosen & ~inner).sum().clip(1) / 100
        )
        hidden += (inputs == tokenizer.special_id("mask")).sum()
        kept, total = kept + (inputs == tokens)[chosen].sum(), total + len(chosen)
    assert (hidden / total, kept / total) == pytest.approx((0.8, 0.1), abs=0.025)
    assert (split_words > 0) == (unit == "token")
    assert (neighbours > 0.3) == (unit == "ngram")


@pytest.mark.parametrize("pairing", ["next_sentence", "sentence_order"])
def test_pairs(pairing):
    documents = [" ".join(f"{'abcdefgh'[d]} {s} ." for s in range(6)) for d in range(8)]
    raw = TextDatasetBuilder(DataConfig(train=support.write_rows("a.jsonl", documents), valid=0))
    corpus = raw.tokenize(raw.train_tokenizer(TokenizerConfig(kind="wordpiece", vocab_size=300)))
    tokenizer, passage, labels = corpus.tokenizer, cut_by_document(corpus.train["a"], 30)[2], []
    for seed in range(200):
        tokens, cut, label = build_pair_row(passage, 30, tokenizer, pairing, np.random.default_rng(seed))
        assert tokens[[0, cut - 1, -1]].tolist() == [tokenizer.start_id, tokenizer.end_id, tokenizer.end_id]
        first, second = (
            "".join(map(tokenizer.piece, part)) for part in (tokens[1 : cut - 1], tokens[cut:-1])
        )
        whole = documents[2].replace(" ", "")
        assert first[-1] == second[-1] == "."  # whatever the label
        if label and pairing == "next_sentence":
            assert whole.startswith(first) and "c" not in second
        else:
            assert whole.startswith(second + first if label else first + second)
        labels.append(label)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.1)


def test_predict_agrees_with_the_pipeline(trained):
    texts = ["The cat sees the toad [MASK] the barn.", "No mask.", "[MASK] otter wakes [MASK] wren"]
    path = support.write_rows("rows.jsonl", [{"id": index, "text": text} for index, text in enumerate(texts)])
    etude.predict(trained("bert"), path, output="out.jsonl", quiet=True)
    rows = [json.loads(line) for line in path.with_name("out.jsonl").read_text().splitlines()]
    assert [(row["id"], len(row["masks"])) for row in rows] == [(0, 1), (1, 0), (2, 2)]
    theirs = hf.pipeline("fill-mask", str(trained("bert").folder / "model"), device="cpu")
    for ours, expected in zip(
        rows[0]["masks"] + rows[2]["masks"], [theirs(texts[0]), *theirs(texts[2])], strict=True
    ):
        assert [one["probability"] for one in ours] == pytest.approx(
            [one["score"] for one in expected], abs=1e-5
        )
        assert ours[0]["token"] == expected[0]["token_str"].removeprefix("##")
    assert rows[0]["prediction"] == texts[0].replace("[MASK]", rows[0]["masks"][0][0]["token"])
    with pytest.raises(etude.DataError, match=r"long\.txt, line 2: .* at most 48"):
        etude.predict(trained("bert"), support.write("long.txt", "short\n" + TEXT))
    with pytest.raises(etude.ModelError, match="does not fill masks"):
        etude.predict(trained(), path)


def test_eval_masked_against_transformers(trained, monkeypatch):
    folder, texts, masks, mask = (
        trained("bert").folder / "model",
        ["The cat sees the toad near the barn."] * 30,
        [],
        Masker.__call__,
    )
    texts += ["The wren wakes."] * 10
    path = support.write_rows("held.jsonl", texts)
    first = etude.eval(folder, "masked", path, quiet=True)
    monkeypatch.setattr(Masker, "__call__", lambda *arguments: masks.append(mask(*arguments)) or masks[-1])
    assert etude.eval(folder, "masked", path, quiet=True) == first
    model, tokenizer = (
        hf.AutoModelForMaskedLM.from_pretrained(folder),
        hf.AutoTokenizer.from_pretrained(folder),
    )
    logits = torch.cat([model(torch.tensor(inputs)[None]).logits[0, chosen] for inputs, chosen in masks])
    targets = torch.cat(
        [
            torch.tensor(tokenizer(text).input_ids)[part.chosen]
            for text, part in zip(texts, masks, strict=True)
        ]
    )
    assert first["tokens"] == len(targets)
    assert first["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, targets).item(), rel=1e-4)
    assert first["accuracy"] == pytest.approx((logits.argmax(1) == targets).float().mean().item())
