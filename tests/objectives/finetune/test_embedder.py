"""Embedders: their losses, scores and exports beside those of sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from post_training import objective_of
from scipy.stats import pearsonr, spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules

import etude
from etude.testing.comparing import gradients, series
from etude.testing.tiny import ONE_GRADIENT
from etude.utils.rng import Stream

import bases
import support
import task_rows
from support import worst_relative_error, write, write_rows

_TEXTS = list(dict.fromkeys(support.stories(60)))
TRIPLETS = [dict(zip(("anchor", "positive", "negative"), _TEXTS[at::12], strict=False)) for at in range(8)]
SCORED = task_rows.scored_pairs(8)


def encoder():
    bases.saved(bases.small(hf.BertModel), bases.word_pieces())


def decoder():
    tokenizer = bases.byte_level()
    tokenizer.chat_template = "{% for message in messages %}<s>{{ message.content }}{% endfor %}"
    bases.saved(bases.small(hf.LlamaForCausalLM), tokenizer)


def on_the_backend():
    bases.saved(bases.small(hf.MPNetModel), bases.word_pieces())


def with_modules():
    encoder()
    torch.manual_seed(0)
    steps = [modules.Pooling(32, "mean", include_prompt=False), modules.Dense(32, 24)]
    prompts = {"query": "cat near ", "passage": "dog "}
    SentenceTransformer(
        modules=[modules.Transformer("start", max_seq_length=40), *steps], prompts=prompts
    ).save("start")


def settings_for(rows, **changes):
    data = rows if isinstance(rows, Path) else write_rows("rows.jsonl", rows)
    fixed = {"model.pretrained": "start", "data.train": data, "data.valid": 0, "model.dropout": 0}
    training = {"train.steps": 2, "train.batch_size": 8, "train.device": "cpu", "train.precision": "fp32"}
    return fixed | training | changes


def matryoshka(model):
    return losses.MatryoshkaLoss(model, losses.MultipleNegativesRankingLoss(model), [32, 16, 4])


LOSSES = {
    "pairs": (
        [{"query": r["anchor"], "passage": r["positive"]} for r in TRIPLETS],
        {},
        losses.MultipleNegativesRankingLoss,
    ),
    "triplets": (TRIPLETS, {}, losses.MultipleNegativesRankingLoss),
    "matryoshka": (TRIPLETS, {"objective.matryoshka": [4, 16]}, matryoshka),
    "cosent": (SCORED, {}, losses.CoSENTLoss),
    "mse": (SCORED, {"objective.loss": "mse"}, losses.CosineSimilarityLoss),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_its_gradients_equal_the_librarys_in_micro_batches(name):
    rows, options, make_loss = LOSSES[name]
    encoder()
    model = SentenceTransformer("start", device="cpu").eval()
    columns = [[row[column] for row in rows] for column in rows[0] if column != "score"]
    scores = torch.tensor([row.get("score", 0) / 5 for row in rows])
    loss = make_loss(model)([model.preprocess(column) for column in columns], scores)
    loss.backward()

    run = support.train(
        settings_for(rows, **options | ONE_GRADIENT | {"train.micro_batch_size": 3}), "embedder"
    )
    assert series(run, "train/loss")[1] == pytest.approx(loss.item(), rel=1e-5)
    theirs = model[0].auto_model.embeddings.word_embeddings.weight.grad
    ours = gradients(run)["model.transformer.embeddings.tokens.weight/mean"] / (1 - 0.9)
    assert worst_relative_error({"": ours}, {"": theirs}) < 1e-4


def test_both_passes_over_a_micro_batch_draw_the_same_dropout(monkeypatch):
    from etude.objectives.finetune.embedder import Embedder

    encoder()
    seen, forward = {True: [], False: []}, Embedder.forward

    def recording(self, batch, carried):
        output = forward(self, batch, carried)
        seen[torch.is_grad_enabled()].append(output.features["anchors"].detach())
        return output

    monkeypatch.setattr(Embedder, "forward", recording)
    support.train(
        settings_for(TRIPLETS, **{"model.dropout": 0.3, "train.micro_batch_size": 3, "train.steps": 1}),
        "embedder",
    )
    assert [len(seen[True]), len(seen[False])] == [3, 2]
    torch.testing.assert_close(seen[True][1:], seen[False])


def test_a_text_that_matches_a_row_is_no_negative_of_it():
    encoder()
    a, b, c, d, e = _TEXTS[:5]
    rows = [
        {"anchor": a, "positive": b},
        {"anchor": a, "positive": c},
        {"anchor": d, "positive": b},
        {"anchor": e, "positive": a},
    ]
    objective = objective_of("embedder", settings_for(rows))
    (examples,) = objective.splits().sources
    loss = objective.compare(objective(objective.collate(examples, [Stream(0)] * 4), {}).features).terms[
        "loss"
    ]
    vectors = dict(
        zip(_TEXTS, SentenceTransformer("start").encode(_TEXTS[:5], normalize_embeddings=True), strict=False)
    )
    by_hand = [(a, [b]), (a, [c]), (d, [b, c, a]), (e, [a, b, c, b])]  # each with its positive first
    logits = [20 * np.array([vectors[anchor] @ vectors[text] for text in texts]) for anchor, texts in by_hand]
    assert loss.item() == pytest.approx(sum(np.logaddexp.reduce(own) - own[0] for own in logits), rel=1e-4)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (encoder, {"objective.query_prompt": "the cat ", "objective.document_prompt": "the barn "}),
        (encoder, {"objective.pooling": "first", "model.lora.rank": 4}),
        (decoder, {}),
        (decoder, {"model.lora.rank": 4, "objective.query_prompt": "Find: "}),
        (on_the_backend, {}),
        (with_modules, {}),
    ],
)
def test_an_export_gives_the_vectors_that_were_trained_in_both_libraries(make, options):
    make()
    settings = settings_for(TRIPLETS, **options | {"optim.lr": 0.01})
    run = support.train(settings, "embedder")
    further = settings | {"model.pretrained": run.folder, "model.lora.rank": None}
    objective = objective_of(
        "embedder", {key: value for key, value in further.items() if "objective" not in key}
    )
    (examples,) = objective.splits().sources
    trained = objective.eval()(objective.collate(examples, [Stream(0)] * 8), {}).features
    folders = ["model", "checkpoints", *(["adapter"] if "model.lora.rank" in options else [])]
    for role, prompt, column in (("anchors", "query", "anchor"), ("positives", "document", "positive")):
        texts, expected = [row[column] for row in TRIPLETS], trained[role].detach().numpy()
        for folder in (Path(run.folder, name) for name in folders):
            if folder.name == "checkpoints":
                folder = max(folder.iterdir())
            else:
                theirs = SentenceTransformer(str(folder), device="cpu")
                named = "passage" if make is with_modules and prompt == "document" else prompt
                np.testing.assert_allclose(theirs.encode(texts, prompt_name=named), expected, atol=2e-5)
            np.testing.assert_allclose(
                etude.embed(folder, texts, prompt=prompt, quiet=True), expected, atol=2e-5
            )
    for name in ("query", "document"):
        if prompt := options.get(f"objective.{name}_prompt"):
            assert theirs.prompts[name] == prompt


def test_a_decoder_pools_an_end_token_that_it_adds():
    decoder()
    model = SentenceTransformer(
        str(support.train(settings_for(TRIPLETS), "embedder").folder / "model"), device="cpu"
    )
    assert model.preprocess(["The cat"])["input_ids"][0, -1] == model.tokenizer.eos_token_id
    assert model[1].pooling_mode == "lasttoken"


def test_retrieval_scores_equal_the_librarys_in_a_run_and_in_eval():
    with_modules()
    rows = [{"query": _TEXTS[at % 9], "pos": [_TEXTS[10 + at]], "neg": [_TEXTS[30 + at]]} for at in range(14)]
    test = write_rows("test.jsonl", rows)
    corpus = {text: text for row in rows for text in row["pos"] + row["neg"]}
    relevant = {row["query"]: {own["pos"][0] for own in rows if own["query"] == row["query"]} for row in rows}
    prompts = {"query_prompt_name": "query", "corpus_prompt_name": "passage"}
    evaluator = evaluation.InformationRetrievalEvaluator(
        {q: q for q in relevant}, corpus, relevant, mrr_at_k=[28], **prompts
    )
    theirs = evaluator(SentenceTransformer("start", device="cpu"))
    names = {"recall_at_1": "recall@1", "recall_at_10": "recall@10", "mrr": "mrr@28", "ndcg_at_10": "ndcg@10"}
    expected = {ours: pytest.approx(theirs[f"cosine_{name}"]) for ours, name in names.items()}
    scores = etude.eval("start", "retrieval", test, quiet=True)
    assert {name: scores[name] for name in names} == expected
    train = [{"query": f"{row['query']} cat", "pos": row["pos"], "neg": []} for row in rows]
    run = support.train(settings_for(train, **{"data.test": test, "optim.lr": 0}), "embedder")
    assert {name: run.metrics[f"test/{name}"] for name in names} == expected


@pytest.mark.parametrize("dimensions", [None, 8])
def test_similarity_is_scipys_correlation(dimensions):
    encoder()
    rows, model = task_rows.scored_pairs(40), SentenceTransformer("start", truncate_dim=dimensions)
    first, second = (
        model.encode([row[f"sentence{at}"] for row in rows], normalize_embeddings=True) for at in (1, 2)
    )
    cosines, given = (first * second).sum(axis=1), [row["score"] for row in rows]
    scores = etude.eval("start", "similarity", rows, dimensions=dimensions, quiet=True)
    assert scores["spearman"] == pytest.approx(spearmanr(cosines, given)[0], abs=1e-3)
    assert scores["pearson"] == pytest.approx(pearsonr(cosines, given)[0], abs=1e-4)


def test_a_model_that_gives_every_text_one_vector_finds_nothing():
    encoder()
    bases.edit_weights("start", {"encoder.layer.1.output.LayerNorm.weight": torch.zeros(32)})
    rows = [{"anchor": f"cat {animal}", "positive": f"dog {animal}"} for animal in support.ANIMALS]
    assert etude.eval("start", "retrieval", rows, quiet=True)["recall_at_1"] == 0


FORMS = {
    "lists": lambda: [
        {"query": r["anchor"], "pos": [r["positive"]], "neg": [r["negative"]]} for r in TRIPLETS
    ],
    "passages": lambda: [
        {
            "query": r["anchor"],
            "positive_passages": [{"title": "", "text": r["positive"]}],
            "negative_passages": [{"text": r["negative"]}],
        }
        for r in TRIPLETS
    ],
    "a sheet": lambda: write(
        "rows.csv",
        pd.DataFrame(TRIPLETS)
        .set_axis(["Question", "Answer", "Negative 1"], axis=1)
        .assign(negative_2="")
        .to_csv(index=False),
    ),
    "lists in a sheet": lambda: write(
        "rows.csv",
        pd.DataFrame([r | {"negative": json.dumps([r["negative"]])} for r in TRIPLETS]).to_csv(index=False),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_rows_gives_the_same_triplets(form):
    encoder()
    expected = [(row["anchor"], [row["positive"]], [row["negative"]], None) for row in TRIPLETS]
    assert objective_of("embedder", settings_for(FORMS[form]())).records.train == expected


@pytest.mark.parametrize("labels", [(0, 1, 2), ("entailment", "neutral")])
def test_classes_are_not_taken_for_scores(labels):
    encoder()
    rows = [
        {"premise": r["anchor"], "hypothesis": r["positive"], "label": labels[at % len(labels)]}
        for at, r in enumerate(TRIPLETS)
    ]
    with pytest.raises(etude.DataError, match="'label' seems to hold classes"):
        support.train(settings_for(rows), "embedder")


def test_pairs_that_are_labelled_as_no_match_are_no_positives():
    encoder()
    rows = [
        {"anchor": r["anchor"], "positive": r["positive"], "label": at % 2} for at, r in enumerate(TRIPLETS)
    ]
    assert [each.score for each in objective_of("embedder", settings_for(rows)).records.train] == [0, 1] * 4
    named = [{"sentence1": "a", "sentence2": text, "gold_label": "neutral"} for text in _TEXTS]
    with pytest.raises(etude.DataError, match="'gold_label' seems to hold classes"):
        support.train(settings_for(named), "embedder")


def test_a_column_that_may_say_which_pairs_match_is_never_passed_over():
    encoder()
    pairs = [{"query": row["anchor"], "document": row["positive"]} for row in TRIPLETS]
    known, unknown = ([row | {name: at % 2} for at, row in enumerate(pairs)] for name in ("relevance", "ok"))
    assert [each.score for each in objective_of("embedder", settings_for(known)).records.train] == [0, 1] * 4
    with pytest.raises(etude.DataError, match="'ok' may say which pairs match"):
        objective_of("embedder", settings_for(unknown))
    named = settings_for(unknown, **{"data.text_column": ["query", "document"]})
    assert {each.score for each in objective_of("embedder", named).records.train} == {None}


def test_both_texts_of_scored_pairs_keep_their_prompt_in_the_library():
    encoder()
    rows = [
        {"text1": row["anchor"], "text2": row["positive"], "score": at} for at, row in enumerate(TRIPLETS)
    ]
    run = support.train(settings_for(rows, **{"objective.query_prompt": "the cat "}), "embedder")
    model = SentenceTransformer(str(run.folder / "model"), device="cpu")
    for encode in (model.encode, model.encode_query, model.encode_document):
        np.testing.assert_allclose(encode("barn"), model.encode("the cat barn", prompt=""), atol=1e-6)


@pytest.mark.parametrize(("documents", "are_apart"), [(300, True), (8, False)])
def test_many_documents_with_several_queries_each_stay_in_one_split(documents, are_apart):
    encoder()
    rows = [{"query": f"cat {at}", "passage": f"dog {at % documents}"} for at in range(900)]
    splits = objective_of("embedder", settings_for(rows, **{"data.valid": 0.1})).records.splits
    train, valid = (
        {own.positives[0] for part in splits[name].values() for own in part} for name in ("train", "valid")
    )
    assert valid and train.isdisjoint(valid) == are_apart


def test_a_default_prompt_is_not_that_of_documents():
    encoder()
    model = SentenceTransformer("start", prompts={"query": "cat near "}, default_prompt_name="query")
    model.save("prompted")
    for name, encode in (("document", model.encode_document), (None, model.encode)):
        ours = etude.embed("prompted", _TEXTS[:3], prompt=name, quiet=True)
        np.testing.assert_allclose(ours, encode(_TEXTS[:3]), atol=1e-5)
