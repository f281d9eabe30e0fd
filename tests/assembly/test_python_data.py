"""Data that is given from Python as objects."""

import dataclasses
import datetime
import io
import json
import os
import signal
import stat
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import etude
from etude.data.io.cache import Cache
from etude.data.io.python_data import are_texts, copy_to_cache, read_python_rows
from etude.data.io.tables import read_table

import support
import task_rows
import tones

TEXTS = support.stories(120)
ROWS = task_rows.classify(60)
KINDS = ["wild", "pet", "bird"]  # not in sorted order
SECRET = "Zebulon owes 4711 crowns."


def fields_of(data):
    return [row.fields for row in read_python_rows(data, "data")]


def with_ids(rows):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=KINDS))
    return datasets.Dataset.from_list([row | {"label": KINDS.index(row["label"])} for row in rows], features)


def copies(cache=None):
    return sorted(Cache(cache).folder.rglob("rows.jsonl"))


def sizes(prepared):
    return {split: [own["rows"] for own in sources.values()] for split, sources in prepared.items()}


@pytest.fixture
def prepare(base):
    return lambda data, **more: etude.prepare("classify", data=data, model={"pretrained": base()}, **more)


@pytest.fixture(scope="module")
def classifier(base, tmp_path_factory):
    settings = {"model.pretrained": base(), "train.steps": 2, "out": tmp_path_factory.mktemp("run") / "run"}
    return support.train(settings | {"data": with_ids(ROWS)}, "classify")


class Streamed:
    """All that a library such as DuckDB offers."""

    def __arrow_c_stream__(self, requested_schema=None):
        return pa.Table.from_pylist(ROWS).__arrow_c_stream__(requested_schema)


class Indexed:
    """As PyTorch's datasets are."""

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index % len(ROWS)]


TABLES = {
    "generator": lambda: (row for row in ROWS),
    "columns": lambda: {name: np.array([row[name] for row in ROWS]) for name in ROWS[0]},
    "frame": lambda: pd.DataFrame(ROWS, index=range(500, 440, -1)).astype({"label": "category"}),
    "frame of arrow": lambda: pd.DataFrame(ROWS).convert_dtypes(dtype_backend="pyarrow"),
    "named index": lambda: pd.DataFrame(ROWS).set_index("text"),
    "named tuples": lambda: pd.DataFrame(ROWS).itertuples(index=False),
    "dataclasses": lambda: (
        [dataclasses.make_dataclass("Row", list(row))(**row) for row in ROWS[:2]] + ROWS[2:]
    ),
    "records": lambda: pd.DataFrame(ROWS).to_records(index=False),
    "arrow": lambda: pa.concat_tables([pa.Table.from_pylist(ROWS[:7]), pa.Table.from_pylist(ROWS[7:])]),
    "arrow structs": lambda: pa.array(ROWS),
    "arrow stream": Streamed,
    "indexed": Indexed,
    "dataset": lambda: with_ids(ROWS),
    "formatted dataset": lambda: with_ids(ROWS).with_format("numpy"),
    "iterable dataset": lambda: with_ids(ROWS).to_iterable_dataset(),
    "one split": lambda: datasets.DatasetDict(test=with_ids(ROWS)),
}


@pytest.mark.parametrize("kind", TABLES)
def test_every_kind_of_table_gives_the_same_rows(kind, monkeypatch):
    monkeypatch.setattr("etude.data.io.python_data._BATCH_ROWS", 16)
    assert json.dumps(fields_of(TABLES[kind]())) == json.dumps(ROWS)


@pytest.mark.parametrize(
    "kind",
    [
        tuple,
        iter,
        np.array,
        pd.Series,
        pd.Index,
        pa.array,
        lambda texts: pa.chunked_array([texts[:9], texts[9:]]),
    ],
)
def test_every_kind_of_list_is_copied_to_the_file_that_a_user_would_write(kind, stories, tiny):
    etude.prepare("gpt", **tiny | {"data.train": kind(TEXTS)})
    assert [path.read_bytes() for path in copies()].count(stories.read_bytes()) == 1
    before = copies()
    etude.prepare("gpt", **tiny | {"data.train": {"text": kind(TEXTS)}})
    assert copies() == before


