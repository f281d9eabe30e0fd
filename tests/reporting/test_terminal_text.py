"""Nobody's text, label or file name can drive the terminal, and JSON keeps it as it is."""

import io
import json
import os
import shutil
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest
from rich.console import Console

import etude
from etude.config.recipes import load_recipe
from etude.reporting.terminal import Terminal
from etude.reporting.wording import detail_lines
from etude.utils.formatting import escape_controls, shell_quote

import support
from support import write, write_rows

ACTIVE = "\x1b\x07\r\x08\x7f\x9b\u202e\u2066\u2028"
TEXT = f"a\x1b]0;title{ACTIVE}z"


def assert_inert(*texts):
    assert not set("".join(texts)) & set(ACTIVE)


def test_only_what_drives_or_reorders_a_terminal_is_spelled_out():
    everything = escape_controls("".join(map(chr, range(0x3000))))
    overrides = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}
    assert {each for each in everything if unicodedata.category(each) == "Cc"} == {"\t", "\n"}
    assert not {unicodedata.bidirectional(each) for each in everything} & overrides
    assert escape_controls("\x1b[2J\u202e") == "\\x1b[2J\\u202e"
    assert escape_controls(plain := "שלום\u200f می\u200cخواهم 👩\u200d🔬 字") == plain


def test_generate_shows_what_a_model_writes_and_json_keeps_it(command, trained, monkeypatch):
    monkeypatch.setattr("etude.data.text.tokenizer.Tokenizer.decode", lambda self, ids: TEXT * len(ids))
    start = ("generate", trained().folder, "--temperature", 0, "--max-new-tokens", 2)
    for way in (("--prompt", TEXT), ("--prompt", TEXT, "--samples", 2), ("--interactive",)):
        ended = command(*start, *way, stdin=f"{TEXT}\n")
        assert ended.stdout.count(escape_controls(TEXT)) >= 2
        assert_inert(ended.stdout, ended.stderr)
    ended = command(*start, "--prompt", TEXT, "--json")
    assert_inert(ended.stdout)
    assert json.loads(ended.stdout)["prompt"] == TEXT
    assert TEXT in json.loads(ended.stdout)["text"]


def test_labels_and_names_through_the_commands(command, trained):
    labels = [f"{TEXT}\nforged", "plain"]
    table = write_rows(f"{TEXT}.jsonl", [{"text": f"{TEXT} {n}", "label": labels[n % 2]} for n in range(20)])
    settings = {"model.pretrained": trained().folder, "data.train": table, "train.steps": 1, "out": TEXT}
    for arguments in (
        ("prepare", "classify", *support.words(settings)),
        ("train", "classify", *support.words(settings)),
        ("eval", TEXT, "classify", table),
        ("export", TEXT, f"{TEXT}-exported"),
    ):
        ended = command(*arguments)
        assert ended.returncode == 0, ended.stderr
        assert_inert(ended.stdout, ended.stderr)
        assert "\nforged" not in ended.stdout + ended.stderr
    predicted, scored = command("predict", TEXT, table), command("eval", TEXT, "classify", table, "--json")
    assert_inert(predicted.stdout, predicted.stderr, scored.stdout)
    row = json.loads(predicted.stdout.splitlines()[0])
    assert row["text"] == f"{TEXT} 0"
    assert row["probabilities"].keys() == json.loads(scored.stdout)["classes"].keys()
    assert any("\x1b" in label for label in row["probabilities"])


@pytest.mark.parametrize(
    "arguments",
    [
        ("train", "gpt", f"data.train={TEXT}"),
        ("train", "gpt", f"{TEXT}=1"),
        ("search", TEXT),
        ("export", "model", "folder", TEXT),
        ("generate", "model", f"--{TEXT}"),
        (f"--{TEXT}",),
        (TEXT,),
    ],
    ids=range(7),
)
def test_errors(command, arguments):
    ended = command(*arguments)
    assert (ended.returncode, "title" in ended.stderr) == (2, True)
    assert_inert(ended.stdout, ended.stderr)


def test_a_printed_recipe_is_inert_and_the_same_recipe(command):
    mine = write(
        "mine.yaml", json.dumps({"tokenizer": {"add_tokens": ["\u202e"]}, "data": {"text_column": TEXT}})
    )
    printed = command("recipes", mine).stdout
    assert_inert(printed)
    assert load_recipe(write("copy.yaml", printed)).config() == load_recipe(mine).config()


def test_the_live_display_and_its_samples():
    console = Console(
        file=io.StringIO(), force_terminal=True, force_interactive=True, width=200, markup=False
    )
    display = Terminal(console)
    display.show_progress(f"Reading {TEXT}", 1, 2)
    display.warn(TEXT)
    display.log_details(1, {"valid/samples": [{"prompt": TEXT, "text": TEXT}]})
    display.close()
    shown = console.file.getvalue()
    assert f"Reading {escape_controls(TEXT)}" in shown
    assert not any(part in shown for part in ("\x1b]", "\x07", "\x9b", "\u202e"))


def test_a_label_keeps_to_its_row_and_column():
    lines = detail_lines({"confusion": {"labels": ["a\nb", "\x1b\t"], "counts": [[1, 0], [0, 1]]}})[1:]
    assert len({len(escape_controls(line).expandtabs()) for line in lines}) == 1
    assert len("\n".join(lines).splitlines()) == 3


@pytest.mark.skipif(not shutil.which("bash") or sys.platform == "win32", reason="needs bash")
def test_a_path_in_a_suggested_command_reaches_the_command():
    paths = ["my run", "it's $HOME; `id`", "é*", f"{TEXT}\n'\\é", os.fsdecode(b"caf\xe9"), "-x"]
    line = " ".join(map(shell_quote, paths))
    assert_inert(line)
    received = subprocess.run(
        ["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True
    ).stdout
    assert [Path(os.fsdecode(word)) for word in received.split(b"\0")[:-1]] == list(map(Path, paths))


def test_search_quotes_the_command_that_it_suggests(tiny):
    support.train(tiny | {"out": "my run", "train.stop_at": 1, "objective.hidden": [24, 32]}, "supernet")
    with pytest.raises(etude.InputError, match=r"`etude train 'my run/config\.yaml'`"):
        etude.search("my run", quiet=True)


def test_a_changed_run_quotes_the_command_that_it_suggests(tiny):
    support.train(tiny | {"out": "my run", "train.stop_at": 1})
    with pytest.raises(etude.ConfigError, match=r"`etude train 'my run/config\.yaml'`"):
        support.train(tiny | {"out": "my run", "seed": 1})
