"""The base class of the objectives of post-training."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from etude.config.schema import Config
from etude.data.collate import ScoredInputs
from etude.errors import ConfigError
from etude.model.backbone import ModelInput
from etude.model.networks import CausalLM, Network
from etude.objectives.base import BatchT
from etude.objectives.finetune.base import Example
from etude.objectives.finetune.chat import ChatObjective, Record


class AlignObjective(ChatObjective[Record, Example, BatchT]):
    """An objective that compares answers. Dropout is off unless the user sets it, since it blurs that."""

    @classmethod
    def defaults(cls, config: Config) -> dict[str, Any]:
        return {} if config.model.pretrained else {"model.dropout": 0.0}

    def causal_network(self) -> Any:
        """Build the run's model, which has to write from left to right."""
        architecture = self.setup.architecture
        if not architecture.causal or architecture.span_positions:
            name = self.setup.config.objective.name
            raise ConfigError(
                f"{name} trains a causal language model, and this is a {architecture.family} one."
            )
        network = self.setup.main_network(CausalLM)
        if network.inheritance and not network.lora:
            # At these learning rates, most weights move by less than rounding to 16 bits would undo.
            network.inheritance.inherited = replace(network.inheritance.inherited, dtype="float32")
        return network

    def train(self, mode: bool = True) -> Any:
        """Set the mode, but leave off the dropout that a pretrained model's own config asks for."""
        super().train(mode)
        model = self.setup.config.model
        if not (model.dropout or model.attention_dropout or model.lora.dropout):
            self.model.eval()
        return self


def token_log_probs(network: Network, inputs: ScoredInputs, temperature: float = 1.0) -> Tensor:
    """Return the log-probability of each of a batch's targets, [targets]."""
    outputs = network.outputs(ModelInput(inputs.layout, inputs.tokens, output_positions=inputs.scored))
    return outputs.log_probs(inputs.targets, temperature)
