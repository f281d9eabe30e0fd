"""The families with windows or scaled positions, on rows far past their windows, and through whole runs."""

from copy import deepcopy
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from test_families import NEWER

import etude
from etude.evaluation.likelihood import encode_requests, log_likelihoods
from etude.hf.backend.model import HFModel
from etude.model.layout import Layout
from etude.testing.layouts import LayoutCheck
from etude.testing.tiny import Case

import task_rows
from bases import (
    VOCABULARY,
    byte_level,
    edit_json,
    json_in,
    last_network,
    multimodal,
    saved,
    tuning,
    weights_in,
    word_pieces,
)
from support import as_exported, load_network, slow, train, worst_relative_error

FAMILIES = ["llama3", "mistral", "gemma3", "phi3", "olmo2", "olmo3", "smollm3", "granite", "modernbert"]
DECODERS = FAMILIES[:-1]
LENGTHS = [150, 7, 90]
TOKENS = torch.randint(5, 30, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0))


def start(name, **changes):
    kind, options = NEWER[name]
    ids = {"bos_token_id": 0, "eos_token_id": 2} if name in DECODERS else {"pad_token_id": 0}
    config = kind.config_class(**deepcopy(options) | ids | {"vocab_size": VOCABULARY} | changes)
    return saved(kind(config), byte_level() if name in DECODERS else word_pieces())


def each_row_alone(model):
    return torch.cat([model(input_ids=row[None]).logits[0] for row in TOKENS.split(LENGTHS)])


def in_one_batch(network):
    return network.logits(TOKENS, Layout.of(LENGTHS, causal=network.architecture.causal))


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_gradients_on_long_rows(name):
    theirs = start(name)
    ours = load_network("start")
    assert not isinstance(ours, HFModel)
    mine, other = in_one_batch(ours), each_row_alone(theirs)
    torch.testing.assert_close(mine, other, atol=1e-4, rtol=0)
    for logits in (mine, other):
        F.cross_entropy(logits, TOKENS.flip(0)).backward()
    for parameter in ours.parameters():
        parameter.data = parameter.grad
    assert worst_relative_error(as_exported(ours), {n: p.grad for n, p in theirs.named_parameters()}) < 1e-3


@pytest.mark.parametrize("name", DECODERS)
def test_greedy_generation(name):
    """The short prompt grows past the window, and past the length at which LongRoPE changes its table."""
    theirs, ours = start(name), etude.load("start", device="cpu", quiet=True)
    prompts, expected = ["The otter", "The lynx wakes the wren near the barn. " * 9], []
    for prompt in prompts:
        ids = torch.tensor([ours.tokenizer.encode(prompt)])
        new = theirs.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.size(1) :]
        expected.append(ours.tokenizer.decode([id_ for id_ in new.tolist() if id_ != 2]))
    assert all(expected) and ours.generate(prompts, max_new_tokens=20, temperature=0) == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_lora_run_exports_a_model_and_an_adapter_for_the_stock_classes(name, stories):
    base = start(name)
    before = each_row_alone(base)
    run = train(tuning(stories, model__lora__rank=2), "finetune").folder
    trained = in_one_batch(last_network(run))
    assert (trained - before).abs().max() > 0.01
    merged, loading = type(base).from_pretrained(run / "model", output_loading_info=True)
    assert not any(loading.values())
    for model in (merged, peft.PeftModel.from_pretrained(base, run / "adapter")):
        torch.testing.assert_close(each_row_alone(model), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("granite", "classify"),
        ("gemma3", "tag"),
        ("modernbert", "choice"),
        *slow(*((name, task) for name in FAMILIES for task in ("classify", "tag", "choice"))),
    ],
)
def test_a_task_trains_and_its_export_scores_what_the_run_did(name, task):
    start(name)
    rows = task_rows.file_of(task, 60)
    result = train(
        tuning(rows, data__test=rows, data__valid=0, eval__max_batches=None, data__seq_len=64), task
    )
    scores = etude.eval(result.folder / "model", task, rows, quiet=True)
    metric = "f1" if task == "tag" else "accuracy"
    assert scores[metric] == pytest.approx(result.metrics[f"test/{metric}"])
    stock = hasattr(hf, json_in(result.folder / "model/config.json")["architectures"][0])
    assert ("library_name: transformers" in (result.folder / "model/README.md").read_text()) == stock


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("tensor", ["olmo3", "gemma3"]),
        *slow(*((layout, FAMILIES) for layout in ("replicas", "shards", "tensor"))),
    ],
)
def test_a_layout_gives_the_gradients_of_one_process(layout, names, stories, tmp_path):
    trial = LayoutCheck(layout, tmp_path)
    for name in names:
        start(name)
        base = Path("start").rename(name).absolute()
        settings = tuning(stories, model__pretrained=base, train__batch_size=8, data__seq_len=80)
        for label, own in {"full": {}, "lora": {"model.lora.rank": 2}}.items():
            own = own | {"tokenizer.vocab_size": None}
            trial.expect_same_gradients(Case(f"{name}-{label}", "finetune", settings, own, dict))
    trial.run()


