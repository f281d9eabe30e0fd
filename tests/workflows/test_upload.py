"""Uploads by the hub's real client to a stand-in on loopback, and downloads from it by stock libraries."""

import json
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers as hf
from huggingface_hub import ModelCard, constants

import etude
from etude.errors import EtudeError
from etude.workflows import upload

import bases
import support
from stand_in_hub import READER, SIGNATURE, WRITER, Refusal, Repository, stand_in_hub

URL, NAME = "hf://ada/tiny", "ada/tiny"


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with stand_in_hub(tmp_path / "hf-home") as hub:
        yield hub


@pytest.fixture
def model(shared):
    """A model folder from `transformers`, which the test may change."""
    saved = shared("to-upload", lambda at: (bases.saved(bases.small(hf.LlamaForCausalLM), folder=at), at)[1])
    return shutil.copytree(saved, Path("start"))


@pytest.fixture
def no_export(monkeypatch):
    monkeypatch.setattr(upload, "export", lambda *_: pytest.fail("The export began."))


def card_of(repository):
    return ModelCard(repository.files["README.md"].decode())


def run_example(repository):
    names = {}
    exec(card_of(repository).text.split("```python\n")[1].split("\n```\n")[0], names)
    return names


def logits(model):
    return model(torch.tensor([[5, 9, 17]])).logits


def test_an_upload_is_private_and_loads_by_its_name(hub, model, command):
    ended = command("export", model, URL)
    assert (ended.returncode, ended.stdout) == (0, f"{hub.url}/{NAME}\n"), ended.stderr
    repository = hub.repositories[NAME]
    assert repository.private and repository.commits == 1 and "private" in ended.stderr
    assert hub.calls.count("part") > 1 and WRITER not in ended.stderr
    expected = logits(stock_model(model))
    shutil.rmtree(model)
    names = run_example(repository)
    assert names["folder"] == NAME and torch.equal(logits(names["model"]), expected)
    assert not list(Path(upload._roomiest_scratch()).glob("etude-upload-*"))


