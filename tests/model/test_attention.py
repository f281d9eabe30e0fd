"""Attention's smaller views of a batch, against each run of tokens alone in `transformers`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from etude.model.layout import Layout
from etude.model.masks import PaddedMask, narrow_queries, repack

from support import as_exported, load_network, randomise, worst_relative_error

SHAPE = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2}
MODELS = {
    "causal": lambda: transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**SHAPE, num_key_value_heads=1, head_dim=8, tie_word_embeddings=True)
    ),
    "masked": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SHAPE)),
}
BATCHES = {  # the lengths of the rows, and of the runs in them
    "full": ([70, 70], [70, 70]),
    "ragged": ([3, 70, 9, 1, 30, 25], [3, 70, 9, 1, 30, 25]),
    "packed": ([40, 40], [7, 12, 1, 11, 9, 10, 10, 12, 8]),
}


@pytest.mark.parametrize("few", [False, True])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("kind", MODELS)
def test_loss_and_gradients(kind, batch, few, request):
    theirs = randomise(MODELS[kind]()).eval()
    theirs.save_pretrained("theirs")
    ours, (rows, runs) = load_network("theirs").eval(), BATCHES[batch]
    ours, theirs = ours.double(), theirs.double()  # in fp32, the key bias's gradient is all rounding
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)  # for the masks
    tokens = torch.arange(sum(rows)) ** 2 % 49 + 1  # BERT in `transformers` does not train the row of id 0
    layout = Layout.of(rows, causal=kind == "causal", opens=np.isin(np.arange(sum(rows)), np.cumsum(runs)))
    scored = torch.tensor([75, 0, 5, 5, 72, 19]) if few else torch.arange(sum(rows))
    view = repack(layout)
    assert (view is None) == (batch == "full")
    assert (narrow_queries(PaddedMask(view or layout, None), scored) is None) != few

    targets = tokens.flip(0)[scored]
    loss = ours.loss(tokens, layout, targets, scored)
    logits = torch.cat([theirs(run[None]).logits[0] for run in tokens.split(runs)])
    plain = F.cross_entropy(logits[scored], targets, reduction="none")
    torch.testing.assert_close(loss.each, plain.detach(), atol=1e-5, rtol=0)
    loss.total.backward()
    plain.sum().backward()
    for parameter in ours.parameters():
        assert not parameter.grad.is_sparse
        parameter.data = parameter.grad
    assert worst_relative_error(as_exported(ours), {n: p.grad for n, p in theirs.named_parameters()}) < 1e-5


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=30), st.booleans())
def test_a_tighter_view_changes_nobody_that_a_token_sees(lengths, causal):
    def pairs(layout):
        tokens = layout.pad(torch.arange(1, sum(lengths) + 1))
        row, query, key = layout.visible().nonzero().T
        found = zip(tokens[row, query].tolist(), tokens[row, key].tolist(), strict=True)
        return sorted(pair for pair in found if pair[0])

    layout = Layout.of([*lengths], causal=causal)
    assert pairs(repack(layout) or layout) == pairs(layout)
