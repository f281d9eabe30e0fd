import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as hf

import etude
from etude.assembly.open_run import RunRequest
from etude.config.recipes import load_recipe
from etude.ops.sampling import sample_tokens
from etude.tasks.metrics import binary_metrics, score_histogram
from etude.training.metrics import find_directions
from etude.training.state import write_export
from etude.utils.rng import Stream

import support
from support import as_exported, randomise, worst_relative_error


@pytest.fixture
def built(tiny):
    """An objective with random weights, and a batch of rows of unequal length."""

    def built(more=(), **options):
        settings = tiny | {
            "data.packing": False,
            "data.seq_len": 40,
            "model.dropout": 0,
            "model.embedding_size": 24,
        }
        settings |= {f"objective.{key}": value for key, value in ({"generator_width": 0.5} | options).items()}
        request = RunRequest(load_recipe("electra").with_overrides(settings | dict(more)), False)
        objective = randomise(request.prepare().build_objective())
        feed = objective.splits().train
        return objective, objective.collate([feed[i] for i in range(12)], [Stream(i) for i in range(12)])

    return built


def test_losses_and_gradients_equal_transformers_two_networks(built):
    objective, batch = built()
    for name in objective.networks():
        write_export(objective, name, Path(name))
    generator, discriminator = (
        hf.ElectraForMaskedLM.from_pretrained("generator"),
        hf.ElectraForPreTraining.from_pretrained("model"),
    )
    generator.electra.embeddings = discriminator.electra.embeddings
    generator.generator_lm_head.weight = discriminator.electra.embeddings.word_embeddings.weight
    pad, targets = batch.layout.pad, batch.originals[batch.chosen]
    real = pad(torch.ones_like(batch.originals))
    assert not real.all()
    corrupted = batch.originals.index_copy(0, batch.chosen, objective.run_generator(batch, targets)[1])
    labels = pad(torch.full_like(corrupted, -100).index_copy(0, batch.chosen, targets)).masked_fill(
        real == 0, -100
    )
    theirs = {
        "generator_loss": generator(pad(batch.masked), attention_mask=real, labels=labels).loss,
        "discriminator_loss": discriminator(
            pad(corrupted), attention_mask=real, labels=pad(corrupted != batch.originals)
        ).loss,
    }
    ours = {name: total / batch.counts[name] for name, total in objective(batch, {}).terms.items()}
    torch.testing.assert_close(ours, theirs)
    sum(objective.term_weights[name] * loss for name, loss in ours.items()).backward()
    (theirs["generator_loss"] + 50 * theirs["discriminator_loss"]).backward()
    for parameter in objective.parameters():
        parameter.data = parameter.grad
    for mine, other in ((objective.model, discriminator), (objective.generator, generator)):
        got, expected = as_exported(mine), {name: p.grad for name, p in other.named_parameters()}
        for gradients in (got, expected):  # they freeze the row of the pad token
            gradients["electra.embeddings.word_embeddings.weight"][0] = 0
        assert worst_relative_error(got, expected) < 1e-3


@pytest.mark.parametrize("uniform", [False, True])
def test_disallowing_the_correct_token_replaces_every_chosen_one(built, uniform):
    generator = {"uniform_generator": True, "generator_width": None} if uniform else {"temperature": 0.01}
    objective, batch = built(disallow_correct=True, **generator)
    batch = replace(batch, originals=torch.full_like(batch.originals, 9))
    if uniform:  # every draw would be the correct token
        batch.draws.fill_(9.5 / objective.tokenizer.vocab_size)
    else:
        objective.generator.head.bias.data[9] = 50
    output = objective(batch, {})
    assert output.tallies["scores"][1].sum() == len(batch.chosen) == len(set(batch.chosen.tolist()))
    if uniform:
        assert output.terms["generator_loss"] / len(batch.chosen) == pytest.approx(
            math.log(objective.tokenizer.vocab_size)
        )


