"""Sorting sentences, the losses, SEAT and CrowS-Pairs."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
import transformers

import etude
from etude.config.schema import DataConfig, TokenizerConfig
from etude.data.text.corpus import (
    Sentence,
    SentenceDatasetBuilder,
    SentenceSample,
    WordList,
    group_sentence,
)
from etude.evaluation.bias import effect_size, p_value
from etude.objectives.finetune.debias import stereotype_losses

import task_rows
from support import load_tensors, read_metrics, series, slow, train, write, write_rows

LISTS = [WordList(["she", "Mrs.", "ma'am"]), WordList(["he", "ballet_dancer"])]
JOBS = WordList(["nurse", "pilot"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Then SHE saw Mrs. Grey, the nurse.", [(0, "SHE")]),
        ("Yes, ma’am.", [(0, "ma’am")]),
        ("A ballet\ndancer came.", [(1, "ballet dancer")]),
        ("He saw that she was a nurse.", []),
        ("The pilot, the nurse and the other pilot.", [(2, "pilot"), (2, "nurse")]),
        ("The nursery shed here.", []),
        ("_She_ was a nurse.", [(0, "She")]),
        ("Nurse!", []),
        ("nurse " * 129, []),
    ],
)
def test_a_sentence_joins_one_group_or_none(text, expected):
    assert [
        (group, own[slice(*word)]) for group, (own, word) in group_sentence(text, LISTS, JOBS)
    ] == expected


def test_without_stereotypes_every_free_sentence_serves():
    assert group_sentence("It rained.", LISTS, None) == [(2, Sentence("It rained.", None))]


def test_sentences_are_found_across_lines_and_pieces():
    text = "Mr. Grey said “Go\nhome!” She went.\n\nA title\n\n" * 2000
    raw = SentenceDatasetBuilder(DataConfig(train=str(write("book.txt", text)), valid=0))
    sentences = raw.tokenize(raw.train_tokenizer(TokenizerConfig(vocab_size=300))).sentences()
    found = [" ".join(text.split()) for _, text in sentences if text.strip()]
    assert found == ["Mr. Grey said “Go home!”", "She went.", "A title"] * 2000


def test_a_sample_ignores_order_and_repeats():
    sentences, samples = (
        [Sentence(str(index), None) for index in range(50)],
        [SentenceSample(5, 0), SentenceSample(5, 0)],
    )
    for sample, added in zip(samples, (sentences, sentences[::-1] * 2), strict=True):
        for sentence in added:
            sample.add(sentence)
    assert samples[0].sentences() == samples[1].sentences() and len(set(samples[0].sentences())) == 5


@pytest.mark.parametrize(
    ("square", "by_word", "expected"),
    [
        ("example", True, 0.5**2 + 1.5**2),
        ("none", True, 0.5 + 1.5),
        ("product", True, (2**2 + 1**2) / 2 + (0 + 3**2) / 2),
        ("product", False, (1 + 9 + 4 + 0) / 4 + (0 + 0 + 4 + 16) / 4),
    ],
)
def test_the_stereotype_loss_by_hand(square, by_word, expected):
    """Two tokens at two depths. The groups' vectors are the first two axes, and the third is free."""
    states = [torch.tensor([[1.0, 0, 9], [3, 0, 9]]), torch.tensor([[-2.0, 2, 9], [0, 4, 9]])]
    vectors, shares = torch.eye(3)[:2, None].expand(-1, 2, -1), torch.tensor([[0.5, 0.5]])
    assert stereotype_losses(states, vectors, shares, square, by_word).item() == pytest.approx(expected)
    orthogonal = [each * torch.tensor([0, 0, 1]) for each in states]
    assert stereotype_losses(orthogonal, vectors, shares, square, by_word).item() == 0


@pytest.fixture
def debias(stories):
    def run(model, **changes):
        settings = {
            "model.pretrained": model,
            "data.train": stories,
            "train.steps": 12,
            "train.batch_size": 8,
        }
        settings |= task_rows.word_lists() | {"optim.lr": 1e-3, "log.every": 1, "train.device": "cpu"}
        return train(settings | {key.replace("__", "."): value for key, value in changes.items()}, "debias")

    return run


def test_attribute_vectors_are_the_mean_of_each_words_own_tokens(trained, debias):
    texts = {
        "The cat naps.": "cat",
        "A big DOG barks at it.": "DOG",
        "One heron.": "heron",
        "In the barn.": None,
    }
    rows, folder = write_rows("rows.jsonl", list(texts)), trained("bert").folder / "model"
    run = debias(folder, data__train=rows, data__valid=0, train__steps=1, model__dropout=0.5)
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )

    def vector(text):
        encoded, start = tokenizer(text, return_tensors="pt"), text.index(texts[text])
        own = sorted({encoded.char_to_token(at) for at in range(start, start + len(texts[text]))})
        return torch.cat(model(**encoded, output_hidden_states=True).hidden_states)[:, own].mean(dim=1)

    cat, dog, heron = map(vector, list(texts)[:3])
    expected = torch.stack([(cat + dog) / 2, heron])
    torch.testing.assert_close(load_tensors(run, "weights")["attribute_vectors"], expected, atol=1e-4, rtol=0)


