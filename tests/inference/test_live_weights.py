"""Generating from a network in training."""

import pytest
import torch
from post_training import objective_of

from etude.inference.live_weights import count_copied_bytes, ready_to_generate
from etude.model.layout import Layout

import task_rows
from chat_models import saved_model, sentencepiece_tokenizer
from support import write_rows


@pytest.mark.parametrize(
    "changes", [{}, {"model.lora.rank": 4}, {"model.lora.rank": 4, "model.quantize": "nf4"}]
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_its_copies_give_the_logits_of_the_live_weights_and_leave_no_trace(changes, dtype, tolerance):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "initializer_range": 0.05, "attention_bias": True}
    base = saved_model(sentencepiece_tokenizer(), **sizes)  # only its attention is large enough to pack
    rows = write_rows("rows.jsonl", task_rows.instruct(8))
    network = objective_of(
        "instruct", {"model.pretrained": base, "data.train": rows, "data.valid": 0} | changes
    ).model
    if not count_copied_bytes(network, dtype) and "model.quantize" not in changes:
        pytest.skip("this processor has no kernel for packed weights")

    @torch.no_grad()
    def logits():
        return network.logits(torch.arange(3, 12), Layout.of([9], causal=True))

    for _ in range(2):  # as after each step
        before = logits()
        for parameter in (each for each in network.parameters() if each.requires_grad):
            parameter.data += 0.03 * torch.randn_like(parameter)
        live = logits()
        with ready_to_generate(network, dtype):
            copied = logits()
        assert (copied - live).norm() < tolerance * live.norm() < (before - live).norm()
        assert torch.equal(logits(), live)
