"""For the transformers backend: wav2vec2 and HuBERT with a CTC head.

Their first convolution normalises over time, so padding would change a recording's result. Here each
recording goes through the convolutions alone, and only the blocks, which take a mask, see a batch.
"""

from typing import Any

import torch
from torch import Tensor, nn

from etude.hf.backend.head import adopt_linear_layers
from etude.hf.backend.loading import LoadReport
from etude.hf.backend.model import HFTaskModel
from etude.hf.backend.passes import Shortcuts
from etude.model.backbone import ModelInput, WaveInput
from etude.model.heads import WaveEncoder
from etude.model.lazy_weights import set_values
from etude.model.networks import HeadOutput
from etude.model.transformer import Trace

_MASK_VECTOR = "masked_spec_embed"


class HFWaveEncoder(HFTaskModel, WaveEncoder):
    """Labels each frame of a waveform. Its convolutions stay frozen, as in Baevski et al. (2020)."""

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__(model, kind)
        model.freeze_feature_encoder()
        adopt_linear_layers(self.body)
        self.body.encoder.config.layerdrop = 0.0  # ranks that skipped different blocks would wait forever

    @property
    def text_model(self) -> nn.Module:
        return self.body

    @property
    def token_embedding(self) -> nn.Module:
        return self.body.feature_projection

    def vocabulary_tensors(self) -> list[Tensor]:
        return []

    def block_groups(self) -> list[list[nn.Module]]:
        return [list(self.body.encoder.layers)]

    def describe_shortcuts(self, loaded: bool = True) -> str:
        return "On the transformers backend, with its convolutions frozen"

    def complete(self, report: LoadReport) -> LoadReport:
        """Give zeros to the vector for masked frames, which some published models were saved without."""
        if missing := [name for name in report.new if name.endswith(_MASK_VECTOR)]:
            vector = getattr(self.body, _MASK_VECTOR)
            set_values(vector, lambda: torch.zeros(vector.shape))
        return report._replace(new=[name for name in report.new if name not in missing])

    def count_frames(self, samples: int) -> int:
        return int(self.model._get_feat_extract_output_lengths(samples))

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        assert isinstance(inputs, WaveInput)
        body, layout = self.body, inputs.layout
        with torch.no_grad():
            frames = [body.feature_extractor(wave[None])[0].T for wave in inputs.tokens.split(inputs.samples)]
        projected = body.feature_projection(torch.cat(frames))
        hidden = projected[0] if isinstance(projected, tuple) else projected  # wav2vec2 adds its input
        if inputs.masked is not None:
            hidden = torch.where(inputs.masked[:, None], getattr(body, _MASK_VECTOR, 0.0), hidden)
        real = layout.pad(torch.ones_like(layout.positions, dtype=torch.bool))
        hidden = layout.unpad(body.encoder(layout.pad(hidden), attention_mask=real).last_hidden_state)
        return HeadOutput(self.model.lm_head(self.model.dropout(hidden)))

    def _find_shortcuts(self) -> Shortcuts:
        return Shortcuts()
