"""Each family's classifier, chooser and tagger, and the transformers backend's, against `transformers`."""

from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers as hf
from test_families import HF_BACKEND, LENGTHS, OWN, REAL, TOKENS

import etude
from etude.data.collate import collate_rows
from etude.data.text.encode import EncodedText
from etude.hf.backend.model import HFModel
from etude.hf.export_model import write_model
from etude.model.layers import Dropout

import task_rows
from bases import byte_level, saved, small, tuning
from support import load_network, randomise, train

FAMILIES = {name: OWN[name] for name in ("bert", "roberta", "xlm-roberta", "distilbert", "electra-generator")}
FAMILIES |= {name: OWN[name] for name in ("llama", "qwen2", "qwen3-moe", "mixtral", "gpt2")}
FAMILIES |= {name: OWN[name] for name in ("mistral", "gemma3", "phi3", "olmo2", "olmo3", "smollm3")}
FAMILIES |= {name: OWN[name] for name in ("modernbert", "modernbert-biases")}
FAMILIES |= {name: HF_BACKEND[name] for name in ("albert", "gpt-neox")}
HEADS = {
    "classification": hf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "tagging": hf.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "choice": hf.MODEL_FOR_MULTIPLE_CHOICE_MAPPING,
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in FAMILIES for kind in HEADS if FAMILIES[name][0].config_class in HEADS[kind]],
)
def test_scores_and_export(name, kind, base):
    model, options = FAMILIES[name]
    config = model.config_class(**deepcopy(options) | {"num_labels": 3, "pad_token_id": 1})
    theirs = randomise(HEADS[kind][type(config)](config)).eval()
    theirs.save_pretrained("theirs")
    ours = load_network("theirs")
    assert (ours.kind, isinstance(ours, HFModel)) == (kind, name in HF_BACKEND)

    types = (torch.arange(9) > 1).long().expand(3, -1) * (getattr(config, "type_vocab_size", 0) > 1)
    given = {"input_ids": TOKENS.masked_fill(~REAL, 1), "attention_mask": REAL.long()}
    given |= {"token_type_ids": types} if types.any() else {}

    def their_scores(model):
        if kind == "choice":
            return model(**{key: value[None] for key, value in given.items()}).logits.T
        return model(**given).logits[REAL] if kind == "tagging" else model(**given).logits

    rows = [
        EncodedText(TOKENS[row, :size].numpy(), types[row, :size].numpy()) for row, size in enumerate(LENGTHS)
    ]
    inputs = collate_rows(
        rows, ours.architecture.causal, list(map(range, LENGTHS)) if kind == "tagging" else None
    )
    torch.testing.assert_close(ours.scores(inputs), their_scores(theirs), atol=1e-4, rtol=0)

    tokenizer = etude.load(base(), quiet=True).tokenizer.with_settings(pad_token="[UNK]")  # which is id 1
    write_model(Path("exported"), ours, tokenizer)
    again, loading = type(theirs).from_pretrained("exported", output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(their_scores(again), their_scores(theirs))


def dropouts_after(body, network, run):
    """The rate and the width of each dropout that `run` passes through outside the network's `body`."""
    met = []
    for module in set(network.modules()) - set(body.modules()):
        if isinstance(module, torch.nn.Dropout) and module.p:
            module.register_forward_hook(lambda own, _, output: met.append((own.p, output.size(-1))))
    run()
    return met


RATES = {"hidden_dropout_prob": 0.15, "classifier_dropout": 0.3, "summary_last_dropout": 0.4, "dropout": 0.05}


@pytest.mark.parametrize("rates", [{}, RATES], ids=["usual", "set"])
@pytest.mark.parametrize("name", ["bert", "roberta", "electra-generator", "distilbert", "llama", "gpt2"])
def test_a_head_drops_out_where_and_as_much_as_in_transformers(name, rates):
    model, options = FAMILIES[name]
    config = model.config_class(**options, **rates, pad_token_id=1)
    for kind in (kind for kind in HEADS if type(config) in HEADS[kind]):
        theirs = HEADS[kind][type(config)](config)
        theirs.save_pretrained(kind)
        ours, tokens = load_network(kind), TOKENS[None, :1] if kind == "choice" else TOKENS[:1]
        rows = [EncodedText(TOKENS[0].numpy(), 0 * TOKENS[0].numpy())]
        inputs = collate_rows(rows, ours.architecture.causal, [range(9)] if kind == "tagging" else None)
        expected = dropouts_after(theirs.base_model, theirs, partial(theirs, tokens))
        assert dropouts_after(ours.body, ours, partial(ours.scores, inputs)) == expected, kind


def test_a_run_takes_the_dropout_of_its_head_from_the_base(monkeypatch):
    saved(small(hf.LlamaForCausalLM), byte_level())
    rates, forward = set(), Dropout.forward
    monkeypatch.setattr(Dropout, "forward", lambda own, *given: rates.add(own.p) or forward(own, *given))
    train(tuning(task_rows.file_of("tag")), "tag")
    assert rates == {0.0, 0.1}