def test_a_dataset_is_read_as_it_iterates():
    chosen = with_ids(ROWS).select(range(5, 50)).filter(lambda row: row["label"] != 1).shuffle(seed=3)
    expected = [row | {"label": KINDS[row["label"]]} for row in chosen]
    assert fields_of(chosen) == expected and 10 < len(expected) < 45
    assert fields_of(chosen["text"]) == [{"text": row["text"]} for row in expected]
    loud = chosen.with_transform(lambda batch: batch | {"text": [text.upper() for text in batch["text"]]})
    assert fields_of(loud) == [row | {"text": row["text"].upper()} for row in expected]


def test_class_ids_become_names_at_any_depth():
    tag = datasets.ClassLabel(names=["O", "B-PET"])
    features = datasets.Features(
        label=tag, tags=datasets.List(tag), spans=datasets.List({"at": datasets.Value("int8"), "type": tag})
    )
    rows = [{"label": -1, "tags": [1, 0], "spans": [{"at": 0, "type": 1}]}]
    assert fields_of(datasets.Dataset.from_list(rows, features)) == [
        {"label": None, "tags": ["B-PET", "O"], "spans": [{"at": 0, "type": "B-PET"}]}
    ]


def test_the_cells_of_a_frame_become_plain_values():
    frame = pd.DataFrame(
        {
            0: ["a", None],
            "number": [1.5, np.nan],
            "count": pd.array([3, None], "Int64"),
            "day": pd.to_datetime(["2024-03-09", None]),
            "kind": pd.Categorical(["x", None]),
            "items": [np.array(["p", "q"]), (np.int8(1), np.float32("nan"), np.bool_(True), {"b", "a"})],
        }
    )
    first, second = fields_of(frame)
    day = datetime.datetime(2024, 3, 9)
    assert first == {"0": "a", "number": 1.5, "count": 3, "day": day, "kind": "x", "items": ["p", "q"]}
    assert json.dumps(list(second.values())) == '[null, null, null, null, null, [1, null, true, ["a", "b"]]]'


AWKWARD = st.lists(st.sampled_from('a \\"\n\r\0\x85\u2028\ufeff\ud83d😀['), max_size=5).map("".join)
CELLS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | AWKWARD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.slow
@given(st.lists(st.dictionaries(AWKWARD, CELLS, max_size=3), min_size=1, max_size=3))
def test_a_copy_reads_back_as_the_rows(rows):
    with copy_to_cache(read_python_rows(rows, "data"), "data", Cache(), kept=False) as path:
        assert [(row.number, row.fields) for row in read_table(path)] == list(enumerate(rows, start=1))


def test_a_run_on_texts_resumes_and_equals_the_run_on_their_file(tiny):
    from_file = support.train(tiny | {"out": "from-file"})
    paused = support.train(tiny | {"data.train": TEXTS, "train.stop_at": 3})
    resumed = support.train(tiny | {"data.train": pd.DataFrame({"text": TEXTS}), "train.stop_at": 5})
    assert (paused.status, resumed.folder, resumed.step) == ("paused", paused.folder, 5)
    finished = etude.train(paused.folder / "config.yaml", train={"stop_at": None})
    support.assert_same_bytes(finished.folder, from_file.folder)
    assert finished.metrics == from_file.metrics
    assert support.train(tiny | {"data.train": TEXTS[1:], "train.stop_at": 1}).folder != paused.folder
    with pytest.raises(etude.ConfigError, match=r"data.train was \S+rows.jsonl, and is now other rows"):
        support.train(tiny | {"data.train": TEXTS[2:], "out": paused.folder})


@pytest.mark.slow
def test_a_run_whose_copy_is_gone_asks_for_the_rows_again(tiny):
    settings = tiny | {"data.train": TEXTS, "data.cache": "cache"}
    paused = support.train(settings | {"train.stop_at": 1})
    Path("cache").rename("cleared")
    with pytest.raises(etude.DataError, match=r"data.train was given from Python.*Give it again"):
        etude.train(paused.folder / "config.yaml")
    assert support.train(settings | {"train.stop_at": 2}).folder == paused.folder


def test_a_dataset_trains_as_its_file_does(classifier, base):
    settings = {"model.pretrained": base(), "train.steps": 2, "data.train": task_rows.file_of("classify", 60)}
    twin = support.train(settings | {"objective.labels": KINDS}, "classify")
    weights = [Path(run, "model", "model.safetensors").read_bytes() for run in (classifier, twin)]
    assert weights[0] == weights[1] and classifier.metrics == twin.metrics


