"""An objective's networks as models that open without it."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from etude.config.schema import BACKEND_FAMILY
from etude.data.text.tokenizer import Tokenizer
from etude.hf.convert import config_of
from etude.hf.inheritance import with_inherited
from etude.hf.model_folder import exported_tokenizer, write_model
from etude.hf.peft import FOLDER as LORA_FOLDER
from etude.hf.peft import write_lora
from etude.model.networks import Network


def described(network: Network, saved: Mapping[str, Tensor]) -> dict[str, Any]:
    """How to build it again, and the names that its tensors have among those `saved`."""
    saved_as = {id(tensor): name for name, tensor in saved.items()}
    inherited = network.inheritance.inherited if network.inheritance else None
    return {
        "config": with_inherited(config_of(network, folded=False), inherited),
        "adapted": network.architecture.family == BACKEND_FAMILY,
        "lora": network.lora and asdict(network.lora),
        "cloze": network.cloze and network.cloze.description(),
        "tensors": {name: saved_as[id(own)] for name, own in network.state_dict(keep_vars=True).items()},
    }


def export_names(networks: Mapping[str, Network]) -> list[str]:
    return [LORA_FOLDER] * (networks["model"].lora is not None) + list(networks)


def write_export(name: str, folder: Path, networks: Mapping[str, Network], tokenizer: Tokenizer) -> None:
    tokenizer = exported_tokenizer(networks["model"], tokenizer)
    if name == LORA_FOLDER:
        write_lora(folder, networks["model"], tokenizer)
    else:
        write_model(folder, networks[name], tokenizer)
