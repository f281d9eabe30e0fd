"""Speech recognition: losses, transcripts and exports beside `transformers`, and jiwer's error rates."""

from pathlib import Path

import jiwer
import numpy as np
import peft
import pytest
import soundfile
import stock_models
import torch
import transformers as hf
from post_training import objective_of, their_gradients

import etude
from etude.data.audio.clips import measure_clips, read_waves
from etude.data.audio.decoding import AudioFile
from etude.data.audio.pauses import cut_at_pauses
from etude.data.io.downloads import command_cache
from etude.hf.backend.encoder_decoder import HFEncoderDecoder
from etude.tasks.ctc import decode_frames
from etude.tasks.transcription import tally_errors
from etude.utils.rng import Stream

import bases
import support
import tones
from support import worst_relative_error

TEXTS = ["cat near", "The toad!", "dog", "wren sees"]
HALF_A_SECOND = {"sampling_rate": 16000, "return_tensors": "pt", "max_length": 8000}


def table(texts=TEXTS, name="rows.csv"):
    waves = (tones.hum(200 + 90 * at, 0.3 + 0.05 * (at % 4), seed=at) for at in range(len(texts)))
    paths = [tones.write_wave(f"{name}-{at}.wav", wave) for at, wave in enumerate(waves)]
    return tones.write_csv(
        name, [{"audio": path.name, "text": text} for path, text in zip(paths, texts, strict=True)]
    )


def waves_of(data):
    return [soundfile.read(row["audio"], dtype="float32")[0] for row in support.read_rows(data)]


def settings_for(data, **changes):
    fixed = {"model.pretrained": "start", "data.train": data, "data.valid": 0, "model.dropout": 0}
    return fixed | {"train.steps": 2, "train.device": "cpu", "train.precision": "fp32"} | changes


def our_loss(settings):
    objective = objective_of("transcribe", settings).eval()
    (examples,) = objective.splits().sources
    loss = objective(objective.collate(examples, [Stream(0)] * len(examples)), {}).terms["loss"]
    loss.backward()
    return loss.item(), their_gradients(objective.model.hf_model)


@torch.no_grad()
def their_transcripts(model, processor, waves, **options):
    """Each recording alone, so that no padding has a say."""
    if model.config.is_encoder_decoder:
        written = (
            model.generate(**processor.feature_extractor(wave, **HALF_A_SECOND), **options) for wave in waves
        )
        return [processor.decode(ids[0], skip_special_tokens=True).strip() for ids in written]
    inputs = (processor(wave, sampling_rate=16000, return_tensors="pt") for wave in waves)
    texts = (processor.decode(model(**each).logits[0].argmax(-1)) for each in inputs)
    return [
        " ".join(text.replace("<s>", "").replace("</s>", "").replace("<unk>", "").split()) for text in texts
    ]


def transcripts(model, data, **options):
    return [each["prediction"] for each in etude.predict(model, data, quiet=True, **options)]


@pytest.mark.parametrize("name", ["wav2vec2", "hubert"])
def test_a_batch_has_the_ctc_loss_and_gradients_of_its_recordings_alone(name):
    model, processor = stock_models.saved(name)
    model.freeze_feature_encoder()
    data, total = table(), 0
    for wave, text in zip(waves_of(data), TEXTS, strict=True):
        labels = torch.tensor([processor.tokenizer(text.upper().strip("!")).input_ids])
        total += model(**processor(wave, sampling_rate=16000, return_tensors="pt"), labels=labels).loss
    total.backward()
    loss, gradients = our_loss(settings_for(data))
    assert loss == pytest.approx(total.item(), rel=1e-5)
    assert worst_relative_error(gradients, their_gradients(model)) < 1e-3


def test_whispers_loss_is_the_librarys_on_the_transcript_and_its_end():
    model, processor = stock_models.saved("whisper")
    data, total = table(), 0
    start = processor.tokenizer.convert_tokens_to_ids(
        ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    )
    for wave, text in zip(waves_of(data), TEXTS, strict=True):
        ids = [
            *processor.tokenizer(f" {text}", add_special_tokens=False).input_ids,
            processor.tokenizer.eos_token_id,
        ]
        ids = ids[1:] if processor.decode(ids[:1]) == " " else ids  # which Whisper may not begin with
        inputs = processor.feature_extractor(wave, **HALF_A_SECOND) | {
            "decoder_input_ids": torch.tensor([start + ids[:-1]])
        }
        total += len(ids) * model(**inputs, labels=torch.tensor([[-100] * 3 + ids])).loss
    total.backward()
    loss, gradients = our_loss(settings_for(data, **{"objective.language": "German"}))
    assert loss == pytest.approx(total.item(), rel=1e-5)
    assert worst_relative_error(gradients, their_gradients(model)) < 1e-4