def test_a_mixture_takes_tables_beside_paths(prepare):
    path, frame = task_rows.file_of("classify", 30, seed=1), pd.DataFrame(ROWS[:20])
    weighted = [
        {"path": frame, "weight": 3, "name": "own"},
        {"path": path, "weight": 1},
        {"path": ROWS, "weight": 1},
    ]
    others = [row | {"text": f"So: {row['text']}"} for row in ROWS]
    prepared = prepare({"train": weighted, "valid": with_ids(others[:7]), "test": iter(others[7:12])})
    assert sizes(prepared) == {"train": [20, 30, 60], "valid": [7], "test": [5]}
    assert list(prepared["train"]) == ["own", path.stem, "rows"]
    assert sizes(prepare({"train": [frame, str(path)], "valid": 0}))["train"] == [20, 30]


def test_a_dataset_dict_gives_its_splits(prepare, capsys):
    parts = {"train": ROWS[:40], "validation": ROWS[40:52], "test": ROWS[52:], "extra": ROWS[:3]}
    splits = datasets.DatasetDict({name: with_ids(rows) for name, rows in parts.items()})
    assert sizes(prepare(splits)) == {"train": [40], "valid": [12], "test": [8]}
    assert "and not 'extra'" in capsys.readouterr().err
    assert sizes(prepare({"train": splits, "valid": 0})) == {"train": [40], "valid": [], "test": [8]}
    splits["test"] = splits["test"].map(lambda row: {"label": -1})
    assert sizes(prepare(splits))["test"] == []
    del splits["train"]
    with pytest.raises(etude.DataError, match="no split 'train', but 'validation'"):
        prepare(splits)


def test_a_class_that_names_a_column_is_that_choice(base):
    answers = datasets.ClassLabel(names=["choice1", "choice2"])
    rows = [
        {"premise": row["text"], "choice1": "pet", "choice2": "wild", "label": at % 3 % 2}
        for at, row in enumerate(ROWS[:9])
    ]
    numbered = datasets.Dataset.from_list(rows)
    scores = [
        etude.eval(base("gpt"), "choice", own) for own in (numbered, numbered.cast_column("label", answers))
    ]
    assert scores[0] == scores[1]


@pytest.mark.parametrize(
    "entries",
    [
        ["a.txt", "b.tx"],
        ["My Drive/first part.txt", "My Drive/second part.txt"] * 20,
        [f"My Drive/part {number}" for number in range(50)],
        [f"shard_{number}" for number in range(50)],
        ["My Own Corpus", "The Other Corpus"],
        ["语料一", "语料二"],
        ["s3://bucket/a?", "C:\\My Data\\b"],
        ["a.txt\n", "b.txt\n"] * 50,
        ["Was it there.", "Is it here?"],  # a folder, and a glob that matches one
    ],
)
def test_lists_that_are_paths(entries):
    for name in ("Was it there.", "Is it here!"):
        Path(name).mkdir()
    assert not are_texts(entries)


@pytest.mark.parametrize(
    "entries",
    [
        ["It rained."],
        ["今天下雨了。", "明天呢？"],
        ["hello world"] * 50,
        ["def f():\n    return a/b.real"] * 20,
        [f"look at this https://t.co/{number}" for number in range(20)],
        ["Fine.<br />See it!", "data.csv", "And/or not."],
        ["long " * 2000 + "a/b", "zero \0 byte.", "half \ud83d pair."],
    ],
)
def test_lists_that_are_texts(entries):
    assert are_texts(entries)


def test_a_mistyped_path_in_a_list_is_still_an_error(tiny):
    support.write("corpus one.txt", "\n".join(TEXTS))
    for paths in (
        ["corpus one.txt", "corpus on.txt"],
        ["corpus on", "corpus two"],
        iter([Path("corpus on.txt")]),
    ):
        with pytest.raises(
            etude.DataError, match=r"nothing found at .*corpus on.*Did you mean corpus one.txt"
        ):
            etude.prepare("gpt", **tiny | {"data.train": paths})
    with pytest.raises(etude.ConfigError, match="wieght"):
        etude.prepare("gpt", **tiny | {"data.train": [{"path": "corpus one.txt", "wieght": 1}]})


def endless():
    while True:
        yield "word"


