"""Shards in 16 bits: what is gathered in which precision, and that the gradients are those of one process."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import etude
from etude.objectives.pretrain.causal import Causal
from etude.testing.tiny import COMMON, ONE_GRADIENT

import support
from cases import case_named, gradients
from support import series, train, train_distributed, worst_relative_error

BF16 = {"train.precision": "bf16"}
SHARD = {"parallel.shard": True}


class Watched(Causal):
    """Notes each weight's dtype as it is used, and the bytes of matrices that wait for the backward pass."""

    def forward(self, batch, carried):
        dtypes, saved = {}, []
        hooks = [
            module.register_forward_pre_hook(
                lambda own, _, name=name: dtypes.update({name: own.weight.dtype})
            )
            for name, module in self.model.named_modules()
            if hasattr(module, "weight")
        ]
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            output = super().forward(batch, carried)
        for hook in hooks:
            hook.remove()
        if self.training and dist.get_rank() == 0:
            shape = [self.setup.architecture.hidden, self.setup.architecture.ffn]
            held = sum(x.untyped_storage().nbytes() for x in saved if sorted(x.shape) == shape)
            notes = {"held": held, "dtypes": {name: str(dtype) for name, dtype in dtypes.items()}}
            Path(f"{self.setup.config.out}.json").write_text(json.dumps(notes))
        return output


@pytest.fixture(scope="module")
def sharded(stories, tmp_path_factory):
    """The folder and the settings of each run, all trained by one pair of processes."""
    folder = tmp_path_factory.mktemp("sharded")
    common = support.tiny_settings(stories) | COMMON | ONE_GRADIENT | BF16 | {"train.batch_size": 6}
    watched = common | {"objective.name": f"{__name__}:Watched", "model.ffn": 200, "model.layers": 4}
    prompts = support.write(folder / "prompts.txt", "The cat")
    runs = {
        "dense": ("gpt", watched | {"model.tie_embeddings": True, "eval.samples.prompts": prompts}),
        "experts": ("gpt", watched | {"model.experts": 2}),
        "layer-norm": ("bert", common),
    }
    train_distributed(
        2, [(recipe, own | SHARD | {"out": folder / name}) for name, (recipe, own) in runs.items()]
    )
    return folder, runs


def test_no_copy_of_the_blocks_waits_for_the_backward_pass(sharded):
    assert json.loads((sharded[0] / "dense.json").read_text())["held"] == 0


@pytest.mark.parametrize("name", ["dense", "experts"])
def test_only_the_blocks_matrices_are_rounded(sharded, name):
    dtypes = json.loads((sharded[0] / f"{name}.json").read_text())["dtypes"]
    exact = {layer for layer in dtypes if layer.endswith(("norm", "router", "tokens"))}
    assert "transformer.blocks.3.attention.query" in dtypes and "transformer.blocks.0.mlp_norm" in exact
    assert dtypes == {layer: "torch.float32" if layer in exact else "torch.bfloat16" for layer in dtypes}


@pytest.mark.parametrize("name", ["dense", "experts", "layer-norm"])
def test_the_gradients_are_those_of_autocast_in_one_process(sharded, name):
    """Two micro-batches there are the two ranks' halves, so nothing but the order of fp32 sums differs."""
    folder, runs = sharded
    recipe, settings = runs[name]
    alone = {key: value for key, value in settings.items() if key != "objective.name"}
    alone = train(alone | {"train.micro_batch_size": 3}, recipe)
    assert worst_relative_error(gradients(folder / name), gradients(alone)) < 1e-5


def test_the_plan_counts_no_copy_of_the_whole_model(stories):
    settings = support.tiny_settings(stories) | SHARD | {"model.hidden": 1024, "model.layers": 16}
    settings |= {"train.batch_size": 64, "parallel.processes": 64, "optim.name": "adamw"}
    del settings["train.device"]
    plan = etude.plan("gpt", quiet=True, machine={"device": "cuda", "tflops": 1}, **settings)
    assert plan.memory.activations < 0.25 * plan.parameters  # a 16-bit copy has 2 bytes for each


@pytest.mark.slow
def test_awkward_objectives_and_layouts_in_16_bits(tiny, tmp_path):
    cases = [(name, {}) for name in ("debias", "supernet", "distill_causal", "lora", "xl", "electra", "glm")]
    cases += [("causal", {"parallel.tensor": 2}), ("experts", {"parallel.expert": 2})]
    cases += [
        (
            "masked",
            {"train.activation_checkpointing": True, "train.precision": "fp16", "train.loss_scale": 128},
        )
    ]
    short = BF16 | {"train.steps": 3}
    runs = []
    for name, changes in cases:
        case = case_named(name, tiny)
        runs.append((case.recipe, case.settings(tmp_path / name, short | SHARD | changes)))
    train_distributed(2, runs)
    for recipe, settings in runs:
        alone = {key: value for key, value in settings.items() if not key.startswith("parallel.")}
        expected = series(train(alone | {"out": f"{settings['out']}-alone"}, recipe), "train/loss")
        assert series(settings["out"], "train/loss") == pytest.approx(expected, rel=0.02), settings["out"]
