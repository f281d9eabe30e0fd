"""From files to features and altered frames. `test_speech.py` has what trains on them."""

import sys
from collections import Counter
from functools import cache, partial
from pathlib import Path

import librosa
import numba
import numpy as np
import pyarrow.parquet
import pytest
import scipy.signal
from hypothesis import given
from hypothesis import strategies as st

import etude
from etude.data.audio.clips import (
    CachedFeatureReader,
    Clip,
    ClipSlice,
    FeatureReader,
    locate_audio,
    measure_clips,
    read_audio_rows,
    report_bad_clips,
)
from etude.data.audio.decoding import AudioFile
from etude.data.audio.features import FeatureConfig, stack_frames, unstack_frames
from etude.data.io.cache import Cache
from etude.data.sampler import Bucketed, Shuffled
from etude.objectives.pretrain.speech import SpectrogramMasker, nearest_unaltered
from etude.utils.rng import Stream

from support import write
from tones import hum, write_csv, write_wave

FBANK, MEL = FeatureConfig("fbank", 80, normalise=False), FeatureConfig("mel", 80, normalise=False)
FRAMING = {
    "fbank": {"n_fft": 400, "hop_length": 160},
    "mel": {"n_fft": 2048, "win_length": 800, "hop_length": 200},
}
TOLERANCE = 2e-3  # in the logarithm of the power, or in standard deviations


def noisy(seconds, rate=16000):
    return hum(300, seconds, rate) + 0.01 * np.random.default_rng(1).standard_normal(round(seconds * rate))


def clip_of(path):
    return measure_clips([AudioFile(str(path), Path(path))], Cache())[0]


@pytest.fixture(scope="module", autouse=True)
def librosa_compiles_only_what_is_called():
    """Or it would spend half a minute, as it loads, on functions that these tests never use."""

    def put_off(compiler):
        def decorate(types, options, function):
            compiled = cache(lambda: compiler(*types, **options)(function))
            return lambda *given, **named: compiled()(*given, **named)

        return lambda *types, **options: partial(decorate, types, options)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("vectorize", "guvectorize"):
            patch.setattr(numba, name, put_off(getattr(numba, name)))
        yield


def features_of(path, features):
    return FeatureReader(features).read([ClipSlice.whole(clip_of(path), features)])[0]


def by_librosa(path, features):
    wave, rate = librosa.load(path, sr=16000)
    if features.kind == "linear":
        magnitudes = np.abs(librosa.stft(scipy.signal.lfilter([1, -0.97], [1], wave), **FRAMING["mel"]))
        bands = np.clip((20 * np.log10(np.maximum(1e-5, magnitudes)) - 20 + 100) / 100, 0, 1)
    else:
        power = librosa.feature.melspectrogram(
            y=wave, sr=rate, n_mels=features.bands, **FRAMING[features.kind]
        )
        bands = np.log(power + 1e-6)
    frames = np.vstack(
        [bands, *(librosa.feature.delta(bands, order=n + 1) for n in range(features.deltas))]
    ).T
    return (frames - frames.mean(axis=0)) / frames.std(axis=0) if features.normalise else frames


@pytest.mark.filterwarnings("ignore:Empty filters", "ignore:n_fft")
@pytest.mark.parametrize(
    "features",
    [
        FBANK,
        FeatureConfig("fbank", 40, 2),
        FeatureConfig("fbank", 200, normalise=False),
        FeatureConfig("mel", 80, 1),
        FeatureConfig("mel", 80, 2, normalise=False),
        MEL.linear,
        FeatureConfig("mel", 80).linear,
    ],
    ids=str,
)
@pytest.mark.parametrize("seconds", [0.2, 3.3337])
def test_features_equal_librosas(features, seconds):
    path = write_wave("a.wav", noisy(seconds))
    np.testing.assert_allclose(features_of(path, features), by_librosa(path, features), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 8000, 1, "PCM_U8"),
        ("a.WAV", 44100, 2, "PCM_24"),
        ("a b.wav", 96000, 6, "FLOAT"),
        ("a.wav", 8000, 1, "ULAW"),
        ("запись.flac", 22050, 2, "PCM_16"),
        ("a.ogg", 48000, 1, "VORBIS"),
        ("a.mp3", 44100, 2, "MPEG_LAYER_III"),
    ],
)
def test_any_format_rate_depth_and_channels_whole_or_in_parts(name, rate, channels, subtype, monkeypatch):
    wave = noisy(4.321, rate)[:, None] * np.linspace(1, 0.3, channels)
    path, features = (
        write_wave(name, wave, rate, subtype=subtype),
        FeatureConfig("fbank", 80, 1, normalise=False),
    )
    expected = by_librosa(path, features)
    np.testing.assert_allclose(features_of(path, features), expected, atol=TOLERANCE)
    monkeypatch.setattr("etude.data.audio.clips._MAX_PART_SECONDS", 1)
    np.testing.assert_allclose(features_of(path, features), expected, atol=TOLERANCE)


