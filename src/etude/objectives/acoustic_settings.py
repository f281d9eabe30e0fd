"""What an acoustic run makes of its settings: its examples, its length and its alteration."""

import math
from collections.abc import Sequence
from typing import Any

from etude.config.keys import Settings
from etude.config.schema import Config
from etude.data.alteration import Alteration
from etude.data.feature_store import ClipStretch
from etude.data.features import Features
from etude.data.recording_files import Heard
from etude.data.row_files import Records
from etude.errors import ConfigError
from etude.hub.new_models import has_chosen_size
from etude.model.architecture import Architecture
from etude.objectives.listening import Utterance

_QUICK_RUN_FRAMES = 3_000_000  # a few minutes on a CPU
_FRAMES_PER_PARAMETER = 100
_MOST_EPOCHS = 100
_QUICK_BATCH_FRAMES = 1400


def utterances(
    records: Sequence[Heard], config: Config, architecture: Architecture, seq_len: int, training: bool
) -> list[Utterance]:
    """Held-out recordings are scored whole."""
    assert architecture.audio is not None
    whole = [ClipStretch.whole(record.clip, architecture.audio) for record in records]
    if training and config.data.long_recordings == "crop":
        return [Utterance(stretch, seq_len) for stretch in whole]
    return [Utterance(chunk, None) for stretch in whole for chunk in stretch.chunks(seq_len)]


def length_by_frames(
    config: Config, architecture: Architecture, data: Records[Heard]
) -> tuple[Settings, float]:
    assert architecture.audio is not None
    train, seq_len = config.train, config.data.seq_len or architecture.context
    lengths = [each.tokens for each in utterances(data.train, config, architecture, seq_len, True)]
    frames, mean = sum(lengths), sum(lengths) / len(lengths)
    batch_size = train.batch_size or min(32, max(2, round(_QUICK_BATCH_FRAMES / mean)))
    parameters = architecture.parameter_count()
    if config.model.pretrained:  # fine-tuning reads all of the audio at least once
        budget = max(frames, _QUICK_RUN_FRAMES)
    else:
        budget = _FRAMES_PER_PARAMETER * parameters if has_chosen_size(config.model) else _QUICK_RUN_FRAMES
    steps = train.steps or 10 * math.ceil(min(budget, _MOST_EPOCHS * frames) / (batch_size * mean) / 10)
    settings: Settings = {"data.seq_len": seq_len, "train.batch_size": batch_size}
    settings |= {} if train.epochs or train.tokens else {"train.steps": steps}
    return settings, train.epochs or (train.tokens or steps * batch_size * mean) / frames


def alteration_of(features: Features, options: Any) -> Alteration:
    span, band = options.span_width, options.band_width
    widths = span if isinstance(span, tuple) else (span, span)
    if widths[0] > widths[1]:
        raise ConfigError(f"objective.span_width={list(widths)}: give the least first.")
    if band > features.bands:
        raise ConfigError(f"objective.band_width={band:g}, but there are {features.bands} bands.")
    widest = int(band * features.bands if band < 1 else band)
    return Alteration(features, options.time_share, widths, options.span_spacing, widest)
