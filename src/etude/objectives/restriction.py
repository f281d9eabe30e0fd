"""`model.freeze` and `model.lora`, applied to a pretrained network."""

from pathlib import Path

from etude.config.fields import settled
from etude.config.schema import Config
from etude.errors import ConfigError
from etude.hub.adapter import Adapter
from etude.hub.convert import their_layers
from etude.hub.pretrained import Pretrained
from etude.markers import holds_run
from etude.model.freezing import adapt, freeze, frozen_blocks
from etude.model.lora import LoRA
from etude.model.networks import Network
from etude.randomness import Stream


def restrict(network: Network, config: Config, pretrained: Pretrained, stream: Stream) -> None:
    """Tables with new rows train whatever else is frozen."""
    model, saved = config.model, pretrained.saved_architecture
    grown = bool(config.tokenizer.add_tokens) or network.architecture.vocab_size > saved.vocab_size
    if model.lora.rank is None:
        if model.freeze is not None:
            freeze(network, model.freeze, keeps_tables=grown)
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
    )
    adapt(network, lora, stream)
