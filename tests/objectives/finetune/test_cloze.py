"""Patterns, the scores of candidates, continuous prompts, and the recipe."""

import json
import math
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import etude
from etude.data.collate import ScoredInputs
from etude.data.io.columns import ColumnChoice
from etude.data.io.rows import Row
from etude.data.text.masking import Span
from etude.hf.backend.model import HFModel
from etude.model.lazy_weights import materialize
from etude.objectives.finetune.cloze import cloze_losses
from etude.tasks.cloze import Blank, ClozeOptions, Pattern, find_cloze_task
from etude.tasks.cloze_scoring import Candidates

import task_rows
from support import (
    find_checkpoint,
    load_tensors,
    random_model,
    randomise,
    read_metrics,
    slow,
    train,
    train_distributed,
    write,
    write_rows,
)

BLANKS = [
    Blank([20, 21, 22], [23, 24], [[30], [31, 32, 33], [34], [35, 36]]),
    Blank([25], [26, 27, 28, 29], [[37, 38], [39, 40]]),
]
WORDS = {"objective__pattern": "{text} the [MASK]", "objective__label_words": "bird=wren,pet=cat,wild=toad"}
LONG = {"train__steps": 150, "train__patience": 0}


def scores_of(model, blanks=BLANKS, penalty=0.0, ends_at_blank=True, network=None):
    network = network or model.network
    return Candidates.of(blanks, network, model.tokenizer, ends_at_blank).scores(network, penalty)


def by_reference(score):
    rows = [[score(blank, ids) for ids in blank.candidates] for blank in BLANKS]
    return torch.tensor([row + [-math.inf] * (4 - len(row)) for row in rows])


def both_ways(folder, kind):
    model = etude.load(folder, device="cpu", quiet=True)
    config = json.loads((folder / "config.json").read_text())
    return model, [
        model.network,
        materialize(HFModel.from_saved(nullcontext(folder), config, kind)[0]).eval(),
    ]


def test_a_masked_model_gets_a_mask_for_each_token(base):
    model, networks = both_ways(base("bert") / "model", "masked")
    theirs, mask = (
        transformers.AutoModelForMaskedLM.from_pretrained(model.source),
        model.tokenizer.special_id("mask"),
    )

    def score(blank, ids):
        row = [
            model.tokenizer.start_id,
            *blank.before,
            *[mask] * len(ids),
            *blank.after,
            model.tokenizer.end_id,
        ]
        chances = theirs(torch.tensor([row])).logits[0, 1 + len(blank.before) :].log_softmax(dim=1)
        return chances[range(len(ids)), ids].sum().item() / len(ids) ** 0.5

    for network in networks:
        torch.testing.assert_close(scores_of(model, penalty=0.5, network=network), by_reference(score))


@pytest.mark.parametrize("ends_at_blank", [True, False])
def test_a_causal_model_scores_what_follows_only_if_the_row_has_a_say_in_it(base, ends_at_blank):
    model, networks = both_ways(base("gpt") / "model", "causal")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model.source)

    def score(blank, ids):
        ids = ids + blank.after * (not ends_at_blank)
        chances = (
            theirs(torch.tensor([blank.before + ids])).logits[0, len(blank.before) - 1 :].log_softmax(dim=1)
        )
        return chances[range(len(ids)), ids].sum().item()

    for network in networks:
        ours = scores_of(model, ends_at_blank=ends_at_blank, network=network)
        torch.testing.assert_close(ours, by_reference(score), atol=1e-4, rtol=0)


def test_an_infilling_model_scores_each_candidate_as_part_b_from_its_start_mark(base):
    model = random_model(base("glm"))

    def score(blank, ids):
        sample = np.array([model.marks.start, *blank.before, *ids, *blank.after, model.marks.end])
        span = Span(1 + len(blank.before), 1 + len(blank.before) + len(ids))
        inputs = ScoredInputs.of([model.marks.build_row(sample, [span], "short")])
        assert inputs.tokens[inputs.scored[0]] == model.marks.span_start
        return (
            -model.network.loss(inputs.tokens, inputs.layout, inputs.targets, inputs.scored)
            .each[:-1]
            .sum()
            .item()
        )

    torch.testing.assert_close(scores_of(model), by_reference(score), atol=1e-4, rtol=0)


