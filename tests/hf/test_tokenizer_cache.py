"""A tokenizer from the cache is the one that `transformers` would build now."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
import transformers as hf

import etude
from etude.data.io.downloads import download_scope
from etude.data.text.tokenizer import Tokenizer
from etude.hf import tokenizer as loading
from etude.hf import tokenizer_cache
from etude.hf.tokenizer import load_tokenizer

from bases import byte_level, edit_json, json_in, saved, small, word_pieces
from support import write

build = loading._load_with_transformers


@pytest.fixture(autouse=True)
def builds(monkeypatch, tmp_path):
    """The names of the tokenizers that were built, from an empty cache."""
    names = []
    monkeypatch.setenv("ETUDE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "_load_with_transformers", lambda name: names.append(name) or build(name))
    byte_level().save_pretrained("start")
    with download_scope():  # which forgets any cache that an earlier test chose
        yield names


def entries(cache="cache"):
    return list(Path(cache).glob("pretrained-tokenizers/*/value"))


@pytest.mark.parametrize("make", [byte_level, word_pieces])
def test_it_is_built_once(builds, make):
    tokenizer = make()
    tokenizer.chat_template = {"default": "{{ 'é\r\n' }}", "tool_use": "b"}
    tokenizer.save_pretrained("own")
    assert load_tokenizer("own").files() == load_tokenizer("own").files() == build("own").files()
    assert builds == ["own"]


def test_a_later_process_does_not_import_transformers():
    saved(small(hf.LlamaForCausalLM))
    etude.load("start", quiet=True)
    program = "import etude, sys; etude.generate('start', 'a'); sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda: write("start/chat_template.jinja", "other"),
        lambda: Path("start/chat_template.jinja").unlink(),
        lambda: write("start/additional_chat_templates/tool_use.jinja", "tools"),
        lambda: write("start/added_tokens.json", '{"<new>": 300}'),
        lambda: edit_json("start/tokenizer_config.json", eos_token="<mask>"),
    ],
    ids=["edited", "deleted", "in a folder", "added token", "settings"],
)
def test_a_changed_file_is_read(change):
    write("start/chat_template.jinja", "first")
    before = load_tokenizer("start").files()
    change()
    assert load_tokenizer("start").files() == build("start").files() != before


def test_an_upgrade_builds_it_again_and_new_weights_do_not(builds, monkeypatch):
    load_tokenizer("start")
    write("start/model.safetensors", "weights")
    load_tokenizer("start")
    assert len(builds) == 1
    monkeypatch.setattr(tokenizer_cache.metadata, "version", lambda package: "99")
    load_tokenizer("start")
    assert len(builds) == 2


def test_one_whose_files_change_meanwhile_is_not_kept():
    def edit_and_build(name):
        write("start/chat_template.jinja", "late")
        return build(name)

    tokenizer_cache.cached_tokenizer("start", edit_and_build)
    assert not entries()


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes()[:99] + b"\xff"),
        lambda path: path.write_bytes(path.read_bytes().replace(b"<mask>", b"<task>")),
    ],
    ids=["deleted", "cut", "edited"],
)
def test_a_damaged_entry_is_replaced(builds, damage):
    expected = load_tokenizer("start").files()
    damage(*entries())
    assert load_tokenizer("start").files() == load_tokenizer("start").files() == expected
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_is_done_without():
    write("cache", "a file")
    assert load_tokenizer("start").files() == build("start").files()


def test_two_may_store_it_at_once():
    expected, both_missed = build("start"), threading.Barrier(2, timeout=60)

    def wait_and_build(name):
        both_missed.wait()
        return expected

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(tokenizer_cache.cached_tokenizer, 2 * ["start"], 2 * [wait_and_build]))
    assert len(entries()) == 1
    assert tokenizer_cache.cached_tokenizer("start", pytest.fail).files() == expected.files()


def test_a_run_keeps_it_in_its_own_cache(stories):
    etude.prepare(
        "gpt", data={"train": stories, "cache": "own"}, tokenizer={"pretrained": "start"}, quiet=True
    )
    assert entries("own")
    assert not entries()


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "TokenizersBackend"])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda pipeline: pipeline["model"]["vocab"].update(far=2**32 - 2), "ids up to"),
        (lambda pipeline: pipeline["model"].update(merges=[["no", "such"]]), "Cannot read the tokenizer"),
        (lambda pipeline: pipeline.update(model=None), "Cannot read the tokenizer"),
        (
            lambda pipeline: pipeline.update(
                post_processor={"type": "BertProcessing", "sep": ["</s>", 999], "cls": ["<s>", 0]}
            ),
            "adds token id 999",
        ),
    ],
    ids=["huge id", "merge", "no model", "added id"],
)
def test_a_damaged_pipeline_is_refused_and_not_kept(kind, fault, message):
    edit_json("start/tokenizer_config.json", tokenizer_class=kind)
    pipeline = json_in("start/tokenizer.json")
    fault(pipeline)
    write("start/tokenizer.json", json.dumps(pipeline))
    with pytest.raises(etude.ModelError, match=rf"(?=.*tokenizer\.json).*{message}"):
        load_tokenizer("start")
    assert not entries()


@pytest.mark.parametrize("make", [byte_level, word_pieces])
def test_a_copy_with_other_settings_has_the_same_pipeline_to_itself(make):
    built = make()
    built.add_tokens(["Wörd", tokenizers.AddedToken("<x>", lstrip=True, special=True), "the"])
    original = Tokenizer(built.backend_tokenizer.to_str(), {})
    expected = original.backend.to_str()
    copy = original.with_settings(eos_token="<x>")
    assert copy.backend.to_str() == expected
    assert copy.encode("the Wörd <x>") == original.encode("the Wörd <x>")
    copy.backend.normalizer = tokenizers.normalizers.NFKD()
    assert (original.backend.to_str(), original.settings) == (expected, {})
