"""Model folders as `transformers` reads and writes them."""

from pathlib import Path

import torch
from torch import Tensor

from etude.data.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.files import read_json, to_json, write_files
from etude.hub.convert import config_of, export_tensors, import_tensors, network_from_config
from etude.hub.download import WEIGHT_FILES, shards_of
from etude.hub.tensor_files import read_tensors, write_tensors
from etude.model.networks import Network

FORMAT = 1


def write_model(
    folder: Path, network: Network, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32
) -> None:
    folder.mkdir(exist_ok=True)
    ids = {f"{role}_token_id": tokenizer.special_id(role) for role in ("bos", "eos", "pad")}
    config = config_of(network) | ids | {"dtype": str(dtype).removeprefix("torch."), "etude_format": FORMAT}
    if ids["pad_token_id"] == ids["eos_token_id"]:
        config["pad_token_id"] = None  # or `transformers` would freeze the end token's embedding
    files = {"config.json": to_json(config), "generation_config.json": to_json(ids)}
    write_files(folder, files | tokenizer.files())
    tensors = {name: tensor.to(dtype) for name, tensor in export_tensors(network).items()}
    write_tensors(folder / WEIGHT_FILES[0], tensors)


def read_network(folder: Path) -> Network:
    config = read_json(folder / "config.json", ModelError)
    try:
        if config.get("etude_format", FORMAT) > FORMAT:
            raise ModelError("It was written by a later Etude. Upgrade to open it.")
        network = network_from_config(config)
        import_tensors(network, _read_weights(folder))
    except ModelError as error:
        raise ModelError(f"{folder}: {error}") from None
    return network


def _read_weights(folder: Path) -> dict[str, Tensor]:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return {
                key: value for shard in shards_of(folder / name) for key, value in read_tensors(shard).items()
            }
    raise ModelError(f"There is no {WEIGHT_FILES[0]} or {WEIGHT_FILES[2]}.")