@pytest.mark.parametrize("recipe", ["bert", "gpt", "glm", "xl"])
def test_padding_changes_no_score_and_other_logits_no_prediction(base, recipe):
    model = random_model(base(recipe))
    torch.testing.assert_close(scores_of(model)[1, :2], scores_of(model, BLANKS[1:])[0], atol=1e-4, rtol=0)
    single = [Blank([20, 21], [22], [[30], [31], [32]])]
    before = scores_of(model, single)
    model.network.head.register_forward_hook(
        lambda _, inputs, logits: logits + 9 * (torch.arange(logits.size(1)) > 32)
    )
    after = scores_of(model, single)
    assert (after < before - 1).all()
    torch.testing.assert_close(after.softmax(dim=1), before.softmax(dim=1))


@pytest.mark.parametrize("penalty", [0, 1])
@pytest.mark.parametrize("recipe", ["bert", "gpt"])
def test_a_normaliser_that_cancels_gives_other_tokens_no_gradient(base, recipe, penalty):
    model = random_model(base(recipe))

    def gradient(blanks, only_compared):
        scores = Candidates.of(blanks, model.network, model.tokenizer, True).scores(
            model.network, penalty, only_compared
        )
        loss = cloze_losses(scores, torch.tensor([1] * len(blanks)), "cross_entropy").sum()
        return torch.autograd.grad(
            loss, model.network.head.bias if recipe == "bert" else model.network.head.weight
        )[0]

    torch.testing.assert_close(gradient(BLANKS, True), gradient(BLANKS, False))
    touched = gradient([Blank([20, 21], [22], [[30], [31], [32]])], True).nonzero()[:, 0]
    assert touched.unique().tolist() == [30, 31, 32]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("cross_entropy", math.log(1 + math.exp(0.5) + math.exp(-3))),
        ("hinge", 1.5),
        ("generative", 1.0),
        ("mix", math.log(1 + math.exp(0.5) + math.exp(-3)) + 1.0),
    ],
)
def test_the_losses_by_hand(loss, expected):
    scores = torch.tensor([[-0.5, -1.0, -4.0, -math.inf]], requires_grad=True)
    found = cloze_losses(scores, torch.tensor([1]), loss)
    found.backward()
    assert found.item() == pytest.approx(expected) and scores.grad.isfinite().all()


@pytest.fixture
def tokenizer(base):
    return etude.load(base("glm"), quiet=True).tokenizer


def test_fields_are_columns_and_a_rows_text_stays_text(tokenizer):
    pattern = Pattern("[PROMPT] {a.b}{__import__('os')} [PROMPT:2] is [MASK] [PROMPT]{n}", "KEY")
    row = Row(Path("t.csv"), 2, {"a.b": "{n} [MASK]", "__import__('os')": "[PROMPT]", "n": 7})
    blank = pattern.encode(tokenizer, pattern.fields(row), ["cat", "a dog"])
    assert [token for token in blank.before + blank.after if token < 0] == [-1, -2, -3, -4]
    texts = [tokenizer.decode([t for t in ids if t >= 0]) for ids in (*blank[:2], *blank.candidates)]
    assert texts == [" {n} [MASK][PROMPT] is", "7", " cat", " a dog"]
    with pytest.raises(etude.DataError, match=r"t\.csv, line 2: no field 'other'.*Set KEY"):
        Pattern("{other}", "KEY").fields(row)


