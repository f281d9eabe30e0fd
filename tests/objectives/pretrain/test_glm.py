"""Blank infilling: the rows, who sees whom, generation, and the other commands."""

import json
import math
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import etude
from etude.data.collate import ScoredInputs
from etude.data.text.masking import InfillTokens, Span, SpanMasker, scatter_spans

import task_rows
from support import random_model, read_metrics, series, slow, stories, train, write, write_rows

CLS, EOD, SOP, EOP, MASK = -1, -2, -3, -4, -5
MARKS = InfillTokens(CLS, EOD, SOP, EOP, {"short": MASK})


@pytest.fixture(scope="module")
def model(trained):
    return random_model(trained("glm"))


@pytest.fixture(scope="module")
def blanker(model):
    return SpanMasker(model.tokenizer)


def text_of(tokenizer, documents):
    pieces = tokenizer.encode_pieces(documents, [True] * len(documents))
    return np.array([token for ids in pieces for token in (*ids, tokenizer.end_id)][:-1])


def logits_of(model, row):
    inputs = ScoredInputs.of([row])
    return model.network.logits(inputs.tokens, inputs.layout)


def test_the_example_worked_by_hand():
    a, b, c, d, e, f = range(6)
    row = MARKS.build_row(np.array([CLS, a, b, c, d, e, f]), [Span(4, 6), Span(2, 3)], "short")
    assert row.inputs.tolist() == [CLS, a, MASK, c, MASK, f, SOP, d, e, SOP, b]
    assert row.targets.tolist() == [d, e, EOP, b, EOP]
    assert row.places.tolist() == [[0, 1, 2, 3, 4, 5, 4, 4, 4, 2, 2], [0, 0, 0, 0, 0, 0, 1, 2, 3, 1, 2]]
    assert row.inputs[row.order].tolist() == [CLS, a, b, c, d, e, f]
    seen = ScoredInputs.of([row]).layout.visible()[0]
    assert seen.tolist() == [[key < 6 or key <= query for key in range(11)] for query in range(11)]


@given(
    documents=st.integers(1, 4),
    length=st.integers(1, 90),
    mode=st.sampled_from(["short", "sentence", "long"]),
    seed=st.integers(0, 999),
)
def test_putting_the_spans_back_restores_the_sample(blanker, documents, length, mode, seed):
    marks, text = blanker.marks, text_of(blanker.tokenizer, stories(documents, seed))[:length]
    row = blanker(text, mode, np.random.default_rng(seed))
    prefix, fills = len(row.inputs) - len(row.targets), {}
    for blank, token in zip(row.places[0, prefix:].tolist(), row.targets.tolist(), strict=True):
        fills.setdefault(blank, []).append(token)
    assert [at for at in range(prefix) if row.inputs[at] == marks.masks[mode]] == sorted(fills)
    restored = [t for at in range(prefix) for t in fills.get(at, [row.inputs[at]]) if t != marks.span_end]
    if row.targets[-1] != marks.span_end:
        assert mode == "long" and restored == [marks.start, *text] and len(row.inputs) == len(restored) + 1
    else:
        assert restored == [marks.start, *text, *[marks.end] * int(text[-1] != marks.end)]
        assert len(row.inputs) == len(restored) + 2 * len(fills)
        assert marks.end not in row.targets and marks.start not in row.targets
        assert mode != "long" or marks.end not in text[:-1]


def test_short_spans_are_poisson_apart_and_cover_their_share(blanker):
    sample, lengths, orders = np.full(400, 50), Counter(), set()
    for seed in range(300):
        spans = blanker.choose(sample, "short", np.random.default_rng(seed))
        sizes = [stop - start for start, stop in spans]
        assert sum(sizes) - max(sizes) < 60 <= sum(sizes)
        assert spans[0].start >= 1 and spans[-1].stop <= 399
        assert all(later.start > earlier.stop for earlier, later in pairwise(spans))
        lengths.update(sizes)
        blanks = blanker(sample, "short", np.random.default_rng(seed)).places[0, -20:]
        orders.add(bool((np.diff(blanks) < 0).any()))
    for size in range(1, 7):
        chance = math.exp(-3) * 3**size / math.factorial(size) / (1 - math.exp(-3))
        assert lengths[size] / lengths.total() == pytest.approx(chance, abs=0.02)
    assert True in orders


def test_every_placement_of_spans_can_occur():
    found = {tuple(scatter_spans([2, 1], Span(1, 6), np.random.default_rng(seed))) for seed in range(60)}
    assert found == {((1, 3), (4, 5)), ((1, 3), (5, 6)), ((2, 4), (5, 6))}


