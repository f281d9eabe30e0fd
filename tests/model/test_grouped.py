"""Experts as grouped products, against the loop.

PyTorch's CPU version stands in for the kernel. It checks the same dtypes, strides and offsets.
"""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import etude
from etude.hf.families.registry import FAMILIES
from etude.model.experts import SparseMLP
from etude.model.layout import Layout
from etude.model.lora import LowRank
from etude.ops import grouped
from etude.ops.dispatch import kernel_works

from support import randomise, worst_relative_error

SIZES = {"vocab_size": 9, "max_positions": 64, "layers": 1, "hidden": 16, "heads": 2, "ffn": 24, "experts": 5}
IDLE = 1  # the expert that no token chooses


@pytest.fixture
def products(monkeypatch):
    """The grouped products that are made. Like the kernel's, all that they need not write is garbage."""
    made, product = [], F.grouped_mm

    def checked(left, right, *, offs):
        result = product(left, right, offs=offs)
        if right.ndim == 2:
            assert left.T.is_contiguous() and right.is_contiguous()  # or each run must be a multiple of 8
            result[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        else:
            assert left.is_contiguous()
            result[offs[-1] :] = torch.nan
        made.append(result)
        return result

    monkeypatch.setattr(F, "grouped_mm", checked)
    return made


def build(family="llama", frozen=None, rank=0, **options):
    mlp = randomise(SparseMLP(replace(FAMILIES[family].make_architecture(**SIZES), **options)))
    mlp.router.weight.detach()[:, 0] = -9 * F.one_hot(torch.tensor(IDLE), 5)
    if frozen:
        mlp.experts.requires_grad_(False).to(frozen)
    for layer in (mlp.experts.up, mlp.experts.down) if rank else ():
        layer.lora = randomise(LowRank(layer.weight.shape, rank, 0.5, 0.0))
        layer.register_forward_hook(lambda layer, inputs, output: layer.lora(output, *inputs))
    return mlp


def run(mlp, lengths=(30, 21)):
    x = torch.randn(sum(lengths), 16, generator=torch.Generator().manual_seed(0))
    x[:, 0] = 1
    leaves = {"x": x.requires_grad_()} | {name: p for name, p in mlp.named_parameters() if p.requires_grad}
    with torch.autocast("cpu", torch.bfloat16):
        output, losses = mlp(x, Layout.of(lengths, causal=True))
    grads = torch.autograd.grad(output, list(leaves.values()), x.detach().flip(0).to(output.dtype))
    return dict(zip(leaves, grads, strict=True)) | {"output": output.detach().float(), "load": losses.load}


@pytest.mark.parametrize(
    ("options", "count", "waits"),
    [
        ({}, 9, False),
        ({"family": "gpt2"}, 6, False),  # which has biases
        ({"family": "gpt2", "expert_capacity": 0.6}, 6, False),
        ({"frozen": torch.bfloat16, "rank": 8}, 18, False),
        ({"frozen": torch.float16, "rank": 8, "expert_capacity": 0.6}, 18, False),
        ({"frozen": torch.bfloat16, "rank": 3, "expert_capacity": 0.6}, 6, True),
        ({"family": "gpt2", "ffn": 20}, 0, True),
    ],
    ids=str,
)
def test_it_follows_the_loop_and_the_host_learns_no_size(options, count, waits, products, monkeypatch):
    mlp, read, tolist = build(**options), [], torch.Tensor.tolist
    plain = run(mlp)
    assert not products and plain["load"][IDLE] == 0
    assert (plain["load"][-1] > 0) == ("expert_capacity" in options)
    monkeypatch.setattr(grouped, "_grouped_works", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: read.append(1) or tolist(self))
    tuned = run(mlp)
    assert (len(products), len(read)) == (count, waits)
    assert all(value.isfinite().all() for value in tuned.values())
    assert worst_relative_error(tuned, plain) < 0.02
    assert not any(grad[IDLE].any() for name, grad in tuned.items() if name.startswith("experts"))


def test_one_token_as_in_generation(products, monkeypatch):
    mlp = build().eval()
    plain = run(mlp, [1])
    monkeypatch.setattr(grouped, "_grouped_works", lambda _: True)
    assert worst_relative_error(run(mlp, [1]), plain) < 0.02 and products


@pytest.mark.parametrize("dtype", [torch.float16, None])
def test_only_bf16_takes_the_kernel(dtype, monkeypatch):
    monkeypatch.setattr(grouped, "_grouped_works", lambda _: True)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        assert not grouped.has_grouped_kernel(torch.device("cpu"))


def test_the_trial_passes_a_right_kernel_and_no_other(products, monkeypatch):
    assert kernel_works("It", torch.device("cpu"), grouped._grouped_trial)
    product = F.grouped_mm
    monkeypatch.setattr(F, "grouped_mm", lambda *factors, offs: product(*factors, offs=offs // 8 * 8))
    with pytest.warns(UserWarning, match="does not work here"):
        assert not kernel_works("It", torch.device("cpu"), grouped._grouped_trial)


def test_the_planner_counts_the_products_for_a_gpu(tiny, monkeypatch):
    products, product = [], F.grouped_mm
    monkeypatch.setattr(
        F, "grouped_mm", lambda *factors, offs: products.append(1) or product(*factors, offs=offs)
    )
    settings = tiny | {"model.experts": 4, "train.device": "cuda"}
    card = {"memory": "80GB", "tflops": 1}
    loop = etude.plan("gpt", quiet=True, machine=card, **settings | {"train.precision": "fp16"})
    assert not products
    tuned = etude.plan("gpt", quiet=True, machine=card, **settings)
    assert products and tuned.dry_run_failure is None
    assert tuned.memory.activations == pytest.approx(loop.memory.activations, rel=0.2)
    assert tuned.time.seconds == pytest.approx(loop.time.seconds, rel=0.02)
