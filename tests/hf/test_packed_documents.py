"""Packed documents do not see each other in a model of the transformers backend."""

import numpy as np
import pytest
import torch
import transformers as hf

from etude.model.layout import Layout

from bases import multimodal, saved, small, tuning
from support import load_network, series, train, worst_relative_error

MODELS = {
    "attention": lambda: small(hf.GPTNeoXForCausalLM),
    "recurrent": lambda: small(hf.MambaForCausalLM, state_size=4),
    "linear-attention": lambda: multimodal("qwen3_5"),
    "encoder": lambda: small(hf.AlbertForMaskedLM, embedding_size=16),
}
ROWS, DOCUMENTS = [16, 16, 9], [16, 2, 7, 1, 6, 3, 6]


@pytest.mark.parametrize("name", MODELS)
def test_each_document_has_the_logits_and_gradients_that_it_has_alone(name):
    theirs = saved(MODELS[name]())
    ours, tokens = (
        load_network("start"),
        torch.randint(5, 300, (41,), generator=torch.Generator().manual_seed(0)),
    )
    opens = np.isin(np.arange(41), np.cumsum(DOCUMENTS))
    packed = ours.logits(tokens, Layout.of(ROWS, causal=name != "encoder", opens=opens))
    alone = torch.cat([theirs(each[None]).logits[0] for each in tokens.split(DOCUMENTS)])
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=0)
    for logits in (packed, alone):
        torch.nn.functional.cross_entropy(logits, tokens).backward()
    got, expected = ({"table": model.get_input_embeddings().weight.grad} for model in (ours.model, theirs))
    assert worst_relative_error(got, expected) < 1e-3


def test_by_default_the_backend_learns_as_etudes_own_transformer_does(stories):
    saved(small(hf.LlamaForCausalLM))
    settings = tuning(stories, data__seq_len=96, log__every=1)
    own = series(train(settings, "finetune"), "train/loss")
    backend = train(settings | {"model.family": "transformers", "out": "backend"}, "finetune")
    assert series(backend, "train/loss") == pytest.approx(own, rel=1e-4)


@pytest.mark.slow
def test_ranks_with_different_documents_stay_in_step_when_sharded(stories):
    saved(small(hf.GPTNeoXForCausalLM))
    settings = tuning(stories, data__seq_len=96, log__every=1, train__steps=6)
    one = series(train(settings, "finetune"), "train/loss")
    two = train(settings | {"parallel.processes": 2, "parallel.shard": True, "out": "two"}, "finetune")
    assert series(two, "train/loss") == pytest.approx(one, rel=1e-4)
