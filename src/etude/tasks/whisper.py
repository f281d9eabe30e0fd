"""Whisper's inputs (Radford et al., 2022): 30 seconds of log-mel frames, and the tokens that set its task."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from etude.data.audio.clips import Clip, read_waves
from etude.data.audio.features import SAMPLE_RATE
from etude.errors import ConfigError, ModelError, suggest
from etude.model.backbone import ModelInput
from etude.model.encoder_decoder import EncoderDecoder
from etude.model.layout import Layout

LANGUAGE_PLACE = 1  # of a multilingual model's language token, among those that the decoder starts with
SAMPLES_PER_FRAME = 320


def collate_spectrograms(network: EncoderDecoder, clips: Sequence[Clip]) -> ModelInput:
    """Read clips as the encoder's input. It always takes a whole window, so silence fills the rest."""
    extractor = _feature_extractor(network.hf_model.config.num_mel_bins)
    samples = network.architecture.context * SAMPLES_PER_FRAME
    with torch.autocast("cpu", enabled=False):
        features = extractor(
            read_waves(clips), sampling_rate=SAMPLE_RATE, max_length=samples, return_tensors="pt"
        )
    frames = features.input_features.transpose(1, 2)  # [clips, frames, bands]
    return ModelInput(Layout.of([frames.size(1)] * len(clips), causal=False), frames.flatten(0, 1))


@cache
def _feature_extractor(bands: int) -> Any:
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor(feature_size=bands)


def list_languages(network: EncoderDecoder) -> Mapping[str, int]:
    """Return the token of each language by its code, such as `en`. A model for English alone has none."""
    if not network.generation.get("is_multilingual"):
        return {}
    tokens = network.generation.get("lang_to_id") or {}
    return {token.strip("<|>"): id_ for token, id_ in tokens.items()}


def find_language(network: EncoderDecoder, name: str) -> str:
    """Return the code of a language that is given by its code or by its English name."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    known, code = list_languages(network) or ["en"], name.strip("<|>").lower()
    if TO_LANGUAGE_CODE.get(code, code) not in known:
        raise ConfigError(f"The model knows no language {name}. {suggest(code, known)}")
    return str(TO_LANGUAGE_CODE.get(code, code))


def start_tokens(network: EncoderDecoder) -> list[int]:
    """Return the tokens that ask for a transcript without times. Any language's place is yet to be filled."""
    generation = network.generation
    try:
        task = [0, generation["task_to_id"]["transcribe"]] if list_languages(network) else []
        return [network.start_id, *task, generation["no_timestamps_token_id"]]
    except KeyError as missing:
        raise ModelError(f"The generation_config.json of this Whisper model lacks {missing}.") from None
