"""What a user's subclass gets from the built-in classes."""

import pytest
import torch.nn.functional as F

import etude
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
