"""`model.freeze` and `model.lora`, applied to a pretrained network."""

from collections.abc import Sequence
from pathlib import Path

from etude.config.fields import settled
from etude.config.schema import Config
from etude.data.tokenizer import Tokenizer
from etude.errors import ConfigError
from etude.hub.adapter import Adapter
from etude.hub.convert import their_layers
from etude.hub.pretrained import Pretrained
from etude.markers import holds_run
from etude.model.freezing import adapt, freeze, frozen_blocks
from etude.model.lora import LoRA
from etude.model.networks import Network
from etude.randomness import Stream


def restrict(
    network: Network,
    config: Config,
    pretrained: Pretrained,
    stream: Stream,
    tokenizer: Tokenizer,
) -> None:
    """Tables with new rows train whatever else is frozen, and so do the rows of `model.train_tokens`."""
    model, saved = config.model, pretrained.saved_architecture
    grown = bool(config.tokenizer.add_tokens) or network.architecture.vocab_size > saved.vocab_size
    token_ids = _ids_of(model.train_tokens or (), tokenizer)
    if model.lora.rank is None:
        if model.freeze is not None:
            freeze(network, model.freeze, keeps_tables=grown or bool(token_ids))
        return
    if network.architecture.experts != saved.experts:
        raise ConfigError("model.lora would leave the new experts untrained. Upcycle the model first.")
    base = settled(model.pretrained)
    lora = LoRA(
        rank=model.lora.rank,
        alpha=settled(model.lora.alpha),
        dropout=model.lora.dropout,
        targets=model.lora.targets,
        first_block=frozen_blocks(model.freeze, len(network.blocks)),
        trains_tables=grown,
        fused_attention=not isinstance(network, Adapter)
        and max(map(len, their_layers(network).values())) > 1,
        base=str(Path(base) / "model") if holds_run(Path(base)) else base,
        token_ids=() if grown else token_ids,
    )
    adapt(network, lora, stream)


def _ids_of(tokens: Sequence[str], tokenizer: Tokenizer) -> tuple[int, ...]:
    ids = set[int]()
    for token in tokens:
        if (id_ := tokenizer.backend.token_to_id(token)) is None:
            raise ConfigError(f"model.train_tokens has {token!r}, which is not one token of the tokenizer.")
        ids.add(id_)
    return tuple(sorted(ids))
