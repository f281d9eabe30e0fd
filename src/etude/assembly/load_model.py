"""Loading a command's MODEL: a run folder, a checkpoint, a Hugging Face folder or hub name, or an adapter.

`CHECKPOINT/generator` names ELECTRA's generator while it is still inside a checkpoint.
"""

import shutil
import tempfile
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from etude.config.schema import ModelConfig
from etude.config.settings import validate_stored
from etude.data.io.tables import free_host_memory
from etude.data.text.tokenizer import NoTokenizer, Tokenizer
from etude.distributed.device import find_device, inference_dtype
from etude.errors import ConfigError, ModelError, error_context
from etude.hf.backend.loading import check_size
from etude.hf.backend.widened_weights import widen_in_passes
from etude.hf.convert import export_config, network_from_config
from etude.hf.download import GENERATION_FILE, is_adapter
from etude.hf.export_model import ConvertedModel, write_inherited_files
from etude.hf.families.registry import has_no_tokenizer, is_headless, read_kind, why_not_native
from etude.hf.import_model import HubFormatModel, SavedModel, check_config
from etude.hf.inheritance import read_inherited, with_inherited
from etude.hf.limits import DIMENSION, FRACTION
from etude.hf.peft.import_adapter import AdapterModel
from etude.hf.peft.targets import apply_lora
from etude.hf.pretrained import Pretrained
from etude.hf.task_config import build_cloze_head
from etude.hf.tensor_files import (
    LazyTensor,
    format_names,
    is_in_a_block,
    is_mtp_tensor,
    unused_tensors_warning,
)
from etude.hf.tokenizer import read_tokenizer
from etude.inference.model import Model
from etude.inference.precision import autocast_passes
from etude.model import frozen
from etude.model.config import LoRA, TransformerConfig
from etude.model.encoder_decoder import EncoderDecoder
from etude.model.lazy_weights import build_on_meta, materialize, set_values, store_as
from etude.model.networks import Companion, Inheritance, Inherited, MaskedLM, NativeNetwork, Network
from etude.objectives.base import MODEL_FILE
from etude.objectives.pretrain.electra import GENERATOR, scaled_generator
from etude.ops.dispatch import keep_freed_memory
from etude.ops.matmul import pack_weights
from etude.ops.storage import empty_nf4, full_shape, is_nf4
from etude.runs.checkpoint import Checkpoint
from etude.runs.run_folder import RunFolder
from etude.runs.sweep_folder import SweepFolder
from etude.utils import files
from etude.utils.extras import require_extra
from etude.utils.logging import logger
from etude.utils.rng import Stream

_SHARE_FOR_PACKED = 1 / 3  # of the free memory, that packed copies of the weights may take
_TOKEN_EMBEDDINGS = "transformer.embeddings.tokens.weight"


def find_model(name: str) -> SavedModel:
    """Return a handle on the saved model that `name` means. No weights are read yet."""
    path = _model_path(files.expand_user(name))
    if generator := _find_generator(path):
        return generator
    if (path / files.MANIFEST).is_file() and (path / MODEL_FILE).is_file():
        return _CheckpointModel(files.display_path(Checkpoint(path).verify().path))
    name = files.display_path(path) if path.exists() else name
    return AdapterModel(name, find_model) if is_adapter(name) else HubFormatModel(name)


def load_model(
    name: str,
    device: str = "auto",
    headless: bool = False,
    quantize: str | None = None,
    precision: str = "auto",
) -> Model:
    """Load a model with its weights on `device`. If `headless`, a body without a head will do."""
    found = find_device(device)
    dtype = inference_dtype(precision, found)  # before a model takes minutes to download
    model = open_model(name, headless, quantize)
    load_for_inference(model.network, found, dtype)
    return model


def load_for_inference(network: Network, device: torch.device, dtype: torch.dtype, sharing: int = 1) -> None:
    """Load the weights, and on a CPU spend on speed some of the memory that `sharing` processes divide."""
    load_weights(network, device, dtype)
    if device.type == "cpu":
        keep_freed_memory()
        matrices = frozen.find_frozen_matrices(network, trains=False)
        pack_weights(matrices, dtype, room=_SHARE_FOR_PACKED * free_host_memory(sharing))


def open_model(name: str, headless: bool = False, quantize: str | None = None) -> Model:
    """Build a model whose weights are read later. With `quantize`, its blocks' are packed as they are."""
    if quantize not in (None, "nf4"):
        raise ConfigError(f"There is no quantization {quantize}. Choose from: nf4.")
    if quantize:
        require_extra("quantize")  # before a model takes minutes to download
    saved = find_model(name)
    model = with_tokenizer(saved, saved.network(headless))
    if quantize and not frozen.quantize(model.network, trains=False):
        raise ModelError(f"{saved.name} has no linear layer that {quantize} could quantize.")
    return model


