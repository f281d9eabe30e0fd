"""Layouts on CUDA. `test_matrix.py` has each objective on one GPU in each precision."""

import pytest
import torch

import etude

from cases import COMMON, DROPOUT
from support import assert_same_bytes, series, train

pytestmark = pytest.mark.gpu
CUDA = {"train.device": "cuda", "train.loss_scale": 128}
SHARD = {"parallel.shard": True}
LAYOUTS = {
    "offload": SHARD | {"parallel.offload": True, "parallel.processes": 1},
    "replicas": {"parallel.processes": 2, "parallel.exchange": "bf16"},
    "shards": SHARD | {"parallel.processes": 2},
    "tensor": {"parallel.tensor": 2, "parallel.processes": 2},
    "expert": {"parallel.expert": 2, "parallel.processes": 2},
    "shards-tensor": SHARD | {"parallel.tensor": 2, "parallel.processes": 4},
}


def need(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_follows_the_cpu_and_resumes(tiny, name, precision):
    need(LAYOUTS[name]["parallel.processes"])
    settings = tiny | COMMON | {"model.experts": 2}
    cuda = settings | CUDA | LAYOUTS[name] | {"train.precision": precision}
    losses = series(train(cuda | {"out": "cuda"}), "train/loss")
    assert losses == pytest.approx(series(train(settings), "train/loss"), rel=0.05)
    exact = cuda | DROPOUT | {"train.deterministic": True, "checkpoint.every": 1}
    train(exact | {"out": "paused", "train.stop_at": 3})
    assert_same_bytes(train(exact | {"out": "paused"}), train(exact | {"out": "whole"}))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("recipe", ["gpt", "bert"])
def test_compiled_follows_eager(tiny, recipe, precision):
    settings = tiny | COMMON | CUDA | {"train.precision": precision}
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    compiled = train(settings | {"train.compile": True, "out": "compiled"}, recipe)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert series(compiled, "train/loss") == pytest.approx(
        series(train(settings, recipe), "train/loss"), rel=0.05
    )


@pytest.mark.parametrize("tensor", [1, 2])
def test_generation_equals_the_cpus(trained, tensor):
    need(tensor)
    expected = etude.load(trained(), device="cpu", quiet=True).generate("The cat", temperature=0)
    assert etude.generate(trained(), "The cat", temperature=0, tensor=tensor, quiet=True) == expected
