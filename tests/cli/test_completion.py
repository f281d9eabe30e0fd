import os
import shlex
import shutil
import sys
from pathlib import Path

import pexpect
import pytest

import etude

import support
from support import write

SHELLS = {"bash": ["--norc", "--noprofile"], "zsh": ["-f"], "fish": ["--no-config"]}
LOADING = {
    "bash": 'eval "$(etude --completion bash)"',
    "zsh": 'autoload -U compinit; compinit -u -D; eval "$(etude --completion zsh)"',
    "fish": "etude --completion fish | source",
}


@pytest.fixture
def offered(command):
    def offered(line):
        ended = command("--complete", f"etude {line}")
        assert (ended.returncode, ended.stderr) == (0, "")
        return [row.partition("\t")[0] for row in ended.stdout.splitlines() if row]

    return offered


@pytest.mark.parametrize(
    ("line", "candidates"),
    [
        ("pre", "prepare predict"),
        ("--", "--version --completion --help"),
        ("--completion ", "bash zsh fish"),
        ("train g", "glm gpt gpt2 grpo"),
        ("train m", "mockingjay mine.yaml"),
        ("train recipes/", ":paths"),
        ("recipes el", "electra"),
        ("recipes gpt ", ""),
        ("train gpt o", "out= objective. optim."),
        ("train gpt optim.l", "optim.lr="),
        ("train gpt model.l", "model.layers= model.lora."),
        ("train --overwrite gpt seed=1 \\\n  optim.name=", "adamw muon lamb"),
        ("prepare gpt train.compile=", "true false"),
        ("train gpt eval.every=", "epoch"),
        ("train gpt model.family=q", "qwen2 qwen3"),
        ("train gpt optim.lr=", ""),
        ("train gpt optim.rate=", ""),
        ("train gpt 'data.train=my te", ":paths"),
        ("train gpt model.pretrained=", ":paths"),
        ("train gpt objective.", "objective.name="),
        ("train bert objective.mask_", "objective.mask_probability= objective.mask_unit="),
        ("train bert objective.mask_unit=", "token word ngram"),
        ("train finetune objective.pa", "objective.pairs="),
        ("train classify objective.lay", "objective.layer="),
        ("train gpt objective.name=distill objective.teacher=", ":paths"),
        ("train mine.yaml objective.di", "objective.disallow_correct= objective.discriminator_weight="),
        ("train missing.yaml see", "seed="),
        ("plan gpt --device c", "cpu cuda"),
        ("plan gpt --memory ", ""),
        ("eval ", ":paths"),
        ("eval --limit 5 run p", "perplexity preference probe"),
        ("eval run z", ""),
        ("eval run tag --limit ", ""),
        ("generate run --t", "--text-column --temperature --top-k --top-p --tensor"),
        ("generate run --input ", ":paths"),
        ("export run copy --format=", "hf peft onnx gguf"),
        ("search run optim.wa", "optim.warmup="),
    ],
)
def test_candidates(offered, line, candidates):
    write("mine.yaml", "extends: electra")
    write("m; echo.yaml", "")
    assert offered(line) == candidates.split()


def test_a_recipes_code_does_not_run(offered):
    write("own.py", "open('ran', 'w')")
    write("own.yaml", "objective: {name: 'own.py:Own'}")
    assert offered("train own.yaml objective.") == ["objective.name="]
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "line",
    [
        "--completion",
        "export . copy --format",
        "export . copy --format gguf --dtype",
        "embed . rows.txt --output vectors.npy --pooling",
        "eval . choice rows.txt --scoring",
        "search . --method",
    ],
)
def test_an_option_offers_the_values_that_it_takes(command, offered, line):
    write("rows.txt", "words")
    refusal = command(*line.split(), "zzz").stderr
    assert refusal.endswith(f"Choose from: {', '.join(offered(f'{line} '))}.\n")


def test_completing_imports_nothing_heavy():
    ended = support.run("--complete", "etude train electra objective.temp", launcher=("-X", "importtime"))
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert ended.stdout.startswith("objective.temperature=\tDivides")
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pydantic"}


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("train gpt optim.na\tla\tdata.train=my\t", "train gpt optim.name=lamb 'data.train=my text$.txt'"),
        pytest.param(
            "tr\tel\topt\twa\t5 seed=my\t", "train electra optim.warmup=5 seed=my", marks=pytest.mark.slow
        ),
        pytest.param(
            "ev\tmy\tperp\t--scoring=no\t--output my\t",
            "eval 'my text$.txt' perplexity --scoring=normalised --output 'my text$.txt'",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["values", "keys", "options"],
)
def test_tab_in_a_real_shell(command, shell, keys, words):
    """The `etude` on its path completes as the real one does, and records the line that is entered."""
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    write("script", command("--completion", shell).stdout)
    write(
        "bin/etude",
        f"""#!/bin/sh
        case $1 in
            --completion) cat script ;;
            --complete) exec {shlex.quote(sys.executable)} -m etude "$@" ;;
            *) printf '%s\\n' "$@" > entered ;;
        esac""",
    ).chmod(0o755)
    write("my text$.txt", "")
    environment = {
        "PATH": f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(Path(etude.__file__).parents[1]),
        "HOME": str(Path.cwd()),
        "TERM": "dumb",
    }
    Path(".local/share/fish/generated_completions").mkdir(parents=True)  # or fish would read every manual
    with pexpect.spawn(shell, SHELLS[shell], env=environment, timeout=200) as terminal:
        terminal.send(f"{LOADING[shell]}\netude {keys}\nexit\n")
        terminal.expect(pexpect.EOF)
    assert Path("entered").read_text().splitlines() == shlex.split(words)
