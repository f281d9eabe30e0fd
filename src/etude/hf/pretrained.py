"""A saved model as the start of training.

The output layer of a task's head, made from the one that a saved model has.

Runs whose record has no inheritance, which began when Etude read fewer of a config's fields.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from etude.config.schema import BACKEND_FAMILY, ModelConfig
from etude.data.labelled.heads import match_head_rows
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, ModelError, error_context
from etude.hf.backend import HFModel
from etude.hf.backend_loading import (
    INHERITANCE,
    LoadReport,
    is_multimodal,
    language_kind,
    read_backend_config,
    with_dropout,
)
from etude.hf.convert import import_tensors
from etude.hf.download import WEIGHT_FILES
from etude.hf.families.registry import FAMILIES, read_kind, why_not_native
from etude.hf.inheritance import for_another_head, read_inherited, with_inherited
from etude.hf.limits import check_loadable
from etude.hf.model_config import check_config
from etude.hf.saved_model import SavedModel
from etude.hf.task_config import read_task_config, with_task_config
from etude.hf.tensor_files import format_names, is_in_a_block, unused_tensors_warning
from etude.model.attachments import Inheritance
from etude.model.config import TaskConfig, TransformerConfig, with_expert_options
from etude.model.heads import TaskNetwork
from etude.model.initialize import initialise
from etude.model.lazy_weights import Source, build_on_meta, defer, edit_values, get_source, set_values
from etude.model.networks import NativeNetwork, Network
from etude.tasks.registry import TASKS, network_class
from etude.utils.files import RECORD_FILE
from etude.utils.logging import logger
from etude.utils.rng import Stream

_UNREAD = (
    "is_causal",
    "layer_types",
    "per_layer_config",
    "partial_rotary_factor",
    "token_classification_bias",
)


def keep_head(network: TaskNetwork, saved: Mapping[str, Source], rows: Sequence[int | None]) -> None:
    """Give each label its row of the `saved` weight and bias, as `match_head_rows` maps them."""
    task = network.task
    for name, parameter in network.output_layer.named_parameters():
        # A saved regression head predicts in the target's unit, and one that trains in standardised units.
        shift = task.shift if name == "bias" else 0.0
        set_values(parameter, partial(_rearranged, saved[name], rows, shift, task.scale))


def _rearranged(source: Source, rows: Sequence[int | None], shift: float, scale: float) -> Tensor:
    """A new label starts at the mean of the saved ones, so that it changes no prediction before training.

    Beside a lone logit it starts at zero, since a softmax over zero and that logit is the logit's sigmoid.
    """
    saved = source().float()
    new = saved.mean(dim=0) if len(saved) > 1 else torch.zeros_like(saved[0])
    return (torch.stack([new if row is None else saved[row] for row in rows]) - shift) / scale


@dataclass(frozen=True)
class Pretrained:
    """Without `saved`, a network is left for a checkpoint to fill."""

    config: Mapping[str, Any]  # as `transformers` writes it
    settings: ModelConfig
    saved: SavedModel | None = None

    def __post_init__(self) -> None:
        if self.saved is None:  # then a run's record may be all that is left of it
            check_config(self.config, f"{RECORD_FILE}: saved_configs")

    @property
    def uses_backend(self) -> bool:
        return self.settings.family == BACKEND_FAMILY or why_not_native(self.config) is not None

    def architecture(self, vocab_size: int = 0) -> TransformerConfig:
        """With the user's layers, dropout, experts and memory, and tables of at least `vocab_size` rows."""
        if self.uses_backend and self.settings.experts:
            raise ConfigError("model.experts: a model on the transformers backend cannot be given experts.")
        own = with_expert_options(self._cut(self.saved_architecture), self.settings)
        changes: dict[str, Any] = {"vocab_size": max(vocab_size, own.vocab_size)}
        if (memory := self.settings.memory) is not None:
            if memory and own.positions != "relative":
                raise ConfigError("model.memory needs relative positions, which model.pretrained lacks.")
            changes["memory"] = memory
        if (dropout := self.settings.dropout) is not None:
            changes |= dict.fromkeys(("embedding_dropout", "residual_dropout"), dropout)
            changes["head_dropout"] = None if own.head_dropout is None else dropout
        if (attention := self._attention_dropout) is not None:
            changes["attention_dropout"] = attention
        own = replace(own, **changes)
        if not self.uses_backend:
            check_loadable(own)
        return own

    def _cut(self, whole: TransformerConfig) -> TransformerConfig:
        if (kept := self.settings.keep_layers) is None:
            return whole
        if self.uses_backend or whole.expert_every > 1 or self.settings.lora.rank:
            what = "with LoRA" if self.settings.lora.rank else "of this architecture"
            raise ConfigError(f"model.keep_layers cannot cut a model {what}.")
        if max(kept) >= whole.layers:
            raise ConfigError(
                f"model.keep_layers names block {max(kept)}, but the model has 0 to {whole.layers - 1}."
            )
        return replace(whole, layers=len(kept))

    @property
    def saved_architecture(self) -> TransformerConfig:
        if self.uses_backend:
            return read_backend_config(self.config)
        return FAMILIES[self.config["model_type"]].read_config(self.config)

    def audio_settings(self) -> dict[str, Any]:
        """A speech model's own, which the user's may only repeat."""
        saved, settings = self.saved_architecture, {}
        for name, given in self.settings.audio.model_dump().items() if saved.audio else ():
            settings[key := f"model.audio.{name}"] = own = getattr(saved, name)
            if given not in (None, own):
                raise ConfigError(f"{key}={given}, but model.pretrained has {own}.")
        return settings

    @property
    def saved_kind(self) -> str:
        kind = read_kind(self.config)
        return "masked" if self.uses_backend and kind not in ("causal", *TASKS) else kind

    def network(
        self, kind: str, tokenizer: Tokenizer, stream: Stream, task: TaskConfig | None = None
    ) -> Network:
        """With a row in its tables for each of the tokenizer's tokens. A head for the same task is kept."""
        model_type = self.config["model_type"]
        kinds = (
            [language_kind(self.config), *TASKS] if self.uses_backend else list(FAMILIES[model_type].classes)
        )
        if kind not in (*kinds, NativeNetwork.kind):
            where = " on the transformers backend" if self.uses_backend else ""
            raise ConfigError(
                f"A pretrained {model_type} model cannot be trained as a {kind} one, only as {kinds[0]}"
                f"{where}, or for a task."
            )
        known, wanted = self._tokens_known(tokenizer), tokenizer.vocab_size
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(stream.key)  # for what `transformers` initialises
            network, loading = (self._backend if self.uses_backend else self._own)(
                kind, tokenizer, stream, task
            )
        network.inheritance = self._inheritance(kind, task)
        if loading.new:
            cause = "" if read_task_config(self.config) else ", since the model has none"
            logger.info(f"Newly initialised{cause}: {', '.join(loading.new)}")
        carried = network.inheritance.tensors().get(WEIGHT_FILES[0], {}) if network.inheritance else {}
        unused = [name for name in loading.unused if name not in carried]
        if heads := [name for name in unused if not is_in_a_block(name)]:
            logger.info(f"Left out, since this run's model has no place for them: {format_names(heads)}")
        strays = [name for name in unused if is_in_a_block(name)]
        if strays and self.saved:
            logger.warning(unused_tensors_warning(self.saved.name, strays))
        if wanted > known:
            for tensor in set(network.vocabulary_tensors()):
                edit_values(tensor, lambda rows: rows[known:wanted].copy_(rows[:known].mean(dim=0)))
            logger.info(f"Grew the vocabulary from {known:,} to {wanted:,}; new rows start at the mean")
        return network

    def _inheritance(self, kind: str, task: TaskConfig | None) -> Inheritance | None:
        if (inherited := read_inherited(self.config)) is None:
            return None
        config, saved_task = with_inherited(self.config, None), read_task_config(self.config)
        if saved_task and (task is None or len(task.outputs) != len(saved_task.outputs)):
            config, inherited = for_another_head(config, inherited)
        # Layers that guess later tokens go on from the last block of a causal model, and fit no other.
        follows = kind == "causal" and self.settings.keep_layers is None
        companions = tuple(each for each in inherited.companions if follows or each.file != WEIGHT_FILES[0])
        read = self.saved.read_companion if self.saved else None
        return Inheritance(config, replace(inherited, companions=companions), read)

    def _task_dropouts(self, kind: str) -> tuple[float, float] | None:
        """As in its class for this task in `transformers`, or at `model.dropout` in the same places."""
        if read_inherited(self.config) is None:  # a run that began with BERT's for every family keeps them
            return None
        rates = FAMILIES[self.config["model_type"]].task_dropouts(self.config, kind)
        if rates is None or (dropout := self.settings.dropout) is None:
            return rates
        return dropout if rates[0] else 0.0, dropout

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
        follows = self.settings.attention_dropout is None and (
            not family or family.has_option("residual_dropout")
        )
        return self.settings.dropout if follows else self.settings.attention_dropout

    def _own(
        self, kind: str, tokenizer: Tokenizer, stream: Stream, task: TaskConfig | None
    ) -> tuple[NativeNetwork | HFModel, LoadReport]:
        built = network_class(kind, self.saved_architecture)
        architecture = self.architecture(tokenizer.vocab_size)
        network = build_on_meta(
            built, replace(architecture, task=task, task_dropouts=self._task_dropouts(kind))
        )
        if self.saved is None:
            return network, LoadReport([], [])
        saved_task = read_task_config(self.config)
        rows = match_head_rows(task, saved_task) if task else None
        if task and saved_task and rows:  # then its head is read as it was saved, and rearranged below
            built = network_class(saved_task.kind, self.saved_architecture)
            task = replace(task, kind=saved_task.kind, labels=saved_task.outputs, one_logit=False)
        as_saved = build_on_meta(built, replace(self.saved_architecture, task=task))
        for each in (network, as_saved):
            initialise(each, "classic", stream)
        tensors = self.saved.tensors()
        if task and not rows:
            output = FAMILIES[self.config["model_type"]].heads[kind][-1].theirs
            tensors = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] != output}
        with error_context(self.saved.name):
            loading = import_tensors(as_saved, tensors, head_is_optional=True)
        saved = dict(as_saved.named_parameters())
        kept = self.settings.keep_layers or range(network.architecture.layers)
        for own_name, parameter in network.named_parameters():
            name = re.sub(r"(?<=blocks\.)\d+", lambda block: str(kept[int(block[0])]), own_name)
            if (original := saved.get(name, saved.get(name.replace(".experts.", ".")))) is not None:
                defer(parameter, partial(_enlarged, get_source(original), parameter.shape))
        if rows and isinstance(network, TaskNetwork) and isinstance(as_saved, TaskNetwork):
            head = as_saved.output_layer.named_parameters()
            keep_head(network, {name: get_source(parameter) for name, parameter in head}, rows)
        if network.architecture.experts > as_saved.architecture.experts:
            logger.info(f"Copied each MLP into {network.architecture.experts} experts; the routers are new")
        return network, loading

    def _backend(
        self, kind: str, tokenizer: Tokenizer, stream: Stream, task: TaskConfig | None
    ) -> tuple[NativeNetwork | HFModel, LoadReport]:
        config = with_task_config(
            with_dropout(self.config, self.settings.dropout, self._attention_dropout), task
        )
        text = config.get("text_config") or config
        if task and text.get("pad_token_id") is None:
            text["pad_token_id"] = tokenizer.special_id("pad")
        if self.saved is None:
            network, loading = HFModel.from_config(config, kind), LoadReport([], [])
        else:
            with self.saved.as_folder() as folder, error_context(self.saved.name):
                network, loading = HFModel.from_folder(folder, config, kind)
                if lacking := [name for name in loading.new if _in_body(network, name)]:
                    raise ModelError(f"The weights lack {lacking[0]}, which config.json implies.")
            if isinstance(network, TaskNetwork):
                loading = loading._replace(new=self._backend_head(network, self.saved, loading.new))
        if tokenizer.vocab_size > network.architecture.vocab_size:
            network.grow(tokenizer.vocab_size)
        if read_inherited(self.config):  # the optimizer of a run without it has a state for every weight
            network.freeze_other_modalities()
        return network, loading

    def _backend_head(self, network: TaskNetwork, saved: SavedModel, new: list[str]) -> list[str]:
        """Keep the saved output layer or draw another. Returns `new`, the weights not loaded, corrected."""
        layer = network.output_layer
        place = next(name for name, module in network.named_modules() if module is layer)
        names = {leaf: f"{place.removeprefix('model.')}.{leaf}" for leaf, _ in layer.named_parameters()}
        rows = match_head_rows(network.task, read_task_config(self.config))
        if rows and (tensors := saved.tensors()).keys() >= set(names.values()):
            keep_head(network, {leaf: tensors[name].read for leaf, name in names.items()}, rows)
            return [name for name in new if name not in names.values()]
        for leaf, parameter in layer.named_parameters():
            if names[leaf] not in new:  # of the right shape, but for other labels
                parameter.detach().normal_(0, 0.02 * (parameter.ndim - 1))
        return sorted({*new, *names.values()})


