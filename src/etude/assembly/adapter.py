"""The `model.lora` keys of a new run, which an adapter decides if it is `model.pretrained`."""

from collections.abc import Collection

from etude.config.schema import Config, LoraConfig
from etude.config.settings import to_settings, with_settings
from etude.errors import ConfigError
from etude.hf.import_model import SavedModel
from etude.hf.peft.import_adapter import AdapterModel
from etude.hf.peft.targets import choose_targets, parameters_by_short_name
from etude.hf.tensor_files import format_names
from etude.utils.formatting import shell_quote
from etude.utils.logging import logger


def check_lora_is_on(config: Config) -> None:
    """Refuse settings for LoRA in a run that has none."""
    if config.model.lora.rank is None and config.model.lora != LoraConfig():
        raise ConfigError("model.lora is off until model.lora.rank is set.")


def with_adapter_settings(config: Config, typed: Collection[str], saved: SavedModel) -> Config:
    """Fill in the keys from a starting adapter. Of the `typed` ones, dropout and quantize may differ."""
    if not isinstance(saved, AdapterModel):
        check_lora_is_on(config)
        return config
    lora, outline, given = saved.lora, saved.adapted_base.outline, to_settings(config)
    own = {"model.lora.rank": lora.rank, "model.lora.alpha": lora.alpha, "model.freeze": None}
    differing = [key for key, value in own.items() if given[key] not in (None, value)]
    chosen = config.model.lora.targets
    if "model.lora.targets" in typed and choose_targets(outline, chosen).keys() != {*lora.targets}:
        differing.append("model.lora.targets")
    if differing:
        raise ConfigError(
            f"{differing[0]}={given[differing[0]]}, but model.pretrained is an adapter, which goes on "
            "training as it is. Leave the key out, or merge the adapter with "
            f"`etude export {shell_quote(saved.name)} merged`, and start from that."
        )
    if unrun := sorted({*lora.trains_whole} - parameters_by_short_name(outline).keys()):
        logger.warning(
            f"{saved.name} changes weights that this run has no use for, and so its adapter will lack them: "
            f"{format_names(unrun)}"
        )
    leaves = list(dict.fromkeys(name.rpartition(".")[2] for name in lora.targets))
    names = leaves if choose_targets(outline, leaves).keys() == {*lora.targets} else list(lora.targets)
    dropout = {} if "model.lora.dropout" in typed else {"model.lora.dropout": lora.dropout}
    quantize = {} if "model.quantize" in typed else {"model.quantize": saved.quantization}
    return with_settings(config, own | {"model.lora.targets": names} | dropout | quantize)