@pytest.mark.parametrize("form", ["headless.mp3", "streamed.flac", "gsm.wav"])
def test_files_that_do_not_state_their_length_or_cannot_seek(form, monkeypatch):
    wave = np.append(noisy(0.5) * 5, hum(300, 4) / 100)  # at the first frame's bit rate it would be short
    path = write_wave(form, wave, subtype="GSM610" if form == "gsm.wav" else None)
    content = bytearray(path.read_bytes())
    if form == "headless.mp3":
        content = content[content.index(content[:2], content.index(b"Xing") + 150) :]
    elif form == "streamed.flac":
        content[22:26] = bytes(4)
    clip = clip_of(write(form, bytes(content)))
    assert 4.5 <= clip.info.seconds < 4.7 and clip.info.piped == (form == "headless.mp3")
    whole = features_of(path, FBANK)
    monkeypatch.setattr("etude.data.audio.clips._MAX_PART_SECONDS", 1)
    np.testing.assert_allclose(features_of(path, FBANK), whole, atol=TOLERANCE)


def test_joined_mp3_files_are_not_taken_for_the_first():
    one = write_wave("a.mp3", noisy(2)).read_bytes()
    assert clip_of(write("tagged.mp3", one + b"TAG" + bytes(125))).info.seconds == 2
    assert "several MP3 files" in clip_of(write("two.mp3", one * 2)).reason


def test_deltas_of_a_clip_shorter_than_their_window():
    time = np.arange(5, dtype=np.float32)[:, None]
    frames = FeatureConfig("fbank", 2, 2).with_deltas(np.hstack([3 * time, time**2]))
    np.testing.assert_allclose(frames[:, 2:], [[3, 4, 0, 2]] * 5, atol=1e-5)


@pytest.mark.parametrize(
    "features", [FeatureConfig("fbank", 80, 2), FeatureConfig("mel", 80).linear], ids=str
)
def test_silence_is_zeros(features):
    assert np.abs(features_of(write_wave("a.wav", np.zeros(3000)), features)).max() < 1e-2


@pytest.mark.parametrize(
    "features", [FeatureConfig("mel", 20, 1, stack=3), FeatureConfig("fbank", 20, stack=40)], ids=str
)
def test_the_cache_gives_the_same_bits_and_decodes_once(features, monkeypatch):
    monkeypatch.setattr("etude.data.audio.clips._MAX_PART_SECONDS", 1)
    clips = [clip_of(write_wave(f"{seconds}.wav", noisy(seconds, 8000), 8000)) for seconds in (0.3, 3.2, 1)]
    stretches = [chunk for clip in clips for chunk in ClipSlice.whole(clip, features).chunks(31)]
    expected = FeatureReader(features).read(stretches)
    assert [len(own) for own in expected] == [stretch.length for stretch in stretches]
    for _ in range(2):
        stored = CachedFeatureReader(features, [clips], Cache("cache")).read(stretches)
        assert [own.tobytes() for own in stored] == [own.tobytes() for own in expected]
        monkeypatch.setattr("etude.data.audio.clips.read_wave", None)
    next(Path("cache").glob("features/*/frames.f32")).write_bytes(b"1234")
    with pytest.raises(etude.DataError, match="damaged"):
        CachedFeatureReader(features, [clips], Cache("cache"))


def test_precomputed_features_stand_in_for_the_filter_bank():
    path, features = write_wave("a.wav", noisy(1)), FeatureConfig("fbank", 80, 1)
    np.save("a.npy", np.asfortranarray(features_of(path, FBANK), np.float64))
    np.testing.assert_allclose(features_of("a.npy", features), features_of(path, features), atol=1e-5)
    np.save("b.npy", features_of(path, FBANK).T)
    with pytest.raises(etude.DataError, match=r"b.npy has shape \[80, 101\], but .* \[frames, 80\]"):
        clip_of("b.npy").check_fit(features)


