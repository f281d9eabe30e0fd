"""Cards are read as the hub and a browser read them, and their code is run."""

import contextlib
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import etude
from etude.data.text.tokenizer import Tokenizer
from etude.reporting.model_card import Provenance, to_table_cell
from etude.reporting.redaction import PathShortener, hide_secret_argument, hide_secrets
from etude.reporting.trackers import _describe_run
from etude.runs.run_folder import RunFolder
from etude.utils.files import is_sealed

import support
import task_rows
import tones
from cases import CASES, GOOD_ENOUGH, case_named
from support import assert_same_bytes, train, write, write_rows

MARKDOWN = MarkdownIt("commonmark").enable("table")
HOSTILE = ["a|b", "`` ` ", "x\n## Scores\n<img src=x>", "[a](b) *c*", "---", "a\\|b"]


def text_of(folder):
    return (Path(folder) / "README.md").read_text(encoding="utf-8")


def code_in(folder, language):
    tokens = MARKDOWN.parse(ModelCard(text_of(folder)).text)
    (code,) = (token.content for token in tokens if token.type == "fence" and token.info == language)
    return code


def loaded_by_its_card(folder):
    names, code = {}, code_in(folder, "python")
    if "recording.wav" in code:
        code = code.replace(
            "recording.wav", str(Path(tones.write_wave("hum.wav", tones.hum(500, 0.4))).absolute())
        )
    with contextlib.chdir(folder):
        exec(code, names)
    return names


def remade(folder, command, *files):
    """In a folder that has only these files."""
    arguments = shlex.split(code_in(folder, "sh").replace("\\\n", ""))[1:]
    Path("elsewhere").mkdir()
    for path in map(Path, files):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, Path("elsewhere", path.name))
    with contextlib.chdir("elsewhere"):
        ended = command(*arguments, "out=again", "train.device=cpu")
    assert ended.returncode == 0, ended.stderr
    return Path("elsewhere/again")


def weights(run):
    return Path(run, "model/model.safetensors").read_bytes()


def test_a_card_says_how_the_model_was_made(tiny, command):
    settings = tiny | {"data.test": 0.3, "optim.betas": [0.8, 0.9], "eval.every": 3}
    run = train(settings | {"out": "run"})
    text, summary = text_of("run/model"), support.read_summary(run)
    card = ModelCard(text)
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["etude"],
    }
    model = loaded_by_its_card("run/model")["model"]
    sizes = etude.prepare("gpt", quiet=True, **settings)
    for fact in (
        f"{model.num_parameters():,} parameters, in float32",
        "2 layers, a hidden size of 32",
        f"`causal` objective for 8 steps, on {summary['tokens']:,} tokens",
        f"| Training | `stories` | {sizes['train']['stories']['tokens']:,} tokens |",
        f"| {summary['test/loss']:.3f} ± {summary['spreads']['test/loss']['stderr']:.3f} |",
        f"Etude `{etude.__version__}` and PyTorch `{torch.__version__}`",
    ):
        assert fact in card.text
    assert "licen" not in text.lower() and tiny["data.train"].parent.name not in text
    assert weights(remade("run/model", command, tiny["data.train"])) == weights(run)
    train(settings | {"out": "paused", "train.stop_at": 3})
    assert_same_bytes(train(settings | {"out": "paused"}), run)
    assert text_of("paused/model") == text