def _in_body(network: HFModel, name: str) -> bool:
    """Only a head may start anew."""
    parts = {*network.blocks, network.token_embedding}
    return any(name.startswith(f"{own}.") for own, module in network.model.named_modules() if module in parts)


def _enlarged(source: Source, shape: torch.Size) -> Tensor:
    """A dense layer, once for each expert; or a table, with rows for new tokens."""
    values = source()
    if values.ndim < len(shape) or values.shape == shape:
        return values.expand(shape)
    return torch.cat([values, values.new_zeros(shape[0] - len(values), *shape[1:])])


def upgrade_saved_configs(saved_configs: Mapping[str, Any], model: ModelConfig) -> dict[str, Any]:
    """A record's `saved_configs`, with that of `model.pretrained` describing what the checkpoints hold."""
    name = model.pretrained or ""
    config = saved_configs.get(name)
    if not isinstance(config, dict) or INHERITANCE in config or not isinstance(config.get("model_type"), str):
        return dict(saved_configs)
    if model.family != BACKEND_FAMILY and config["model_type"] in FAMILIES:
        config = {field: value for field, value in config.items() if field not in _UNREAD}
        if isinstance(rope := config.get("rope_parameters"), dict):
            config["rope_parameters"] = {key: rope[key] for key in ("rope_type", "rope_theta") if key in rope}
    elif is_multimodal(config):  # it was built as its type's causal class, which may be the text model alone
        config = config | {"architectures": None}
    return {**saved_configs, name: config}
