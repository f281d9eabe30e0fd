"""A saved model as the start of training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from etude.config.schema import ModelConfig
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError, ModelError
from etude.hub.adapter import ADAPTER, Adapter, adapted_architecture, with_dropout
from etude.hub.convert import import_tensors
from etude.hub.families import FAMILIES, kind_of, why_adapted
from etude.hub.saved import SavedModel
from etude.model.architecture import Architecture
from etude.model.deferred import Source, defer, edit, source_of, unfilled
from etude.model.expert_options import with_expert_options
from etude.model.initialise import initialise
from etude.model.networks import NETWORKS, Network, OwnNetwork
from etude.randomness import Stream


@dataclass(frozen=True)
class Pretrained:
    """Without `saved`, a network is left for a checkpoint to fill."""

    config: Mapping[str, Any]  # as `transformers` writes it
    settings: ModelConfig
    saved: SavedModel | None = None
    report: Callable[[str], None] = print

    @property
    def adapted(self) -> bool:
        return self.settings.family == ADAPTER or why_adapted(self.config) is not None

    def architecture(self, vocab_size: int = 0) -> Architecture:
        """With the user's dropout and experts, and tables of at least `vocab_size` rows."""
        if self.adapted and self.settings.experts:
            raise ConfigError("model.experts: a model that runs through the adapter cannot be given experts.")
        own = with_expert_options(self._saved_architecture, self.settings)
        changes: dict[str, Any] = {"vocab_size": max(vocab_size, own.vocab_size)}
        if (dropout := self.settings.dropout) is not None:
            changes |= {"embedding_dropout": dropout, "residual_dropout": dropout}
        if (attention := self._attention_dropout) is not None:
            changes["attention_dropout"] = attention
        return replace(own, **changes)

    @property
    def _saved_architecture(self) -> Architecture:
        if self.adapted:
            return adapted_architecture(self.config)
        return FAMILIES[self.config["model_type"]].read_config(self.config)

    @property
    def own_kind(self) -> str:
        kind = kind_of(self.config)
        return "masked" if self.adapted and kind != "causal" else kind

    def network(self, kind: str, tokenizer: Tokenizer, stream: Stream) -> Network:
        """With a row in its tables for each of the tokenizer's tokens."""
        if kind not in ([self.own_kind] if self.adapted else FAMILIES[self.config["model_type"]].classes):
            how = "through the adapter" if self.adapted else "with the finetune recipe"
            raise ConfigError(
                f"A pretrained {self.config['model_type']} model cannot be trained as a {kind} one, only "
                f"as {self.own_kind} {how}."
            )
        known, wanted = self._tokens_known(tokenizer), tokenizer.vocab_size
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(stream.key)  # for what `transformers` initialises
            network, new = (self._adapter if self.adapted else self._own)(kind, wanted, stream)
        if new:
            self.report(f"Newly initialised, since the model has none: {', '.join(new)}")
        if wanted > known:
            for tensor in set(network.vocabulary_tensors()):
                edit(tensor, lambda rows: rows[known:wanted].copy_(rows[:known].mean(dim=0)))
            self.report(f"Grew the vocabulary from {known:,} to {wanted:,}; new rows start at the mean")
        return network

    def _tokens_known(self, tokenizer: Tokenizer) -> int:
        """How many of them the saved weights were trained on. Its tables may be padded beyond that."""
        if self.saved is None:
            return tokenizer.vocab_size
        rows = self.architecture().vocab_size
        try:
            own = self.saved.tokenizer()
        except ModelError:  # a folder of weights alone
            own = None
        if not (tokenizer.includes(own) if own else tokenizer.vocab_size >= rows):
            raise ConfigError(
                f"The run's tokenizer lacks or renumbers tokens of {self.saved.name}. A model's vocabulary "
                "can grow, with tokenizer.add_tokens, but cannot shrink or change."
            )
        return min(rows, own.vocab_size) if own else rows

    @property
    def _attention_dropout(self) -> float | None:
        family = FAMILIES.get(self.config["model_type"])
        follows = self.settings.attention_dropout is None and (not family or family.has("residual_dropout"))
        return self.settings.dropout if follows else self.settings.attention_dropout

    def _own(self, kind: str, vocab_size: int, stream: Stream) -> tuple[OwnNetwork | Adapter, list[str]]:
        network = unfilled(NETWORKS[kind], self.architecture(vocab_size))
        if self.saved is None:
            return network, []
        as_saved = unfilled(NETWORKS[kind], self._saved_architecture)
        for each in (network, as_saved):
            initialise(each, "classic", stream)
        new = import_tensors(as_saved, self.saved.tensors(), head_is_optional=True)
        saved = dict(as_saved.named_parameters())
        for name, parameter in network.named_parameters():
            if (original := saved.get(name, saved.get(name.replace(".experts.", ".")))) is not None:
                defer(parameter, partial(_enlarged, source_of(original), parameter.shape))
        if network.architecture.experts > as_saved.architecture.experts:
            self.report(f"Copied each MLP into {network.architecture.experts} experts; the routers are new")
        return network, new

    def _adapter(self, kind: str, vocab_size: int, stream: Stream) -> tuple[OwnNetwork | Adapter, list[str]]:
        config = with_dropout(self.config, self.settings.dropout, self._attention_dropout)
        if self.saved is None:
            network, new = Adapter.from_config(config, kind), list[str]()
        else:
            with self.saved.as_folder() as folder:
                network, new = Adapter.from_folder(folder, config, kind)
        if vocab_size > network.architecture.vocab_size:
            network.grow(vocab_size)
        return network, new


def _enlarged(source: Source, shape: torch.Size) -> Tensor:
    """A dense layer, once for each expert; or a table, with rows for new tokens."""
    values = source()
    if values.ndim < len(shape) or values.shape == shape:
        return values.expand(shape)
    return torch.cat([values, values.new_zeros(shape[0] - len(values), *shape[1:])])
