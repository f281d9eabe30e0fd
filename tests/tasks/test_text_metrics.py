"""The metrics of generated text, against sacrebleu, rouge-score and cases worked by hand."""

import subprocess
import sys

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from etude.tasks.text_metrics import is_exact_match, text_metric, text_tallies

from support import ROOT


def scores(answers, references):
    tallies = text_tallies(answers, references)
    return {name: text_metric(name, tally.sum(axis=0)) for name, tally in tallies.items()}


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        (" 5\n", "5", True),
        ("cafe\u0301", "café", True),
        ("-5", "5", False),
        ("Paris", "paris", False),
        ("a  b", "a b", False),
        ("2²", "22", False),
    ],
)
def test_exact_match_forgives_only_outer_space_and_composition(answer, reference, expected):
    assert is_exact_match(answer, reference) is expected


def test_english_scores_are_the_libraries_own():
    answers = ["The cat's mat_2 cost $3.50, didn't it?", "", "A dog ran\nto the well-known barn.", "Yes"]
    first = ["The cat's mat 2 cost $3.50 today.", "Nothing.", "The dog ran off.", "No"]
    second = [None, None, "a dog ran to the well-known barns.", "Yes"]
    references = [list(filter(None, own)) for own in zip(first, second, strict=True)]
    rouge = map(RougeScorer(["rougeL"]).score_multi, references, answers)
    expected = {
        "exact_match": 1 / 4,
        "rouge_l": sum(each["rougeL"].fmeasure for each in rouge) / 4,
        "bleu": sacrebleu.corpus_bleu(answers, [first, second]).score,
        "chrf": sacrebleu.corpus_chrf(answers, [first, second]).score,
    }
    assert all(expected.values())
    assert scores(answers, references) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("Кошка спит дома.", "кошка ест дома", 2 / 3),
        ("我喜欢猫。", "我喜欢狗", 3 / 4),
        ("コーヒーをのむ", "コーヒーをかう", 5 / 7),
        ("बिल्ली सोती है", "बिल्ली खाती है", 2 / 3),  # a vowel sign does not end a word
        ("กินปลา", "กินนก", 4 / 9),
    ],
)
def test_rouge_reads_other_scripts(answer, reference, expected):
    assert scores([answer], [[reference]])["rouge_l"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answer", "reference", "tokenizer"),
    [
        ("我们在2020年，用GPU（2个）训练模型。", "他们在2020年，用CPU（2个）训练了模型。", "zh"),
        ("Кошка спит на тёплом окне, а пёс нет.", "Кошка спит на тёплом полу, а пёс нет.", "13a"),
    ],
)
def test_bleu_is_that_of_the_language_s_usual_tokenizer(answer, reference, tokenizer):
    expected = sacrebleu.corpus_bleu([answer], [[reference]], tokenize=tokenizer).score
    assert scores([answer], [[reference]])["bleu"] == pytest.approx(expected)
    assert expected > 20


def test_exact_match_imports_neither_library():
    code = "import sys, etude.tasks.text_metrics; print({'sacrebleu', 'rouge_score'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
