"""A table's start and end times choose a part of each recording."""

import numpy as np
import pytest
from table_files import records

import etude
from etude import DataError

import support
from tones import PITCHES, hum, write_csv, write_wave

TINY = {"model.layers": 1, "model.hidden": 32, "model.heads": 4, "model.audio.bands": 20, "data.seq_len": 32}
SHORT = {"train.steps": 2, "train.batch_size": 8, "train.device": "cpu", "eval.every": 0}


@pytest.fixture(scope="module")
def encoder(hums, tmp_path_factory):
    settings = {"data.train": hums, "out": tmp_path_factory.mktemp("run") / "tera"}
    return support.train(TINY | SHORT | settings, "tera").folder


def sessions(count, hums_in_each=3, rate=16000):
    """Recordings of one hum after another, as rows of segments, and as rows of the same hums cut out."""
    segments, cut = [], []
    for session in range(count):
        labels = [list(PITCHES)[(session + index) % 3] for index in range(hums_in_each)]
        waves = [hum(PITCHES[label], 0.5, rate, 100 * session + index) for index, label in enumerate(labels)]
        whole = write_wave(f"{session}.wav", np.concatenate(waves), rate)
        for index, (label, wave) in enumerate(zip(labels, waves, strict=True)):
            segments.append({"audio": whole.name, "start": index / 2, "end": (index + 1) / 2, "label": label})
            cut.append({"audio": write_wave(f"{session}-{index}.wav", wave, rate).name, "label": label})
    return segments, cut


def test_training_and_every_command_read_the_segments(encoder):
    segments, cut = (write_csv(f"{name}.csv", rows) for name, rows in zip("ab", sessions(3), strict=True))
    runs = [
        support.train(SHORT | {"data.train": path, "data.valid": 0, "model.pretrained": encoder}, "classify")
        for path in (segments, cut)
    ]
    of_segments, of_cut = (
        etude.predict(run, path, quiet=True) for run, path in zip(runs, (segments, cut), strict=True)
    )
    assert [row["probabilities"] for row in of_segments] == [row["probabilities"] for row in of_cut]
    assert len({str(row["probabilities"]) for row in of_segments}) == 9
    assert etude.eval(runs[0], "classify", segments, quiet=True) == etude.eval(
        runs[0], "classify", cut, quiet=True
    )


@pytest.mark.parametrize(
    "times",
    [
        {"start": 0.5, "end": 1},
        {"Start Time (s)": "0,500", "End Time (s)": "1,000"},
        {"offset": 0.5, "duration": 0.5},
        {"onset": 0.5, "offset": 1},
        {"start_ms": 500, "end_ms": 1000},
        {"begin": "00:00:00.5", "stop": "0:01"},
    ],
    ids=str,
)
def test_the_usual_ways_to_give_times(encoder, times):
    sessions(1, rate=22050)
    vectors = etude.embed(encoder, write_csv("a.csv", [{"audio": "0.wav"} | times]), quiet=True)
    np.testing.assert_array_equal(vectors, etude.embed(encoder, "0-1.wav", quiet=True))


def test_a_file_that_is_its_segment_already_and_an_empty_row(encoder):
    sessions(1)
    rows = [{"audio": "0-1.wav", "start": 70, "end": 70.5}, dict.fromkeys(["audio", "start", "end"], "")]
    vectors = etude.embed(encoder, write_csv("a.csv", rows), quiet=True)
    np.testing.assert_array_equal(vectors[0], etude.embed(encoder, "0-1.wav", quiet=True)[0])
    assert np.isnan(vectors[1]).all()


@pytest.mark.parametrize(
    "times",
    [{"start": 8000, "end": 16000}, {"start": 1, "end": 0.5}, {"start": "May", "end": "June"}, {"start": 1}],
)
def test_times_that_give_no_segment_are_refused(times):
    sessions(1)
    path = write_csv("a.csv", [{"audio": "0.wav", **times}])
    with pytest.raises(DataError, match=r"a\.csv, line 2: .*data\.segment_columns=\[\]"):
        records("tera", path)
    assert records("tera", path, data__segment_columns=[])["train"][0].clip.info.seconds == 1.5


@pytest.mark.parametrize(("count", "hums_in_each", "shared"), [(12, 3, False), (2, 18, True)])
def test_recordings_are_held_out_whole_if_there_are_enough(count, hums_in_each, shared):
    splits = records("tera", write_csv("a.csv", sessions(count, hums_in_each)[0]), data__valid=0.25)
    trained, held_out = ({row.clip.file.name for row in splits[name]} for name in ("train", "valid"))
    assert held_out and bool(trained & held_out) == shared
    assert {row.clip.info.seconds for row in splits["train"]} == {0.5}


def test_a_classifier_keeps_the_columns_that_it_was_trained_with(encoder):
    segments, cut = sessions(1)
    rows = [
        {"audio": row["audio"], "from": row["start"], "to": row["end"], "label": row["label"]}
        for row in segments
    ]
    data = {"data.train": write_csv("a.csv", rows), "data.valid": 0, "data.segment_columns": ["from", "to"]}
    run = support.train(SHORT | data | {"model.pretrained": encoder}, "classify")
    of_segments, of_cut = (
        etude.predict(run, path, quiet=True) for path in ("a.csv", write_csv("b.csv", cut))
    )
    assert [row["probabilities"] for row in of_segments] == [row["probabilities"] for row in of_cut]
