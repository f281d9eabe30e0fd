"""Models and checkpoints whose descriptions disagree with their contents, or name what is not theirs."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import etude
from etude.hf.tokenizer import load_tokenizer
from etude.runs.checkpoint import Checkpoint, Checkpoints
from etude.utils.files import file_digest

import support
from support import load_network, train, write

SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
CLOZE = {"text": "[PROMPT:2] {text}", "labels": ["a", "b"], "words": ["cat", "dog"], "label_column": "label"}
CLOZE |= {"choice_columns": [], "text_columns": ["text"]}
CLOZE_HEAD = {"task": CLOZE, "seq_len": 16, "length_penalty": 0.0, "width": 32, "encoder": "none"}
LORA = {"rank": 2, "alpha": 4.0, "dropout": 0.0, "targets": "all", "first_block": 0, "base": "gpt2"}
LORA |= {"trains_tables": False, "fused_attention": False}


def edit(path, changes):
    """A dotted key reaches into an object."""
    values = json.loads(Path(path).read_text(encoding="utf-8"))
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = value
    write(path, json.dumps(values))


def reseal(checkpoint):
    """As if it had been written this way."""
    files = [path for path in Path(checkpoint).rglob("*.*") if path.name != "manifest.json"]
    checksums = {path.relative_to(checkpoint).as_posix(): file_digest(path) for path in files}
    write(Path(checkpoint, "manifest.json"), json.dumps({"format": 1, "sha256": checksums}))


def refused(name, message):
    with pytest.raises(etude.ModelError, match=message) as error:
        etude.load(name, device="cpu", quiet=True)
    assert str(name) in str(error.value)


@pytest.fixture
def model(trained):
    return shutil.copytree(trained().folder / "model", Path("copy"))


@pytest.fixture
def checkpoint(trained):
    return shutil.copytree(support.find_checkpoint(trained(), 80), Path("step-80"))


@pytest.fixture
def tuning(stories):
    return {"data.train": stories, "data.seq_len": 16, "train.steps": 1, "train.device": "cpu"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": "32"}, r'config\.json: hidden_size should be a valid integer, but is "32"'),
        ({"num_attention_heads": 0}, r"config\.json: num_attention_heads should be greater"),
        ({"num_key_value_heads": 3}, r"config\.json: 4 heads do not fit"),
        ({"num_hidden_layers": 10**9}, r"config\.json: num_hidden_layers is past the limit"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..*config\.json gives only 1 layer\."),
        ({"num_hidden_layers": 3}, r"lack model\.layers\.2.*config\.json"),
        ({"model_type": "etude_xl", "max_position_embeddings": 2**30}, r"config\.json: .*relative positions"),
        ({"vocab_size": 2**70}, r"config\.json: vocab_size"),
        ({"vocab_size": 2**24}, r"config\.json implies \[16777216, 32\]"),
        ({"rms_norm_eps": float("nan")}, r"config\.json: rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, r"config\.json: tie_word_embeddings should be a valid boolean"),
        ({"rope_parameters": [1]}, r"config\.json: rope_parameters should be an object"),
        ({"model_type": ["qwen3"]}, r"config\.json: model_type"),
        ({"architectures": [1]}, r"config\.json: architectures"),
        ({"etude_format": "1"}, r"config\.json: etude_format"),
        ({"etude_task": {"kind": "sorting"}}, r"config\.json: etude_task: kind"),
        ({"etude_task": {"kind": "tagging", "text_columns": 3}}, r"config\.json: etude_task: text_columns"),
        ({"etude_task": {"kind": "tagging"}, "id2label": ["a"]}, r"config\.json: Its id2label"),
        ({"etude_task": {"kind": "tagging"}, "num_labels": 10**12}, r"config\.json: num_labels"),
    ],
    ids=lambda value: "" if isinstance(value, str) else "-".join(value),
)
def test_a_config_that_is_wrong_is_refused_for_use_and_for_training(model, tuning, changes, message):
    edit(model / "config.json", changes)
    refused(model, message)
    with pytest.raises(etude.ModelError, match=message):
        train(tuning | {"model.pretrained": model}, "finetune")
    assert not Path("runs").exists()


def test_a_config_may_write_whole_numbers_and_switches_loosely(model):
    before = support.as_exported(load_network(model))
    edit(model / "config.json", {"max_position_embeddings": 48.0, "attention_bias": 0, "rope_theta": 10000})
    torch.testing.assert_close(support.as_exported(load_network(model)), before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": "32"}, "hidden_size"),
        ({"num_attention_heads": 0}, r"config\.json"),
        ({"num_hidden_layers": 10**9}, "past the limit"),
        ({"num_hidden_layers": 1}, r"config\.json gives only 1 layer\."),
        ({"num_hidden_layers": 3}, r"lack gpt_neox\.layers\.2"),
        ({"intermediate_size": 10**10}, "config implies [0-9,]+ values, but the weights have"),
        ({"attn_implementation": "someone/kernel"}, "names code on the hub"),
    ],
    ids=lambda value: "" if isinstance(value, str) else "-".join(value),
)
def test_so_is_one_that_runs_through_the_transformers_backend(model, tuning, changes, message):
    hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(vocab_size=320, **SIZES)).save_pretrained(model)
    edit(model / "config.json", changes)
    refused(model, message)
    with pytest.raises(etude.ModelError, match=message):
        train(tuning | {"model.pretrained": model}, "finetune")


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("tokenizer_config.json", {"eos_token": 3}, "eos_token"),
        ("tokenizer_config.json", {"etude_stop_ids": "all"}, "etude_stop_ids"),
        ("tokenizer_config.json", {"model_max_length": "long"}, "model_max_length"),
        ("generation_config.json", {"eos_token_id": [[1]]}, "eos_token_id"),
        ("tokenizer.json", {"model": None}, "Cannot read the tokenizer"),
        ("tokenizer.json", {"model.vocab": {"a": 0, "b": 2**32 - 2}, "model.merges": []}, "ids up to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_tokenizer_is_refused(model, file, changes, message):
    edit(model / file, changes)
    refused(model, f"(?=.*{file}).*{message}")


def test_a_tokenizers_settings_cannot_name_a_file_elsewhere():
    marks = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"
    outside = str(write("outside.txt", f"{marks}secret\n"))
    write("folder/vocab.txt", f"{marks}own\n")
    settings = {"tokenizer_class": "BertTokenizer", "vocab_file": outside, "vocab": outside}
    write("folder/tokenizer_config.json", json.dumps(settings))
    assert load_tokenizer("folder").texts[5:] == ["own"]
    edit("folder/tokenizer_config.json", {"fast_tokenizer_files": ["../tokenizer.1.0.json"]})
    with pytest.raises(etude.ModelError, match=r"tokenizer_config\.json names a file outside"):
        load_tokenizer("folder")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-4],
        lambda data: (2**60).to_bytes(8, "little") + data[8:],
        lambda data: data.replace(b'"shape":[320,32]', b'"shape":[999,32]'),
    ],
)
def test_a_header_that_disagrees_with_its_tensors_is_refused(model, damage):
    weights = model / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    refused(model, r"Cannot read the tensors in .*model\.safetensors")


def test_a_pickle_cannot_claim_values_that_it_lacks(model):
    weights = load_file(model / "model.safetensors")
    claimed = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], torch.zeros(1).expand(2**24, 32))
    torch.save(weights | claimed, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    edit(model / "config.json", {"vocab_size": 2**24})
    refused(model, r"lack model\.embed_tokens")
    torch.save([1], model / "pytorch_model.bin")
    refused(model, r"Cannot read the tensors in .*pytorch_model\.bin")


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}", "..", "..\\outside.safetensors", 3])
def test_an_index_cannot_name_a_shard_elsewhere(model, name):
    outside = (model / "model.safetensors").rename("outside.safetensors").absolute()
    index = {"weight_map": {"lm_head.weight": str(outside) if name == "{}" else name}}
    write(model / "model.safetensors.index.json", json.dumps(index))
    refused(model, r"index\.json(: weight_map| names a file outside its folder)")


def test_a_shard_that_is_a_pipe_is_not_waited_for(model):
    (model / "model.safetensors").unlink()
    os.mkfifo(model / "shard.safetensors")
    write(model / "model.safetensors.index.json", '{"weight_map": {"a": "shard.safetensors"}}')
    refused(model, r"shard\.safetensors: there is no such file")


def test_links_as_the_hubs_cache_makes_them_are_followed(model, checkpoint):
    (model / "model.safetensors").rename(model / "part.safetensors")
    write(model / "model.safetensors.index.json", '{"weight_map": {"a": "part.safetensors"}}')
    for folder in (model, checkpoint):
        expected, snapshot = etude.generate(folder, temperature=0, quiet=True), Path("hub/snapshots", folder)
        snapshot.mkdir(parents=True)
        for path in list(folder.iterdir()):
            blob = write(f"hub/blobs/{file_digest(path)}", path.read_bytes())
            (snapshot / path.name).symlink_to(f"../../blobs/{blob.name}")
        assert etude.generate(snapshot, temperature=0, quiet=True) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 10**6, "encoder": "lstm"}, "width or seq_len"),
        ({"seq_len": "16"}, "seq_len should be a valid integer"),
        ({"encoder": "mlp"}, "encoder should be none"),
        ({"task.words": ["cat"]}, "a word for each label"),
        ({"task.text": "no column"}, "needs a column"),
        ({"task.text": "[PROMPT:3] {text}"}, r"etude_prompts\.safetensors lacks the \[3, 32\] vectors"),
    ],
    ids=lambda value: "" if isinstance(value, str) else "-".join(value),
)
def test_a_cloze_pattern_must_fit_its_model(model, changes, message):
    save_file({"vectors": torch.ones(2, 32)}, model / "etude_prompts.safetensors")
    description = write(model / "etude_cloze.json", json.dumps(CLOZE_HEAD))
    assert load_network(model).cloze.prompts().shape == (2, 32)
    edit(description, changes)
    refused(model, rf"(?=.*etude_cloze\.json).*{message}")


def test_a_cloze_pattern_must_name_its_own_columns(model):
    task = CLOZE | {"text": "{text}", "text_columns": ["other"]}
    write(model / "etude_cloze.json", json.dumps(CLOZE_HEAD | {"task": task}))
    with pytest.raises(etude.ModelError, match=r"text_columns in the model's etude_cloze\.json"):
        etude.load(model, device="cpu", quiet=True).predict(["The cat"])


def test_an_adapter_whose_rank_is_misstated_is_not_exported(model, tuning):
    run = train(tuning | {"model.pretrained": model, "model.lora.rank": 2}, "finetune").folder
    edit(run / "adapter/adapter_config.json", {"r": 3})
    with pytest.raises(etude.ModelError, match=r"rank in .*adapter_config\.json"):
        etude.export(run, "exported", format="peft", quiet=True)
    assert not Path("exported").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config": 3}, "config should be an object"),
        ({"config.hidden_size": 2**20}, "which the weights lack"),
        ({"config.num_hidden_layers": 1}, "which its config has no place for"),
        ({"config.num_hidden_layers": 3}, r"blocks\.2.*which the weights lack"),
        ({"config.intermediate_size": 2**20, "adapted": True}, "values, but the weights have"),
        ({"tensors": {}}, "which the weights lack"),
        ({"lora": LORA | {"rank": 0}}, "rank should be greater"),
        ({"lora": LORA}, r"lora\.down.*which the weights lack"),
        ({"cloze": CLOZE_HEAD}, r"prompts\.vectors.*which the weights lack"),
    ],
    ids=lambda value: "" if isinstance(value, str) else "-".join(value),
)
def test_a_checkpoints_description_must_fit_its_weights(checkpoint, changes, message):
    edit(checkpoint / "model.json", changes)
    reseal(checkpoint)
    refused(checkpoint, rf"model\.json: .*{message}")


@pytest.mark.parametrize("name", ["weights.safetensors", "carried.safetensors", "model.json", "config.yaml"])
def test_no_file_is_read_that_the_manifest_lacks(checkpoint, name):
    listed = json.loads((checkpoint / "manifest.json").read_text())["sha256"]
    write(checkpoint / "notes.txt", "mine")
    assert Checkpoint(checkpoint).verify()
    del listed[name]
    edit(checkpoint / "manifest.json", {"sha256": listed})
    refused(checkpoint, f"{name} is no part of its checkpoint")


@pytest.mark.parametrize("name", ["../outside.txt", "weights/../../outside.txt", "{}"])
def test_a_manifest_cannot_name_a_file_elsewhere_even_for_a_branch(checkpoint, name):
    outside = write("outside.txt", "mine")
    listed = json.loads((checkpoint / "manifest.json").read_text())["sha256"]
    edit(checkpoint / "manifest.json", {"sha256": listed | {name.format(outside): file_digest(outside)}})
    refused(checkpoint, r"manifest\.json names a file outside")
    with pytest.raises(etude.ModelError, match="names a file outside"):
        Checkpoint(checkpoint).copy_to(Checkpoint(Path("branch/step-80")), {}, {})
    assert not Path("branch").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"progress": None},
        {"progress": {"step": 80, "phase": 0}},
        {"progress.cursor": -1},
        {"progress.tokens": "many"},
        {"progress.best_step": 81},
        {"steps": 1.5},
    ],
    ids=str,
)
def test_no_branch_starts_from_a_damaged_state(checkpoint, changes):
    edit(checkpoint / "state.json", changes)
    reseal(checkpoint)
    with pytest.raises(etude.ModelError, match=r"step-80/state\.json"):
        train({"train.branch_from": checkpoint, "train.steps": 82})
    assert not Path("runs").exists()


def test_a_checkpoint_under_another_steps_name_is_passed_over(checkpoint):
    shutil.copytree(checkpoint, "step-90")
    with support.Messages() as messages:
        assert Checkpoints(Path()).latest().path == checkpoint
    assert "step-90/state.json is from step 80, not 90" in messages.warnings[0]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([2, 0], None),
        ([3, 0], "leave a gap, or overlap"),
        ([1, 0], "leave a gap, or overlap"),
        ([10**15, 0], "leave a gap, or overlap"),
        ([-2, 0], "leave a gap, or overlap"),
        ([2], "Cannot read the tensors"),
        ("here", "Cannot read the tensors"),
    ],
    ids=str,
)
def test_pieces_must_make_up_their_tensor(offsets, message):
    whole = torch.arange(12.0).view(4, 3)
    Path("weights").mkdir()
    for index, at in enumerate(([0, 0], offsets)):
        header = {"DCP_SHARDING_INFO": json.dumps({"table": {"saved_offsets": at}})}
        save_file({"table": whole[2 * index :][:2]}, f"weights/shard-{index}.safetensors", header)
    if message is None:
        assert torch.equal(Checkpoint(Path()).tensors("weights")["table"].read(), whole)
        return
    with pytest.raises(etude.ModelError, match=f"(?=.*/weights).*{message}"):
        Checkpoint(Path()).tensors("weights")


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("etude-run.json", {"format": "1"}),
        ("etude-run.json", {"settings": []}),
        ("etude-run.json", {"exports": [1]}),
        ("etude-run.json", {"data": None}),
        ("summary.json", {"status": "done"}),
        ("summary.json", {"step": "80"}),
        ("summary.json", {"valid/loss": "low"}),
    ],
    ids=str,
)
def test_a_damaged_record_or_summary_is_named(trained, file, changes):
    edit(shutil.copytree(trained().folder, Path("run")) / file, changes)
    with pytest.raises(etude.InputError, match=f"run/{file}: {next(iter(changes))}|run/{file}: metrics"):
        train({}, "run/config.yaml")


@pytest.mark.parametrize(
    "changes", [{"loss_scale": 1}, {"environment": []}, {"progress.tokens": "9"}], ids=str
)
def test_no_run_resumes_from_a_damaged_state(tiny, changes):
    checkpoint = support.find_checkpoint(train(tiny | {"train.stop_at": 1}))
    edit(checkpoint / "state.json", changes)
    reseal(checkpoint)
    with pytest.raises(etude.ModelError, match=r"step-1/state\.json"):
        train(tiny)


def test_json_that_is_nested_without_end_is_refused(model):
    write(model / "config.json", "[" * 100_000)
    refused(model, r"config\.json is not valid JSON")


def test_a_pattern_cannot_ask_for_endless_prompts(model):
    task = CLOZE | {"text": "[PROMPT:9999]" * 2 + "{text}"}
    write(model / "etude_cloze.json", json.dumps(CLOZE_HEAD | {"task": task}))
    refused(model, "limit of 10,000 prompts")
