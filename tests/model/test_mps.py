"""Attention as it would run on MPS, which refuses dropout when no input needs a gradient."""

import pytest
import torch
import torch.nn.functional as F

from etude.ops.attention import attend

import support

FUSED = F.scaled_dot_product_attention


class OnMps(torch.Tensor):
    """Values on the host that answer as a tensor on MPS does, and have its restriction."""

    is_cpu, is_mps = False, True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is FUSED and kwargs["dropout_p"] and not any(x.requires_grad for x in args[:3]):
            raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize(
    ("causal", "masked", "kv_heads"), [(False, True, 4), (True, False, 2), (False, False, 4)]
)
def test_a_frozen_block_keeps_its_attention_dropout(causal, masked, kv_heads):
    """With one-hot values the result is the attention weights, which shows what was dropped."""
    torch.manual_seed(0)
    queries, keys = torch.randn(2, 4, 48, 48), torch.randn(2, kv_heads, 48, 48)
    values = torch.eye(48).expand(2, kv_heads, -1, -1)
    bias = torch.where(torch.arange(48) < 40, 0.0, -torch.inf).expand(2, 1, 48, -1) if masked else None
    weights = FUSED(queries, keys, values, bias, is_causal=causal, enable_gqa=True)
    inputs = [x.as_subclass(OnMps) for x in (queries, keys, values)]
    dropped = attend(*inputs, bias, causal, 0.25).as_subclass(torch.Tensor)
    kept = dropped > 0
    assert float(kept[weights > 0].float().mean()) == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(dropped, weights * kept / 0.75)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
@pytest.mark.parametrize("family", [None, "transformers"])
def test_a_frozen_bert_trains_on_mps(tune, family):
    settings = {"model.family": family, "model.freeze": 1, "model.dropout": 0.1, "train.steps": 2}
    assert list(support.series(tune("classify", **settings, train__device="mps"), "train/loss"))[-1] == 2