def test_a_short_document_gives_up_no_more_than_its_share(blanker):
    sample = np.array([blanker.marks.start, *[50] * 40, blanker.marks.end, *[50] * 158])
    for seed in range(50):
        spans = blanker.choose(sample, "short", np.random.default_rng(seed))
        assert sum(stop - start for start, stop in spans if start < 41) <= 6
        assert sum(stop - start for start, stop in spans) >= 30


def test_sentences_are_chosen_whole(blanker):
    tokenizer = blanker.tokenizer
    sample = np.array([blanker.marks.start, *text_of(tokenizer, [" ".join(stories(6))]), blanker.marks.end])
    for seed in range(20):
        spans = blanker.choose(sample, "sentence", np.random.default_rng(seed))
        sizes = [stop - start for start, stop in spans]
        assert sum(sizes[:-1]) < math.floor(0.15 * len(sample)) <= sum(sizes)
        for sentence in (tokenizer.decode(sample[start:stop].tolist()).strip() for start, stop in spans):
            assert sentence.startswith("The ") and sentence.index(".") == len(sentence) - 1


def test_long_spans_cover_half_or_more_and_half_are_the_end(blanker):
    rows = [blanker(np.full(19, 50), "long", np.random.default_rng(seed)) for seed in range(400)]
    ends = [row for row in rows if blanker.marks.span_end not in row.targets]
    assert len(ends) == pytest.approx(200, abs=30)
    assert {len(row.targets) for row in ends} == set(range(10, 19))


def test_part_b_changes_nothing_before_it_and_part_a_reads_both_ways(model):
    sample = np.array([model.marks.start, *range(40, 52)])
    row = model.marks.build_row(sample, [Span(8, 11), Span(2, 4)], "short")
    before, prefix = logits_of(model, row), len(row.inputs) - len(row.targets)
    for at in range(prefix - 1, len(row.inputs)):
        inputs = row.inputs.copy()
        inputs[at] = 99
        changed = (logits_of(model, row._replace(inputs=inputs)) != before).any(dim=1)
        assert changed.tolist() == [at < prefix or index >= at for index in range(len(inputs))]


def test_padding_changes_no_loss(model, blanker):
    texts = [text_of(model.tokenizer, [story])[:40] for story in stories(4)]
    rows = [blanker(text, "short", np.random.default_rng(0)) for text in texts]
    inputs = ScoredInputs.of(rows)
    together = model.network.logits(inputs.tokens, inputs.layout)
    torch.testing.assert_close(
        together, torch.cat([logits_of(model, row) for row in rows]), atol=1e-4, rtol=0
    )


@pytest.fixture(scope="module")
def with_memory(stories, private_cache, tmp_path_factory):
    settings = {"data.train": stories, "data.seq_len": 48, "tokenizer.vocab_size": 320, "train.steps": 1}
    shape = {"model.layers": 2, "model.hidden": 32, "model.heads": 4, "objective.name": "glm"}
    return train(
        settings | shape | {"model.init": "classic"} | {"out": tmp_path_factory.mktemp("run") / "glm-xl"},
        "xl",
    )


@pytest.mark.parametrize("relative", [False, True])
def test_cached_generation_has_the_teacher_forced_logits(model, with_memory, relative, monkeypatch):
    model = random_model(with_memory) if relative else model
    marks, seen, written = model.marks, [], iter([70, 71, model.marks.span_end, 72, 73, 74, 0, 75, 76, 77])

    def choose(self, logits, *others):
        seen.append(logits[0])
        return [next(written)]

    monkeypatch.setattr("etude.inference.sampling.TokenSampler.choose", choose)
    model.generate("The [MASK] sees the [MASK] near [MASK].", max_new_tokens=3)
    parts = model.tokenizer.encode_pieces(["The", " sees the", " near", "."], [True] * 4)
    sample, spans = [marks.start, *parts[0]], []
    for fill, part in zip(([70, 71], [72, 73, 74], [75, 76, 77]), parts[1:], strict=True):
        spans.append(Span(len(sample), len(sample) + len(fill)))
        sample += [*fill, *part]
    row = marks.build_row(np.array([*sample, marks.end]), spans, "short")
    torch.testing.assert_close(torch.stack(seen), logits_of(model, row)[-11:-1], atol=1e-4, rtol=0)


def test_a_prompt_without_a_mask_is_continued_as_a_long_blank(model):
    tokens = model.tokenizer.encode("The cat")[:-1]
    for count in range(1, 7):
        tokens.append(int(logits_of(model, model.marks.build_continuation([*tokens, 0], count))[-1].argmax()))
    text = model.generate("The cat", temperature=0, max_new_tokens=6)
    assert "The cat" + text == model.tokenizer.decode(tokens)
    assert model.generate("The cat[gMASK]", temperature=0, max_new_tokens=6) == "The cat" + text