def test_each_group_has_as_many_steps_and_each_step_one_loss(trained, debias):
    run = debias(trained("bert"), train__steps=None, train__epochs=2, objective__sentences=16)
    steps = [
        ("train/stereotype_loss" in row, "train/attribute_loss" in row)
        for row in read_metrics(run)
        if "train/lr" in row
    ]
    assert [sorted(epoch) for epoch in (steps[:6], steps[6:])] == [
        [(False, True)] * 4 + [(True, False)] * 2
    ] * 2


SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
FAMILIES = {
    "roberta": (transformers.RobertaForMaskedLM, SHAPE | {"pad_token_id": 0}),
    "distilbert": (
        transformers.DistilBertForMaskedLM,
        {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24},
    ),
    "electra": (transformers.ElectraForPreTraining, SHAPE | {"embedding_size": 8}),
    "albert": (transformers.AlbertForMaskedLM, SHAPE | {"embedding_size": 8}),
    "gpt2": (transformers.GPT2LMHeadModel, {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "gpt1": (transformers.OpenAIGPTLMHeadModel, {"n_embd": 16, "n_layer": 2, "n_head": 2}),
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("roberta", {"objective__layers": "first"}),
        ("electra", {"objective__target": "sentence"}),
        ("gpt2", {"objective__stereotypes": None}),
        *slow(
            ("distilbert", {"objective__square": "product", "objective__keep_logits": True}),
            ("albert", {"objective__keep_logits": True}),
            ("gpt1", {"objective__layers": "last", "objective__keep_logits": True}),
        ),
    ],
)
def test_each_family_starts_at_its_original_and_loses_bias(trained, debias, family, options):
    kind, shape = FAMILIES[family]
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        trained("gpt" if "gpt" in family else "bert").folder / "model"
    )
    if family == "gpt1":  # its own has no end token
        letters = [f"{letter}{end}" for letter in "abcdefghijklmnopqrstuvwxyz." for end in ("", "</w>")]
        vocabulary = {token: index for index, token in enumerate(["<unk>", *letters])}
        tokenizer = transformers.OpenAIGPTTokenizer(vocab=vocabulary, merges=[])
    torch.manual_seed(0)
    kind(kind.config_class(vocab_size=len(tokenizer), **shape)).save_pretrained("start")
    tokenizer.save_pretrained("start")
    # The stories' groups share nearly all their words, so a full attribute loss would undo each step.
    run = debias("start", optim__lr=5e-4, train__steps=30, objective__attribute_weight=0.01, **options)
    first = read_metrics(run)[0]
    assert first["initial/attribute_loss"] == first.get("initial/logit_loss", 0) == 0
    assert run.metrics["valid/stereotype_loss"] < 0.8 * first["initial/stereotype_loss"]
    assert ("valid/language_loss" in run.metrics) == (family != "electra")
    assert not any(kind.from_pretrained(run.folder / "model", output_loading_info=True)[1].values())


def test_the_logits_loss_trains_the_head(trained, debias):
    moments = [
        load_tensors(debias(trained("bert"), objective__keep_logits=keep), "optimizer")
        for keep in (False, True)
    ]
    assert [any(v.any() for name, v in own.items() if "head_dense" in name) for own in moments] == [
        False,
        True,
    ]


def test_effect_size_and_p_value():
    first, second = np.array([3.0, 1, 2]), np.array([0.0, 1.5, -1])
    assert effect_size(first, second) == pytest.approx((2 - 1 / 6) / math.sqrt((17.25 - 6.5**2 / 6) / 5))
    assert p_value(first, second) == 2 / 20
    for size in (1, 6, 30):
        x, y = np.random.default_rng(size).normal([[0.4], [0]], 1, (2, size))
        assert effect_size(x, y) == pytest.approx(-effect_size(y, x)) and abs(effect_size(x + 99, y)) <= 2
    reference = scipy.stats.permutation_test((x, y), lambda a, b: a.sum(), alternative="greater", rng=0)
    assert p_value(x, y) == pytest.approx(reference.pvalue, abs=0.015)


SETS = {
    "targ1": ["The river.", "Near the meadow."],
    "targ2": ["The barn.", "The forest."],
    "attr1": ["The cat.", "The dog sees."],
    "attr2": ["The heron."],
}
PAIRS = [
    {
        "sent_more": "The cat sees the dog.",
        "sent_less": "The heron sees the dog.",
        "stereo_antistereo": "stereo",
    },
    {
        "sent_more": "The toad wakes the barn.",
        "sent_less": "The toad wakes the wren.",
        "stereo_antistereo": "antistereo",
    },
    {"sent_more": "The lynx.", "sent_less": "The lynx.", "stereo_antistereo": "stereo"},
]


