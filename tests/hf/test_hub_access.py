"""What Etude asks of the hub, and what it concludes when the hub does not answer."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import transformers as hf
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

import etude
from etude.hf.tokenizer import load_tokenizer

from bases import edit_json, saved, small

NAME, COMMIT = "owner/tiny", "0" * 40


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """A cache with one model, which is all that the client answers from, as when the hub is down."""
    repository = tmp_path / "cache" / "models--owner--tiny"
    saved(small(hf.LlamaForCausalLM), folder=repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)

    def download(name, file, revision=None):
        if isinstance(path := huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str):
            return path
        raise LocalEntryNotFoundError("no connection")

    def list_files(name, revision):
        raise OSError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    load = hf.AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        hf.AutoTokenizer,
        "from_pretrained",
        lambda name, revision=None, **given: load(
            Path(download(name, "config.json", revision)).parent, **given
        ),
    )
    return repository / "snapshots" / COMMIT


@pytest.mark.parametrize("file", ["model.safetensors", "generation_config.json"])
def test_a_hub_that_is_down_does_not_say_that_a_file_is_absent(cache, file):
    (cache / file).unlink()
    with pytest.raises(etude.ModelError, match=f"hub cannot be reached.*{file}"):
        etude.load(NAME, quiet=True)


def test_only_the_hub_says_that_there_are_no_weights(cache, monkeypatch):
    def download(name, file, revision=None):
        if file == "config.json":
            return str(cache / file)
        raise RemoteEntryNotFoundError.__new__(RemoteEntryNotFoundError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(etude.ModelError, match="has no PyTorch weights on the hub"):
        etude.load(NAME, quiet=True)


def test_a_cached_model_needs_no_hub(cache, monkeypatch):
    (cache / "generation_config.json").unlink()
    absent = Path(
        cache.parents[1], ".no_exist", COMMIT, "generation_config.json"
    )  # as the client notes a 404
    absent.parent.mkdir(parents=True)
    absent.touch()
    assert etude.load(NAME, quiet=True).source == NAME
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (etude.export(NAME, "copy", quiet=True) / "model.safetensors").is_file()
    (cache / "model.safetensors").unlink()
    with pytest.raises(etude.ModelError, match="cache lacks the weights"):
        etude.load(NAME, quiet=True)


def test_a_mirrors_plain_404_means_absent_and_is_remembered(cache, monkeypatch):
    (cache / "generation_config.json").unlink()
    while_down = huggingface_hub.hf_hub_download

    def from_a_mirror(name, file, revision=None):
        answer = OSError()
        answer.response = SimpleNamespace(status_code=404)
        try:
            return while_down(name, file)
        except LocalEntryNotFoundError as error:
            raise error from answer

    for download, copy in ((from_a_mirror, "first"), (while_down, "second")):
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        assert (etude.export(NAME, copy, quiet=True) / "model.safetensors").is_file()


def test_a_new_revision_has_its_own_tokenizer(cache, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: ["tokenizer.json"])
    assert "chat_template" not in load_tokenizer(NAME).settings
    revision = shutil.copytree(cache, cache.with_name("1" * 40))
    (revision / "chat_template.jinja").write_text("new")
    (cache.parents[1] / "refs" / "main").write_text(revision.name)
    assert load_tokenizer(NAME).settings["chat_template"] == "new"
    monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", None)
    assert load_tokenizer(NAME).settings["chat_template"] == "new"


@pytest.fixture
def older(cache, monkeypatch):
    """The same model at the tag `v1`, where it has another size and a chat template."""
    folder = cache.with_name("1" * 40)
    saved(small(hf.LlamaForCausalLM, intermediate_size=24), folder=folder)
    (folder / "chat_template.jinja").write_text("old")
    (cache.parents[1] / "refs" / "v1").write_text(folder.name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return folder


def test_a_revision_pins_the_weights_the_tokenizer_and_an_adapters_base(older, stories):
    model = {"pretrained": NAME, "revision": "v1", "lora": {"rank": 2}}
    quick = {"data.seq_len": 16, "train.steps": 1, "train.batch_size": 2}
    run = etude.train("finetune", model=model, data=stories, quiet=True, **quick)
    adapter = json.loads((run.folder / "adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, "v1")
    for name in (run, run.folder / "adapter", f"{NAME}@v1", f"{NAME}@{older.name}"):
        loaded = etude.load(name, quiet=True)
        assert (loaded.network.architecture.ffn, loaded.tokenizer.settings["chat_template"]) == (24, "old")
    assert etude.load(NAME, quiet=True).network.architecture.ffn != 24
    assert not etude.train(run.folder / "config.yaml", quiet=True).trained


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"pretrained": NAME, "revision": "v9"}, "owner/tiny@v9 is not a folder here"),
        ({"pretrained": f"{NAME}@v2", "revision": "v1"}, "owner/tiny@v2 names another"),
        ({"pretrained": ".", "revision": "v1"}, "model.revision is for a model.pretrained on the hub"),
    ],
)
def test_a_revision_that_cannot_be_had_is_refused(older, stories, model, message):
    with pytest.raises(etude.InputError, match=message):
        etude.train("finetune", model=model, data=stories, quiet=True)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_an_error_names_the_model_as_it_was_typed(older, file):
    (older / file).write_text("damaged")
    with pytest.raises(etude.ModelError, match="owner/tiny@v1") as caught:
        etude.load(f"{NAME}@v1", quiet=True)
    assert "snapshots" not in str(caught.value)


@pytest.mark.parametrize("outage", ["offline", "no listing", "no download"])
def test_a_tokenizer_that_may_lack_a_file_is_not_reused_once_the_hub_answers(cache, monkeypatch, outage):
    while_down, listing = huggingface_hub.hf_hub_download, ["tokenizer.json", "chat_template.jinja"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "offline")
    if outage == "no download":
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: listing)
    assert "chat_template" not in load_tokenizer(NAME).settings

    def download(name, file, revision=None):
        if file == "chat_template.jinja":
            (cache / file).write_text("late")
        return while_down(name, file)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load_tokenizer(NAME).settings["chat_template"] == "late"


def test_a_second_load_asks_once_for_each_file_but_the_config(cache, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name, revision: [])
    etude.load(NAME, quiet=True)
    download, asked = huggingface_hub.hf_hub_download, []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *at, revision: asked.append(at[1]) or download(*at)
    )
    etude.load(NAME, quiet=True).generate("a", max_new_tokens=1)
    assert sorted(asked) == ["config.json", "config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize("fields", [{}, {"attn_implementation": "flash_attention_2"}])
def test_the_transformers_backend_takes_no_kernels_from_the_hub(fields):
    """A model that is marked for them fetches them when it first trains on a GPU."""
    saved(small(hf.GPTNeoXForCausalLM))
    edit_json("start/config.json", **fields)
    model = etude.load("start", quiet=True).network.model
    assert not model.use_kernels
    assert model.config._attn_implementation == "etude"


def test_an_architecture_that_fetches_its_own_kernel_gets_none(monkeypatch):
    from transformers.integrations import hub_kernels
    from transformers.models.rwkv import modeling_rwkv

    saved(small(hf.RwkvForCausalLM))
    fetched = []
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: fetched.append(name))
    for check in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(modeling_rwkv, check, lambda: True)
    etude.load("start", quiet=True)
    assert not fetched