@pytest.mark.parametrize("relative", [False, True])
def test_batched_alone_and_streamed_agree_even_past_the_context(model, with_memory, relative):
    model = random_model(with_memory) if relative else model
    model.network.head.weight.data[[model.marks.end, model.marks.span_end]] = 0
    prompts = ["", "[MASK] sees the [sMASK] and", " ".join(stories(8)), "The dog [MASK]", "The"]
    options = {"temperature": 0, "max_new_tokens": 70}
    alone = [model.generate(prompt, **options) for prompt in prompts]
    assert model.generate(prompts, **options) == alone
    assert ["".join(model.stream(prompt, **options)) for prompt in prompts] == alone
    assert len(alone[4]) > len(model.generate("The", temperature=0, max_new_tokens=47))


def test_generation_remembers_text_before_part_a_only_with_memory(model, with_memory):
    ending = " ".join(stories(9))[-400:]
    ending = model.tokenizer.decode(model.tokenizer.encode(ending)[-47:]) + " [MASK]"
    for each, differs in ((model, False), (random_model(with_memory), True)):
        found = []
        with each.network.head.register_forward_hook(lambda _, inputs, logits, to=found: to.append(logits)):
            for opening in ("The cat greets the dog", "A heron near the barn"):
                each.generate(opening + ending, max_new_tokens=1)
        assert (not torch.allclose(*found, atol=1e-5)) == differs


def test_a_trained_model_fills_in_the_commands(trained, command):
    run, prompt = trained("glm").folder, "The cat sees the dog [MASK] the river."
    result = json.loads(command("generate", run, "--prompt", prompt, "--temperature", 0, "--json").stdout)
    (fill,) = result["fills"]
    assert fill and result["text"].replace(" ", "") == prompt.replace("[MASK]", fill).replace(" ", "")
    assert command("generate", run, "--prompt", prompt, "--temperature", 0).stdout == result["text"] + "\n"
    assert command("generate", run, "--prompt", "The cat", "--max-new-tokens", 3).stdout.startswith("The cat")
    rows = etude.predict(run, write("rows.txt", f"{prompt}\nno blank\n"), quiet=True)
    assert [(row["prediction"], row["fills"]) for row in rows] == [(result["text"], [fill]), ("no blank", [])]
    with pytest.raises(etude.DataError, match=r"long\.txt, line 1: A prompt has"):
        etude.predict(run, write("long.txt", "[MASK]" + " cat" * 60), quiet=True)


def test_it_is_scored_by_every_task(trained):
    run, texts = trained("glm"), stories(6, seed=5)
    model, file = etude.load(run, quiet=True), write_rows("held.jsonl", [text[:60] for text in texts])
    nats = []
    for ids in model.tokenizer.encode_pieces([text[:60] for text in texts], [True] * 6):
        logits = logits_of(model, model.marks.build_continuation([model.marks.start, *ids], len(ids)))[
            -len(ids) :
        ]
        nats += torch.nn.functional.cross_entropy(logits, torch.tensor(ids), reduction="none").tolist()
    assert etude.eval(run, "perplexity", file, quiet=True)["loss"] == pytest.approx(np.mean(nats), rel=1e-4)
    assert etude.eval(run, "masked", file, quiet=True)["loss"] < 0.5 * math.log(model.tokenizer.vocab_size)
    rows = [{"context": "The cat sees the dog near the", "choices": ["sees sees", "river."], "label": 1}]
    assert (
        etude.eval(run, "choice", write_rows("choice.jsonl", rows), answers_from=0, quiet=True)["accuracy"]
        == 1
    )
    assert etude.eval(run, "lambada", write_rows("last.jsonl", texts), quiet=True)["perplexity"] < 1000
    rows = write_rows("labels.jsonl", [{"text": "The cat sees the dog", "label": "near"}])
    words = {"pattern": "{text} [MASK] the river.", "label_words": {"The": "The", "near": "near"}}
    assert etude.eval(run, "classify", rows, quiet=True, **words)["accuracy"] == 1
    assert model.embed(texts).shape == (6, 32)


@pytest.mark.parametrize("recipe", ["xl", *slow("glm")])
def test_it_exports_and_is_a_start_for_other_recipes(base, tune, recipe):
    copy = etude.export(base(recipe), "copy", quiet=True)
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= {path.name for path in copy.iterdir()}
    assert json.loads((copy / "config.json").read_text())["model_type"] == f"etude_{recipe}"
    further = tune("finetune", write_rows("more.jsonl", stories(60)), copy, train__steps=10)
    assert further.objective == {"glm": "glm", "xl": "causal"}[recipe]
    assert further.metrics["valid/loss"] < series(further, "initial/loss")[1]
    classifier = tune("classify", model=copy, train__steps=120)
    assert etude.load(classifier, quiet=True).predict(["The wren sees the barn."])[0]["prediction"] == "bird"
    answering = tune("instruct", model=copy, optim__lr=0.01, train__steps=150)
    assert etude.generate(answering, "heron sees barn:", temperature=0, quiet=True) == " a bird"


