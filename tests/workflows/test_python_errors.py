"""What the Python interface raises for a wrong call, and the looser ones that it takes."""

import inspect
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import etude
from etude import ConfigError, DataError, InputError, ModelError

import support

TABLE = pd.DataFrame({"text": ["It was a [MASK]."]})
# `gpt` and `bert` are runs, `model` and `masked` their models, and `file` a file of texts.
WRONG = [
    ("etude.train(5)", ConfigError, "recipe should be a path, not 5"),
    ("etude.train('gtp')", ConfigError, "Did you mean gpt"),
    ("etude.train('gpt', file)", ConfigError, "too many positional arguments"),
    ("etude.train(overwrite='no')", ConfigError, "overwrite should be True or False, not a str"),
    ("etude.train(steps=3)", ConfigError, "Did you mean train.steps"),
    ("etude.train(train=TABLE)", ConfigError, "train is a section"),
    ("etude.train(data={'train': b'my.txt'})", InputError, "data.train"),
    ("etude.train(data={'train': []})", ConfigError, "data.train"),
    ("etude.train(data={'train': object()})", ConfigError, "data.train"),
    ("etude.train(data={'train': TABLE, 'seq_len': 'long'})", ConfigError, "data.seq_len"),
    ("etude.train(data={'train': TABLE, 'cache': file})", ConfigError, "Cannot write the cache"),
    ("etude.train(data={'train': 'a\\0b'})", DataError, "no file can have such a name"),
    ("etude.prepare(data={'train': 'absent.txt'})", DataError, "nothing found"),
    ("etude.plan(machine='big')", ConfigError, "machine should be a mapping"),
    ("etude.report([gpt])", ConfigError, "runs should be a path, not a list"),
    ("etude.recipes(3)", ConfigError, "name should be a path"),
    ("etude.load()", ConfigError, "missing a required argument: 'model'"),
    ("etude.load(None)", ModelError, "model should be a path, not None"),
    ("etude.load(model)", ModelError, "not a Model. A loaded model's is its .source"),
    ("etude.load('x' * 300)", ModelError, "no file can have such a name"),
    ("etude.load('./absent')", ModelError, "absent"),
    ("etude.load(file)", ModelError, "stories"),
    ("etude.load(gpt, devise='cpu')", ConfigError, "no option devise. Did you mean device"),
    ("etude.load(gpt, device='abacus')", ConfigError, "abacus"),
    ("etude.generate(gpt, tenser=2)", ConfigError, "Did you mean tensor"),
    ("etude.generate(gpt, tensor='2')", ConfigError, "tensor should be a whole number"),
    ("etude.generate(bert)", ModelError, "does not predict the next token"),
    ("etude.eval(gpt, 'perplexity')", ConfigError, "missing a required argument: 'data'"),
    ("etude.eval(gpt, None, file)", ConfigError, "task should be a string"),
    ("etude.eval(gpt, 'perplexty', file)", InputError, "Did you mean perplexity"),
    ("etude.eval(gpt, 'perplexity', 'absent.txt')", DataError, "nothing found"),
    ("etude.eval(gpt, 'perplexity', None)", DataError, "data should be texts, rows or a table, not None"),
    ("etude.eval(gpt, 'perplexity', [])", DataError, "data holds no rows"),
    ("etude.eval(gpt, 'perplexity', [file, file])", DataError, "looks like a list of them"),
    ("etude.eval(gpt, 'perplexity', ['a.txt', 'b.txt'])", DataError, "looks like a list of them"),
    ("etude.eval(gpt, 'perplexity', [{'text': 1}])", DataError, "data, row 0: 'text' should be a string"),
    ("etude.eval(gpt, 'perplexity', file, limt=1)", ConfigError, "Did you mean limit"),
    (
        "etude.eval(gpt, 'perplexity', file, limit=1.5)",
        ConfigError,
        "limit should be a whole number, not 1.5",
    ),
    ("etude.eval(gpt, 'classify', file, label_words=['a'])", ConfigError, "label_words should be a mapping"),
    ("etude.eval(gpt, 'classify', TABLE, shots=1, shots_from=3)", DataError, "shots_from should be texts"),
    ("etude.predict(bert, 5)", DataError, "file should be texts, rows or a table, not 5"),
    ("etude.predict(bert, [])", DataError, "file holds no rows"),
    ("etude.predict(bert, 'word ' * 99)", DataError, "A text goes in a list"),
    ("etude.predict(bert, '~nobody-at-all/rows.csv')", DataError, "nothing found"),
    ("etude.predict(bert, [Path('a.txt')])", ModelError, "reads text, not audio"),
    ("etude.predict(bert, TABLE, text_column=0)", ConfigError, "a string or a list of strings, not 0"),
    ("etude.predict(bert, TABLE, text_column='body')", DataError, "file, row 0: no field 'body'"),
    ("etude.predict(bert, TABLE, output='absent/out.csv')", ConfigError, "there is no folder"),
    ("etude.embed(bert, TABLE, pooling=['mean'])", ConfigError, "pooling should be a string"),
    ("etude.embed(bert, TABLE, normalise=True)", ConfigError, "Did you mean normalize"),
    ("etude.embed(bert, TABLE, layer=99)", ConfigError, "layer is 99"),
    ("etude.export(gpt, None)", ConfigError, "destination should be a path"),
    ("etude.export(gpt, 'new', dtype=torch.float16)", ConfigError, "dtype should be a string"),
    ("etude.search(5)", ModelError, "run should be a path"),
    ("etude.search(gpt, speedup='3')", ConfigError, "speedup should be a number"),
    ("etude.search(gpt, fine_tuning=3)", ConfigError, "fine_tuning should be a mapping"),
    ("etude.search(gpt, task=TABLE[:0])", DataError, "holds no rows"),
    ("model.generate(5)", DataError, "prompt should be a text, a conversation or a list of them, not 5"),
    ("model.generate(TABLE, text_column='body')", DataError, "prompt, row 0: no field 'body'"),
    ("model.generate(['The', None])", DataError, "prompt, row 1: should be a text"),
    ("model.generate('\\ud83d')", DataError, "half of a surrogate pair"),
    ("model.generate([{'role': 'user'}])", DataError, "a role and a content"),
    ("model.generate([{'role': 'user', 'content': 'Hi'}])", ModelError, "no chat template"),
    ("model.generate(max_tokens=5)", ConfigError, "Did you mean max_new_tokens"),
    ("model.generate(temperature='hot')", ConfigError, "temperature should be a number"),
    ("model.generate(temperature=-1)", ConfigError, "temperature is -1"),
    ("model.generate(stop=[1])", ConfigError, "stop should be a list of strings"),
    ("model.stream(['a', 'b'])", ConfigError, "of one prompt"),
    ("model.stream(top_k=0.5)", ConfigError, "top_k should be a whole number"),
    ("model.predict(['The'])", ModelError, "does not fill masks"),
    ("masked.predict(None)", DataError, "rows should be texts"),
    ("masked.predict([['a', 'b']])", DataError, "rows, row 0: should be a text or a mapping"),
    ("masked.predict({'text': 'a'})", DataError, "A single row goes in a list"),
    ("masked.predict(TABLE, column='text')", ConfigError, "Did you mean text_column"),
    ("masked.embed([1.5])", DataError, "texts, row 0"),
    ("masked.embed([{'a': 'x', 'b': 'y'}])", DataError, "Set text_column"),
    ("masked.embed(['a'], context='all')", ConfigError, "context should be a whole number"),
]


