"""Fuzz recipes, key=value overrides and cloze patterns. An input's first byte says which it is."""

import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["etude.config", "etude.tasks.cloze", "yaml"]):
    from etude.config.recipes import built_in_recipes, config_yaml, load_recipe, parse_overrides, read_config
    from etude.config.schema import Config
    from etude.config.settings import FIELDS, build_config, build_options, phase_configs
    from etude.tasks.cloze import Pattern

import tokenizers

from etude.data.text.tokenizer import Tokenizer
from etude.errors import InputError
from etude.objectives.registry import BUILT_IN, find_objective
from fuzz import run

_RECIPES = (
    "extends: gpt\noptim: {lr: 1e-4, betas: [0.9, 0.95]}\nout: ~/a\nmodel: {pretrained: ~/b}\n",
    "data:\n  train:\n  - &a {path: a, weight: 2}\n  - {<<: *a, path: b}\n  valid: 0.1\nseed: !!int 0x1f\n",
    "train: {tokens: 1e6}\nphases:\n- {share: 0.5, data.seq_len: 8}\n- {share: .5, optim: {lr: 1}}\n",
    "extends: cloze\nobjective:\n  pattern: '{text} [MASK]'\n  label_words: {0: No, 1: Yes}\n",
    "extends: glm\nobjective:\n  tasks: [{path: a, pattern: '{a} [MASK]', label_words: '0=a,1=b'}]\n",
)
_WORDS = ("data.train=[{path: a, weight: 2}, '*.md']", "phases=[{share: 1}]\ntrain.steps=1e3", "out=~/a")
_PATTERNS = ("{text} It was [MASK].", "[PROMPT:3] {a}? [PROMPT] [MASK], {b}")


def _parse_recipe(content: bytes) -> None:
    path = Path("recipe.yaml")
    path.write_bytes(content)
    _check_config(load_recipe(path).config())


def _parse_overrides(content: bytes) -> None:
    words = content.decode(sys.getfilesystemencoding(), "surrogateescape")  # as arguments arrive
    _check_config(build_config(parse_overrides(words.replace("\0", "").split("\n"))))


def _parse_pattern(content: bytes) -> None:
    parsed = Pattern(content.decode(errors="replace"), "objective.pattern")
    blank = parsed.encode_within(_tokenizer(), dict.fromkeys(parsed.columns, "some words"), ["yes", "no"], 40)
    assert blank is None or blank.length <= 40


def _check_config(config: Config) -> None:
    """Build every phase's options, and check that the config survives being stored and read again."""
    for phase in phase_configs(config):
        if phase.objective.name in BUILT_IN:  # any other name would be imported
            build_options(find_objective(phase.objective.name).Options, phase)
    path = Path("stored.yaml")
    path.write_text(config_yaml(config), encoding="utf-8")
    try:
        again = read_config(path)
    except InputError as error:
        raise AssertionError(f"A stored config cannot be read: {error}") from None
    exclude = {"objective", "phases"}
    assert again.model_dump(exclude=exclude) == config.model_dump(exclude=exclude)


@cache
def _tokenizer() -> Tokenizer:
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["some words"], show_progress=False)
    return Tokenizer(backend.to_str(), {})


def seeds() -> Iterator[bytes]:
    """Yield every built-in recipe, an override of every key, and some patterns."""
    recipes = [*_RECIPES, *(f"extends: {name}\n" for name in built_in_recipes())]
    words = [*_WORDS, *(f"{key}=1" for key in FIELDS)]
    for name in BUILT_IN:
        words += [
            f"objective.name={name}\nobjective.{key}=1" for key in find_objective(name).Options.model_fields
        ]
    for kind, texts in enumerate((recipes, words, _PATTERNS)):
        yield from (bytes([kind]) + text.encode() for text in texts)


def target(content: bytes) -> None:
    """Parse an input as its first byte says."""
    if content:
        (_parse_recipe, _parse_overrides, _parse_pattern)[content[0] % 3](content[1:])


if __name__ == "__main__":
    run(seeds, target, "-max_len=512", "-len_control=0")
