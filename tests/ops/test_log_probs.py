"""Log-probabilities without whole logits, beside plain PyTorch."""

import pytest
import torch

from etude.ops import cross_entropy
from etude.ops.cross_entropy import AddedRows
from etude.ops.log_probs import linear_log_probs


@pytest.mark.parametrize("trained", ["hidden", "hidden weight bias", "hidden update", "weight"])
def test_any_loss_of_them_has_the_plain_gradients(trained, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_chunk_rows", lambda *_: 7)
    torch.manual_seed(0)
    shapes = {"hidden": (20, 8), "weight": (50, 8), "bias": (50,), "update": (2, 8)}
    tensors = {name: torch.randn(shape, requires_grad=name in trained) for name, shape in shapes.items()}
    hidden, weight, bias, update = tensors.values()
    targets, ids, factors = torch.randint(50, (20,)), [3, 41], torch.randn(20)
    rows = AddedRows(ids, update) if update.requires_grad else None
    whole = weight.index_add(0, torch.tensor(ids), update) if rows else weight
    plain = (hidden @ whole.T + bias).log_softmax(dim=1).gather(1, targets[:, None]).squeeze(1)
    fused = linear_log_probs(hidden, weight, bias, targets, rows=rows)
    torch.testing.assert_close(fused, plain)
    leaves = [tensors[name] for name in trained.split()]
    ours, theirs = (torch.autograd.grad((each * factors).sin().sum(), leaves) for each in (fused, plain))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)
    with torch.no_grad():
        torch.testing.assert_close(linear_log_probs(hidden, weight, bias, targets, rows=rows), plain)


@pytest.mark.parametrize("factor", [0.0, 1e-9, 1e6])
def test_in_fp16_no_loss_scale_overflows_or_loses_the_weights_gradient(factor):
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 8, requires_grad=True), torch.randn(30, 8, requires_grad=True)
    targets = torch.randint(30, (6,))
    with torch.autocast("cpu", torch.float16):
        half = linear_log_probs(hidden, weight, None, targets)
    full = linear_log_probs(hidden, weight, None, targets)
    ours, theirs = (torch.autograd.grad(factor * each.sum(), weight)[0] for each in (half, full))
    assert (ours - theirs).norm() <= 0.01 * theirs.norm()
