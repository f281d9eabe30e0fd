"""The commands, programs and recipes that the README and the docs show, run at small sizes."""

import contextlib
import re
import shlex
import shutil
import subprocess
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import etude
from benchmarks import llama_programs
from etude.config import recipes
from etude.config.settings import LENGTH_KEYS

import manual_project
import support

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
QUICK_FOLDERS = {ROOT, ROOT / "docs/tutorials", ROOT / "docs/reference"}  # the guides wait for the full suite
SMALLER_WORDS = {
    "step-2000": "step-4",
    "max_positions=32768": "max_positions=256",
    "s3://corpora/": "file://{here}/",
    "s3://runs/": "file://{here}/mirrors/",
    "/shared/": "shared/",
    "--trials 12": "--trials 2",
    "--tensor 4": "--tensor 2",
    "--max-new-tokens 200": "--max-new-tokens 5",
    "--speedup 3": "--milliseconds 1000 --candidates 2 --generations 1",
    "layers=3,hidden=192,ffn=768,qkv=192": "layers=1,hidden=16,ffn=32,qkv=16",
}


def blocks_in(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def runnable(page):
    return [(language, text) for language, text in blocks_in(page) if language in ("sh", "python", "yaml")]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("project")):
        manual_project.build(folder)
    return folder


@pytest.fixture
def small_runs(monkeypatch):
    """Each recipe is checked as it is written, and then made small."""
    as_written = recipes.read_recipe

    def made_small(name, settings):
        recipe = as_written(name, settings)
        config, small = recipe.config(), {"train.steps": 2, "train.device": "cpu", "eval.max_batches": 1}
        if recipe.base == "classify":  # a sweep cannot rank the first batches of different sizes
            del small["eval.max_batches"]
        if Path(name).name == "config.yaml":
            return recipe
        if config.train.branch_from:
            return recipe.with_overrides({"train.steps": 10})
        if not (config.model.pretrained or getattr(config.objective, "teacher", None)):
            small |= {"model.layers": 2, "model.hidden": 32, "model.heads": 2}
        if config.phases:
            kept = [{k: v for k, v in phase.items() if k.startswith("optim.")} for phase in config.phases]
            small["phases"] = [phase | {"share": 1 / len(kept)} for phase in kept]
        if config.parallel.processes:
            small["parallel.processes"] = 2
        large = ("model.size", "data.seq_len", "model.memory", *LENGTH_KEYS)
        large += tuple(key for key in recipe.typed if key.startswith("train.ramp."))
        typed = {key: value for key, value in recipe.typed.items() if key not in large}
        return replace(recipe, typed=typed).with_overrides(
            small | {"train.batch_size": 8 if recipe.base == "grpo" else 4}
        )

    monkeypatch.setattr(recipes, "read_recipe", made_small)


class Shell:
    """Etude's own commands are run. Of those that take minutes or a cluster, what they name must exist."""

    def __init__(self, command):
        self._command = command

    def run(self, script):
        for written, smaller in SMALLER_WORDS.items():
            script = script.replace(written, smaller.format(here=Path.cwd()))
        for line in re.split(r"\n|&&", script.replace("\\\n", "")):
            words = shlex.split(line, comments=True)
            with pytest.MonkeyPatch.context() as environment:
                while words and re.fullmatch(r"[A-Z_]+=.*", words[0]):
                    environment.setenv(*words.pop(0).split("=", 1))
                if words:
                    getattr(self, "_" + Path(words[0]).name.replace("-", "_"))(*words[1:])

    def _etude(self, *words):
        redirected = words[-2:-1] in ((">",), ("2>",))
        ended = self._command(*words[: -2 if redirected else None], stdin="The cat\n")
        assert ended.returncode == 0, (words, ended.stderr)
        if redirected:
            support.write(words[-1], ended.stdout if words[-2] == ">" else ended.stderr)

    def _grep(self, word, file):
        assert word in Path(file).read_text(encoding="utf-8")

    def _echo(self, text, redirection, file):
        assert redirection == ">"
        support.write(file, text + "\n")

    def _llama_completion(self, *words, program="llama-completion"):
        assert Path(words[words.index("-m") + 1]).is_file()
        if path := llama_programs.find(program):
            command = [path, *words, "--threads", "1", "-n", "5"]
            subprocess.run(command, stdin=subprocess.DEVNULL, check=True, capture_output=True, timeout=60)

    def _llama_cli(self, *words):
        self._llama_completion(*words, program="llama-cli")

    def _torchrun(self, *words):
        """On this machine alone, with a tiny model."""
        own = words[words.index("etude") + 1 :]
        tiny = support.words(support.tiny_settings("shared/corpus"))
        ended = support.run(*own, *tiny, launcher=support.torchrun(2))
        assert ended.returncode == 0, ended.stderr

    def _srun(self, *words):
        self._etude(*words[words.index("etude") + 1 :])

    def _sbatch(self, *words):
        """`test_clusters.py` runs the script."""
        assert (ROOT / next(word for word in words if not word.startswith("-"))).is_file()

    def _make(self, *words):
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)

    def _pip(self, verb, *words):
        project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        assert not any(re.match(r"etude(\[.*\])?$", word) for word in words), "it is on no index"
        for extras in re.findall(r"\[(.*?)\]", " ".join(words)):
            assert set(extras.split(",")) <= project["optional-dependencies"].keys()

    def _python(self, *words):
        if words[0] == "-m":
            source = ROOT / f"{words[1].replace('.', '/')}.py"
            options = [word for word in words if word.startswith("--")]
            assert all(f'"{option}"' in source.read_text(encoding="utf-8") for option in options)
            assert source.is_file()
        else:
            assert (ROOT / words[0]).is_file()

    def _pytest(self, path):
        """`test_own_objectives.py` runs it."""
        assert (ROOT / path).exists()

    def _source(self, path):
        assert path == ".venv/bin/activate"

    def _rm(self, *words):
        assert words == ("-r", "~/.cache/etude")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.parent in QUICK_FOLDERS else pytest.mark.slow)
        for page in PAGES
        if runnable(page)
    ],
)
def test_its_examples_run(page, project, small_runs, command, offline_trackers):
    shutil.copytree(project, ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", "examples")
    shell, names = Shell(command), {"__name__": "manual"}
    for language, text in runnable(page):
        for out in re.findall(r"""\bout=["']?([\w/-]+)""", text):
            shutil.rmtree(out, ignore_errors=True)
        if language == "sh":
            shell.run(text)
        elif language == "python":
            exec(compile(text, f"<{page.name}>", "exec"), names)  # or pydantic would parse the page
        else:
            recipe = {"extends": "gpt"} | yaml.safe_load(text)
            data = {"tera": "recordings", "cloze": "reviews.csv"}.get(recipe["extends"], "my.txt")
            model = {"pretrained": "FacebookAI/roberta-base"} if recipe["extends"] == "cloze" else {}
            path = support.write("recipe.yaml", text if "extends:" in text else f"extends: gpt\n{text}")
            run = etude.train(path, data={"train": data}, model=model, quiet=True)
            assert run.status == "finished"
            shutil.rmtree(run.folder)  # later commands may name the same folder, with the recipe's own data


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_index_lists_every_page():
    index = (ROOT / "docs/index.md").read_text(encoding="utf-8")
    pages = [page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/*/*.md")]
    assert pages and [page for page in pages if f"({page})" not in index] == []
