"""Model folders as `transformers` reads and writes them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from etude.data.tokenizer import TEMPLATE_FILE, Tokenizer
from etude.errors import ModelError
from etude.files import shown, write_files
from etude.hub.adapter import Adapter
from etude.hub.blame import blaming
from etude.hub.cloze_files import read_cloze, write_cloze
from etude.hub.convert import check_depth, export_tensors, import_tensors, network_from_config
from etude.hub.download import GENERATION_FILE, WEIGHT_FILES
from etude.hub.exported_config import exported_config, exported_generation_config
from etude.hub.families import is_bare, kind_of, why_adapted
from etude.hub.inherited_files import PROCESSOR_FILES
from etude.hub.model_config import CONFIG_FILE, FORMAT, read_model_config
from etude.hub.tensor_files import LazyTensor, open_weights, write_tensors
from etude.hub.tensor_names import ending_of
from etude.hub.tying import tied_as_saved
from etude.json_files import to_json
from etude.model.folding import folded_sources
from etude.model.inheritance import Inheritance, Inherited
from etude.model.networks import Network, OwnNetwork

_UNIT_STEPS = 20  # the fewest values that a regression's outputs must be able to take within one deviation
_FARTHEST_OUTPUT = 10  # in deviations from the mean


def export_dtype(network: Network) -> torch.dtype:
    """The type that it is written in by default: that of the model which it was made from.

    A regression's unit is folded into its head, so one whose outputs that type cannot hold stays in fp32.
    In bf16 a year such as 1995 is a multiple of 8, and in fp16 a price of 70,000 is infinite.
    """
    inherited = network.inheritance.inherited if network.inheritance else Inherited()
    dtype: torch.dtype = getattr(torch, inherited.dtype)
    if task := network.architecture.task:
        limits, mean = torch.finfo(dtype), abs(task.shift)
        if _UNIT_STEPS * limits.eps * mean > task.scale or mean + _FARTHEST_OUTPUT * task.scale > limits.max:
            return torch.float32
    return dtype


def write_model(
    folder: Path, network: Network, tokenizer: Tokenizer, dtype: torch.dtype | None = None
) -> None:
    """With all that it inherited. Without a `dtype`, the weights take its `export_dtype`."""
    folder.mkdir(exist_ok=True)
    inheritance = network.inheritance or Inheritance({}, Inherited())
    wide = () if dtype else inheritance.inherited.kept_in_fp32
    dtype = dtype or export_dtype(network)

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if ending_of(name) in wide else dtype

    companions = inheritance.tensors().get(WEIGHT_FILES[0], {})
    if isinstance(network, OwnNetwork):
        tensors = {
            name: each._replace(dtype=dtype_of(name)) for name, each in export_tensors(network).items()
        }
        tensors |= {name: LazyTensor.of(each) for name, each in companions.items()}
        write_tensors(folder / WEIGHT_FILES[0], tensors)
    elif isinstance(network, Adapter):
        sources = folded_sources(network)
        own = ((name, each) for name, each in network.model.named_parameters() if each in sources)
        folded = {parameter: sources[parameter]().to(dtype_of(name)) for name, parameter in own}
        live = network.model.state_dict(keep_vars=True).items()
        state = {name: folded.get(value, value) for name, value in live if ".lora." not in name}
        network.save(folder, state | companions)
    config = exported_config(network, tokenizer)
    config |= {"dtype": str(dtype).removeprefix("torch."), "etude_format": FORMAT}
    for name, section in config.items():  # the parts of a multimodal model
        if name.endswith("_config") and isinstance(section, dict) and "dtype" in section:
            section["dtype"] = config["dtype"]
    files = {CONFIG_FILE: to_json(dict(sorted(config.items())))} | tokenizer.limited_to(
        network.seq_len
    ).files()
    if network.kind == "causal":
        files[GENERATION_FILE] = to_json(exported_generation_config(network, tokenizer))
    write_inherited_files(folder, inheritance)
    template = tokenizer.settings.get("chat_template")
    if isinstance(template, str) and inheritance.inherited.files.keys() & PROCESSOR_FILES:
        # A processor reads its template from one of these two files, and not from the tokenizer's settings.
        (folder / "chat_template.json").unlink(missing_ok=True)
        files[TEMPLATE_FILE] = template
    write_files(folder, files)
    write_cloze(folder, network.cloze)


def write_inherited_files(folder: Path, inheritance: Inheritance) -> None:
    """Those that the base model had for other libraries or modalities."""
    files = {name: to_json(value) for name, value in inheritance.inherited.files.items()}
    files.pop(GENERATION_FILE, None)  # which only a causal model has, and training may change
    modules = {name: tensors for name, tensors in inheritance.tensors().items() if name != WEIGHT_FILES[0]}
    for name in (*files, *modules):
        (folder / name).parent.mkdir(exist_ok=True)
    write_files(folder, files)
    for name, tensors in modules.items():
        write_tensors(folder / name, {key: LazyTensor.of(values) for key, values in tensors.items()})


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
    config = tied_as_saved(config, tensors := open_weights(folder))
    kind = OwnNetwork.kind if headless else kind_of(config)
    if why_adapted(config):
        network, loading = Adapter.from_folder(folder, config, kind)
        if missing := [name for name in loading.new if not (headless and name.startswith("pooler"))]:
            raise ModelError(f"The weights lack {missing[0]}, which config.json implies.")
    else:
        check_depth(config, tensors)
        network = network_from_config(config, kind=kind)
        assert isinstance(network, OwnNetwork)
        loading = import_tensors(network, tensors)
    network.unused_tensors = loading.unused
    network.cloze = None if headless else read_cloze(folder, network)
    return network
