"""Each tuned kernel against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from etude.ops import dispatch
from etude.ops.attention import attend
from etude.ops.cross_entropy import linear_cross_entropy
from etude.ops.dropout import dropout
from etude.ops.gelu import gelu_tanh
from etude.ops.linear import linear
from etude.ops.norm import rms_norm
from etude.ops.rotary import rotate, rotation_at


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same_function(tuned, plain, inputs):
    upstream = torch.randn_like(plain)
    torch.testing.assert_close(tuned, plain)
    torch.testing.assert_close(
        torch.autograd.grad(tuned, inputs, upstream), torch.autograd.grad(plain, inputs, upstream)
    )


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.largest = set(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations.add(str(operation))
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("chunk_rows", [1, 7, 100])
@pytest.mark.parametrize("with_bias", [False, True])
def test_fused_loss(chunk_rows, with_bias):
    hidden, weight, bias = leaves((23, 8), (50, 8), (50,))
    inputs, bias = ([hidden, weight, bias], bias) if with_bias else ([hidden, weight], None)
    targets = torch.randint(50, (23,))
    loss = linear_cross_entropy(hidden, weight, bias, targets, chunk_rows)
    plain = F.cross_entropy(F.linear(hidden, weight, bias), targets, reduction="none")
    torch.testing.assert_close(loss.each, plain.detach())
    assert_same_function(loss.total, plain.sum(), inputs)


def test_fused_loss_of_no_targets_is_zero():
    hidden, weight = leaves((0, 8), (50, 8))
    loss = linear_cross_entropy(hidden, weight, None, torch.zeros(0, dtype=torch.long))
    loss.total.backward()
    assert loss.total == 0
    assert not weight.grad.any()


def test_fused_loss_of_a_hopeless_prediction_is_finite():
    weight = torch.tensor([[0.0], [500.0]])
    assert linear_cross_entropy(torch.ones(1, 1), weight, None, torch.tensor([0])).total == 500


def test_full_logits_never_exist():
    hidden, weight = torch.randn(4096, 4, requires_grad=True), torch.randn(8192, 4, requires_grad=True)
    with Watching() as watched:
        linear_cross_entropy(hidden, weight, None, torch.randint(8192, (4096,))).total.backward()
    assert 0 < watched.largest <= 4096 * 8192 / 4


def test_gelu_tanh():
    (x,) = leaves((300, 1000))  # more than two chunks
    assert_same_function(gelu_tanh(3 * x), F.gelu(3 * x, approximate="tanh"), [x])


def test_rms_norm():
    x, weight = leaves((5, 3, 16), (16,))
    plain = x * (x.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * weight
    assert_same_function(rms_norm(x, weight, 1e-2), plain, [x, weight])


def test_rotary_turns_pairs_of_features():
    (x,) = leaves((6, 2, 8))
    positions = torch.tensor([0, 1, 2, 0, 1, 9])
    angles = positions[:, None, None] * 100 ** (-torch.arange(4) / 4)
    turned = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(()), angles)
    tuned, plain = rotate(x, rotation_at(positions, 8, 100.0)), torch.cat([turned.real, turned.imag], -1)
    torch.testing.assert_close(tuned, plain, atol=1e-5, rtol=0)
    assert torch.autograd.gradcheck(lambda x: rotate(x, rotation_at(positions, 8, 100.0)), [x])


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_drops_independently_and_keeps_the_mean(p):
    x = torch.ones(999, 1001, requires_grad=True)
    y = dropout(x, p)
    y.sum().backward()
    dropped = (y == 0).flatten()
    assert dropped.float().mean() == pytest.approx(p, abs=0.002)
    assert (dropped[1:] & dropped[:-1]).float().mean() == pytest.approx(p * p, abs=0.002)
    assert y.detach().mean() == pytest.approx(1, abs=0.004)
    assert torch.equal(x.grad, y)
    assert not torch.equal(dropout(x, p), y)


@pytest.mark.parametrize("masked", [False, True])
def test_attention_with_dropout(masked):
    queries, keys, values = leaves((2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8))
    visible = torch.ones(5, 5, dtype=torch.bool).tril()
    visible[3:, :3] = not masked
    bias = torch.where(visible, 0.0, -torch.inf).double()
    torch.manual_seed(1)
    with Watching() as watched:
        tuned = attend(queries, keys, values, bias if masked else None, True, 0.25)
    torch.manual_seed(1)
    kept = dropout(torch.ones(2, 4, 5, 5, dtype=torch.float64), 0.25)
    weights = (queries @ keys[:, [0, 0, 1, 1]].mT / 8**0.5 + bias).softmax(-1) * kept
    assert_same_function(tuned, weights @ values[:, [0, 0, 1, 1]], [queries, keys, values])
    assert not any("bernoulli" in name or "dropout" in name for name in watched.operations)


@pytest.mark.parametrize("rows", [1, 4, 12, 13, 48, 49])
@pytest.mark.parametrize("outputs", [3, 64, 70])
@torch.no_grad()
def test_a_linear_layer_on_few_rows(rows, outputs):
    x, weight, bias = torch.randn(rows, 9), torch.randn(outputs, 9), torch.randn(outputs)
    torch.testing.assert_close(linear(x, weight, bias), x @ weight.T + bias)
    torch.testing.assert_close(linear(x, weight, None), x @ weight.T)


def test_a_kernel_that_fails_or_is_wrong_is_not_used():
    cpu = torch.device("cpu")
    assert dispatch.agrees("It", cpu, lambda values: (values.half(), values))
    for trial in (lambda values: (values * 1.1, values), lambda values: 1 / 0):
        with pytest.warns(UserWarning, match="It does not work here"):
            assert not dispatch.agrees("It", cpu, trial)