CYCLE: list = []
CYCLE.append(CYCLE)
FAULTS = {
    r"data.train, row 2: 'text' should be a string, not 7": [*ROWS[:2], {"text": 7, "label": "pet"}],
    r"data.train\[1\], row 60: no field 'label'": [pd.DataFrame(ROWS), {"path": [*ROWS, {"text": "Hm."}]}],
    r"data.train, row 60: 'text' holds half of a surrogate pair": [*ROWS, {"text": "\ud83d", "label": "pet"}],
    r"data.train, row 0: 'text' should be a string, not {\"bytes\"": [{"text": b"It", "label": "pet"}, *ROWS],
    r"data.train, row 0: 'text' should be a string, not {\"object\"": [
        {"text": object(), "label": "pet"},
        *ROWS,
    ],
    r"data.train, row 0: should be a text or a mapping of named columns, not a tuple": [("It is.", "pet")],
    r"data.train, row 0: a value is nested too deeply": [{"text": CYCLE}],
    r"data.train, row 0: a number is too long": [{"text": 10**5000}],
    r"data.train, row 0: a recording needs": [{"audio": {"array": "x", "sampling_rate": 8000}}],
    r"data.train: the column 'label' has 1 values": {"text": ["a", "b"], "label": [1]},
    r"data.train: the column 'text' should be a list of values, not a str": ROWS[0],
    r"data.train: two columns are named '1'": pd.DataFrame([["a", "b"]], columns=[1, "1"]),
    r"data.train: which column holds the text\? It has '0', '1'": pd.DataFrame([["a", "b"]]),
    r"data.train holds no rows": pd.DataFrame(ROWS)[:0],
    r"data.train is a set": set(TEXTS),
    r"(?s)nothing found at .*word.*give it as {\"text\": texts}": endless(),
    r"(?s)no file can have such a name.*give it as {\"text\": texts}": ["ACGT" * 100] * 3,
    r"data.train should be a path, but no file.*A text goes in a list": " ".join(TEXTS),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_by_argument_row_and_column(message, prepare):
    with pytest.raises(etude.DataError, match=message) as raised:
        prepare({"train": FAULTS[message]})
    assert "rows.jsonl" not in str(raised.value)
    assert not list(Cache().folder.glob("scratch/*/*/"))


def test_warnings_name_the_argument_and_unread_columns_may_hold_anything(prepare, capsys):
    frame = pd.DataFrame(ROWS).assign(
        thing=[object() for _ in ROWS], raw=b"\xff", half=pd.Series(["\ud83d"] * 60, dtype=object)
    )
    frame.loc[4, "label"] = np.nan
    prepare(frame)
    assert "left out 1 row(s) with no text or no answer, such as data.train, row 4" in capsys.readouterr().err
    before = copies()
    prepare(frame.assign(thing=[object() for _ in ROWS]))
    assert copies() == before


def test_confidential_rows_are_private_while_they_are_needed_and_then_gone(base):
    def rows():
        yield from (row | {"note": SECRET} for row in ROWS * 2)
        (copy,) = copies("cache")
        assert os.name != "posix" or stat.S_IMODE(copy.parents[1].stat().st_mode) == 0o700

    settings = {
        "model.pretrained": base(),
        "train.steps": 2,
        "data.cache": "cache",
        "data.confidential": True,
    }
    paused = support.train(
        settings | {"data.train": rows(), "data.test": ROWS[:5], "train.stop_at": 1}, "classify"
    )
    finished = support.train(settings | {"data.train": rows(), "data.test": ROWS[:5]}, "classify")
    assert (finished.folder, finished.status) == (paused.folder, "finished")
    assert not [path for path in Path().rglob("*") if path.is_file() and b"Zebulon" in path.read_bytes()]
    for faulty in (["Zebulon", "owes"], [*ROWS, {"text": [SECRET], "label": "pet"}]):
        with pytest.raises(etude.DataError, match="withheld") as raised:
            support.train(settings | {"data.train": faulty}, "classify")
        assert "Zebulon" not in str(raised.value)


def test_a_kept_copy_has_the_modes_of_the_rest_of_the_cache(prepare):
    prepare({"train": ROWS, "cache": "cache"})
    (copy,) = copies("cache")
    Path("folder").mkdir()
    assert copy.stat().st_mode == support.write("file", "").stat().st_mode
    assert {folder.stat().st_mode for folder in copy.parents[:2]} == {Path("folder").stat().st_mode}


def test_scratch_that_a_killed_process_left_is_removed_but_not_any_in_use():
    with Cache("cache").scratch() as used:
        left = support.write(used.with_name("left") / "rows.jsonl", SECRET)
        with Cache("cache").scratch():
            assert used.exists() and not left.parent.exists()
    assert not list(used.parent.iterdir())


def test_a_signal_ends_the_reading_of_a_stream(tiny):
    def rows():
        for number in range(10**4):
            if number == 300:
                signal.raise_signal(signal.SIGTERM)
            yield ROWS[0]
        pytest.fail("It was read to its end.")

    with pytest.raises(etude.PausedEarly):
        support.train(tiny | {"data.train": rows(), "data.cache": "cache"})
    assert not copies("cache")


def test_the_commands_give_for_a_table_what_they_give_for_its_file(classifier, base):
    rows, before = ROWS[:12], copies()
    path, texts = support.write_rows("rows.jsonl", rows), [row["text"] for row in rows]
    predicted = etude.predict(classifier, path)
    assert etude.predict(classifier, with_ids(rows)) == predicted
    assert etude.eval(classifier, "classify", pd.DataFrame(rows)) == etude.eval(classifier, "classify", path)
    assert etude.eval(base("gpt"), "perplexity", texts) == etude.eval(base("gpt"), "perplexity", path)
    shots = [etude.eval(base("gpt"), "classify", path, shots=1, shots_from=own) for own in (rows, path)]
    assert shots[0] == shots[1]
    vectors = etude.embed(classifier, path)
    assert np.array_equal(etude.embed(classifier, pd.Series(texts)), vectors)
    renamed = pd.DataFrame({"a": texts, "b": texts[::-1]})
    assert np.array_equal(classifier.model.embed(renamed, text_column="a"), vectors)
    answers = classifier.model.predict(renamed, text_column="a")
    assert [own["probabilities"] for own in answers] == [own["probabilities"] for own in predicted]
    assert copies() == before


def test_recordings_may_be_held_in_the_rows(hums, capsys):
    table = pd.read_csv(hums)[:12]
    paths = [hums.parent / name for name in table["audio"]]
    encoded = [{"bytes": path.read_bytes(), "path": None} for path in paths]
    held = datasets.Dataset.from_dict({"audio": [*encoded, {"bytes": b"junk", "path": "a.wav"}]})
    decoded = [{"audio": {"array": soundfile.read(path)[0], "sampling_rate": 16000}} for path in paths]
    prepared = [
        etude.prepare("tera", data={"train": data, "valid": 0})["train"].popitem()[1]
        for data in (held.cast_column("audio", datasets.Audio()), decoded, {"audio": paths})
    ]
    assert prepared[0] == prepared[1] == prepared[2] and prepared[0]["rows"] == 12
    assert "data.train, row 12 is unreadable" in capsys.readouterr().err


def test_samples_become_a_file_that_libsndfile_reads_back():
    wave = tones.hum(200, 0.1)
    (row,) = fields_of([{"audio": {"array": np.stack([wave, 3 * wave]), "sampling_rate": 8000}}])
    read, rate = soundfile.read(io.BytesIO(row["audio"]["bytes"]))
    assert rate == 8000 and np.allclose(read, 2 * wave)


SCRIPT = """
import sys, etude
from etude.testing.tiny import stories, tiny_settings
etude.train("gpt", **tiny_settings("") | {"data.train": stories(120), "out": sys.argv[1]} | eval(sys.argv[2]))
assert not {"pandas", "datasets"} & set(sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize("secret", [False, True])
def test_several_processes_train_on_texts_as_on_their_file(secret, tiny):
    support.write("on_texts.py", SCRIPT)
    own = {"data.confidential": secret}
    twin = support.train(tiny | own | {"parallel.processes": 2, "out": "twin"})
    for out, launcher, more in (
        ("started", (), {"parallel.processes": 2}),
        ("launched", support.torchrun(2), {}),
    ):
        ended = support.run(out, repr(own | more), launcher=launcher, module="on_texts")
        assert ended.returncode == 0, ended.stderr
        assert support.series(out, "train/loss") == support.series(twin.folder, "train/loss")


@pytest.mark.slow
def test_search_scores_on_a_frame(tiny):
    run = support.train(tiny, "supernet")
    options = {"fine_tuning": {"train.steps": 2}, "method": "random", "candidates": 2, "milliseconds": 1000}
    found = etude.search(run, task=pd.DataFrame(ROWS), **options)
    assert found["scored_by"] == "score after fine-tuning"
    assert etude.search(run, task=datasets.Dataset.from_list(ROWS), **options) == found


@pytest.mark.slow
def test_a_large_stream_is_not_held_in_memory():
    rows = read_python_rows((f"{number} {'word ' * 200}" for number in range(40_000)), "data")
    tracemalloc.start()
    with copy_to_cache(rows, "data", Cache(), kept=False) as path:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < path.stat().st_size / 20
