"""The products that go to oneDNN, plain and packed, against products in double precision."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from etude.ops import matmul as products
from etude.ops.cross_entropy import linear_cross_entropy
from etude.ops.linear import linear
from etude.ops.matmul import is_packed, matmul, pack_weights
from etude.optim.newton_schulz import orthogonalise

pytestmark = pytest.mark.skipif(not products._has_onednn(), reason="needs oneDNN on x86")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Send even small products to oneDNN, whatever the processor, and list them."""
    made, call = [], products.onednn_linear
    monkeypatch.setattr(products, "_onednn_beats_mkl", lambda: True)
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    monkeypatch.setattr(products, "_LEAST_PACKED", 1)
    monkeypatch.setattr(products, "onednn_linear", lambda *given: made.append(given) or call(*given))
    torch.manual_seed(0)
    return made


def assert_near(ours, exact):
    torch.testing.assert_close(ours, exact.float(), atol=1e-4, rtol=1e-5)


ORDERS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "gaps": lambda rows, columns: torch.randn(rows + 3, columns + 5)[2:-1, 4:-1],
    "columns with gaps": lambda rows, columns: torch.randn(columns, rows + 5)[:, 5:].T,
    "broadcast": lambda rows, columns: torch.randn(1, 1).expand(rows, columns),
}


@torch.no_grad()
@pytest.mark.parametrize("left", ORDERS)
@pytest.mark.parametrize("right", ORDERS)
def test_matrices_in_any_memory_order(left, right, calls):
    for rows in (2, 33, 90):
        a, b, bias = ORDERS[left](rows, 40), ORDERS[right](40, 50), torch.randn(100)[::2]
        assert_near(matmul(a, b), a.double() @ b.double())
        assert_near(matmul(a, b, bias), a.double() @ b.double() + bias)
    assert len(calls) == 6


@pytest.mark.parametrize("rows", [(70,), (2, 35)])
@pytest.mark.parametrize("outputs", [32, 96])
def test_a_linear_layer_and_its_gradients(rows, outputs, calls):
    given = [torch.randn(*shape, requires_grad=True) for shape in ((*rows, 48), (outputs, 48), (outputs,))]
    ours, exact, upstream = (
        linear(*given).mul_(1),
        F.linear(*(x.double() for x in given)),
        torch.randn(*rows, outputs),
    )
    assert_near(ours, exact)
    for a, b in zip(*(torch.autograd.grad(y, given, upstream.to(y)) for y in (ours, exact)), strict=True):
        assert_near(a, b)
    assert len(calls) == 3


def test_a_penalty_on_gradients_can_be_differentiated():
    x, weight = torch.randn(70, 48, requires_grad=True), torch.randn(64, 48, requires_grad=True)

    def penalty_gradient(layer):
        (slope,) = torch.autograd.grad(layer(x / 9, weight, None).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    assert_near(penalty_gradient(linear), penalty_gradient(F.linear))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_the_fused_loss(stored, calls):
    hidden, weight = torch.randn(100, 32, requires_grad=True), torch.randn(1024, 32).to(stored)
    trained, targets = (
        [hidden, weight.requires_grad_()] if stored == torch.float32 else [hidden],
        torch.randint(1024, (100,)),
    )
    ours = linear_cross_entropy(hidden, weight, None, targets, chunk_rows=50).total
    exact = F.cross_entropy(hidden.double() @ weight.double().T, targets, reduction="sum")
    assert_near(ours, exact)
    for a, b in zip(torch.autograd.grad(ours, trained), torch.autograd.grad(exact, trained), strict=True):
        assert_near(a, b)
    assert len(calls) == 2 * (1 + len(trained))


@torch.no_grad()
@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("shape", [(3, 32, 80), (3, 80, 32)])
def test_muon_gets_the_steps_of_batched_products(quick, shape, calls):
    matrices = torch.randn(shape)
    assert_near(orthogonalise(matrices, quick), orthogonalise(matrices.double(), quick))
    assert calls


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 7, 300])
def test_a_frozen_weight_is_packed_once(stored, rows, calls):
    weight, bias = torch.nn.Parameter(torch.randn(70, 50).to(stored), requires_grad=False), torch.randn(70)
    pack_weights([weight], torch.float32, room=weight.numel() * 4)
    x = torch.randn(rows, 50, requires_grad=True)
    with torch.inference_mode():
        assert_near(linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double()))
    linear(x, weight, bias).sum().backward()
    assert_near(x.grad, weight.double().sum(dim=0).expand(rows, -1))
    assert calls[0][1].is_mkldnn and calls[0][1] is calls[1][1]


@torch.no_grad()
@pytest.mark.skipif(not products.cpu_has_bf16(), reason="needs bf16 instructions")
def test_a_weight_packed_in_bf16_serves_only_under_autocast(calls):
    x, weight, bias = torch.randn(7, 50), torch.nn.Parameter(torch.randn(70, 50)), torch.randn(70)
    pack_weights([weight], torch.bfloat16, room=1e9)
    assert_near(linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double()))
    with torch.autocast("cpu"):
        torch.testing.assert_close(linear(x, weight, bias), F.linear(x, weight, bias))
    assert [given[1].is_mkldnn for given in calls] == [True]


@torch.no_grad()
def test_a_packed_weight_may_be_changed_copied_and_pickled():
    x, weight = torch.randn(7, 50), torch.nn.Parameter(torch.randn(70, 50))
    pack_weights([weight], torch.float32, room=1e9)
    held = weight.data
    linear(x, weight, None)
    for change in (
        lambda: weight[3].mul_(2),
        lambda: weight.data[5, 7].add_(1),
        lambda: held[2, 3].add_(1),
        lambda: setattr(weight, "data", torch.randn(70, 50)),
    ):
        change()
        for each in (weight, copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
            assert_near(linear(x, each, None), x.double() @ weight.double().T)


def test_weights_that_would_not_fit_twice_are_not_packed():
    weights = [torch.randn(70, 50), torch.randn(70, 50)]
    pack_weights(weights, torch.float32, room=2 * 70 * 50 * 4 - 1)
    assert not any(is_packed(weight, torch.float32) for weight in weights)
