"""Which weights get LoRA: fused layers, layers by name, and experts. `peft` is the reference."""

from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

import etude
from etude.hf.peft.export_adapter import write_lora
from etude.hf.peft.targets import apply_lora
from etude.model.config import LoRA
from etude.model.layout import Layout
from etude.model.lora import LowRank
from etude.utils.rng import Stream

import support
from bases import json_in, saved, small, tuning

IDS = torch.randint(5, 100, (2, 9), generator=torch.Generator().manual_seed(0))
HF_BACKEND = {"model__family": "transformers"}
GROUPED = {"num_key_value_heads": 2}
EXPERTS = GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": (hf.MixtralForCausalLM, EXPERTS),
    "qwen3_moe": (hf.Qwen3MoeForCausalLM, EXPERTS | {"moe_intermediate_size": 24}),
    "gpt_oss": (hf.GptOssForCausalLM, EXPERTS | {"head_dim": 8}),  # whose stacks are transposed
}


def logits(network):
    return network.eval().logits(IDS.flatten(), Layout.of([9, 9], causal=True)).view(2, 9, -1)


def adapted_names(folder):
    config = json_in(Path(folder, "adapter_config.json"))
    return {*config["target_modules"], *config.get("target_parameters", ())}


def test_the_parts_of_a_fused_layer_share_a_product_whatever_their_sizes():
    base = saved(small(hf.Phi3ForCausalLM, pad_token_id=1, **GROUPED))
    model = etude.load("start", device="cpu", quiet=True)
    assert model.network.hf_model is None
    apply_lora(model.network, LoRA(rank=3, alpha=5.0, dropout=0.0, targets="all", base="start"), Stream(0))
    support.randomise(torch.nn.ModuleList(m for m in model.network.modules() if isinstance(m, LowRank)))
    Path("adapter").mkdir()
    write_lora(Path("adapter"), model.network, model.tokenizer)
    expected = peft.PeftModel.from_pretrained(base, "adapter")(IDS).logits
    torch.testing.assert_close(logits(model.network), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{}, HF_BACKEND])
def test_targets_are_the_modules_that_peft_takes_those_names_for(stories, settings):
    base, names = saved(small(hf.LlamaForCausalLM)), ["q_proj", "1.mlp.up_proj"]
    run = support.train(
        tuning(stories, model__lora__rank=2, model__lora__targets=names, **settings), "finetune"
    )
    expected = peft.get_peft_model(base, peft.LoraConfig(target_modules=names)).targeted_module_names
    assert adapted_names(run.folder / "adapter") == set(expected)


@pytest.mark.parametrize("name", ["proj", "lm_head", "experts"])
def test_a_target_that_matches_nothing_is_refused_with_the_choices(stories, name):
    saved(small(hf.LlamaForCausalLM))
    choices = "all, attention, q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj."
    with pytest.raises(etude.ConfigError, match=f"has {name}, .* {choices}"):
        support.train(tuning(stories, model__lora__rank=2, model__lora__targets=["q_proj", name]), "finetune")


@pytest.mark.parametrize(
    ("model", "targets", "stacks", "settings"),
    [
        ("mixtral", ["attention", "experts"], {"gate_up_proj", "down_proj"}, {"model__lora__dropout": 0.1}),
        ("qwen3_moe", ["experts"], {"gate_up_proj", "down_proj"}, HF_BACKEND),
        *support.slow(
            ("qwen3_moe", ["gate_proj", "up_proj"], {"gate_up_proj"}, {}),
            ("mixtral", "w2", {"down_proj"}, {}),
            ("mixtral", "all", set(), {}),
            ("mixtral", "all", set(), HF_BACKEND),
            (
                "gpt_oss",
                ["all", "experts"],
                {"gate_up_proj", "down_proj"},
                {"train__activation_checkpointing": True},
            ),
        ),
    ],
)
def test_experts_get_lora_that_merges_and_loads_in_peft(stories, model, targets, stacks, settings):
    kind, options = MIXTURES[model]
    base = saved(small(kind, **options))
    before = {name: value.clone() for name, value in base.state_dict().items()}
    run = support.train(
        tuning(stories, model__lora__rank=3, model__lora__targets=targets, **settings), "finetune"
    )
    merged = kind.from_pretrained(run.folder / "model")
    changed = [name for name, value in merged.state_dict().items() if not torch.equal(value, before[name])]
    assert {name.rpartition(".")[2] for name in changed if "experts" in name} == stacks
    live = logits(etude.load(support.find_checkpoint(run), device="cpu", quiet=True).network)
    adapted = peft.PeftModel.from_pretrained(base, etude.export(run, "adapter", format="peft", quiet=True))
    for each in (merged, adapted):
        torch.testing.assert_close(each(IDS).logits, live, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_experts_lora_trains_alike_under_every_layout(stories):
    saved(small(hf.MixtralForCausalLM, **EXPERTS))
    settings = tuning(stories, model__lora__rank=3, model__lora__targets=["all", "experts"], train__steps=4)
    settings |= {"train.batch_size": 4}
    layouts = {
        "shards": {"parallel.shard": True},
        "tensor": {"parallel.tensor": 2},
        "expert": {"parallel.expert": 2},
    }
    support.train_distributed(
        2, [("finetune", settings | own | {"out": out}) for out, own in layouts.items()]
    )
    layouts["both"] = {"parallel.tensor": 2, "parallel.expert": 2}
    support.train_distributed(4, [("finetune", settings | layouts["both"] | {"out": "both"})])
    alone = hf.AutoModelForCausalLM.from_pretrained(support.train(settings, "finetune").folder / "model")
    for out in layouts:
        split = hf.AutoModelForCausalLM.from_pretrained(f"{out}/model")
        torch.testing.assert_close(split.state_dict(), alone.state_dict(), atol=1e-4, rtol=0)