@pytest.mark.parametrize("name", ["gemma3", "smollm3"])
def test_kept_layers_keep_their_windows_and_positions(name, stories):
    start(name)
    folder = train(tuning(stories, model__keep_layers=[1, 0, 0]), "finetune").folder / "model"
    before, after = json_in("start/config.json"), json_in(folder / "config.json")
    field = "layer_types" if name == "gemma3" else "no_rope_layers"
    assert after[field] == [before[field][layer] for layer in (1, 0, 0)] != before[field]


def test_choices_are_scored_through_windows_as_each_alone():
    theirs, ours = start("gemma3"), etude.load("start", device="cpu", quiet=True)
    shots = "The otter follows the wren near the river. " * 3
    groups = [
        encode_requests(ours.tokenizer, shots + text, [" the barn and the river and the barn", " the cat"])
        for text in ("The lynx sees", "The toad wakes the heron near")
    ]
    for group, scores in zip(groups, log_likelihoods(ours, groups), strict=True):
        for (tokens, scored), score in zip(group, scores, strict=True):
            ids = torch.tensor(tokens)
            losses = F.cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:], reduction="none")
            assert score.log_likelihood == pytest.approx(-losses[-scored:].sum().item(), abs=1e-3)


def test_the_text_model_of_gemma_3_is_native_and_its_tower_is_inherited(stories):
    base = saved(multimodal("gemma3"))
    ours = load_network("start")
    assert not isinstance(ours, HFModel) and not ours.unused_tensors
    torch.testing.assert_close(in_one_batch(ours), each_row_alone(base), atol=1e-4, rtol=0)
    run = train(tuning(stories, model__lora__rank=2), "finetune").folder
    towers = {name: value for name, value in weights_in("start").items() if "language_model" not in name}
    assert towers and all(weights_in(run / "model")[name].equal(value) for name, value in towers.items())
    merged, loading = type(base).from_pretrained(run / "model", output_loading_info=True)
    assert not any(loading.values())
    for model in (merged, peft.PeftModel.from_pretrained(base, run / "adapter")):
        torch.testing.assert_close(each_row_alone(model), in_one_batch(last_network(run)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama3", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "need a low_freq_factor"),
        ("llama3", {"rope_scaling": {"rope_type": "linear", "factor": -1}}, "factor"),
        ("llama3", {"rope_scaling": "yarn"}, "rope_scaling"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("gemma3", {"layer_types": ["full_attention"]}, "each of the 2 layers"),
        (
            "phi3",
            {"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}},
            "each have",
        ),
    ],
)
def test_a_damaged_field_is_named(name, fields, message):
    start(name)
    edit_json("start/config.json", **fields)
    with pytest.raises(etude.ModelError, match=f"config.json.*{message}"):
        etude.load("start", quiet=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modernbert", "phi3"])
def test_an_onnx_classifier_keeps_its_windows_on_rows_longer_than_those_it_was_traced_on(name):
    import onnxruntime

    start(name)
    run = train(tuning(task_rows.file_of("classify", 60)), "classify").folder
    session = onnxruntime.InferenceSession(
        etude.export(run, "onnx", format="onnx", quiet=True) / "model.onnx"
    )
    ids = TOKENS[None, :100]
    given = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "token_type_ids": torch.zeros_like(ids),
    }
    [logits] = session.run(None, {each.name: given[each.name].numpy() for each in session.get_inputs()})
    expected = hf.AutoModelForSequenceClassification.from_pretrained(run / "model")(ids).logits
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=1e-4, rtol=0)


def test_a_token_for_images_that_a_text_model_has_no_row_for_is_left_out(stories):
    tokenizer = byte_level()
    base = start("gemma3", vocab_size=len(tokenizer))
    tokenizer = hf.AutoTokenizer.from_pretrained("start", extra_special_tokens={"image_token": "<image>"})
    tokenizer.save_pretrained("start")
    assert tokenizer.image_token_id == base.config.vocab_size
    assert etude.load("start", quiet=True).tokenizer.vocab_size == base.config.vocab_size
    run = train(tuning(stories, model__lora__rank=2), "finetune").folder
    assert len(hf.AutoTokenizer.from_pretrained(run / "model")) == base.config.vocab_size
    adapted = peft.PeftModel.from_pretrained(base, run / "adapter")
    torch.testing.assert_close(each_row_alone(adapted), in_one_batch(last_network(run)), atol=1e-4, rtol=0)


def test_a_mistral_with_types_of_layers_is_a_ministral():
    start("mistral", head_dim=8)
    edit_json("start/config.json", layer_types=["sliding_attention", "full_attention"])
    expected = each_row_alone(hf.AutoModelForCausalLM.from_pretrained("start"))
    torch.testing.assert_close(in_one_batch(load_network("start")), expected, atol=1e-4, rtol=0)


def test_a_model_that_was_saved_quantized_is_refused_for_training_and_export(stories):
    start("llama3", hidden_size=64, intermediate_size=64)
    nf4 = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    hf.AutoModelForCausalLM.from_pretrained("start", quantization_config=nf4).save_pretrained("packed")
    byte_level().save_pretrained("packed")
    with pytest.raises(etude.ModelError, match="saved quantized"):
        train(tuning(stories, model__pretrained="packed", model__lora__rank=2), "finetune")
    with pytest.raises(etude.ModelError, match="saved quantized"):
        etude.export("packed", "copy", quiet=True)
