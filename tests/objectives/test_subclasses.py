"""What a user's subclass gets from the built-in classes."""

import pytest
import torch.nn.functional as F

import etude
from etude.extend import Metric, Output
from etude.model.networks import CausalLM
from etude.objectives.finetune.classify import Classify
from etude.objectives.pretrain.causal import Causal

import task_rows
from support import series, train


class Unnamed(Causal):
    def __init__(self, setup):
        super(Causal, self).__init__(setup)
        self.network = setup.main_network(CausalLM)


class Smoothed(Classify):
    class Options(Classify.Options):
        smoothing: float = 0.0

    def judged(self, scores, batch):
        loss = F.cross_entropy(scores, batch.targets, label_smoothing=self.options.smoothing, reduction="sum")
        return super().judged(scores, batch)._replace(terms={"loss": loss})


class Doubled(Causal):
    def forward(self, batch, carried):
        output = super().forward(batch, carried)
        return output._replace(terms={"loss": 2 * output.terms["loss"]})


class DoubledWithBaseline(Doubled):
    def baseline_output(self, batch):
        loss = self.setup.unigram.loss(batch.targets)
        return Output({"loss": 2 * loss.total}, self.tallies(batch, loss))


class Answering(Causal):
    predicts = True
    best_by = "longest"
    declared_metrics = (Metric("longest", "higher", lambda answers: max(row["length"] for row in answers)),)

    def forward(self, batch, carried):
        answers = [{"length": batch.layout.width}] * batch.layout.rows
        return super().forward(batch, carried)._replace(answers=answers)


class Silent(Answering):
    predicts = False


def test_an_objective_without_a_model_is_told_how_to_name_one(tiny):
    with pytest.raises(etude.ConfigError, match=r"has no model\. Keep its network as self\.model"):
        train(tiny | {"objective.name": "test_subclasses:Unnamed"})


def test_a_classifier_changes_its_loss_in_one_method(tiny):
    settings = tiny | {"data.train": task_rows.file_of("classify", 60), "train.steps": 2}
    own = settings | {"objective.name": "test_subclasses:Smoothed", "model.init": "classic"}
    runs = own | {"objective.name": "classify"}, own, own | {"objective.smoothing": 0.5}
    built_in, plain, smoothed = (series(train(each), "train/loss") for each in runs)
    assert plain == pytest.approx(built_in, rel=1e-6)
    assert smoothed != pytest.approx(built_in, rel=1e-4)


def test_an_objective_with_its_own_forward_has_a_baseline_only_if_it_defines_one(tiny):
    settings = tiny | {"train.steps": 1}
    without, given, built_in = (
        train(settings | {"objective.name": name}).verdict
        for name in (Doubled, DoubledWithBaseline, "causal")
    )
    assert not without.baseline
    assert given.baseline["valid/loss"] == pytest.approx(2 * built_in.baseline["valid/loss"])


class CountingMisses(Classify):
    best_by = "misses"
    declared_metrics = (*Classify.declared_metrics, Metric("misses", "lower"))

    def judged(self, scores, batch):
        output = super().judged(scores, batch)
        return output._replace(
            tallies={**output.tallies, "misses": (scores.argmax(-1) != batch.targets).sum()}
        )

    def metrics(self, means, tallies):
        return {**super().metrics(means, tallies), "misses": tallies["misses"]}


def test_a_classifier_of_ones_own_is_judged_by_its_own_metric(tiny):
    run = train(tiny | {"objective.name": CountingMisses, "data.train": task_rows.file_of("classify", 60)})
    assert run.verdict.metric == "misses"
    assert run.metrics["valid/misses"] == pytest.approx(6 * (1 - run.metrics["valid/accuracy"]))


def test_a_metric_with_an_unknown_direction_is_refused():
    with pytest.raises(etude.ConfigError, match="misses has the direction 'down'"):
        Metric("misses", "down")


def test_a_metric_can_be_a_function_of_all_the_answers(tiny):
    run = train(tiny | {"objective.name": Answering, "train.steps": 1})
    assert run.metrics["valid/longest"] == tiny["data.seq_len"]
    assert (run.verdict.metric, run.verdict.directions["longest"]) == ("longest", "higher")
    with pytest.raises(etude.ConfigError, match="from_answers, but gave no answers"):
        train(tiny | {"objective.name": Silent})
