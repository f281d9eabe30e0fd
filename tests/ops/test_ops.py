"""Each tuned kernel against plain PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from etude.model.layers import OutputLayer
from etude.ops import attention, cross_entropy, dispatch
from etude.ops.attention import attend
from etude.ops.cross_entropy import AddedRows, SoftTargets, linear_cross_entropy
from etude.ops.layers import dropout, gelu_tanh, rms_norm, swiglu
from etude.ops.linear import add_low_rank, linear
from etude.ops.rotary import Rotation, rotate
from etude.ops.sampling import sample_tokens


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


@pytest.mark.parametrize("vocabulary", [2048, 3000])  # the first gets longer rows in the buffer
@pytest.mark.parametrize("soft_targets", [False, True])
def test_fused_loss_in_several_chunks_of_several_strips(monkeypatch, vocabulary, soft_targets):
    monkeypatch.setattr(cross_entropy, "_STRIP_ELEMENTS", 2**18)
    inputs = hidden, weight, bias = leaves((700, 4), (vocabulary, 4), (vocabulary,))
    targets, teacher = torch.randint(vocabulary, (700,)), torch.randn(700, vocabulary)
    soft = SoftTargets(teacher.__getitem__, 2.0, 0.3, 0.7) if soft_targets else None
    logits = F.linear(hidden, weight, bias)
    plain = F.cross_entropy(logits, targets, reduction="sum")
    if soft_targets:
        apart = F.kl_div((logits / 2).log_softmax(1), (teacher / 2).softmax(1).double(), reduction="sum")
        plain = 0.3 * plain + 0.7 * 4 * apart
    total = linear_cross_entropy(hidden, weight, bias, targets, 400, soft=soft).total
    torch.testing.assert_close(total, plain, rtol=1e-6, atol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, inputs) for each in (total, plain)), rtol=0, atol=1e-5
    )
    with torch.no_grad():
        assert torch.equal(linear_cross_entropy(hidden, weight, bias, targets, 400).best, logits.argmax(1))


@pytest.mark.parametrize("soft_targets", [False, True])
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 2e-2)])
def test_z_loss_is_in_the_gradient_and_not_in_the_loss(soft_targets, bf16, tolerance):
    inputs = hidden, weight, bias = leaves((70, 8), (1024, 8), (1024,))
    weight.data = weight.data / 4 + 1  # far from centred, as the rows are when they are rounded
    targets, teacher = torch.randint(1024, (70,)), torch.randn(70, 1024)
    soft = SoftTargets(teacher.__getitem__, 2.0, 0.3, 0.7) if soft_targets else None
    logits = F.linear(hidden, weight, bias)
    plain, z = cross_entropy.cross_entropy(logits, targets, soft).total, logits.logsumexp(1).square()
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        loss = linear_cross_entropy(hidden, weight, bias, targets, 32, soft=soft, z_loss_weight=0.1)
    ours = [loss.total, loss.z_losses, *torch.autograd.grad(loss.total, inputs)]
    theirs = [plain, z, *torch.autograd.grad(plain + 0.1 * z.sum(), inputs)]
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine - other).norm() < tolerance * other.norm()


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
    tuned, plain = rotate(x, Rotation.by(angles[:, 0])), torch.cat([turned.real, turned.imag], -1)
    torch.testing.assert_close(tuned, plain, atol=1e-5, rtol=0)
    assert torch.autograd.gradcheck(lambda x: rotate(x, Rotation.by(angles[:, 0])), [x])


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


def test_dropout_onto_a_residual():
    inputs = x, residual = leaves((9, 7), (9, 7))
    torch.manual_seed(1)
    tuned = dropout(x, 0.3, residual=residual)
    torch.manual_seed(1)
    assert_same_function(tuned, residual + x * dropout(torch.ones_like(x), 0.3), inputs)


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize("seen", ["causal", "all", "documents", "prefixes", "learned", "never the last keys"])
def test_attention_in_tiles(monkeypatch, seen, p):
    monkeypatch.setattr(attention, "_TILE_ELEMENTS", 2**18)  # so that the rows come in groups
    inputs = queries, keys, values = leaves((3, 4, 270, 8), (3, 2, 270, 8), (3, 2, 270, 8))
    at = torch.arange(270)
    visible = (at[:, None] >= at).repeat(3, 1, 1, 1)
    if seen == "documents":
        visible[1, :, 70:, :70] = False
    elif seen == "prefixes":
        visible[2, :, :, :100] = True
    elif seen != "causal" and seen != "learned":
        visible = (at < (270 if seen == "all" else 260)).expand_as(visible)
    bias = torch.where(visible, 0.0, -torch.inf).double()
    if seen == "learned":
        inputs += leaves((4, 270, 270))
        bias = bias + inputs[3]

    def tuned(values):
        torch.manual_seed(1)
        return attend(queries, keys, values, None if seen in ("causal", "all") else bias, seen == "causal", p)

    kept = tuned(torch.eye(270).double().expand(3, 2, -1, -1)).detach() > 0  # these values give the weights
    assert kept[visible.expand_as(kept)].float().mean() == pytest.approx(1 - p, abs=0.01)
    weights = (queries @ keys[:, [0, 0, 1, 1]].mT / 8**0.5 + bias).softmax(-1) * kept / (1 - p)
    result, upstream = tuned(values), torch.randn_like(queries)
    plain = weights @ values[:, [0, 0, 1, 1]]
    torch.testing.assert_close(result, plain)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, upstream, True) for x in (result, plain)))


def test_causal_attention_leaves_out_the_keys_that_no_query_of_a_block_sees():
    queries, keys, values = leaves(*[(1, 1, 256, 8)] * 3)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.baddbmm_: count_product}) as counter:
        attend(queries, keys, values, None, True, 0.0)
    assert counter.get_total_flops() == 2 * 2 * 8 * 64 * (64 + 128 + 192 + 256)


def test_a_bias_that_is_not_a_number_reaches_the_result():
    (x, bias) = leaves((2, 1, 100, 4), (2, 1, 100, 100))
    mixed = attend(x, x, x, bias * torch.tensor([1, torch.nan])[:, None, None, None], False, 0.0)
    assert mixed[0].isfinite().all() and mixed[1].isnan().all()


def count_product(result, left, right, **others):
    return 2 * math.prod(left) * right[2]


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


@pytest.mark.parametrize("choices", [5, 128, 1000])
def test_sampling_inverts_the_cumulative_distribution(choices):
    hidden, head, draws = torch.randn(500, 8), torch.nn.Linear(8, choices + 3), torch.rand(500)
    draws[:2], excluded = torch.tensor([0, 1 - 2**-24]), torch.tensor([0, choices - 1]).repeat(250)
    samples, best = sample_tokens(hidden, head, draws, choices, 0.5, excluded)
    logits = head(hidden)[:, :choices].double()
    assert torch.equal(best, logits.argmax(1))
    weights = (logits.scatter(1, excluded[:, None], -torch.inf) / 0.5).softmax(1)
    ends, own = (x.gather(1, samples[:, None])[:, 0] for x in (weights.cumsum(1), weights))
    assert ((own > 0) & (ends - own - 1e-6 <= draws) & (draws <= ends + 1e-6)).all()


def test_a_kernel_that_fails_or_is_wrong_is_not_used():
    cpu = torch.device("cpu")
    assert dispatch.kernel_works("It", cpu, lambda values: (values.half(), values))
    for trial in (lambda values: (values * 1.1, values), lambda values: 1 / 0):
        with pytest.warns(UserWarning, match="It does not work here"):
            assert not dispatch.kernel_works("It", cpu, trial)


def test_swiglu_and_its_gradients():
    given = [torch.randn(9, 20, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    torch.testing.assert_close(swiglu(*given), F.silu(given[0]) * given[1])
    assert torch.autograd.gradcheck(swiglu, given)


def test_the_low_rank_product_and_its_gradients():
    shapes = (9, 7), (9, 5), (2, 5), (7, 2)
    output, x, down, up = given = [
        torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes
    ]

    def add(output, *others):
        return add_low_rank(output.clone(), *others, 1.5)

    torch.testing.assert_close(add(*given), output + 1.5 * x @ down.T @ up.T)
    assert torch.autograd.gradcheck(add, given)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("frozen", [False, True])
def test_in_bf16_the_loss_bears_logits_far_from_zero(frozen, stored):
    """GPT-2's rows have much in common, which puts all of its logits near -100."""
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(rows, 64, generator=generator) / 4 for rows in (50, 1000))
    hidden[:, 0], weight[:, 0] = 50, -2
    targets, added = torch.arange(50), AddedRows([3, 7], torch.ones(2, 64) / 100) if frozen else None
    hidden, weight = hidden.requires_grad_(), weight.to(stored).requires_grad_(not frozen)
    exact = linear_cross_entropy(hidden, weight.float(), None, targets, rows=added)
    with torch.autocast("cpu", torch.bfloat16):
        ours = linear_cross_entropy(hidden, weight, None, targets, rows=added)
    torch.testing.assert_close(ours.each, exact.each, atol=0.02, rtol=0)
    gradients = (torch.autograd.grad(loss.total, hidden)[0] for loss in (ours, exact))
    torch.testing.assert_close(*gradients, atol=0.01, rtol=0)


def test_in_bf16_attention_bears_scores_far_from_zero():
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = torch.randn(3, 2, 2, 70, 16, generator=generator).bfloat16()
    queries[..., 0] = keys[..., 0] = 32
    ours = attend(queries, keys, values.requires_grad_(), None, True, 0.0)
    exact = F.scaled_dot_product_attention(queries.double(), keys.double(), values.double(), is_causal=True)
    torch.testing.assert_close(ours.double(), exact, atol=0.02, rtol=0)


def test_under_autocast_a_head_gives_unrounded_scores():
    layer, x = OutputLayer(16, 1), torch.randn(5, 16)
    layer.load_state_dict({"weight": torch.randn(1, 16), "bias": torch.tensor([1995.0])})
    exact = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), exact)