@pytest.mark.parametrize(
    ("name", "options"), [("wav2vec2", {}), ("hubert", {}), ("whisper", {}), ("whisper", {"language": "fr"})]
)
def test_a_foreign_model_gives_the_librarys_transcripts(name, options):
    model, processor = stock_models.saved(name)
    data = table()
    limit = {"max_new_tokens": 12, "task": "transcribe"} if name == "whisper" else {}
    expected = their_transcripts(model, processor, waves_of(data), **options, **limit)
    assert transcripts("start", data, **options) == expected
    assert any(expected)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("wav2vec2", None),
        ("wav2vec2_pretrained", None),
        ("hubert", 4),
        ("wav2vec2_pretrained", 4),
        ("whisper", None),
        ("whisper", 4),
    ],
)
def test_an_export_writes_in_the_library_what_the_run_scored(name, lora):
    stock_models.saved(name)
    texts = [*TEXTS[:3], "café"]  # whose last letter a saved head lacks
    data, test = table(texts), table(TEXTS[::-1], "test.csv")
    tones.write_wave("test.csv-0.wav", tones.hum(500, 0.4))
    changes = {
        "data.test": test,
        "train.steps": 3,
        "optim.lr": 2e-4,
        "seed": 3,
        "model.lora.rank": lora,
    }
    run = support.train(settings_for(data, **changes), "transcribe")
    kind = hf.AutoModelForSpeechSeq2Seq if name == "whisper" else hf.AutoModelForCTC
    model, processor = (
        kind.from_pretrained(run.folder / "model"),
        hf.AutoProcessor.from_pretrained(run.folder / "model"),
    )
    expected = their_transcripts(model, processor, waves_of(test))
    assert any(expected), run.metrics
    assert [row["prediction"] for row in support.read_rows(Path(run.folder, "predictions.jsonl"))] == expected
    saved = [
        run.folder / "model",
        max(Path(run.folder, "checkpoints").iterdir()),
        *([Path(run.folder, "adapter")] if lora else []),
    ]
    assert [transcripts(each, test) for each in saved] == [expected] * len(saved)
    assert etude.eval(run, "transcripts", test, quiet=True)["cer"] == pytest.approx(run.metrics["test/cer"])
    if lora:
        base = kind.from_pretrained("start", config=model.config, ignore_mismatched_sizes=True)
        base.generation_config = getattr(model, "generation_config", None)
        adapted = peft.PeftModel.from_pretrained(base, saved[-1])
        assert their_transcripts(adapted, processor, waves_of(test)) == expected


def test_a_saved_head_keeps_its_letters_and_grows_for_new_ones():
    model, _ = stock_models.saved("wav2vec2")
    objective = objective_of("transcribe", settings_for(table(["café", "dog"])))
    assert objective.labels == [*stock_models.LETTERS, "É"]
    assert torch.equal(objective.model.output_layer.weight[:-1], model.lm_head.weight)


def test_a_model_without_the_vector_for_masked_frames_loads():
    stock_models.saved("wav2vec2")
    data = table()
    expected = transcripts("start", data)
    bases.edit_weights("start", {"wav2vec2.masked_spec_embed": None})
    assert transcripts("start", data) == expected
    run = support.train(settings_for(data, **{"objective.mask_probability": 0.5}), "transcribe")
    assert all(each.isfinite().all() for each in bases.weights_in(run.folder / "model").values())


def test_whisper_is_tuned_for_the_language_that_it_hears():
    model, processor = stock_models.saved("whisper")
    data = table(TEXTS[:1] * 2)
    tones.write_wave("rows.csv-1.wav", waves_of(data)[0])
    heard = model.detect_language(
        processor.feature_extractor(waves_of(data)[0], **HALF_A_SECOND).input_features
    )
    generation = hf.GenerationConfig.from_pretrained(
        support.train(settings_for(data), "transcribe").folder / "model"
    )
    assert generation.lang_to_id[f"<|{generation.language}|>"] == heard.item()


def test_whisper_is_not_taught_to_begin_with_a_lone_space_which_it_may_not_write():
    _, processor = stock_models.saved("whisper")
    (examples,) = objective_of("transcribe", settings_for(table(["天气", "cat"]))).splits().sources
    assert [processor.decode(each.targets[:-1]) for each in examples] == ["天气", " cat"]


