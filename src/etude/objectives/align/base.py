"""The base class of the objectives of post-training."""

from typing import Any

from etude.config.schema import Config
from etude.objectives.base import BatchT
from etude.objectives.finetune.base import Example
from etude.objectives.finetune.chat import ChatObjective, Record


class AlignObjective(ChatObjective[Record, Example, BatchT]):
    """An objective that compares answers. Dropout is off unless the user sets it, since it blurs that."""

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return {} if config.model.pretrained else {"model.dropout": 0.0}

    def train(self, mode: bool = True) -> Any:
        """Set the mode, but leave off the dropout that a pretrained model's own config asks for."""
        super().train(mode)
        model = self.setup.config.model
        if not (model.dropout or model.attention_dropout or model.lora.dropout):
            self.model.eval()
        return self