def test_padding_ids_are_never_sampled(built):
    objective, batch = built({"model.vocab_multiple": 128})
    real = objective.tokenizer.vocab_size
    assert real < len(objective.generator.head.bias) == -(-real // 128) * 128
    objective.generator.head.bias.data[real:] = 50
    assert objective.run_generator(batch, batch.originals[batch.chosen])[1].max() < real


def test_the_discriminators_loss_does_not_reach_the_generator(built):
    objective, batch = built(shared_embeddings=False)
    objective(batch, {}).terms["discriminator_loss"].backward()
    assert all(parameter.grad is None for parameter in objective.generator.parameters())


def test_samples_follow_the_tempered_softmax():
    head = torch.nn.Linear(1, 4, bias=False)
    head.weight.data = torch.tensor([[1.0], [9.0], [4.0], [99.0]]).log()  # the last id is padding
    hidden, draws = torch.ones(600, 1), (torch.arange(600) + 0.5) / 600
    samples, best = sample_tokens(hidden, head, draws, 3, 2.0, None)
    assert (samples.bincount().tolist(), set(best.tolist())) == ([100, 300, 200], {1})
    assert sample_tokens(hidden, head, draws, 3, 2.0, best)[0].bincount().tolist() == [200, 0, 400]


def test_binary_metrics_against_counting_pairs():
    torch.manual_seed(0)
    labels = torch.rand(2000) < 0.2
    logits = torch.randn(2000) + labels - 1
    scores = binary_metrics(
        (score_histogram(logits[:700], labels[:700]) + score_histogram(logits[700:], labels[700:])).double()
    )
    expected = {
        "auc": (logits[labels, None] > logits[~labels]).float().mean(),
        "accuracy": ((logits > 0) == labels).float().mean(),
        "precision": labels[logits > 0].float().mean(),
        "recall": (logits[labels] > 0).float().mean(),
    }
    assert scores == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-4)


def test_the_default_run_starts_its_discriminator_from_its_generator(tiny):
    result = support.train(tiny | {"train.steps": 20, "train.stop_at": 13}, "electra")
    assert list(support.series(result, "train/discriminator_auc")) == [13]
    weights = support.load_tensors(result, "weights")
    mine, its = (
        weights[f"{network}.transformer.blocks.1.mlp.up.weight"].flatten()
        for network in ("model", "generator")
    )
    assert torch.cosine_similarity(mine, its, dim=0) > 0.99


def test_either_network_starts_from_saved_weights(tiny, stories):
    first = support.train(tiny | {"objective.generator_width": 0.5}, "electra").folder
    again = {"data.train": stories, "data.seq_len": 16, "train.steps": 1, "optim.lr": 0}
    second = support.train(
        again | {"model.pretrained": first, "objective.generator": first / "generator"}, "electra"
    ).folder
    for name in ("model", "generator"):
        assert (second / name / "model.safetensors").read_bytes() == (
            first / name / "model.safetensors"
        ).read_bytes()


@pytest.fixture(scope="module")
def earlier(stories, tmp_path_factory):
    """Runs to go on from, by name, each with a generator of another make."""
    folder, small = tmp_path_factory.mktemp("earlier"), support.tiny_settings(stories) | {"train.steps": 3}
    halved = {"objective.generator_width": 0.5}
    kinds = {
        "finished": halved,
        "paused": halved | {"train.stop_at": 2},
        "apart": halved | {"objective.shared_embeddings": False, "objective.generator_depth": 0.5},
    }
    return {
        name: support.train(small | own | {"out": folder / name}, "electra") for name, own in kinds.items()
    }


def going_on(start, stories):
    return {
        "model.pretrained": start,
        "data.train": stories,
        "data.seq_len": 16,
        "train.steps": 2,
        "optim.lr": 0,
        "train.device": "cpu",
    }


@pytest.mark.parametrize(
    ("recipe", "run", "part"),
    [
        ("electra", "finished", "."),
        ("electra", "finished", "model"),
        ("electra", "paused", "."),
        ("electra", "apart", "checkpoints/step-3"),
        ("finetune", "finished", "."),
    ],
)
def test_a_run_goes_on_with_its_own_generator(earlier, stories, recipe, run, part):
    later = support.train(going_on(earlier[run].folder / part, stories), recipe)
    torch.testing.assert_close(
        support.load_tensors(later, "weights"), support.load_tensors(earlier[run], "weights"), rtol=0, atol=0
    )


