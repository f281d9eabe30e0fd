"""An objective whose frozen weights are of several types, and do not all hold still."""

import torch

from etude.objectives.pretrain.causal import Causal
from etude.utils.dtensor import local_shard

from toy_objectives import Spiking


class Thawing(Causal):
    """One block is frozen, which a phase may choose. `before_phase` may write to it behind PyTorch's back."""

    class Options(Causal.Options):
        block: int = 0
        factor: float = 1.0

    def __init__(self, setup):
        super().__init__(setup)
        self.model.transformer.blocks[self.options.block].requires_grad_(False)
        self.model.register_buffer("packed", torch.arange(35, dtype=torch.uint8).view(7, 5))

    def before_phase(self):
        for weight in self.model.transformer.blocks[self.options.block].parameters():
            local_shard(weight.data).mul_(self.options.factor)


class SpikingWhileFrozen(Spiking):
    """The damage of a spike is kept in a frozen weight too, so that a rollback has to undo it there."""

    def __init__(self, setup):
        super().__init__(setup)
        self.model.transformer.blocks[0].requires_grad_(False)
        self.scar = torch.nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, batch, carried):
        self.scar.data += batch.factor
        return super().forward(batch, carried)
