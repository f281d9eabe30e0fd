import io
import json
import shlex
from pathlib import Path

import pytest
from rich.console import Console

import etude
from etude.reporting.terminal import Terminal

import support
from support import words, write


def test_help_imports_nothing_heavy():
    ended = support.run("--help", launcher=("-X", "importtime"))
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in ended.stderr.splitlines()}
    assert "generate" in ended.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "pydantic", "tokenizers", "rich"}


def test_a_commands_help_reads_as_it_is_typed(command):
    lines = command("embed", "--help").stdout.splitlines()
    assert lines[0] == "Usage: etude embed MODEL FILE --output FILE [OPTIONS]"
    assert any(line.startswith("  --context N ") for line in lines)
    assert "..." not in command("--help").stdout.partition("Commands:")[2]


def test_with_no_data_it_trains_on_pythons_reference_in_any_locale():
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    ended = support.run("train", "gpt", "train.steps=2", launcher=("-X", "importtime"), environment=plain)
    assert ended.returncode == 0, ended.stderr
    assert all(part in ended.stdout for part in ("bits per byte", "Sample:", "runs/gpt-python-reference-"))
    assert " transformers\n" not in ended.stderr


def test_training_ends_with_a_command_that_works(command, tiny):
    arguments = ("train", "gpt", *words(tiny), "out=my run")
    ended = command(*arguments)
    assert ended.returncode == 0
    assert "validation at step 8" in ended.stderr
    suggested = command(*shlex.split(ended.stdout.splitlines()[-1])[1:])
    assert (suggested.returncode, suggested.stderr.strip()) == (0, "Using my run/model")
    assert "already finished" in command(*arguments).stdout


@pytest.mark.parametrize(
    ("word", "status", "summary"),
    [
        ("train.stop_at=2", 0, "paused"),
        ("train.max_minutes=1e-9", 75, "paused"),
        ("optim.lr=1e30", 3, "failed"),
    ],
)
def test_exit_statuses(command, tiny, word, status, summary):
    assert command("train", "gpt2", *words(tiny), "out=run", word).returncode == status
    assert support.read_summary("run")["status"] == summary


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train gtp", "Did you mean gpt?"),
        ("train gpt train.stesp=1", "Did you mean train.steps?"),
        ("train gpt quiet=1", "Unknown key quiet"),
        ("train gpt data.train=missing.txt", "missing.txt"),
        ("train gpt out=file.txt", "cannot write to file.txt"),
        ("generate ./missing", "no model at ./missing"),
        ("generate .", "is not a run, a checkpoint"),
        ("generate . --temperature -1", "temperature"),
        ("generate . --prompt a --interactive", "only one of"),
        ("generate . --input missing.txt", "missing.txt"),
        ("eval . perplexty file.txt", "Did you mean perplexity?"),
        ("eval . perplexity missing.txt", "DATA: nothing found"),
        ("export . out --format ggml", "no export format ggml"),
        ("recipes nothing", "neither a built-in recipe"),
    ],
)
def test_bad_input_is_status_2_in_a_few_lines(command, line, message):
    write("file.txt", "words")
    ended = command(*line.split())
    assert (ended.returncode, ended.stdout) == (2, "")
    assert message in ended.stderr
    assert len(ended.stderr.splitlines()) <= 3


def test_generate(command, trained):
    greedy = (trained().folder, "--temperature", 0, "--max-new-tokens", 9)
    prompts = ["The cat", "The café"]
    texts = etude.generate(trained(), prompts, temperature=0, max_new_tokens=9, quiet=True)
    expected = [{"prompt": prompt, "text": text} for prompt, text in zip(prompts, texts, strict=True)]
    lines = write("prompts.txt", "\ufeffThe cat\r\n\r\nThe café\r\n")
    rows = support.write_rows("prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    for source in (("--input", lines), ("--input", rows), ("--interactive",)):
        ended = command("generate", *greedy, *source, "--json", stdin="The cat\nThe café\n")
        assert [json.loads(line) for line in ended.stdout.splitlines()] == expected
    assert command("generate", *greedy, "--prompt", "The cat").stdout == f"The cat{texts[0]}\n"
    assert command("generate", *greedy, "--prompt", "\x1b[2J").stdout.startswith("\\x1b[2J")


def test_eval_export_and_recipes(command, trained, stories):
    metrics = json.loads(
        command("eval", trained().folder, "perplexity", stories, "--json", "--limit", 5).stdout
    )
    assert metrics == etude.eval(trained(), "perplexity", stories, limit=5, quiet=True)
    assert {"loss", "perplexity", "bits_per_byte", "tokens"} <= metrics.keys()
    assert command("export", trained().folder, "copy").stdout == "copy\n"
    assert [line.split()[0] for line in command("recipes").stdout.splitlines()] == [
        *("bert", "choice", "classify", "cloze", "debias", "distill", "dpo", "electra", "embedder"),
        *("finetune", "glm", "gpt", "gpt2", "grpo", "instruct", "mockingjay", "qa", "reward", "seq2seq"),
        *("supernet", "tag", "tera", "transcribe", "xl"),
    ]


def test_train_reuses_what_prepare_made(command, tiny):
    def cached():
        return {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*")}

    assert "train/stories" in command("prepare", "gpt", *words(tiny), "data.cache=cache").stdout
    before = cached()
    assert not Path("runs").exists()
    assert command("train", "gpt", *words(tiny), "data.cache=cache").returncode == 0
    assert cached() == before


def test_the_live_display():
    console = Console(
        file=io.StringIO(), force_terminal=True, force_interactive=True, width=100, markup=False
    )
    display = Terminal(console)
    display.start(0, 50)
    for step in (1, 2):
        display.log_step(step, {"loss": 3.25}, 1000)
    display.close()
    assert all(part in console.file.getvalue() for part in ("step 2/50", "loss 3.250", "tokens/s", "left"))


@pytest.mark.parametrize("arguments", [("export", "~nosuchuser/m", "out"), ("search", "~nosuchuser/m")])
def test_an_unknown_users_home_is_a_path_that_is_not_there(command, arguments):
    ended = command(*arguments)
    assert ended.returncode != 0
    assert ended.stderr.startswith("Error:")
    assert "~nosuchuser/m" in ended.stderr