@pytest.fixture(scope="module")
def names(base, stories):
    runs = {"gpt": base("gpt"), "bert": base("bert"), "file": stories}
    return globals() | runs | {"model": etude.load(runs["gpt"]), "masked": etude.load(runs["bert"])}


@pytest.mark.parametrize(("call", "kind", "message"), WRONG, ids=[call for call, *_ in WRONG])
def test_a_wrong_call_raises_a_typed_error(call, kind, message, names):
    with pytest.raises(kind, match=re.escape(message)):
        eval(call, names)
    assert not list(Path().iterdir())


def test_numbers_of_other_libraries_and_none_are_taken(names):
    model, prompts = names["model"], ["The cat", "The dog"]
    expected = model.generate(prompts, max_new_tokens=4, temperature=0.5, seed=1)
    loose = {"max_new_tokens": 4.0, "temperature": torch.tensor(0.5), "seed": np.int64(1), "top_k": None}
    assert model.generate(np.array(prompts), **loose) == expected
    assert model.generate(pd.Series(prompts, index=[7, 3]), **loose) == expected
    assert model.generate([]) == names["masked"].predict([]) == []


def test_the_manual_lists_the_public_names_with_their_arguments():
    manual = (support.ROOT / "docs/reference/python.md").read_text(encoding="utf-8")
    assert [name for name in etude.__all__ if not re.search(rf"`(etude\.)?{name}\b", manual)] == []
    functions = [own for name in etude.__all__ if inspect.isfunction(own := getattr(etude, name))]
    for function in [
        *functions,
        *(getattr(etude.Model, name) for name in ("generate", "stream", "predict", "embed")),
    ]:
        owner = "model" if "." in function.__qualname__ else "etude"
        listed = re.search(rf"\| `{owner}\.{function.__name__}\((.*?)\)`", manual)[1]
        assert set(re.findall(r"(?<![=\"\w])\w+", listed)) == set(inspect.signature(function).parameters) - {
            "self",
            "quiet",
        }