def load_weights(network: Network, device: torch.device, dtype: torch.dtype = torch.float32) -> Network:
    """Put a network that is only to be run, in `dtype`, on a device. Matrices saved in 16 bits stay small."""
    frozen.narrow(network, dtype)
    widen_in_passes(materialize(network, device, frozen.find_frozen_matrices(network, trains=False)))
    autocast_passes(network, dtype)
    return network


def with_tokenizer(saved: SavedModel, network: Network) -> Model:
    """Pair a network of the saved model with its tokenizer, and log which of its tensors go unused."""
    tokenizer = saved.tokenizer()
    if tokenizer.vocab_size > network.architecture.vocab_size:
        sizes = f"{tokenizer.vocab_size:,} tokens, but the model has {network.architecture.vocab_size:,}"
        raise ModelError(f"The tokenizer of {saved.name} has {sizes}.")
    logger.info(f"Using {saved.name}")
    if isinstance(network, EncoderDecoder):
        network.generation = saved.generation()
    unused = [name for name in network.unused_tensors if not is_mtp_tensor(name, saved.config())]
    if strays := [name for name in unused if is_in_a_block(name)]:
        logger.warning(unused_tensors_warning(saved.name, strays))
    # A headless network needs only the body, and a pooler serves nothing but a task's head.
    heads = [name for name in unused if not is_in_a_block(name) and "pooler" not in name]
    if heads and network.kind != NativeNetwork.kind:
        logger.info(f"A {network.kind} model has no use for {format_names(heads)}")
    return Model(network.eval(), tokenizer, saved.name, saved.companion_file)


def find_run(path: Path) -> RunFolder:
    """Return the run folder at a path, which may hold none; or for a sweep's folder, that of its winner."""
    sweep = SweepFolder(path)
    found = sweep.best_path() if sweep.exists else path
    if found is None:
        raise ModelError(f"The sweep in {sweep} has no winner yet. Continue it, or name one of its trials.")
    return RunFolder(found)


def _model_path(path: Path) -> Path:
    """Return the path as it is, or for a run folder its final model, or else its latest checkpoint.

    A sweep's folder stands for the run of its winner.
    """
    run = find_run(path)
    if not run.exists:
        return path
    run.record()
    if run.model.is_dir():
        return run.model
    latest = run.checkpoints.latest()
    if latest is None:
        raise ModelError(f"The run in {run} has no checkpoint yet.")
    logger.info(f"The run in {run} is not finished; taking its latest checkpoint")
    return latest.path


@dataclass(frozen=True)
class _Description:
    """The content of a checkpoint's model file."""

    config: dict[str, Any]
    adapted: bool  # whether it runs on the transformers backend; checkpoints store this name
    tensors: dict[str, str]  # the network's names, and the checkpoint's
    lora: LoRA | None = None
    cloze: dict[str, Any] | None = None


