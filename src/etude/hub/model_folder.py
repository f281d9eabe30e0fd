"""Model folders as `transformers` reads and writes them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from etude.data.tokenizer import Tokenizer
from etude.errors import ModelError
from etude.files import shown, write_files
from etude.hub.adapter import Adapter
from etude.hub.blame import blaming
from etude.hub.cloze_files import read_cloze, write_cloze
from etude.hub.convert import check_depth, config_of, export_tensors, import_tensors, network_from_config
from etude.hub.download import GENERATION_FILE, WEIGHT_FILES
from etude.hub.families import is_bare, kind_of, why_adapted
from etude.hub.model_config import CONFIG_FILE, FORMAT, read_model_config
from etude.hub.tensor_files import open_weights, write_tensors
from etude.json_files import to_json
from etude.model.folding import folded_sources
from etude.model.networks import Network, OwnNetwork


def write_model(
    folder: Path, network: Network, tokenizer: Tokenizer, dtype: torch.dtype = torch.float32
) -> None:
    folder.mkdir(exist_ok=True)
    ids = {f"{role}_token_id": tokenizer.special_id(role) for role in ("bos", "eos", "pad")}
    if isinstance(network, OwnNetwork):
        tensors = {name: tensor._replace(dtype=dtype) for name, tensor in export_tensors(network).items()}
        write_tensors(folder / WEIGHT_FILES[0], tensors)
    elif isinstance(network, Adapter):
        folded = {parameter: read().to(dtype) for parameter, read in folded_sources(network).items()}
        live = network.model.state_dict(keep_vars=True).items()
        network.save(folder, {name: folded.get(value, value) for name, value in live if ".lora." not in name})
    # With the end token as its pad id, `transformers` would freeze that token's embedding. But a
    # decoder's classifier finds the end of each row by that id.
    unpadded = ids["pad_token_id"] == ids["eos_token_id"] and network.architecture.task is None
    padding = {"pad_token_id": None} if unpadded else {}
    config = (
        ({} if network.architecture.audio else ids | padding)
        | config_of(network)
        | {"dtype": str(dtype).removeprefix("torch."), "etude_format": FORMAT}
    )
    write_files(folder, {CONFIG_FILE: to_json(config)} | tokenizer.limited_to(network.seq_len).files())
    write_cloze(folder, network.cloze)
    if network.kind == "causal":
        stops = {"eos_token_id": tokenizer.stop_ids} if len(tokenizer.stop_ids) > 1 else {}
        write_files(folder, {GENERATION_FILE: to_json(ids | stops)})


def read_network(folder: Path, headless: bool = False) -> Network:
    """Deferred, and whole: a missing weight is an error, unless it is of a head that the class lacks."""
    config = read_model_config(folder)
    try:
        with blaming(shown(folder)):
            return _read_network(folder, config, headless)
    except ModelError:
        if not headless and is_bare(config):
            return read_network(folder, headless=True)
        raise


def _read_network(folder: Path, config: Mapping[str, Any], headless: bool) -> Network:
    network: Network
    kind = OwnNetwork.kind if headless else kind_of(config)
    if why_adapted(config):
        network, missing = Adapter.from_folder(folder, config, kind)
        if missing := [name for name in missing if not (headless and name.startswith("pooler"))]:
            raise ModelError(f"The weights lack {missing[0]}, which config.json implies.")
    else:
        check_depth(config, tensors := open_weights(folder))
        network = network_from_config(config, kind=kind)
        assert isinstance(network, OwnNetwork)
        import_tensors(network, tensors)
    network.cloze = None if headless else read_cloze(folder, network)
    return network