def test_labels_and_file_names_stay_text(tune):
    rows = [{"text": f"the cat {n}", "label": HOSTILE[n % len(HOSTILE)]} for n in range(36)]
    data = write_rows("<b>`my` | rows.jsonl", rows)
    run = tune("classify", data, train__steps=1, objective__problem="single_label")
    labels = json.loads((run.folder / "model/config.json").read_text())["id2label"].values()
    tokens = MARKDOWN.parse(ModelCard(text_of(run.folder / "model")).text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    spans = {child.content for child in inline if child.type == "code_inline"}
    assert {label.replace("\n", "\\n") for label in labels} | {data.name} <= spans
    assert sum(token.content == "Scores" for token in tokens) == 1
    assert len(loaded_by_its_card(run.folder / "model")["outputs"].logits[0]) == len(labels) == len(HOSTILE)
    assert f"data.train={data.name}" in shlex.split(code_in(run.folder / "model", "sh"))


def test_secret_options_reach_no_card_and_no_tracker(tiny):
    own = write(
        "keyed.py",
        "from etude.extend import Callback\n"
        "from etude.objectives.pretrain.causal import Causal\n"
        "class Keyed(Causal):\n"
        "    class Options(Causal.Options):\n"
        "        hub_token: str\n"
        "class Stop(Callback):\n"
        "    api_key: str\n"
        "    def after_step(self, run, metrics):\n"
        "        run.finish()\n",
    )
    secrets = {"objective.hub_token": "hunter2", "callbacks": [{"name": f"{own}:Stop", "api_key": "hunter2"}]}
    run = train(tiny | secrets | {"objective.name": f"{own}:Keyed"})
    typed = [hide_secret_argument(f"{key}={value}") for key, value in secrets.items()]
    for shared in map(str, (text_of(run.folder / "model"), _describe_run(RunFolder(run.folder)), typed)):
        assert "hunter2" not in shared and shared.count("[hidden]") >= 2
    assert hide_secrets({"password": "login"}, "objective.label_words") == {"password": "login"}


def test_a_cell_of_a_table_stays_one_cell():
    rows = [f"| {to_table_cell(text)} | end |" for text in HOSTILE]
    tokens = MARKDOWN.parse("\n".join(["| a | b |", "| --- | --- |", *rows]))
    cells = [child.content for token in tokens for child in token.children or ()]
    assert cells[2::2] == [text.replace("\n", "\\n") for text in HOSTILE]


def test_a_place_becomes_a_name(monkeypatch, tmp_path):
    home = tmp_path / "someone"
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    names = {
        f"{home}/a/text.txt": "text.txt",
        f"{home}/b/text.txt": "2/text.txt",
        f"{home}/books/**/*.md": "books/**/*.md",
        f"{home}/*.txt": "home/*.txt",
        f"{home}/runs/first/checkpoints/step-8": "first/checkpoints/step-8",
        f"{home}/mine.py:Mine": "mine.py:Mine",
        "s3://key:a-secret@bucket/private/rows.csv": "rows.csv",
        "https://host/a.jsonl?signature=a-secret": "a.jsonl",
        "hf://datasets/owner/name/train.parquet": "hf://datasets/owner/name/train.parquet",
        "owner/model": "owner/model",
    }
    settings = {
        "data.train": [{"path": place, "weight": None} for place in names],
        "objective.pattern": "/a/b",
    }
    expected = {"data.train": [{"path": name} for name in names.values()], "objective.pattern": "/a/b"}
    assert PathShortener().shorten_settings(settings) == expected


@pytest.mark.slow
def test_only_a_model_on_the_hub_is_a_base_model(tune, base, monkeypatch):
    for name in ("download_config", "download_weights"):
        monkeypatch.setattr(f"etude.hf.import_model.{name}", lambda name: base() / "model")
    monkeypatch.setattr(
        "etude.hf.import_model.SavedModel.tokenizer", lambda _: Tokenizer.load(base() / "model")
    )
    monkeypatch.setattr("etude.hf.download.download_optional", lambda *_: None)
    run = tune("tag", model="owner/small-bert", train__steps=1)
    half = etude.export(run, "half", dtype="bf16", quiet=True)
    for folder in (run.folder / "model", half, etude.export("owner/small-bert", "copy", quiet=True)):
        assert ModelCard(text_of(folder)).data.base_model == "owner/small-bert"
    assert Provenance.from_saved(str(base() / "model")).base_model is None


def test_an_export_has_a_card_of_what_it_wrote(base):
    half = etude.export(base(), "half", dtype="bf16", quiet=True)
    assert "in bfloat16" in text_of(half) and "## Scores" in text_of(half)
    assert loaded_by_its_card(half)["model"].dtype == torch.bfloat16
    part = etude.export(half, "part", shape="layers=1,hidden=16,qkv=8,ffn=32", quiet=True)
    network = loaded_by_its_card(part)["model"].network
    assert f"{sum(each.numel() for each in network.parameters()):,} parameters, in bfloat16" in text_of(part)
    assert "1 layer, a hidden size of 16" in text_of(part) and "## Scores" not in text_of(part)
    assert re.search(r"--dtype bf16`\.\n- Cut down to the sub-model `layers=1", text_of(part))
    assert code_in(part, "sh") == code_in(base() / "model", "sh")


@pytest.mark.slow
def test_an_adapter_and_a_checkpoint(tune):
    settings = {"model__lora__rank": 2, "train__steps": 4, "checkpoint__every": 2, "optim__lr": 0.02}
    run = tune("classify", model="gpt", tokenizer__add_tokens=["the cat"], **settings)
    merged = loaded_by_its_card(run.folder / "model")["outputs"].logits
    for folder in (run.folder / "adapter", etude.export(run, "adapter", format="peft", quiet=True)):
        names = loaded_by_its_card(folder)
        logits = names["model"](**names["tokenizer"]("The", return_tensors="pt")).logits
        torch.testing.assert_close(logits, merged, atol=1e-4, rtol=1e-4)
        assert ModelCard(text_of(folder)).data.library_name == "peft"
    early = text_of(etude.export(support.find_checkpoint(run, 2), "early", format="peft", quiet=True))
    assert "for 2 of 4 steps" in early and "LoRA adapter" in early and "## Scores" not in early


def test_an_edited_card_is_never_lost(tiny):
    settings = tiny | {"out": "run", "train.steps": 1, "checkpoint.mirror": "mirror"}
    train(settings)
    assert is_sealed(Path("mirror/model/README.md"))
    train(settings | {"out": "fetched"})
    assert text_of("fetched/model") == text_of("run/model")
    edited = text_of("run/model").replace("tags:", "license: mit\ntags:")
    write("run/model/README.md", edited)
    second = etude.export(etude.export("run", "first", quiet=True), "second", quiet=True)
    assert (second / "README.source.md").read_text(encoding="utf-8") == edited
    assert "(README.source.md)" in text_of(second) and ModelCard(text_of(second)).data.license == "mit"
    Path("run/summary.json").unlink()  # as if it had been killed before that was written
    train(settings | {"checkpoint.mirror": None})
    assert text_of("run/model.kept") == edited
    train(settings | {"checkpoint.mirror": None}, overwrite=True)
    assert [path.name for path in Path("run").glob("*.kept*")] == ["model.kept"]


@pytest.mark.slow
def test_an_early_end_is_made_again(tiny, command):
    run = train(tiny | {"callbacks": [{"name": GOOD_ENOUGH, "loss": 5.7}], "train.steps": 40})
    assert run.step < 40 and "as a callback asked" in text_of(run.folder / "model")
    again = remade(run.folder / "model", command, tiny["data.train"], GOOD_ENOUGH.rpartition(":")[0])
    assert weights(again) == weights(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_every_objective_has_a_card_that_loads_it_and_makes_it_again(name, tiny, command):
    case = case_named(name, tiny)
    settings = case.settings(Path("run").absolute(), {"train.steps": 2})
    train(settings, case.recipe)
    for config in Path("run").glob("*/*config.json"):
        if config.parent.name != "tokenizer" and "tokenizer" not in config.name:
            assert loaded_by_its_card(config.parent)["model"] is not None
    assert str(Path.cwd().parent) not in text_of("run/model")
    stored = json.dumps(json.loads(Path("run/etude-run.json").read_text())["settings"])
    files = {path.partition(":")[0] for path in re.findall(r'"(/[^"]+)"', stored)} - {
        str(Path("run").absolute())
    }
    recordings = [path for path in Path().iterdir() if path.is_dir() and any(path.rglob("*.wav"))]
    assert weights(remade("run/model", command, *files, *recordings)) == weights("run")


@pytest.mark.slow
def test_an_onnx_export(tune):
    pytest.importorskip("onnxruntime")
    run = tune("classify", task_rows.file_of("classify", 40), train__steps=1)
    outputs = loaded_by_its_card(etude.export(run, "graph", format="onnx", quiet=True))["outputs"]
    expected = loaded_by_its_card(run.folder / "model")["outputs"].logits
    torch.testing.assert_close(torch.from_numpy(outputs), expected.detach(), atol=1e-4, rtol=1e-4)
