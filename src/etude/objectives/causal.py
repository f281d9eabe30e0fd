"""Next-token prediction over packed documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from etude.data.order import Splits
from etude.data.packing import Passage
from etude.evaluation.perplexity import bits_per_byte, perplexity_of
from etude.model.layout import Layout
from etude.model.networks import CausalLM, Network
from etude.objectives.base import Batch, Objective, Output, Tensors
from etude.objectives.setup import Setup
from etude.randomness import Stream


@dataclass(frozen=True)
class CausalBatch(Batch):
    layout: Layout
    inputs: Tensor  # [tokens]
    targets: Tensor  # [tokens]
    target_bytes: Tensor  # [tokens]


class Causal(Objective[Passage, CausalBatch]):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.model = setup.main_network(CausalLM)

    def networks(self) -> dict[str, Network]:
        return {"model": self.model}

    def splits(self) -> Splits[Passage]:
        return self.setup.passages()

    def collate(self, examples: Sequence[Passage], streams: Sequence[Stream]) -> CausalBatch:
        windows = [passage.window(self.setup.corpus.tokenizer.start_id) for passage in examples]
        inputs, targets, opens = (np.concatenate(part) for part in zip(*windows, strict=True))
        lengths = [passage.length for passage in examples]
        isolated = self.setup.config.data.isolate_documents
        return CausalBatch(
            counts={"loss": len(targets)},
            tokens=len(inputs),
            layout=Layout.of(lengths, causal=True, opens=opens if isolated else None),
            inputs=torch.from_numpy(inputs),
            targets=torch.from_numpy(targets),
            target_bytes=torch.from_numpy(self.setup.corpus.tokenizer.token_bytes[targets]),
        )

    def forward(self, batch: CausalBatch, carried: Tensors) -> Output:
        loss = self.model.loss(batch.inputs, batch.layout, batch.targets)
        # The end of a document is learned, but it is not text.
        tallies = {
            "text_nats": (loss.each * (batch.target_bytes > 0)).sum(),
            "bytes": batch.target_bytes.sum(),
        }
        return Output({"loss": loss.total}, tallies)

    def metrics(self, means: Mapping[str, float], tallies: Tensors) -> dict[str, float]:
        return {
            "perplexity": perplexity_of(means["loss"]),
            "bits_per_byte": bits_per_byte(float(tallies["text_nats"]), float(tallies["bytes"])),
        }