@pytest.mark.parametrize("long", [" ".join(["cat"] * 99), "語" * 99])
def test_the_longest_field_is_cut_and_the_pattern_stays(tokenizer, long):
    blank = Pattern("{a} sees [MASK] the {b}.", "KEY").encode_within(
        tokenizer, {"a": long, "b": "dog"}, ["it"], 20
    )
    assert blank.truncated and 17 <= blank.length <= 20
    assert tokenizer.decode(blank.before).endswith(f"{long[:3][-1]} sees")
    assert tokenizer.decode(blank.after) == " the dog."


@pytest.mark.parametrize(
    ("columns", "options", "pattern", "words"),
    [
        ({"sentence": "ab", "label": "10"}, {}, "{sentence} It was [MASK].", ["terrible", "great"]),
        (
            {"text": "abc", "label": ["POS", "neutral", "neg"]},
            {},
            "{text} It was [MASK].",
            ["terrible", "okay", "great"],
        ),
        ({"text": "abcde", "label": "12345"}, {"preset": "sentiment"}, "{text} It was [MASK].", 5),
        (
            {"text": "ab", "label": ["world_news", "art"]},
            {},
            "{text} This is about [MASK].",
            ["art", "world news"],
        ),
        (
            {"sentence1": "ab", "sentence2": "cd", "label": ["not_entailment", "entailment"]},
            {},
            '"{sentence2}"? [MASK], "{sentence1}"',
            ["Yes", "No"],
        ),
        ({"context": "a", "choices": [["b", "c"]], "label": [0]}, {}, "{context} [MASK]", []),
        (
            {"premise": "a", "question": ["cause"], "choice1": "b", "choice2": "c", "label": [0]},
            {},
            "{premise} The {question}: [MASK]",
            [],
        ),
    ],
)
def test_shipped_patterns(columns, options, pattern, words):
    cells = zip(*columns.values(), strict=True)
    rows = [Row(Path("t.csv"), 2, dict(zip(columns, own, strict=True))) for own in cells]
    task = find_cloze_task(
        rows, ClozeOptions(**options), ColumnChoice(None, "TEXT"), ColumnChoice(None, "LABEL")
    )
    assert (task.text, len(task.words) if isinstance(words, int) else task.words) == (pattern, words)