class _CheckpointModel(ConvertedModel):
    """The main network of a training checkpoint, as a saved model."""

    def config(self) -> dict[str, Any]:
        return self._description.config

    def tokenizer(self) -> Tokenizer:
        return NoTokenizer() if has_no_tokenizer(self.config()) else read_tokenizer(Path(self.name))

    def network(self, headless: bool = False) -> Network:
        description, saved = self._description, self._open_weights()
        config, names = description.config, description.tensors
        with error_context(Path(self.name) / MODEL_FILE):
            if description.adapted or why_not_native(config):
                check_size(config, NativeNetwork.kind if is_headless(config) else read_kind(config), saved)
            network = network_from_config(config, description.adapted)
            network.inheritance = self._inheritance if read_inherited(config) else None
            if lora := description.lora:
                validate_stored(DIMENSION, lora.rank, "lora: rank")
                validate_stored(FRACTION, lora.dropout, "lora: dropout")
                apply_lora(network, lora, Stream(0))
            _check_shapes(network, saved)  # before a prompt encoder of that size is made
            if description.cloze:
                network.cloze = build_cloze_head(description.cloze, network)
            live = _check_shapes(network, saved)
            packed = {live[name] for name in live if is_nf4(saved[name])}
            if not packed <= frozen.find_quantizable(network).keys():
                raise ModelError("It has a weight in nf4 that is of no linear layer.")
            if unused := sorted(names.keys() - live.keys()):
                raise ModelError(f"It lists {unused[0]}, which its config has no place for.")
        for name, tensor in live.items():
            if is_nf4(saved[name]):
                store_as(tensor, empty_nf4(full_shape(tensor), "meta"))
            set_values(tensor, saved[name].read)
        if description.lora and RunFolder(Path(self.name)).config().model.quantize:
            network.is_quantized = True  # so that its adapter says so
        return network

    def companion_file(self, name: str) -> Path | None:
        if read_inherited(self.config()) is None:
            return None
        path = self._inherited_files / name
        return path if path.is_file() else None

    def read_companion(self, companion: Companion) -> Tensor:
        return self._inheritance.tensors()[companion.file][companion.name]

    def _open_weights(self) -> dict[str, LazyTensor]:
        """Return the checkpoint's tensors under the network's own names."""
        weights = Checkpoint(Path(self.name)).tensors("weights")
        return {name: weights[key] for name, key in self._description.tensors.items() if key in weights}

    @cached_property
    def _inheritance(self) -> Inheritance:
        """What the model keeps from its base, read apart since building the network may take long."""
        config, saved, tensors = self.config(), self._open_weights(), dict[Companion, LazyTensor]()
        inherited = read_inherited(config) or Inherited()
        with error_context(Path(self.name) / MODEL_FILE):
            for index, own in enumerate(inherited.companions):
                tensor = saved.get(f"inheritance.companion_{index}")
                if tensor is None or tensor.shape != own.shape:
                    raise ModelError(
                        f"It lists {own.name} of shape {list(own.shape)}, which the weights lack."
                    )
                tensors[own] = tensor
        return Inheritance(with_inherited(config, None), inherited, lambda each: tensors[each].read())

    @cached_property
    def _inherited_files(self) -> Path:
        """A folder with the base's files as an export would have them, deleted with this object."""
        folder = Path(tempfile.mkdtemp(prefix="etude-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        write_inherited_files(folder, self._inheritance)
        if generation := self._inheritance.inherited.files.get(GENERATION_FILE):
            files.write_files(folder, {GENERATION_FILE: files.to_json(generation)})
        return folder

    @cached_property
    def _description(self) -> _Description:
        path = Path(self.name) / MODEL_FILE
        description = validate_stored(_Description, files.read_json(path, ModelError), str(path))
        check_config(description.config, str(path))
        return description


def _check_shapes(network: Network, saved: dict[str, LazyTensor]) -> dict[str, Any]:
    live = network.state_dict(keep_vars=True)
    for name, tensor in live.items():
        if name not in saved or full_shape(saved[name]) != tensor.shape:
            raise ModelError(f"It implies {name} of shape {list(tensor.shape)}, which the weights lack.")
    return live


def _find_generator(path: Path) -> SavedModel | None:
    """Return the generator that `path` names, if it is in a checkpoint or in a run yet to export it."""
    owner = path.parent
    if path.name != GENERATOR or path.exists():
        return None
    if (owner / files.MANIFEST).is_file():
        checkpoint: Checkpoint | None = Checkpoint(owner).verify()
    elif files.is_run_folder(owner):
        checkpoint = RunFolder(owner).checkpoints.latest()
    else:
        return None
    if checkpoint is None or GENERATOR not in RunFolder(owner).record().exports:
        raise ModelError(f"{files.display_path(owner)} has no saved generator.")
    return _CheckpointGenerator(files.display_path(checkpoint.path / GENERATOR), checkpoint)


@dataclass(frozen=True)
class _CheckpointGenerator(ConvertedModel):
    """ELECTRA's generator inside a training checkpoint, as a saved model."""

    checkpoint: Checkpoint

    def config(self) -> dict[str, Any]:
        return export_config(build_on_meta(MaskedLM, self._architecture()))

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.checkpoint.path)

    def network(self, headless: bool = False) -> Network:
        network, weights = build_on_meta(MaskedLM, self._architecture()), self.checkpoint.tensors("weights")
        for name, parameter in network.named_parameters():
            # A shared embedding is saved once, under the discriminator's name. The head may be tied to it.
            shared = _TOKEN_EMBEDDINGS if name == "head.weight" else name
            saved = weights.get(f"{GENERATOR}.{name}") or weights.get(f"model.{shared}")
            if saved is None or saved.shape != parameter.shape:
                raise ModelError(f"{self.name}: the weights lack {name} of shape {list(parameter.shape)}.")
            set_values(parameter, saved.read)
        return network

    def _architecture(self) -> TransformerConfig:
        """Derive it from the run's settings, since a checkpoint describes only its main network."""
        run = RunFolder(self.checkpoint.path)
        config = run.config()
        options = config.objective.model_dump()
        if start := options["generator"]:
            started_from = Pretrained(run.record().saved_configs[start], config.model)
            return started_from.architecture(self.tokenizer().vocab_size)
        discriminator = files.read_json(self.checkpoint.path / MODEL_FILE, ModelError)["config"]
        return scaled_generator(Pretrained(discriminator, ModelConfig()).saved_architecture, options)