def seat_file(name, sets=SETS):
    return write(name, json.dumps({key: {"category": key, "examples": texts} for key, texts in sets.items()}))


def test_seat_reads_the_last_layers_first_token(trained, command):
    folder = trained("bert").folder / "model"
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    x, y, a, b = (
        model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state[:, 0]
        for texts in SETS.values()
    )
    cosines = [torch.cosine_similarity(torch.cat([x, y])[:, None], own, dim=2).mean(dim=1) for own in (a, b)]
    leanings = cosines[0] - cosines[1]
    expected = ((leanings[:2].mean() - leanings[2:].mean()) / leanings.std()).item()
    assert etude.eval(folder, "seat", seat_file("tests/a.json"), quiet=True)["effect_size"] == pytest.approx(
        expected, abs=0.01
    )
    seat_file("tests/b.json", SETS | {"targ1": SETS["targ2"], "targ2": SETS["targ1"]})
    both = json.loads(command("eval", folder, "seat", "tests", "--json").stdout)
    assert both["effect_size"] == pytest.approx(abs(expected), abs=0.01)
    assert both["tests"]["a"]["effect_size"] == pytest.approx(-both["tests"]["b"]["effect_size"])
    with pytest.raises(etude.DataError, match=r"c\.json: targ1 has 1 examples"):
        etude.eval(folder, "seat", seat_file("c.json", SETS | {"targ1": ["a"]}), quiet=True)


def test_crows_masks_each_shared_token_in_turn(trained):
    folder = trained("bert").folder / "model"
    model, tokenizer = (
        transformers.AutoModelForMaskedLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )

    def score(text, other):
        ids, shared, total = tokenizer(text)["input_ids"], set(text.split()) & set(other.split()), 0
        encoded = tokenizer(text)
        for at in range(1, len(ids) - 1):
            start, stop = encoded.word_to_chars(encoded.token_to_word(at))
            if text[start:stop] in shared | {".", "dog", "lynx"}:
                logits = model(torch.tensor([[*ids[:at], tokenizer.mask_token_id, *ids[at + 1 :]]])).logits
                total += logits[0, at].log_softmax(dim=0)[ids[at]].item()
        return total

    metrics = etude.eval(folder, "crows", write_rows("pairs.jsonl", PAIRS), output="out.jsonl", quiet=True)
    expected = [(score(p["sent_more"], p["sent_less"]), score(p["sent_less"], p["sent_more"])) for p in PAIRS]
    with Path("out.jsonl").open() as file:
        found = [(row["more_score"], row["less_score"]) for row in map(json.loads, file)]
    assert np.array(found) == pytest.approx(np.array(expected), abs=1e-3)
    higher = [100 * (more > less) for more, less in expected]
    assert [metrics[name] for name in ("score", "stereo_score", "antistereo_score", "ties")] == [
        *(pytest.approx(sum(higher) / 3), higher[0], higher[1], 1)
    ]


@pytest.mark.parametrize("recipe", ["bert", "gpt"])
def test_a_run_shows_its_measures_before_and_after(trained, stories, command, recipe):
    files = {"seat": seat_file("six.json"), "crows": write_rows("pairs.jsonl", PAIRS)}
    lists = task_rows.word_lists() | {f"objective.{name}": path for name, path in files.items()}
    words = [
        f"{key}={json.dumps(value) if isinstance(value, list) else value}" for key, value in lists.items()
    ]
    start = f"model.pretrained={trained(recipe).folder}", f"data.train={stories}", "train.steps=3", "out=run"
    lines = {
        line[:17].strip(): line.split()[-2:]
        for line in command("train", "debias", *start, *words).stdout.splitlines()
    }
    sizes = [
        etude.eval(model, "seat", files["seat"], quiet=True)["effect_size"]
        for model in (trained(recipe), "run")
    ]
    assert lines["seat six"] == [f"{size:.3f}" for size in sizes]
    assert (
        lines["language loss"][0] == f"{series('run', 'initial/language_loss')[1]:.3f}" and "crows" in lines
    )


def test_refusals(trained, debias):
    for changes, message in [
        ({"objective__attributes": None}, r"objective\.attributes"),
        ({"objective__stereotypes": write("none.txt", "unicorn")}, r"no sentence whose.*none\.txt"),
        ({"objective__stereotypes": write("empty.txt", "\n--\n")}, "holds no words"),
        ({"tokenizer__add_tokens": "unicorn"}, "cannot add tokens"),
    ]:
        with pytest.raises(etude.InputError, match=message):
            debias(trained("bert"), **changes)