def predictions_in(run):
    return [json.loads(line) for line in (run.folder / "predictions.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("model", ["gpt", *slow("bert", "glm")])
def test_it_learns_and_its_predictions_are_those_of_the_other_commands(tune, model):
    test = task_rows.file_of("classify", 21, seed=1)
    words = WORDS | {"objective__label_words": "bird=wren,pet=cat and dog,wild=toad"}
    seed = int(model == "bert")  # from some seeds, so small an encoder settles on merging two classes
    run = tune("cloze", "classify", model, data__test=test, eval__every=30, seed=seed, **words, **LONG)
    assert run.metrics["test/accuracy"] > 0.9
    written, predicted = predictions_in(run), etude.predict(run, test, quiet=True)
    assert [row["text"] for row in written] == [row["text"] for row in task_rows.classify(21, seed=1)]
    for ours, theirs in zip(written, predicted, strict=True):
        assert ours == theirs | {"probabilities": pytest.approx(theirs["probabilities"], abs=1e-4)}
    assert etude.eval(run, "classify", test, quiet=True)["macro_f1"] == pytest.approx(
        run.metrics["test/macro_f1"]
    )
    renamed = write("other.csv", "Review,id\nThe wren sees the barn.,1\n")
    assert etude.predict(run, renamed, quiet=True)[0]["prediction"] == "bird"


def test_choices_and_the_validation_rows_predictions(tune):
    valid = task_rows.file_of("choice", 15, seed=1)
    run = tune("cloze", "choice", "glm", data__valid=valid, objective__length_penalty=1, train__steps=40)
    metrics = etude.eval(run, "choice", valid, quiet=True)
    assert metrics["accuracy"] == run.metrics["valid/accuracy"] == 1
    assert [row["choice"] for row in predictions_in(run)] == [
        r["choices"][r["label"]] for r in task_rows.choice(15, 1)
    ]


@pytest.mark.parametrize(
    ("model", "encoder", "family"),
    [("bert", "lstm", None), ("gpt2", "mlp", "transformers"), ("glm", "none", None)],
)
def test_prompts_alone_train_when_the_backbone_is_frozen(base, tune, model, encoder, family):
    settings = {"objective__prompts": 3, "objective__prompt_encoder": encoder, "model__freeze": "all"}
    settings |= {"model__family": family} if family else {}
    run = tune("cloze", "classify", model, train__steps=15, optim__lr=0.02, **WORDS, **settings)
    assert all(
        ".cloze.prompts." in name and moment.any() for name, moment in load_tensors(run, "optimizer").items()
    )
    start, exported, live = (
        etude.load(each, quiet=True) for each in (base(model), run, find_checkpoint(run))
    )
    assert all(
        torch.equal(value, exported.network.state_dict()[n])
        for n, value in start.network.state_dict().items()
    )
    chances = [each.predict(["The cat sees the barn."])[0]["probabilities"] for each in (exported, live)]
    assert chances[0] == pytest.approx(chances[1], abs=1e-4)
    randomise(exported.network.transformer)  # so small a model pays its context little heed
    chances = [exported.predict(["The cat sees the barn."])[0]["probabilities"]]
    exported.network.cloze.prompts.vectors.data.zero_()
    assert exported.predict(["The cat sees the barn."])[0]["probabilities"] != pytest.approx(
        chances[0], abs=1e-4
    )


def test_prompts_start_between_a_label_word_and_another_token(tune):
    settings = {
        "objective__prompts": 6,
        "objective__prompt_encoder": "none",
        "optim__lr": 0,
        "train__steps": 1,
    }
    model = etude.load(tune("cloze", "classify", **WORDS, **settings), quiet=True)
    table = model.network.token_embedding.weight.detach()
    words = table[[id_ for word in ("wren", "cat", "toad") for id_ in model.tokenizer.encode(word)[1:-1]]]
    for vector in model.network.cloze.prompts.vectors.detach():
        ways, way = table[:, None] - words, vector - words  # [tokens, words, width], [words, width]
        shares = ((ways * way).sum(dim=2) / ways.square().sum(dim=2).clamp_min(1e-12)).clamp(0, 1)
        assert (shares[..., None] * ways - way).norm(dim=2).min() < 1e-5


@pytest.mark.parametrize("model", ["bert", "gpt", "glm"])
def test_infilling_batches_take_the_place_of_cloze_ones(tune, model):
    settings = {"objective__infilling_ratio": 0.5, "train__steps": 12, "log__every": 1}
    steps = [
        row
        for row in read_metrics(tune("cloze", "classify", model, **WORDS, **settings))
        if "train/lr" in row
    ]
    assert [("train/cloze_loss" in row, "train/infilling_loss" in row) for row in steps] == 4 * [
        *((True, False), (False, True), (True, False))
    ]
    assert all(
        row["train/loss"] == row.get("train/cloze_loss", row.get("train/infilling_loss")) > 0 for row in steps
    )


@pytest.mark.slow
def test_predictions_from_two_processes_come_once_and_in_order(base):
    test = task_rows.file_of("classify", 21, seed=1)
    settings = {
        "model.pretrained": base("bert"),
        "data.train": task_rows.file_of("classify"),
        "data.test": test,
    }
    settings |= {key.replace("__", "."): value for key, value in WORDS.items()} | {"train.steps": 1}
    train_distributed(2, [("cloze", settings | {"out": "two", "train.batch_size": 5, "train.device": "cpu"})])
    rows = [json.loads(line) for line in Path("two/predictions.jsonl").read_text().splitlines()]
    assert [row["text"] for row in rows] == [row["text"] for row in task_rows.classify(21, seed=1)]


def test_a_recipe_file_and_the_command_line_keep_words_as_typed(base, command):
    rows = write_rows(
        "rows.jsonl", [{"text": row["text"], "label": row["label"] == "pet"} for row in task_rows.classify()]
    )
    recipe = write("my.yaml", "extends: cloze\nobjective:\n  label_words: {true: Yes, false: No}\n")
    words = f"model.pretrained={base('gpt')}", f"data.train={rows}", "train.steps=2", "out=run"
    for more in (["train.stop_at=1"], []):
        ended = command("train", recipe, *words, "objective.pattern={text} is it [MASK]", *more)
        assert ended.returncode == 0, ended.stderr
    assert "run/predictions.jsonl" in ended.stdout
    task = etude.load("run", quiet=True).network.cloze.task
    assert (task.text, task.labels, task.words) == ("{text} is it [MASK]", ["true", "false"], ["Yes", "No"])


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("bert", {"objective__pattern": "[MASK] {text} [MASK]"}, "at most one"),
        ("bert", {"objective__pattern": "{review} [MASK]"}, r"line 1: no field 'review'.*objective\.pattern"),
        ("bert", {"objective__label_words": "bird=wren,pet=cat"}, r"line \d+: the label 'wild'"),
        ("bert", {"objective__label_words": "bird=cat,pet=cat,wild=toad"}, "the same tokens"),
        ("bert", {"objective__label_words": "bird=語,pet=cat,wild=toad"}, "cannot spell"),
        ("bert", {"phases": [{"share": 1, "objective.pattern": "{text}"}]}, "cannot change from phase"),
        ("bert", {"data__seq_len": 3}, "leaves no room"),
        ("gpt", {"objective__pattern": "{text} [MASK] [PROMPT]"}, "cannot see it"),
        ("gpt", {"model__freeze": "all", "objective__infilling_ratio": 1}, "trains the backbone"),
    ],
)
def test_refusals(tune, model, change, message):
    with pytest.raises(etude.InputError, match=message):
        tune("cloze", "classify", model, **WORDS | change)


