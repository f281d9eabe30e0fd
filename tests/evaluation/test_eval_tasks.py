"""Zero- and few-shot scores, against sequences run one at a time in `transformers`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import etude
from etude.evaluation.likelihood import Request, encode_requests, log_likelihoods
from etude.evaluation.perplexity import detokenize_wikitext
from etude.hf.backend.model import HFModel
from etude.inference.model import Model

import support
import task_rows
from support import write, write_rows


class Reference:
    def __init__(self, run):
        self.folder = Path(run) / "model"
        self.model = hf.AutoModelForCausalLM.from_pretrained(self.folder)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(self.folder)

    def ids(self, text):
        return self.tokenizer(text).input_ids

    @torch.no_grad()
    def score(self, ids, scored):
        ids = torch.tensor(ids[-self.model.config.max_position_embeddings - 1 :])
        chances = self.model(ids[None, :-1]).logits[0, -scored:].log_softmax(dim=1)
        return float(chances.gather(1, ids[-scored:, None]).sum()), (
            chances.argmax(dim=1) == ids[-scored:]
        ).tolist()

    def ending(self, context, ending):
        return self.score(whole := self.ids(context + ending), len(whole) - len(self.ids(context)))


@pytest.fixture(scope="module", params=["gpt", "gpt2"])
def reference(request, trained):
    return Reference(trained(request.param))


@pytest.fixture(scope="module")
def networks(reference):
    return etude.load(reference.folder, device="cpu", quiet=True).network, HFModel.wrap(
        reference.model, "causal"
    )


def scored(model, task, rows, **options):
    Path("out.jsonl").unlink(missing_ok=True)
    metrics = etude.eval(
        model, task, write_rows("rows.jsonl", rows), output="out.jsonl", quiet=True, **options
    )
    return metrics, [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


TOKENS = st.lists(st.integers(1, 3), min_size=1, max_size=4)


@given(
    prefix=st.sampled_from([0, 5, 46]),
    groups=st.lists(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=4), min_size=1, max_size=4),
)
def test_shared_contexts_score_as_separate_sequences(reference, networks, prefix, groups):
    groups = [
        [Request((*range(prefix), *head, *tail), len(tail)) for head, tail in group] for group in groups
    ]
    assert isinstance(networks[1], HFModel)
    for network in networks:
        for group, scores in zip(groups, log_likelihoods(Model(network, None, ""), groups), strict=True):
            for request, score in zip(group, scores, strict=True):
                total, hits = reference.score(*request)
                assert (score.log_likelihood, list(score.hits)) == (pytest.approx(total, abs=1e-3), hits)


def test_what_is_shared_is_computed_once(networks):
    network, read, heads = networks[0], [], []
    hooks = [
        network.transformer.register_forward_pre_hook(lambda _, inputs: read.append(len(inputs[0].tokens))),
        network.head.register_forward_pre_hook(lambda _, inputs: heads.append(len(inputs[0]))),
    ]
    shots = tuple(range(10, 30))
    log_likelihoods(
        Model(network, None, ""), [[Request((*shots, q, 7, 7, c, 9), 2) for c in (1, 2, 3)] for q in (4, 5)]
    )
    for hook in hooks:
        hook.remove()
    assert (sum(read), sum(heads)) == (20 + 2 * (3 + 3), 2 * (1 + 3))


def test_a_tokenizer_that_closes_its_texts_leaves_the_context_open(base):
    tokenizer = etude.load(base("bert"), quiet=True).tokenizer
    (request,) = encode_requests(tokenizer, "The cat", [" sees"])
    assert list(request.tokens) == tokenizer.encode("The cat sees")[:-1]


def test_lambada_needs_every_piece_of_the_word(reference):
    texts = [text.removesuffix(".") for text in support.stories(30, seed=4)] + [
        "The cat sees the dog near the"
    ]
    metrics, rows = scored(reference.folder, "lambada", texts)
    totals, hits = zip(
        *(reference.ending(t.rpartition(" ")[0], " " + t.split()[-1]) for t in texts), strict=True
    )
    assert [row["log_likelihood"] for row in rows] == pytest.approx(totals, abs=1e-4)
    assert [row["correct"] for row in rows] == list(map(all, hits))
    assert 0 < metrics["accuracy"] == np.mean(list(map(all, hits))) < metrics["last_token_accuracy"]
    assert metrics["accuracy_stderr"] == pytest.approx(stats.sem(list(map(all, hits))))
    assert metrics["perplexity"] == pytest.approx(math.exp(-np.mean(totals)), rel=1e-4)


@pytest.mark.parametrize("shots", [0, 1])
def test_choice_by_sum_and_by_length(reference, shots):
    questions, shot = task_rows.choice(25), {"context": "The cat", "choices": ["ran", "sat"], "label": 1}
    options = {"shots": 1, "shots_from": write_rows("shots.jsonl", [shot])} if shots else {}
    metrics, rows = scored(reference.folder, "choice", questions, **options)
    right = []
    for row in rows:
        context = "The cat sat\n\n" * shots + row["context"]
        sums = np.array([reference.ending(context, f" {choice}")[0] for choice in row["choices"]])
        assert row["log_likelihoods"] == pytest.approx(sums, abs=1e-3)
        right.append(
            [best.argmax() == row["label"] for best in (sums, sums / list(map(len, row["choices"])))]
        )
    assert [metrics["accuracy"], metrics["accuracy_norm"]] == pytest.approx(np.mean(right, axis=0))
    assert (
        scored(reference.folder, "choice", questions, scoring="normalised", **options)[0]["accuracy"]
        == metrics["accuracy_norm"]
    )


def test_shots_from_the_data_are_not_scored(reference):
    assert scored(reference.folder, "choice", task_rows.choice(9), shots=2)[0]["rows"] == 7


def test_choice_by_the_whole_passage(reference):
    question = {"context": "The ___ sees the dog[MASK].", "choices": ["cat", "old forest"], "label": 0}
    _, (row,) = scored(reference.folder, "choice", [question], scoring="passage")
    for loss, choice in zip(row["losses"], question["choices"], strict=True):
        ids = torch.tensor(
            [[*reference.ids(f"The {choice} sees the dog."), reference.tokenizer.eos_token_id]]
        )
        assert loss == pytest.approx(reference.model(ids, labels=ids).loss.item(), abs=1e-4)


def test_label_words_with_a_causal_model(reference, command):
    words, data = {"bird": "wren", "pet": "cat", "wild": "old lynx"}, task_rows.classify(12)
    metrics, rows = scored(
        reference.folder, "classify", data, pattern="{text} The [MASK] sees", label_words=words
    )
    for row in rows:
        sums = torch.tensor(
            [reference.ending(row["text"] + " The", f" {word} sees")[0] for word in words.values()]
        )
        assert row["probabilities"] == pytest.approx(
            dict(zip(words, sums.softmax(0).tolist(), strict=True)), abs=1e-4
        )
    assert metrics["accuracy"] == np.mean([row["prediction"] == row["label"] for row in rows])
    options = ("--pattern={text} The [MASK] sees", "--label-words=bird=wren,pet=cat,wild=old lynx", "--json")
    assert json.loads(command("eval", reference.folder, "classify", "rows.jsonl", *options).stdout) == metrics
    assert scored(reference.folder, "classify", data, shots=1)[0]["rows"] == 11


def test_label_words_with_a_masked_model(base):
    words, data = {"bird": "wren", "pet": "cat", "wild": "the lynx"}, task_rows.classify(4)
    _, rows = scored(base(), "classify", data, pattern="{text} The [MASK] sees", label_words=words)
    model, tokenizer = (
        k.from_pretrained(base() / "model") for k in (hf.AutoModelForMaskedLM, hf.AutoTokenizer)
    )
    for row in rows:
        means = []
        for word in words.values():
            pieces = tokenizer(word, add_special_tokens=False).input_ids
            ids = torch.tensor(tokenizer(f"{row['text']} The {'[MASK]' * len(pieces)} sees").input_ids)
            chances = model(ids[None]).logits[0, ids == tokenizer.mask_token_id].log_softmax(dim=1)
            means.append(chances[range(len(pieces)), pieces].mean())
        assert list(row["probabilities"].values()) == pytest.approx(
            torch.stack(means).softmax(0).tolist(), abs=1e-4
        )


def test_perplexity_per_word_and_byte_with_its_error(reference):
    texts = support.stories(12, seed=3)
    metrics, rows = scored(reference.folder, "perplexity", texts, context=9, stride=4)
    nats, counts = (np.array([row[name] for row in rows]) for name in ("log_likelihood", "tokens"))
    assert metrics["word_perplexity"] == pytest.approx(math.exp(-nats.sum() / len(" ".join(texts).split())))
    assert metrics["byte_perplexity"] == pytest.approx(math.exp(-nats.sum() / len("".join(texts).encode())))
    drawn = np.random.default_rng(0).integers(12, size=(4000, 12))
    assert metrics["loss_stderr"] == pytest.approx(np.std(nats[drawn].sum(1) / counts[drawn].sum(1)), rel=0.2)
    assert "loss_stderr" not in scored(reference.folder, "perplexity", texts[:1])[0]


def test_the_wikitext_protocol(reference):
    text = " = = The cat = = \n The dog 's 1 @,@ 000 ( N ° ) toads ' \" wren \" . \n"
    plain = " == The cat ==\nThe dog's 1,000 (N °) toads' \"wren\".\n"
    assert detokenize_wikitext(text) == plain
    ids = reference.ids(plain)
    ends = [min(len(ids) - 1, 40 + 32 * max(0, math.ceil((at - 40) / 32))) for at in range(len(ids))]
    nats = -sum(reference.score(ids[max(0, ends[at] - 40) : at + 1], 1)[0] for at in range(1, len(ids)))
    metrics = etude.eval(
        reference.folder, "perplexity", write("wiki.txt", text), wikitext=True, context=40, quiet=True
    )
    assert (metrics["stride"], metrics["tokens"], metrics["words"]) == (32, len(ids) - 1, 22)
    assert math.log(metrics["word_perplexity"]) == pytest.approx(nats / 22, rel=1e-4)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("lambada", {"stride": 3}, "--stride is for perplexity, not for lambada"),
        ("choice", {"scoring": "mean"}, "There is no scoring mean"),
        ("choice", {"shots": 3}, "too few rows for 3 shots"),
        ("tag", {}, "does not tag words"),
        ("classify", {"pattern": "{context.__class__}"}, "no field 'context.__class__'"),
        ("classify", {"pattern": "{context}", "label_words": {"a": "x", "b": "x"}}, "a word of its own"),
    ],
)
def test_faults_are_named(trained, task, options, message):
    with pytest.raises(etude.InputError, match=message):
        scored(
            trained(), task, [row | {"label": n % 2} for n, row in enumerate(task_rows.choice(3))], **options
        )


@pytest.mark.slow
def test_rows_are_scored_tensor_parallel_and_a_fault_is_told_once(trained):
    questions = task_rows.choice(9)
    _, alone = scored(trained(), "choice", questions, shots=1)
    for ours, theirs in zip(scored(trained(), "choice", questions, shots=1, tensor=2)[1], alone, strict=True):
        assert ours["log_likelihoods"] == pytest.approx(theirs["log_likelihoods"], abs=1e-4)
    ended = support.run("eval", trained().folder, "choice", write("bad.jsonl", "{}"), "--tensor=2")
    assert (ended.returncode, ended.stderr.count("Error")) == (2, 1)
    assert "which column holds the choices" in ended.stderr
