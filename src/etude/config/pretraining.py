"""How a model that Etude made from scratch was optimized. Its `config.json` says so, for later runs."""

from typing import Literal

from etude.config.fields import Count, NonNegative, Section, Share, settled
from etude.config.schema import Config

PRETRAINING = "etude_pretraining"  # the field of `config.json`


class Pretraining(Section):
    """The keys of `optim` that belong with the model's weights, and the batch that they were chosen for."""

    name: Literal["adamw", "muon", "lamb"]
    lr: NonNegative
    adamw_lr_ratio: NonNegative
    embedding_lr_ratio: NonNegative
    orthogonalisation: Literal["classic", "quick"]
    betas: tuple[Share, Share]
    batch_tokens: Count

    @classmethod
    def of(cls, config: Config) -> "Pretraining":
        """From the resolved config of a run that has no `model.pretrained`."""
        batch_tokens = settled(config.train.batch_size) * settled(config.data.seq_len)
        return cls(**config.optim.model_dump(include=set(cls.model_fields)), batch_tokens=batch_tokens)