def test_a_pair_under_other_names_keeps_its_order(tune):
    rows = [
        {"premise": r["text"], "hypothesis": "it sees", "label": r["label"] == "pet"}
        for r in task_rows.classify()
    ]
    run = tune("cloze", write_rows("pairs.jsonl", rows), "gpt", train__steps=1)
    model, texts = random_model(run), ["The cat sees the barn.", "The dog wakes."]
    own, renamed, swapped = (
        model.predict([dict(zip(names, texts, strict=True))])[0]["probabilities"]
        for names in (("premise", "hypothesis"), ("sentence1", "sentence2"), ("hypothesis", "premise"))
    )
    assert own == renamed != swapped
    with pytest.raises(etude.InputError, match="give --pattern too"):
        etude.eval(run, "classify", "pairs.jsonl", label_words={"true": "a", "false": "b"}, quiet=True)


def test_a_branch_keeps_each_step_of_one_kind_and_its_pattern(tune):
    settings = {"objective__infilling_ratio": 1, "train__steps": None, "train__epochs": 0.1, "log__every": 1}
    parent = tune("cloze", "classify", **WORDS, **settings)
    longer = {"train.branch_from": parent, "train.epochs": 0.3, "train.micro_batch_size": 1, "log.every": 1}
    steps = [row for row in read_metrics(train(longer, "cloze")) if "train/lr" in row]
    assert {("train/cloze_loss" in row) + ("train/infilling_loss" in row) for row in steps} == {1}
    with pytest.raises(etude.ConfigError, match=r"objective\.preset is None in train\.branch_from"):
        train(longer | {"objective.preset": "topic"}, "cloze")


def test_a_new_infilling_model_gets_its_marks(tiny):
    run = train(tiny | {"data.train": task_rows.file_of("choice"), "model.family": "glm"}, "cloze")
    assert etude.load(run, quiet=True).marks
