"""The interface of a network that reads a source with one stack of blocks, and writes text with another."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from etude.model.backbone import ModelInput
from etude.model.networks import Network


@dataclass(frozen=True, kw_only=True)
class EncoderDecoderInput(ModelInput):
    """The decoder's tokens, with the `source` that each of its rows attends to."""

    source: ModelInput


class EncoderDecoder(Network, ABC):
    """A model such as T5, BART or Whisper. Its `outputs` take an `EncoderDecoderInput`."""

    generation: Mapping[str, Any] = {}  # its `generation_config.json`, which is part of how it is used

    @property
    def seq_len(self) -> int:
        return self.task.seq_len or self.architecture.context

    @property
    @abstractmethod
    def start_id(self) -> int:
        """The token that the decoder reads first."""

    @property
    @abstractmethod
    def target_context(self) -> int:
        """The most tokens that the decoder can read."""

    @abstractmethod
    def generate(self, source: ModelInput, **options: Any) -> list[list[int]]:
        """Return the tokens that it writes for each row. `options` override those of its `generation`."""