def test_a_generator_passes_through_a_chain_of_runs_that_then_need_no_parent(earlier, stories):
    shutil.copytree(earlier["paused"].folder, "first")
    support.train(going_on("first", stories) | {"train.stop_at": 1, "out": "second"}, "electra")
    shutil.rmtree("first")
    third = support.train(going_on("second", stories), "electra")
    for run in (third, support.train({}, "second/config.yaml")):
        torch.testing.assert_close(
            support.load_tensors(run, "weights"), support.load_tensors(earlier["paused"], "weights")
        )


@pytest.mark.parametrize("lacks", ["any generator", "one of that width"])
def test_a_new_generator_beside_a_trained_discriminator_is_told(earlier, stories, capsys, lacks):
    if lacks == "any generator":
        settings = going_on(shutil.copytree(earlier["finished"].folder / "model", "alone"), stories)
    else:
        settings = going_on(earlier["finished"].folder, stories) | {"objective.generator_width": 1}
    etude.train("electra", **settings)
    assert capsys.readouterr().err.count("the generator starts from random weights") == 1


@pytest.mark.parametrize("other", ["objective.uniform_generator", "objective.generator"])
def test_a_width_that_no_new_generator_would_have_is_refused(earlier, tiny, other):
    value = earlier["finished"].folder / "generator" if other == "objective.generator" else True
    settings = {key: own for key, own in tiny.items() if key != "tokenizer.vocab_size"}
    with pytest.raises(etude.ConfigError, match=r"objective\.generator_width"):
        support.train(settings | {other: value, "objective.generator_width": 0.75}, "electra")


@torch.no_grad()
def test_the_baseline_guesses_tokens_by_their_frequency(built):
    objective, batch = built()
    view = next(iter(objective.setup.corpus.train.values()))
    counts = torch.from_numpy(view.read(0, len(view))[0].astype("int64")).bincount()
    targets = batch.originals[batch.chosen]
    output = objective.baseline_output(batch)
    expected = -(counts[targets] / counts.sum()).log().sum()
    assert float(output.terms["generator_loss"]) == pytest.approx(float(expected), rel=0.02)
    metrics = objective.metrics({}, output.tallies)
    assert metrics["generator_accuracy"] == pytest.approx(float((targets == counts.argmax()).float().mean()))
    assert metrics["discriminator_auc"] == 0.5
    trained = objective(batch, {})
    names = {*trained.terms, *objective.metrics({}, trained.tallies)}
    assert find_directions(objective, names).keys() == names


def test_a_saved_generator_alone_keeps_its_tables_and_tokenizer(tiny):
    shutil.copytree(
        support.train(tiny | {"objective.generator_width": 0.5}, "electra").folder / "generator", "start"
    )
    before = Path("start/model.safetensors").read_bytes()
    other = support.write("other.txt", "Quite other words. " * 99)
    settings = tiny | {"data.train": other, "tokenizer.vocab_size": None, "optim.lr": 0, "model.hidden": 48}
    support.train(settings | {"objective.generator": "start", "train.stop_at": 2, "out": "run"}, "electra")
    shutil.rmtree("start")
    support.train({}, "run/config.yaml")
    assert Path("run/generator/model.safetensors").read_bytes() == before


def test_a_branch_keeps_its_discriminator(tiny):
    parent = support.train(tiny, "electra")
    branch = {
        "train.branch_from": support.find_checkpoint(parent),
        "train.steps": 9,
        "data.seq_len": 8,
        "optim.lr": 0,
    }
    torch.testing.assert_close(
        support.load_tensors(support.train(branch, "electra"), "weights"),
        support.load_tensors(parent, "weights"),
    )


def test_the_small_size_is_the_published_one(stories):
    recipe = load_recipe("electra").with_overrides({"data.train": stories, "model.size": "small"})
    objective = RunRequest(recipe, False).prepare().build_objective()
    shapes = [
        (a.layers, a.hidden, a.heads, a.ffn, a.embedding_dim)
        for a in (n.architecture for n in objective.networks().values())
    ]
    assert shapes == [(12, 256, 4, 1024, 128), (12, 64, 1, 256, 128)]
