"""Connectionist temporal classification (Graves et al., 2006): a character or a blank for each frame."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from etude.data.audio.clips import Clip, ClipSlice, FeatureReader, read_waves
from etude.data.audio.features import input_features
from etude.data.audio.transcripts import normalize_transcript
from etude.data.collate import collate_clips
from etude.errors import ModelError
from etude.model.backbone import ModelInput, WaveInput
from etude.model.heads import TaskNetwork, WaveEncoder
from etude.model.layout import Layout

BLANK, UNKNOWN, WORD_BREAK = "<pad>", "<unk>", "|"  # as `transformers` names them
_SPECIAL = re.compile(r"<.+>|\[.+\]")


def find_blank(labels: Sequence[str]) -> int:
    """Return the index of the label that stands for no character."""
    blank = next((at for at, label in enumerate(labels) if label.lower() in (BLANK, "[pad]")), None)
    if blank is None:
        raise ModelError(f"The labels of its CTC head have no {BLANK}, which would be the blank.")
    return blank


def spell(text: str, labels: Sequence[str]) -> str:
    """Return a transcript as a head with these labels writes it: normalised, and in the case that it has."""
    plain = normalize_transcript(text).replace(" ", WORD_BREAK)
    letters = "".join(label for label in labels if len(label) == 1)
    return plain.upper() if letters.isupper() else plain


def choose_labels(texts: Iterable[str], saved: Sequence[str] = ()) -> list[str]:
    """Return a starting model's labels, or the usual first three, and then any characters that those lack."""
    labels = list(saved or (BLANK, UNKNOWN, WORD_BREAK))
    return labels + sorted({character for text in texts for character in spell(text, labels)} - set(labels))


def count_needed_frames(targets: Sequence[int]) -> int:
    """Return the fewest frames that can spell the targets: a blank has to part each doubled letter."""
    return len(targets) + sum(first == second for first, second in pairwise(targets))


def count_frames(network: TaskNetwork, clip: Clip) -> int:
    """Return the number of outputs that the network has for a clip."""
    if isinstance(network, WaveEncoder):
        return network.count_frames(clip.info.resampled)
    return ClipSlice.whole(clip, input_features(network.architecture)).length


def collate_audio(
    network: TaskNetwork,
    clips: Sequence[Clip],
    reader: FeatureReader | None = None,
    masked: NDArray[np.bool_] | None = None,
) -> ModelInput:
    """Read whole clips as the network's input, with the frames that are `masked` hidden from it."""
    if not isinstance(network, WaveEncoder):
        features = input_features(network.architecture)
        frames = (reader or FeatureReader(features)).read([ClipSlice.whole(clip, features) for clip in clips])
        inputs = collate_clips([[each] for each in frames])
        if masked is not None:
            inputs.tokens[torch.from_numpy(masked)] = 0.0
        return inputs
    waves = read_waves(clips)
    if network.architecture.normalise:
        waves = [(wave - wave.mean()) / np.sqrt(wave.var() + np.float32(1e-7)) for wave in waves]
    return WaveInput(
        Layout.of([count_frames(network, clip) for clip in clips], causal=False),
        torch.from_numpy(np.concatenate(waves)),
        samples=list(map(len, waves)),
        masked=None if masked is None else torch.from_numpy(masked),
    )


def ctc_loss(
    logits: Tensor, layout: Layout, frames: list[int], targets: Sequence[Sequence[int]], blank: int
) -> Tensor:
    """Return the clips' summed losses, from [frames, labels] of logits."""
    log_probs = layout.pad(logits.float().log_softmax(dim=1)).transpose(0, 1)
    # MPS has no kernel for it, and CUDA's adds its gradients in no fixed order.
    if logits.device.type == "mps" or torch.are_deterministic_algorithms_enabled():
        log_probs = log_probs.cpu()
    flat = torch.tensor([label for own in targets for label in own], device=log_probs.device)
    lengths = torch.tensor(frames), torch.tensor(list(map(len, targets)))
    return F.ctc_loss(log_probs, flat, *lengths, blank, "sum").to(logits.device)


def decode_frames(chosen: Sequence[int], labels: Sequence[str]) -> str:
    """Return the text of each frame's likeliest label: repeats are merged, and then blanks are dropped."""
    written = (labels[label] for label, _ in groupby(chosen))
    return " ".join(
        "".join(each for each in written if not _SPECIAL.fullmatch(each)).replace(WORD_BREAK, " ").split()
    )