@pytest.mark.slow
def test_the_environment_alone_chooses_the_hub(hub, model):
    ended = support.run("export", model, URL, "--public", fork=False)
    assert ended.returncode == 0, ended.stderr
    program = (
        f"import transformers as t; print(t.pipeline('text-generation', '{NAME}')('The', max_new_tokens=2))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not hub.repositories[NAME].private and "download" in hub.calls


@pytest.mark.parametrize(
    "url",
    [
        "hf://tiny",
        "hf://ada/a/b",
        "hf://datasets/x",
        "hf://ada/x@main",
        "hf://ada/a--b",
        f"hf://{WRITER}@ada/x",
    ],
)
def test_a_bad_name_asks_nothing_of_the_hub(url, hub, command, no_export):
    ended = command("export", "model", url)
    assert ended.returncode == 2 and "name" in ended.stderr and WRITER not in ended.stderr
    assert hub.calls == []


@pytest.mark.parametrize(
    ("token", "name", "exists", "message"),
    [
        ("", NAME, False, "needs a token"),
        ("hf_Mistyped", NAME, False, "does not accept the token"),
        ("hf_Two Words", NAME, False, "characters that no token has"),
        (READER, NAME, False, "does not let this token write to ada/tiny"),
        (READER, NAME, True, "does not let this token write to ada/tiny"),
        (WRITER, "bob/tiny", False, "does not let this token write to bob/tiny"),
    ],
)
def test_the_right_to_write_is_checked_first(
    token, name, exists, message, hub, command, monkeypatch, no_export
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repositories = {name: Repository()} if exists else {}
    ended = command("export", "model", f"hf://{name}")
    assert ended.returncode == 2 and message in ended.stderr and ended.stderr.count("\n") == 1
    assert "hf_" not in ended.stderr and len(hub.repositories) == exists


def test_offline_means_no_upload(hub, monkeypatch, no_export):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(etude.InputError, match="HF_HUB_OFFLINE"):
        etude.export("model", URL)


@pytest.mark.parametrize(("private", "message"), [(False, "Add --public"), (True, "Leave out --public")])
def test_a_repository_keeps_its_visibility(private, message, hub, model):
    repository = hub.repositories[NAME] = Repository(private)
    with pytest.raises(etude.InputError, match=message):
        etude.export("no-such-model", URL, public=private, quiet=True)
    etude.export(model, URL, public=not private, quiet=True)
    assert (repository.private, repository.commits) == (private, 1)


def test_a_repository_that_turns_public_meanwhile_gets_nothing(hub, model):
    hub.before["complete"] = lambda: setattr(hub.repositories[NAME], "private", False)
    with pytest.raises(etude.InputError, match="is public"):
        etude.export(model, URL, quiet=True)
    assert hub.repositories[NAME].commits == 0


def test_a_failed_export_removes_only_a_repository_that_it_made(hub, model):
    hub.repositories["ada/old"] = Repository()
    for url in (URL, "hf://ada/old"):
        with pytest.raises(etude.InputError, match="no export format"):
            etude.export(model, url, format="tar", quiet=True)
    assert list(hub.repositories) == ["ada/old"] and "create" in hub.calls


def test_an_upload_replaces_the_model_and_nothing_else(hub, model, command):
    stale = ["adapter_config.json", "adapter_model.safetensors", "model.safetensors.index.json", "model.gguf"]
    stale += ["model-00001-of-00002.safetensors", "pytorch_model.bin", "chat_template.jinja", "modules.json"]
    stale += ["1_Pooling/config.json"]
    own = ["LICENSE", "notes/config.json", "v1/model.safetensors", "mine-Q4_K_M.gguf", "README.kept.md"]
    own = dict.fromkeys(own, b"mine") | {".gitignore": b"*.safetensors\n"}
    files = dict.fromkeys([*stale, "model.safetensors"], b"old") | own | {"README.md": b"My words"}
    repository = hub.repositories[NAME] = Repository(files=files)
    ended = command("export", model, URL)
    assert "adapter_config.json" in ended.stderr and "README.kept-2.md" in ended.stderr
    assert repository.commits == 1 and not files.keys() & stale
    assert files.items() >= (own | {"README.kept-2.md": b"My words"}).items()
    assert torch.equal(logits(run_example(repository)["model"]), logits(stock_model(model)))
    names = set(files)
    etude.export(model, URL, dtype="bf16", quiet=True)
    assert set(files) == names and "bfloat16" in card_of(repository).text


def stock_model(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("route", ["part", "commit"])
def test_an_error_of_the_hub_is_one_line_without_secrets(route, hub, model, command):
    def refuse():
        raise Refusal(400, f"No room for {WRITER} at {hub.url}/storage?{SIGNATURE}")

    hub.before[route] = refuse
    ended = command("export", model, URL)
    assert ended.returncode == 1 and "The upload to ada/tiny failed: No room" in ended.stderr.splitlines()[-1]
    assert not any(secret in ended.stderr for secret in (WRITER, SIGNATURE, "Traceback"))
    assert list(hub.repositories[NAME].files) == [".gitattributes"]


def test_a_hub_that_hangs_up_is_one_line(hub, command, monkeypatch, no_export):
    monkeypatch.setattr(hub, "finish_request", lambda *_: None)
    ended = command("export", "model", URL)
    assert ended.returncode == 1 and "ada/tiny failed" in ended.stderr and ended.stderr.count("\n") == 1


def test_a_commit_of_somebody_else_is_not_overwritten(hub, model):
    hub.before["validate"] = lambda: hub.repositories[NAME].files.update({"README.md": b"Just written"})
    with pytest.raises(EtudeError, match="A commit has happened since"):
        etude.export(model, URL, quiet=True)
    assert hub.repositories[NAME].files["README.md"] == b"Just written"


def test_nothing_private_leaves(hub, model, tmp_path, monkeypatch):
    home = tmp_path / "home" / "lovelace"
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    bases.edit_json(model / "config.json", _name_or_path=f"{home}/base", vocab_path="clients/acme/vocab")
    bases.edit_json(
        model / "tokenizer_config.json", name_or_path=f"{home}/base", cache_dir="s3://k:hunter2@b/c"
    )
    home.mkdir(parents=True)
    data = support.write_rows(home / "rows.jsonl", [f"{text} Diagnosis." for text in support.stories(40)])
    base = str(shutil.move(model, home))
    run = support.train(bases.tuning(data, model__pretrained=base, data__confidential=True))
    etude.export(run, URL, quiet=True)
    for name, content in hub.repositories[NAME].files.items():
        for secret in ("lovelace", tmp_path.name, "acme", "hunter2", "Diagnosis", WRITER):
            assert secret.encode() not in content, name
    for text, what in ((WRITER, "token"), (f"See {home}/a", "home folder"), ("ftp://a:b@c/d", "password")):
        support.write(run.folder / "model/README.md", text)
        with pytest.raises(etude.InputError, match=f"README.source.md has .*{what}") as raised:
            etude.export(run, "hf://ada/other", quiet=True)
        assert text not in str(raised.value) and list(hub.repositories) == [NAME]


def test_an_adapter_loads_on_its_base_and_has_its_licence(hub, model, stories):
    support.write(
        model / "README.md", "---\nlicense: other\nlicense_name: own-1\nlicense_link: LICENSE\n---\n"
    )
    hub.publish("maker/base", model)
    run = support.train(bases.tuning(stories, model__pretrained="maker/base@v1", model__lora__rank=2))
    etude.export(run, URL, format="peft", quiet=True)
    repository = hub.repositories[NAME]
    link = f"https://huggingface.co/maker/base/blob/{hub.repositories['maker/base'].sha}/LICENSE"
    expected = {"base_model": "maker/base", "license": "other", "license_name": "own-1", "license_link": link}
    assert card_of(repository).data.to_dict().items() >= expected.items()
    assert json.loads(repository.files["adapter_config.json"])["base_model_name_or_path"] == "maker/base"
    assert "from_pretrained(base, config=config, revision='v1')" in card_of(repository).text
    merged = logits(stock_model(run.folder / "model"))
    torch.testing.assert_close(logits(run_example(repository)["model"]), merged, atol=1e-4, rtol=1e-4)
    etude.export("maker/base", "hf://ada/copy", quiet=True)
    assert card_of(hub.repositories["ada/copy"]).data.to_dict().items() >= expected.items()


def test_the_commands_of_the_guide_run(hub, model, command):
    guide = (support.ROOT / "docs/guides/hub.md").read_text(encoding="utf-8")
    shutil.copytree(model, "runs/first")
    lines = guide.split("```bash\n")[1].partition("```")[0].replace("YOUR-NAME", "ada").splitlines()
    for words in (shlex.split(line, comments=True) for line in lines if line.startswith("etude ")):
        if "gguf" not in words or find_spec("gguf"):
            ended = command(*words[1:])
            assert ended.returncode == 0, ended.stderr
    assert hub.repositories["ada/first"].private and not hub.repositories["ada/first-bf16"].private
    if find_spec("gguf"):
        assert "hf download ada/first-GGUF model.gguf" in card_of(hub.repositories["ada/first-GGUF"]).text


def test_an_adapter_of_a_local_model_is_refused(hub, model, stories):
    run = support.train(bases.tuning(stories, model__lora__rank=2))
    for _ in ("while the base is there", "and when its path could pass for a hub name"):
        with pytest.raises(etude.InputError, match="base model, start, is not on the hub"):
            etude.export(run, URL, format="peft", quiet=True)
        shutil.rmtree(model, ignore_errors=True)
    assert hub.repositories == {}
