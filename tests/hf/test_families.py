"""Every family, and the transformers backend, against `transformers`."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from safetensors.torch import load_file, save_file

import etude
from etude.hf.backend.model import HFModel
from etude.hf.export_model import write_model
from etude.hf.families.registry import FAMILIES
from etude.model.backbone import ModelInput
from etude.model.layout import Layout

from support import as_exported, load_network, randomise, worst_relative_error

COMMON = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
ENCODER = COMMON | {"max_position_embeddings": 16}
ROTARY = COMMON | {"num_key_value_heads": 2}
SPARSE = ROTARY | {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}
LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 200.0}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5],
    "long_factor": [2.0, 7.0],
    "rope_theta": 50.0,
}
IDS = {f"{role}_token_id": 1 for role in ("pad", "bos", "eos")}
TODAY = ROTARY | IDS | {"max_position_embeddings": 256}
WINDOWED = TODAY | {"sliding_window": 4}
ALTERNATING = WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
MODERNBERT = COMMON | IDS | {"cls_token_id": 1, "sep_token_id": 1, "local_attention": 4}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.1}
NEWER = {
    "llama3": (
        hf.LlamaForCausalLM,
        TODAY | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64}},
    ),
    "llama-linear": (hf.LlamaForCausalLM, TODAY | {"rope_parameters": LINEAR}),
    "qwen3-yarn": (hf.Qwen3ForCausalLM, TODAY | {"rope_parameters": YARN, "head_dim": 16}),
    "llama-yarn-tuned": (
        hf.LlamaForCausalLM,
        TODAY
        | {
            "rope_parameters": YARN
            | {"beta_fast": 2.0, "beta_slow": 0.2, "truncate": False, "attention_factor": 1.3}
        },
    ),
    "mistral": (hf.MistralForCausalLM, WINDOWED),
    "mistral-no-window": (hf.MistralForCausalLM, TODAY | {"sliding_window": None, "head_dim": 16}),
    "gemma3": (
        hf.Gemma3ForCausalLM,
        ALTERNATING
        | {
            "head_dim": 16,
            "query_pre_attn_scalar": 5,
            "rope_parameters": {
                "full_attention": LINEAR,
                "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            },
        },
    ),
    "phi3": (
        hf.Phi3ForCausalLM,
        WINDOWED
        | {
            "original_max_position_embeddings": 12,
            "rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5},
        },
    ),
    "olmo2": (hf.Olmo2ForCausalLM, TODAY),
    "olmo3": (hf.Olmo3ForCausalLM, ALTERNATING | {"rope_scaling": YARN}),
    "smollm3": (hf.SmolLM3ForCausalLM, TODAY | {"no_rope_layer_interval": 2}),
    "granite": (
        hf.GraniteForCausalLM,
        TODAY | GRANITE | {"logits_scaling": 2.0, "tie_word_embeddings": True},
    ),
    "modernbert": (hf.ModernBertForMaskedLM, MODERNBERT | {"classifier_pooling": "mean"}),
    "modernbert-biases": (
        hf.ModernBertForMaskedLM,
        MODERNBERT | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True),
    ),
}
OWN = NEWER | {
    "gpt2": (hf.GPT2LMHeadModel, {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4}),
    "llama": (hf.LlamaForCausalLM, ROTARY | {"tie_word_embeddings": True, "rope_theta": 100.0}),
    "llama-biases": (
        hf.LlamaForCausalLM,
        ROTARY | {"attention_bias": True, "mlp_bias": True, "head_dim": 16},
    ),
    "qwen3-moe": (hf.Qwen3MoeForCausalLM, SPARSE | {"moe_intermediate_size": 24, "decoder_sparse_step": 2}),
    "qwen3-moe-normalised": (
        hf.Qwen3MoeForCausalLM,
        SPARSE | {"moe_intermediate_size": 8, "norm_topk_prob": True},
    ),
    "mixtral": (hf.MixtralForCausalLM, SPARSE),
    "qwen2": (hf.Qwen2ForCausalLM, ROTARY),
    "bert": (hf.BertForMaskedLM, ENCODER | {"hidden_act": "gelu_new"}),
    "bert-pairs": (hf.BertForPreTraining, ENCODER),
    "roberta": (hf.RobertaForMaskedLM, ENCODER | {"type_vocab_size": 1, "hidden_act": "relu"}),
    "xlm-roberta": (hf.XLMRobertaForMaskedLM, ENCODER),
    "distilbert": (
        hf.DistilBertForMaskedLM,
        {"vocab_size": 50, "dim": 32, "hidden_dim": 40, "n_layers": 2, "n_heads": 4},
    ),
    "electra-generator": (hf.ElectraForMaskedLM, ENCODER | {"embedding_size": 16, "hidden_act": "relu"}),
    "electra-discriminator": (hf.ElectraForPreTraining, ENCODER | {"embedding_size": 32}),
}
HF_BACKEND = {
    "albert": (hf.AlbertForMaskedLM, ENCODER | {"embedding_size": 16}),
    "gpt-1": (hf.OpenAIGPTLMHeadModel, {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4}),
    "gpt-neox": (hf.GPTNeoXForCausalLM, COMMON),
    "llama-dynamic-rope": (
        hf.LlamaForCausalLM,
        ROTARY | {"rope_parameters": LINEAR | {"rope_type": "dynamic"}},
    ),
    "gemma3-capped": (hf.Gemma3ForCausalLM, TODAY | {"head_dim": 8, "final_logit_softcapping": 2.0}),
    "qwen2-window": (
        hf.Qwen2ForCausalLM,
        ROTARY | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0},
    ),
    "bert-mish": (hf.BertForMaskedLM, ENCODER | {"hidden_act": "mish"}),
}
LENGTHS = [9, 3, 6]
TOKENS = torch.randint(2, 50, (3, 9), generator=torch.Generator().manual_seed(0))
REAL = torch.arange(9) < torch.tensor(LENGTHS)[:, None]


def save(name, folder="theirs"):
    kind, options = (OWN | HF_BACKEND)[name]
    theirs = randomise(kind(kind.config_class(**deepcopy(options)))).eval()
    theirs.save_pretrained(folder)
    return theirs


def our_logits(network, tokens=TOKENS[REAL], lengths=LENGTHS):
    layout = Layout.of(lengths, causal=network.kind == "causal")
    return network(tokens, layout) if network.kind == "discriminator" else network.logits(tokens, layout)


def their_logits(model):
    return model(TOKENS.masked_fill(~REAL, 1), attention_mask=REAL.long(), return_dict=False)[0][REAL]


@pytest.mark.parametrize("name", OWN | HF_BACKEND)
def test_logits_gradients_and_export(name, trained):
    theirs = save(name)
    ours = load_network("theirs")
    assert isinstance(ours, HFModel) == (name in HF_BACKEND)
    mine, other = our_logits(ours), their_logits(theirs)
    torch.testing.assert_close(mine, other, atol=1e-4, rtol=0)

    write_model(Path("exported"), ours, etude.load(trained(), quiet=True).tokenizer)
    again, loading = type(theirs).from_pretrained("exported", output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(their_logits(again), other)

    for logits in (mine, other):
        (logits.sin().sum() if logits.ndim == 1 else F.cross_entropy(logits, TOKENS[REAL])).backward()
    for parameter in (*ours.parameters(), *theirs.parameters()):
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    got, expected = ours.model.state_dict() if name in HF_BACKEND else as_exported(ours), theirs.state_dict()
    if ours.architecture.experts:  # they stack the experts in memory, and part them in files
        theirs.save_pretrained("gradients")
        expected = load_file("gradients/model.safetensors")
    assert worst_relative_error(got, {key: expected[key] for key in got}) < 1e-3


def test_token_types_and_the_pair_head():
    theirs = save("bert-pairs")
    ours, types = load_network("theirs"), (torch.arange(9) > 1).long().expand(3, 9)
    hidden = ours.backbone(
        ModelInput(Layout.of(LENGTHS, causal=False), TOKENS[REAL], types[REAL])
    ).hidden_states
    expected = theirs(TOKENS, attention_mask=REAL, token_type_ids=types).seq_relationship_logits
    torch.testing.assert_close(ours.pair_logits(hidden[[0, 9, 12]]), expected, atol=1e-4, rtol=0)


def test_pickled_bf16_weights_with_old_names():
    theirs = save("bert").bfloat16().float()
    old = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): value.bfloat16()
        for name, value in load_file("theirs/model.safetensors").items()
    }
    Path("theirs/model.safetensors").unlink()
    torch.save(old, "theirs/pytorch_model.bin")
    torch.testing.assert_close(our_logits(load_network("theirs")), their_logits(theirs), atol=1e-4, rtol=0)
    torch.save({"code": json.dumps}, "theirs/pytorch_model.bin")
    with pytest.raises(etude.ModelError, match="could run code"):
        load_network("theirs")


def test_a_config_as_transformers_4_wrote_it():
    theirs = save("llama")
    config = json.loads(Path("theirs/config.json").read_text())
    Path("theirs/config.json").write_text(json.dumps(config | {"rope_parameters": None, "rope_theta": 100.0}))
    torch.testing.assert_close(our_logits(load_network("theirs")), their_logits(theirs), atol=1e-4, rtol=0)


LINEAR_ROPE = {"type": "linear", "factor": 4.0, "rope_theta": 100.0}
OLD_LONGROPE = {"type": "su", "short_factor": [3.0, 5.0], "long_factor": [2.0, 7.0]}
OLD_GEMMA = {"rope_parameters": None, "rope_theta": 30.0, "rope_local_base_freq": 7.0, "layer_types": None}
OLD_GEMMA |= {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
OLD_MODERNBERT = {"rope_parameters": None, "global_rope_theta": 30.0, "local_rope_theta": 7.0}
OLD_MODERNBERT |= {"layer_types": None, "global_attn_every_n_layers": 2}


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"rope_parameters": LINEAR_ROPE}),
        ("llama", {"rope_scaling": LINEAR_ROPE}),
        ("llama", {"rope_parameters": None, "rope_theta": 30.0, "rope_scaling": LLAMA3}),
        ("llama", {"rope_parameters": YARN, "original_max_position_embeddings": 200}),
        ("mistral", {"sliding_window": None}),
        ("gemma3", OLD_GEMMA),
        ("olmo3", {"rope_parameters": None, "rope_theta": 30.0, "rope_scaling": YARN, "layer_types": None}),
        ("phi3", {"rope_parameters": None, "partial_rotary_factor": 0.5, "rope_scaling": OLD_LONGROPE}),
        ("smollm3", {"no_rope_layers": [0, 1]}),
        ("smollm3", {"no_rope_layers": None}),
        ("modernbert", OLD_MODERNBERT),
        ("llama", {"is_causal": False}),
        ("bert", {"is_causal": True}),
        ("gpt2", {"num_attention_heads": 2}),
        ("distilbert", {"num_attention_heads": 2}),
    ],
)
def test_a_config_is_read_as_transformers_reads_it(name, fields):
    kind = type(save(name))
    config = json.loads(Path("theirs/config.json").read_text())
    Path("theirs/config.json").write_text(json.dumps(config | fields))
    expected = kind.from_pretrained("theirs")(TOKENS[:1]).logits[0]
    torch.testing.assert_close(
        our_logits(load_network("theirs"), TOKENS[0], [9]), expected, atol=1e-4, rtol=0
    )


def test_every_alias_that_transformers_has_is_read():
    for name in FAMILIES.keys() & hf.CONFIG_MAPPING.keys():
        family = FAMILIES[name]
        known = {*family.aliases.items(), *((older, new) for new, older in family.legacy_fields.items())}
        assert hf.CONFIG_MAPPING[name].attribute_map.items() <= known


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_a_tied_pair_may_be_saved_under_the_name_of_the_head(name):
    theirs = save(name)
    weights = {key: value.clone() for key, value in theirs.state_dict().items()}
    kept = {key: value for key, value in weights.items() if key not in theirs._tied_weights_keys.values()}
    save_file(kept, "theirs/model.safetensors", {"format": "pt"})
    torch.testing.assert_close(our_logits(load_network("theirs")), their_logits(theirs), atol=1e-4, rtol=0)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "distilbert/distilbert-base-uncased",
    ],
)
@torch.no_grad()
def test_published_models(name):
    ours, text = (
        etude.load(name, device="cpu", quiet=True),
        "An étude is a short piece, written for practice.",
    )
    auto = hf.AutoModelForCausalLM if ours.network.kind == "causal" else hf.AutoModelForMaskedLM
    ids = hf.AutoTokenizer.from_pretrained(name)(text).input_ids
    assert ours.tokenizer.encode(text) == ids
    assert not isinstance(ours.network, HFModel)
    expected = auto.from_pretrained(name, dtype=torch.float32)(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(
        our_logits(ours.network, torch.tensor(ids), [len(ids)]), expected, atol=1e-3, rtol=0
    )
