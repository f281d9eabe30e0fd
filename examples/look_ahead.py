"""A language model that also predicts the token after next: an objective in a file of your own.

etude train gpt data.train=my.txt objective.name=examples/look_ahead.py:LookAhead objective.ahead_weight=0.5
"""

from dataclasses import dataclass

import numpy as np
import torch

from etude.extend import Batch, CausalLM, Layout, ModelInput, Objective, Output


@dataclass(frozen=True)
class Tokens(Batch):
    layout: Layout
    inputs: torch.Tensor  # [tokens], the rows end to end
    targets: torch.Tensor  # [tokens]
    has_ahead: torch.Tensor  # the tokens whose document goes on for two more


class LookAhead(Objective):
    class Options(Objective.Options):
        ahead_weight: float = 0.3
        """The weight of the loss on the token after next."""

    def __init__(self, setup):
        super().__init__(setup)
        self.model = setup.main_network(CausalLM)
        self.ahead = torch.nn.Linear(setup.architecture.hidden, setup.architecture.hidden)
        self.term_weights = {"ahead_loss": self.options.ahead_weight}

    def splits(self):
        return self.setup.passages()

    def collate(self, examples, streams):
        windows = [passage.window(self.tokenizer.start_id) for passage in examples]
        inputs, targets, opens = map(np.concatenate, zip(*windows, strict=True))
        layout = Layout.of([passage.length for passage in examples], causal=True, opens=opens)
        has_ahead = layout.positions[1:].nonzero().squeeze(1)
        counts = {"next_loss": len(targets), "ahead_loss": len(has_ahead)}
        return Tokens(counts, len(inputs), layout, torch.tensor(inputs), torch.tensor(targets), has_ahead)

    def forward(self, batch, carried):
        states = self.model.backbone(ModelInput(batch.layout, batch.inputs)).hidden_states
        further = self.ahead(states.index_select(0, batch.has_ahead))
        ahead = self.model.head.loss(further, batch.targets[batch.has_ahead + 1]).total
        return Output({"next_loss": self.model.head.loss(states, batch.targets).total, "ahead_loss": ahead})
