"""A LoRA adapter in `peft`'s format as a saved model: its base, with the adapter beside it and unmerged."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from etude.config.fields import join_revision
from etude.config.settings import validate_stored
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ModelError, error_context
from etude.hf.convert import export_config, network_from_config
from etude.hf.download import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHT_FORMATS,
    CONFIG_FILE,
    WEIGHT_FORMATS,
    find_file,
)
from etude.hf.export_model import ConvertedModel
from etude.hf.families.registry import is_headless
from etude.hf.import_model import HubFormatModel, SavedModel, check_config
from etude.hf.peft.base import AdaptedBase
from etude.hf.peft.config import OWN_FILE, POSITIONS, QUANTIZE, PeftConfig, read_positions, with_positions
from etude.hf.peft.targets import apply_lora, find_targets, parameters_by_short_name, short_name
from etude.hf.peft.tensors import AdapterTensors
from etude.hf.task_config import CLASS_ENDINGS, read_task_config, with_task_config
from etude.hf.tensor_files import LazyTensor, open_tensors
from etude.model.config import LoRA, TaskConfig
from etude.model.frozen import quantize
from etude.model.heads import TaskNetwork
from etude.model.lazy_weights import Source, set_values
from etude.model.networks import Companion, Network
from etude.tasks.registry import TASKS, find_only_task
from etude.utils.files import expand_user, is_run_folder, read_json, value_digest
from etude.utils.logging import logger
from etude.utils.rng import Stream


@dataclass(frozen=True)
class AdapterModel(ConvertedModel):
    """An adapter's folder on disk or on the hub. Its `tensors` are merged, and its `network` is not."""

    find_base: Callable[[str], SavedModel]

    def config(self) -> dict[str, Any]:
        return self.adapted_base.config()

    def network(self, headless: bool = False) -> Network:
        return self._with_products(self.adapted_base.network(headless))

    def network_for_export(self) -> Network:
        return self._with_products(self.adapted_base.network_for_export())

    def tokenizer(self) -> Tokenizer:
        return self.adapted_base.tokenizer()

    def starting_config(self) -> dict[str, Any]:
        return self.adapted_base.starting_config()

    def companion_file(self, name: str) -> Path | None:
        return self.adapted_base.companion_file(name)

    def read_companion(self, companion: Companion) -> Tensor:
        return self.adapted_base.read_companion(companion)

    def digest(self) -> str:
        """Hash what was saved, since merging may round otherwise on another machine."""
        with self._weights_file.open("rb") as file:
            weights = hashlib.file_digest(file, "sha256").hexdigest()
        scales = {name: each[:2] for name, each in self.adapted_base.adapter.products.items()}
        base = self.adapted_base.base.digest() + (self.quantization or "")
        return value_digest([base, weights, scales, self._peft.use_rslora])

    @property
    def is_local(self) -> bool:
        return self.adapted_base.base.is_local

    @cached_property
    def adapted_base(self) -> AdaptedBase:
        """The model that the products lie on."""
        base, tensors = self._open_base(), open_tensors(self._weights_file)
        with error_context(self.name):
            config = self._with_head(base.config(), tensors)
            outline, positions = _outline(config), self._stored_positions()
            if positions and positions != read_positions(export_config(outline)):
                logger.info(f"Taking the rotary positions that {self.name} was trained with")
                config = with_positions(config, positions)
                check_config(config, OWN_FILE)
                outline = _outline(config)
            return AdaptedBase(self.name, base, config, AdapterTensors(self._peft, tensors, outline), outline)

    @cached_property
    def lora(self) -> LoRA:
        """The adapter's settings, as a run or a checkpoint stores them."""
        peft, adapted_base, base = self._peft, self.adapted_base, Path(self.adapted_base.base.name)
        products, usual = adapted_base.adapter.products, (peft.r, peft.lora_alpha)
        return LoRA(
            rank=peft.r,
            alpha=peft.lora_alpha,
            dropout=peft.lora_dropout,
            targets=tuple(products),
            base=str(base.absolute()) if base.exists() else adapted_base.base.name,
            token_ids=adapted_base.changes.token_ids,
            rslora=peft.use_rslora,
            sizes=tuple((name, *each[:2]) for name, each in products.items() if each[:2] != usual),
            trains_whole=adapted_base.changes.whole,
        )

    @cached_property
    def quantization(self) -> str | None:
        """How its base was quantized in training. It fits only a base that is quantized alike."""
        path = find_file(self.name, OWN_FILE)
        stored = read_json(path, ModelError).get(QUANTIZE) if path else None
        return validate_stored(Literal["nf4"] | None, stored, f"{path}: {QUANTIZE}")

    def fill_products(self, network: Network) -> None:
        """Give the adapter's values to the products of a network that has its `lora`."""
        targets = {short_name(network, name): t for name, t in find_targets(network).items()}
        for name, saved in self.adapted_base.adapter.products.items():
            products = targets[name].products
            set_values(products[0].down.weight, partial(_read_part, saved.down, [saved.rank], 0))
            sizes = [product.up.weight.size(-2) for product in products]
            for index, product in enumerate(products):
                set_values(product.up.weight, partial(_read_part, saved.up, sizes, index))

    def _with_products(self, network: Network) -> Network:
        with error_context(self.name):
            apply_lora(network, self.lora, Stream(0))
        self.fill_products(network)
        if self.quantization:
            quantize(network)
        return network

    @cached_property
    def _peft(self) -> PeftConfig:
        return PeftConfig.read(find_file(self.name, ADAPTER_CONFIG) or Path(self.name, ADAPTER_CONFIG))

    @cached_property
    def _weights_file(self) -> Path:
        path = next(filter(None, (find_file(self.name, name) for name in ADAPTER_WEIGHT_FORMATS)), None)
        if path is None:
            raise ModelError(f"{self.name} has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHT_FORMATS[0]}.")
        return path

    def _open_base(self) -> SavedModel:
        """Open the base model. As in `transformers`, a folder that holds a whole model is its own base."""
        if any(Path(self.name, file).is_file() for file in WEIGHT_FORMATS):
            return HubFormatModel(self.name)
        name, field = self._peft.base_model_name_or_path, f"base_model_name_or_path in its {ADAPTER_CONFIG}"
        if not name:
            raise ModelError(f"{self.name} is an adapter that names no base model. Set {field}.")
        if not expand_user(name).exists():
            name = join_revision(name, self._peft.revision)
        try:
            base = self.find_base(str(expand_user(name)) if name.startswith("~") else name)
            if isinstance(base, AdapterModel):
                raise ModelError("That is an adapter too.")
            run = Path(self.name).resolve().parent
            if is_run_folder(run) and Path(base.name).resolve().parent == run:
                raise ModelError("From here, that is the run's own model, which has the adapter merged in.")
            base.config()
        except ModelError as error:
            raise ModelError(
                f"{self.name} is an adapter, and its base model {name} cannot be opened: {error} A relative "
                f"path starts at the working directory. Change to the right one, or correct {field}."
            ) from None
        return base

    def _with_head(self, config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> dict[str, Any]:
        """Return the base's config with the head that the adapter was trained with."""
        peft, own = self._peft, read_task_config(config)
        if peft.task_type == "CAUSAL_LM":
            return with_task_config(config, None) | (
                {"architectures": None} if own or is_headless(config) else {}
            )
        stored = self._stored_task()
        if find_only_task(config):
            return with_task_config(config, stored or own)
        trained_as = str((peft.auto_mapping or {}).get("base_model_class"))
        known = [task.kind for task in (stored, own) if task]  # first, since tasks may share a `task_type`
        kinds = (
            kind for kind in (*known, *TASKS) if peft.task_type and TASKS[kind].peft_task == peft.task_type
        )
        ends = (kind for kind, ending in CLASS_ENDINGS.items() if trained_as.endswith(ending))
        kind = next(kinds, None) or next(ends, None) or (stored.kind if stored else None)
        if kind is None:
            return dict(config)
        count = _count_outputs(with_task_config(config, _unnamed_task(kind, 1)), tensors)
        fitting = (t for t in (stored, own) if t and t.kind == kind and count in (None, len(t.outputs)))
        return with_task_config(config, next(fitting, None) or _unnamed_task(kind, count or 2))

    def _stored_positions(self) -> dict[str, Any]:
        path = find_file(self.name, OWN_FILE)
        stored = read_json(path, ModelError).get(POSITIONS, {}) if path else {}
        return read_positions(validate_stored(dict[str, Any], stored, f"{OWN_FILE}: {POSITIONS}"))

    def _stored_task(self) -> TaskConfig | None:
        """Read the task, which `peft` does not store, from Etude's file, a config or a run's model."""
        run = Path(self.name).absolute().parent
        path = find_file(self.name, OWN_FILE) or find_file(self.name, CONFIG_FILE)
        if path is None and is_run_folder(run):
            path = find_file(str(run), f"model/{CONFIG_FILE}")
        return read_task_config(read_json(path, ModelError)) if path else None


class StartingAdapter(NamedTuple):
    """An adapter that a run goes on training."""

    lora: LoRA
    saved: AdapterModel | None  # without it, the products are left for a checkpoint to fill

    def add_to(self, network: Network, dropout: float, grown: bool, token_ids: Sequence[int]) -> None:
        """Add it to its base's network, for a run that may have `grown` the vocabulary or train tokens."""
        ids = tuple(sorted({*self.lora.token_ids, *token_ids}))
        apply_lora(
            network, replace(self.lora, dropout=dropout, trains_tables=grown, token_ids=ids), Stream(0)
        )
        if self.saved:
            self.saved.fill_products(network)


def _outline(config: Mapping[str, Any]) -> Network:
    """Build a network for the names and shapes of its weights."""
    with torch.device("meta"), torch.random.fork_rng([]):
        return network_from_config(config)


def _unnamed_task(kind: str, outputs: int) -> TaskConfig | None:
    return read_task_config({"architectures": [CLASS_ENDINGS[kind]], "num_labels": outputs})


def _count_outputs(config: Mapping[str, Any], tensors: Mapping[str, LazyTensor]) -> int | None:
    """Return how many rows the adapter has for a task's output layer, if it has that layer."""
    outline = _outline(config)
    assert isinstance(outline, TaskNetwork)
    weight = outline.output_layer.weight
    name = next(name for name, parts in parameters_by_short_name(outline).items() if parts[0] is weight)
    shapes = (tensor.shape for key, tensor in tensors.items() if f".{key}".endswith(f".{name}"))
    return next((shape[0] for shape in shapes if shape), None)


def _read_part(source: Source, sizes: list[int], index: int) -> Tensor:
    return source().split(sizes, dim=-2)[index].float()
