"""What Etude asks of the hub, and what it concludes when the hub does not answer."""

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

    def download(name, file):
        if isinstance(path := huggingface_hub.try_to_load_from_cache(name, file), str):
            return path
        raise LocalEntryNotFoundError("no connection")

    def list_files(name):
        raise OSError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_files)
    load = hf.AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        hf.AutoTokenizer,
        "from_pretrained",
        lambda name, **given: load(Path(download(name, "config.json")).parent, **given),
    )
    return repository / "snapshots" / COMMIT


@pytest.mark.parametrize("file", ["model.safetensors", "generation_config.json"])
def test_a_hub_that_is_down_does_not_say_that_a_file_is_absent(cache, file):
    (cache / file).unlink()
    with pytest.raises(etude.ModelError, match=f"hub cannot be reached.*{file}"):
        etude.load(NAME, quiet=True)


def test_only_the_hub_says_that_there_are_no_weights(cache, monkeypatch):
    def download(name, file):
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

    def from_a_mirror(name, file):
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
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: ["tokenizer.json"])
    assert "chat_template" not in load_tokenizer(NAME).settings
    revision = shutil.copytree(cache, cache.with_name("1" * 40))
    (revision / "chat_template.jinja").write_text("new")
    (cache.parents[1] / "refs" / "main").write_text(revision.name)
    assert load_tokenizer(NAME).settings["chat_template"] == "new"
    monkeypatch.setattr(hf.AutoTokenizer, "from_pretrained", None)
    assert load_tokenizer(NAME).settings["chat_template"] == "new"


@pytest.mark.parametrize("outage", ["offline", "no listing", "no download"])
def test_a_tokenizer_that_may_lack_a_file_is_not_reused_once_the_hub_answers(cache, monkeypatch, outage):
    while_down, listing = huggingface_hub.hf_hub_download, ["tokenizer.json", "chat_template.jinja"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", outage == "offline")
    if outage == "no download":
        monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: listing)
    assert "chat_template" not in load_tokenizer(NAME).settings

    def download(name, file):
        if file == "chat_template.jinja":
            (cache / file).write_text("late")
        return while_down(name, file)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load_tokenizer(NAME).settings["chat_template"] == "late"


def test_a_second_load_asks_once_for_each_file_but_the_config(cache, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda name: [])
    etude.load(NAME, quiet=True)
    download, asked = huggingface_hub.hf_hub_download, []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *at: asked.append(at[1]) or download(*at))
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