def test_a_tera_encoder_learns_to_spell(hums):
    small = {"model.layers": 2, "model.hidden": 32, "model.audio.bands": 12, "train.steps": 2, "out": "start"}
    support.train(small | {"data.train": hums}, "tera")
    changes = {
        "data.label_column": "label",
        "data.valid": 0.2,
        "train.steps": 300,
        "optim.lr": 0.005,
        "eval.every": 0,
    }
    run = support.train(settings_for(hums, **changes), "transcribe")
    assert run.metrics["valid/wer"] < 0.1
    assert etude.eval(run, "transcripts", hums, quiet=True)["wer"] < 0.1


def test_recordings_that_cannot_hold_their_text_are_counted(caplog):
    stock_models.saved("wav2vec2")
    data = table(["cat", "aaaaaaaaaa", "dog", "toad", "..."])
    support.train(settings_for(data, **{"data.seq_len": 20}), "transcribe")
    assert "left out 1 of 4 recordings that are too short for their text" in caplog.text
    assert "rows.csv-1.wav" in caplog.text
    assert "left out 1 of 4 recordings of more than data.seq_len=20 frames" in caplog.text
    assert "left out 1 row(s) with no usable recording or an empty transcript" in caplog.text


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_a_long_recording_is_cut_within_its_pauses_and_none_of_it_is_lost(rate):
    word = np.sin(np.arange(int(0.7 * rate)) / 9, dtype=np.float32)
    path = tones.write_wave(
        "long.wav", np.tile(np.append(word, np.zeros(int(0.3 * rate), np.float32)), 20), rate
    )
    (clip,) = measure_clips([AudioFile("long.wav", path)], command_cache())
    parts = cut_at_pauses(clip, 4.5)
    assert [part.info.skipped for part in parts] == list(
        np.cumsum([0, *(part.info.samples for part in parts[:-1])])
    )
    assert sum(part.info.samples for part in parts) == clip.info.samples
    assert max(part.info.seconds for part in parts) <= 4.5
    assert all(abs(wave[-400:]).max() < 1e-3 for wave in read_waves(parts))


@pytest.mark.parametrize("name", ["wav2vec2", "whisper"])
def test_a_long_recording_has_the_transcripts_of_its_parts(name):
    stock_models.saved(name)
    data = table(TEXTS[:1] * 2)
    run = support.train(settings_for(data, **{"data.seq_len": 25, "optim.lr": 0}), "transcribe")
    path = tones.write_wave("long.wav", np.concatenate(waves_of(data) * 3))
    (clip,) = measure_clips([AudioFile("long.wav", path)], command_cache())
    parts = read_waves(cut_at_pauses(clip, 1 / 3 if name == "whisper" else 0.48))
    files = [tones.write_wave(f"part-{at}.wav", wave) for at, wave in enumerate(parts)]
    assert len(files) > 3
    assert transcripts(run, path) == [" ".join(filter(None, transcripts(run, files)))]


def test_whisper_hears_a_recording_again_in_parts_where_it_falls_into_a_loop(monkeypatch):
    _, processor = stock_models.saved("whisper")
    answers = iter([["the cat " * 60, "the dog"], ["one", "two"]])

    def generate(self, source, **options):
        return [processor.tokenizer.encode(text, add_special_tokens=False) for text in next(answers)]

    monkeypatch.setattr(HFEncoderDecoder, "generate", generate)
    monkeypatch.setattr("etude.tasks.transcription._SHORTEST_RETRIED", 0.3)
    hum = tones.hum(500, 0.1)
    wave = np.concatenate([hum, hum, np.zeros(2400, np.float32), hum])
    assert transcripts("start", [tones.write_wave(f"{at}.wav", wave) for at in "ab"]) == [
        "one two",
        "the dog",
    ]


def test_decoding_merges_repeats_before_it_drops_blanks():
    labels = ["<pad>", "<unk>", "|", "e", "t"]
    assert decode_frames([2, 0, 4, 4, 3, 0, 3, 3, 2, 0, 2, 1, 4, 2], labels) == "tee t"


def test_error_rates_are_jiwers_over_the_whole_set_after_normalising():
    tallies = tally_errors(["It’s a  CAT.", "", "one two three four"], ["it's a dog", "Yes!", "One, two."])
    plain = ["it's a dog", "yes", "one two"], ["it's a cat", "", "one two three four"]
    for name, expected in (("wer", jiwer.wer), ("cer", jiwer.cer)):
        errors, length = tallies[name].sum(axis=0)
        assert errors / length == pytest.approx(expected(*plain))