def test_unusable_files_are_named_and_counted():
    whole = write_wave("good.flac", noisy(3)).read_bytes()
    write("cut.flac", whole[: len(whole) // 2]), write("text.wav", "no sound"), write("zero.mp3", b"")
    (
        write_wave("header.wav", np.zeros(0)),
        write_wave("click.wav", np.ones(100)),
        write("phone.m4a", "ftyp" * 9),
    )
    write_wave("nan.wav", np.full(3000, np.nan), subtype="FLOAT")
    np.save("pickle.npy", np.array([{}])), np.save("wave.npy", np.zeros(3000))
    reasons = {
        "cut.flac": "unreadable",
        "text.wav": "unreadable",
        "zero.mp3": "empty",
        "header.wav": "empty",
        "click.wav": "too short",
        "phone.m4a": "unreadable: convert it",
        "nan.wav": "unreadable",
        "pickle.npy": "unreadable",
        "wave.npy": "unreadable",
        "gone.wav": "missing: named in .*rows.csv, line 12",
    }
    rows = list(read_audio_rows(write_csv("rows.csv", [{"audio": name} for name in ["good.flac", *reasons]])))
    found = measure_clips(locate_audio(rows, "audio", ""), Cache())
    assert "10 of 11 recordings cannot be used (6 unreadable, 2 empty, 1 too short, 1 missing)" in (
        report_bad_clips(found, Cache())
    )
    for name, reason in reasons.items():
        with pytest.raises(etude.DataError, match=f"{name} is {reason}"):
            report_bad_clips(found[1:], Cache())
    listing = report_bad_clips(found * 3, Cache()).rpartition("All of them are in ")[2]
    assert len(Path(listing).read_text().splitlines()) == 30


def test_a_table_may_hold_its_recordings_or_spell_paths_as_windows_does():
    path = write_wave("data/clips/a.wav", noisy(0.2))
    cells = [
        {"audio": {"bytes": path.read_bytes(), "path": "a.wav"}},
        {"audio": {"bytes": None, "path": str(path)}},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(cells), "rows.parquet")
    rows = [
        *read_audio_rows(Path("rows.parquet")),
        *read_audio_rows(write("data/list.txt", " clips\\a.wav\r\n\r\n")),
    ]
    clips = measure_clips(locate_audio(rows, "audio", ""), Cache())
    assert [clip[1:] for clip in clips] == [clip_of(path)[1:]] * 3
    assert isinstance(clips[0].file.content, bytes) and isinstance(clips[0], Clip)
    np.testing.assert_array_equal(
        FeatureReader(FBANK).read([ClipSlice.whole(clips[0], FBANK)])[0], features_of(path, FBANK)
    )


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    path = write_wave("a.wav", noisy(0.123))
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(etude.InputError, match=r"pip install 'etude\[speech\]'"):
        clip_of(path)


@given(st.integers(1, 40), st.integers(1, 5))
def test_unstacking_recovers_the_first_whole_stacks(frames, stack):
    values = np.arange(frames * 3, dtype=np.float32).reshape(frames, 3)
    assert stack_frames(values, stack).shape == (frames // stack, 3 * stack)
    np.testing.assert_array_equal(
        unstack_frames(stack_frames(values, stack), stack), values[: frames // stack * stack]
    )


def numbered(frames, width=8):
    return np.repeat(np.arange(1, frames + 1, dtype=np.float32)[:, None], width, axis=1)


def alterations(clean, count, features=None, share=0.15, widths=(7, 7), spacing=0, band=0):
    alter = SpectrogramMasker(features or FeatureConfig("fbank", 8), share, widths, spacing, band)
    return [alter(clean, np.random.default_rng(seed)) for seed in range(count)]


def test_one_draw_zeroes_replaces_or_leaves_all_the_spans():
    clean, outcomes = numbered(200), Counter()
    for own in alterations(clean, 2000):
        np.testing.assert_array_equal(own.frames[~own.spans], clean[~own.spans])
        assert 10 <= own.spans.sum() <= 28 and not own.spans[-1]  # round(0.15 * 200 / 7) distinct starts
        inside = own.frames[own.spans]
        kind = "zeroed" if not inside.any() else "left" if (inside == clean[own.spans]).all() else "replaced"
        assert own.hidden == (kind != "left") and (kind == "zeroed" or inside.all())
        outcomes[kind] += 1 / 2000
        outcomes["overlapping"] += (own.spans.sum() < 28) / 2000
    assert outcomes.pop("overlapping") > 0.1
    assert outcomes == pytest.approx({"zeroed": 0.8, "replaced": 0.1, "left": 0.1}, abs=0.025)


def test_spans_on_a_grid_never_overlap_and_take_each_width():
    widths, offsets = set(), set()
    for own in alterations(numbered(400), 200, widths=(4, 6), spacing=1.5):
        starts, stops = np.flatnonzero(np.diff(own.spans, prepend=False, append=False)).reshape(-1, 2).T
        (width,) = set(stops - starts)
        (offset,) = set(starts % round(1.5 * width))
        assert len(starts) == round(0.15 * 400 / width)
        widths.add(width), offsets.add(offset)
    assert (widths, offsets) == ({4, 5, 6}, set(range(9)))


@pytest.mark.parametrize("spacing", [0, 1.5])
@pytest.mark.parametrize("frames", [1, 2, 5, 8, 20])
def test_a_short_clip_has_a_span_and_something_to_go_by(frames, spacing):
    for own in alterations(numbered(frames), 30, spacing=spacing):
        assert 1 <= own.spans.sum() <= max(1, frames // 2)


def test_one_band_is_zeroed_in_all_frames_and_scored():
    features, heights, lowest = FeatureConfig("mel", 8, deltas=1, stack=2), set(), set()
    alter = SpectrogramMasker(features, 0, (7, 7), 0, 3)
    for own in alterations(numbered(20, 32), 200, features, share=0, band=3):
        (pattern,) = {tuple(row) for row in own.frames.reshape(-1, 8) == 0}
        assert np.flatnonzero(pattern).tolist() == list(range(8)[own.band])
        np.testing.assert_array_equal(alter.scored(own, features), own.frames == 0)
        bins = librosa.filters.mel(sr=16000, n_fft=2048, n_mels=8)[own.band].any(axis=0)
        np.testing.assert_array_equal(alter.scored(own, features.linear)[5], np.tile(bins, 2))
        heights.add(sum(pattern)), lowest.add(own.band.start)
    assert heights == {0, 1, 2, 3} and lowest >= set(range(8))


def test_with_no_alteration_every_cell_is_scored():
    alter = SpectrogramMasker(features := FeatureConfig("fbank", 8), 0, (7, 7), 0, 0)
    assert alter.scored(alter(numbered(9), np.random.default_rng(0)), features).all()


def test_the_nearest_unaltered_frame():
    assert nearest_unaltered(np.array([1, 1, 0, 1, 1, 1, 1, 0, 0, 1], bool)).tolist() == [2, 2, 2, 2, 7, 7, 8]


@given(st.integers(1, 90), st.integers(1, 7), st.integers(1, 5))
def test_bucketing_keeps_each_example_once_an_epoch(size, rows, batches):
    feed = Bucketed(
        Shuffled.of(range(size), Stream(0)), lambda example: example % 11, rows, batches, Stream(1)
    )
    for epoch in (2, 0, 10**6):
        assert sorted(feed[epoch * size + at] for at in range(size)) == list(range(size))


def test_batches_are_of_one_length_and_in_no_order():
    feed = Bucketed(Shuffled.of(range(1003), Stream(0)), lambda example: example, 8, 16, Stream(1))
    batches = np.array([feed[position] for position in range(4000)]).reshape(-1, 8)
    assert batches.sum() / (8 * batches.max(axis=1).sum()) > 0.9  # unsorted, it would be 0.56
    assert 0.4 < np.mean(np.diff(batches.mean(axis=1)) > 0) < 0.6


def test_long_recordings_are_chunked_evenly_or_cropped_anywhere():
    whole = ClipSlice(None, 0, 25)
    assert [chunk[1:] for chunk in whole.chunks(12)] == [(0, 8), (8, 16), (16, 25)]
    crops = {whole.cropped(22, np.random.default_rng(seed))[1:] for seed in range(40)}
    assert crops == {(0, 22), (1, 23), (2, 24), (3, 25)}