def test_each_step_has_one_mode_and_tasks_take_their_share(tiny):
    task = {"path": str(task_rows.file_of("classify", 30)), "pattern": "{text} [MASK]"}
    settings = tiny | {
        "objective.tasks": [task],
        "objective.task_ratio": 0.25,
        "objective.sentence_weight": 0,
    }
    run = train(settings | {"train.steps": 40, "train.micro_batch_size": 3, "out": "run"}, "glm")
    steps = [[key for key in row if key.endswith("_loss")] for row in read_metrics(run) if "train/lr" in row]
    kinds = Counter(kind for (kind,) in steps)
    assert kinds["train/task_loss"] == 10 and kinds["train/short_loss"] > kinds["train/long_loss"] > 0
    assert "train/sentence_loss" not in kinds
    losses = list(series(run, "train/task_loss").values())
    assert losses[-1] < 0.5 * losses[0]
    Path(task["path"]).write_text(Path(task["path"]).read_text().replace("pet", "tame"))
    with pytest.raises(etude.ConfigError, match=r"objective\.tasks: the content of"):
        train(settings | {"train.steps": 40, "out": "run"}, "glm")


def test_some_steps_cut_their_samples_as_brief_as_prompts(tiny, monkeypatch):
    batches, of = [], ScoredInputs.of
    monkeypatch.setattr(ScoredInputs, "of", lambda rows: batches.append(rows) or of(rows))
    only_short = {"objective.sentence_weight": 0, "objective.long_weight": 0, "data.valid": 0}
    train(tiny | only_short | {"data.seq_len": 64, "train.steps": 20, "train.batch_size": 2}, "glm")
    assert 2 <= sum(len(rows) > 2 for rows in batches) <= 12
    texts = [
        sum(len(row.order) - 2 for row in rows) for rows in batches
    ]  # a piece may bring its own end token
    assert all(2 * 62 - len(rows) <= size <= 2 * 62 for rows, size in zip(batches, texts, strict=True))


def test_fine_tuning_with_tasks_resumes_from_its_config(trained, stories):
    task = {"path": str(task_rows.file_of("classify", 30)), "pattern": "{text} [MASK]"}
    settings = {"model.pretrained": trained("glm"), "data.train": stories, "objective.tasks": [task]}
    run = train(settings | {"train.steps": 2, "train.stop_at": 1}, "finetune")
    assert train({}, run.folder / "config.yaml").status == "finished"


def test_a_document_does_not_see_the_one_before_it_at_any_stride(with_memory):
    texts = ["The cat sees", "The dog wakes"] * 15  # more than run side by side
    etude.eval(
        with_memory, "perplexity", write_rows("rows.jsonl", texts), stride=1, output="out.jsonl", quiet=True
    )
    each = [json.loads(line)["log_likelihood"] for line in Path("out.jsonl").read_text().splitlines()]
    assert each == pytest.approx(each[:2] * 15, abs=1e-6)


def test_adjacent_fills_are_words_apart(base, tiny, monkeypatch):
    run = train(
        tiny | {"tokenizer.pretrained": base("bert"), "tokenizer.vocab_size": None, "train.steps": 1}, "glm"
    )
    model = etude.load(run, quiet=True)
    monkeypatch.setattr(
        "etude.inference.sampling.TokenSampler.choose", lambda *_: model.tokenizer.encode("the")[1:2]
    )
    assert model.generate("[MASK] [MASK] cat", max_new_tokens=1) == "the the cat"


def test_without_own_masks_every_mode_has_the_same(tiny):
    run = train(tiny | {"objective.own_masks": False, "train.steps": 1}, "glm")
    further = train({"model.pretrained": run, "data.train": tiny["data.train"], "train.steps": 1}, "finetune")
    assert [len(set(etude.load(each, quiet=True).marks.masks.values())) for each in (run, further)] == [1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"objective.{mode}_weight": 0 for mode in ("short", "sentence", "long")}, "are all 0"),
        ({"data.isolate_documents": True}, "cannot isolate"),
        ({"model.memory": 8}, r"Add model\.family=xl"),
        ({"model.family": "gpt2"}, "has no infilling model"),
        ({"objective.tasks": [{"path": "absent.csv"}]}, r"objective\.tasks.*absent\.csv"),
    ],
)
def test_refusals(tiny, change, message):
    with pytest.raises(etude.InputError, match=message):
        train(tiny | change, "glm")
