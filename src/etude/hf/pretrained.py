"""Starting a run from a saved model: `model.pretrained`, with the changes that the other keys ask for.

A run may give the model another head or dropout, more tokens, fewer layers, experts, or a longer context.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from etude.config.schema import BACKEND_FAMILY, ModelConfig
from etude.data.labelled.saved_head import match_head_rows
from etude.data.text.tokenizer import Tokenizer
from etude.errors import ConfigError, ModelError, error_context
from etude.hf.backend.context import read_backend_rotary, with_backend_context
from etude.hf.backend.loading import (
    INHERITANCE,
    LoadReport,
    is_multimodal,
    language_kind,
    read_backend_config,
    with_dropout,
)
from etude.hf.backend.model import HFModel
from etude.hf.convert import import_tensors
from etude.hf.download import GENERATION_FILE, WEIGHTS_FILE
from etude.hf.families.base import Family
from etude.hf.families.registry import FAMILIES, find_tower_tensors, read_kind, why_not_native
from etude.hf.import_model import SavedModel, check_config
from etude.hf.inheritance import read_inherited, with_inherited, without_cross_encoder
from etude.hf.limits import check_loadable
from etude.hf.task_config import read_task_config, with_task_config
from etude.hf.tensor_files import format_names, is_in_a_block, unused_tensors_warning
from etude.hf.text_section import text_section
from etude.model.config import REWARD, TaskConfig, TransformerConfig, with_expert_options
from etude.model.encoder_decoder import EncoderDecoder
from etude.model.heads import TaskNetwork
from etude.model.lazy_weights import (
    Source,
    build_on_meta,
    defer,
    edit_values,
    get_source,
    initialise,
    set_values,
)
from etude.model.long_context import context_defaults, repeat_positions, with_context_options
from etude.model.networks import Companion, Inheritance, NativeNetwork, Network
from etude.tasks.registry import TASKS, find_only_task, network_class
from etude.utils.files import RECORD_FILE
from etude.utils.logging import logger
from etude.utils.rng import Stream

_POSITION_EMBEDDINGS = ("transformer.embeddings.positions.weight", "transformer.embeddings.spans.weight")
_FIELDS_ONCE_IGNORED = (  # see `upgrade_saved_configs`
    "is_causal",
    "layer_types",
    "per_layer_config",
    "partial_rotary_factor",
    "token_classification_bias",
)


@dataclass(frozen=True)
class Pretrained:
    """A saved model as the start of a run, which builds the run's architecture and network."""

    config: Mapping[str, Any]  # as `transformers` writes it
    settings: ModelConfig  # the run's `model` keys
    saved: SavedModel | None = None  # without it, a network is left for a checkpoint to fill

    def __post_init__(self) -> None:
        if self.saved is None:  # then a run's record may be all that is left of it
            check_config(self.config, f"{RECORD_FILE}: saved_configs")

    @property
    def uses_backend(self) -> bool:
        """Whether it runs on the transformers backend, by the user's choice or for want of a family."""
        return self.settings.family == BACKEND_FAMILY or why_not_native(self.config) is not None

    @property
    def saved_architecture(self) -> TransformerConfig:
        """The architecture as it was saved, without the run's changes."""
        if not self.uses_backend:
            return self._family.read_config(self.config)
        return read_backend_config(self.config)

    @property
    def saved_kind(self) -> str:
        """The kind of network that it was saved as. The backend loads any pre-trained encoder as masked."""
        kind = read_kind(self.config)
        return "masked" if self.uses_backend and kind not in ("causal", *TASKS) else kind

    def audio_settings(self) -> dict[str, Any]:
        """Return a speech model's `model.audio` keys, which the user may repeat but not change."""
        saved, settings = self.saved_architecture, {}
        for name, given in self.settings.audio.model_dump().items() if saved.audio else ():
            key, value = f"model.audio.{name}", getattr(saved, name)
            if given not in (None, value):
                raise ConfigError(f"{key}={given}, but model.pretrained has {value}.")
            settings[key] = value
        return {} if self.uses_backend else settings

    def architecture(self, vocab_size: int = 0) -> TransformerConfig:
        """Return the architecture with the run's changes, and a vocabulary of at least `vocab_size`."""
        if self.uses_backend and self.settings.experts:
            raise ConfigError("model.experts: a model on the transformers backend cannot be given experts.")
        architecture = with_expert_options(self._keep_layers(self.saved_architecture), self.settings)
        architecture = self._extend_context(architecture)
        changes: dict[str, Any] = {"vocab_size": max(vocab_size, architecture.vocab_size)}
        memory, dropout = self.settings.memory, self.settings.dropout
        if memory is not None:
            if memory and architecture.positions != "relative":
                raise ConfigError("model.memory needs relative positions, which model.pretrained lacks.")
            changes["memory"] = memory
        if dropout is not None:
            changes |= {"embedding_dropout": dropout, "residual_dropout": dropout}
            changes["head_dropout"] = None if architecture.head_dropout is None else dropout
        if self._attention_dropout is not None:
            changes["attention_dropout"] = self._attention_dropout
        architecture = replace(architecture, **changes)
        if not self.uses_backend:
            check_loadable(architecture)
        return architecture

    def network(
        self, kind: str, tokenizer: Tokenizer, stream: Stream, task: TaskConfig | None = None
    ) -> Network:
        """Build a network of this kind from the saved weights, with an embedding for each of the tokens.

        A saved head for the same task is kept. Any other head is initialised from `stream`.
        """
        self.check_kind(kind)
        trained, total = self._count_trained_tokens(tokenizer), tokenizer.vocab_size
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(stream.key)  # for what `transformers` initialises
            if self.uses_backend:
                network, report = self._load_on_backend(kind, tokenizer, task)
            else:
                network, report = self._load_native(kind, tokenizer, stream, task)
        network.inheritance = self._build_inheritance(kind, task)
        if isinstance(network, EncoderDecoder) and network.inheritance:
            network.generation = dict(network.inheritance.inherited.files.get(GENERATION_FILE, {}))
        self._log_mismatches(report, network.inheritance)
        if total > trained:
            for tensor in set(network.vocabulary_tensors()):
                edit_values(tensor, lambda rows: rows[trained:total].copy_(rows[:trained].mean(dim=0)))
            logger.info(f"Grew the vocabulary from {trained:,} to {total:,}; new rows start at the mean")
        return network

    def check_kind(self, kind: str) -> None:
        """Refuse a kind of network that cannot be made from this model."""
        name = self.config["model_type"]
        if (only := find_only_task(self.config)) and kind != only.kind:
            recipe = "transcribe" if self.saved_architecture.audio else "seq2seq"
            raise ConfigError(f"A {name} model trains only as a {only.title}, with the recipe {recipe}.")
        kinds = [language_kind(self.config), *TASKS] if self.uses_backend else list(self._family.classes)
        if kind not in (*kinds, NativeNetwork.kind):
            where = " on the transformers backend" if self.uses_backend else ""
            raise ConfigError(
                f"A pretrained {name} model cannot be trained as a {kind} one, only as {kinds[0]}{where}, or "
                "for a task."
            )

    @property
    def _family(self) -> Family:
        return FAMILIES[self.config["model_type"]]

    @property
    def _attention_dropout(self) -> float | None:
        """`model.attention_dropout`, or else `model.dropout`, but in a family that has no other dropout."""
        family = FAMILIES.get(self.config["model_type"])
        if self.settings.attention_dropout is None and (not family or family.has_option("residual_dropout")):
            return self.settings.dropout
        return self.settings.attention_dropout

    def _keep_layers(self, saved: TransformerConfig) -> TransformerConfig:
        kept, lora_rank = self.settings.keep_layers, self.settings.lora.rank
        if kept is None:
            return saved
        if self.uses_backend or saved.expert_every > 1 or lora_rank:
            what = "with LoRA" if lora_rank else "of this architecture"
            raise ConfigError(f"model.keep_layers cannot cut a model {what}.")
        if max(kept) >= saved.layers:
            raise ConfigError(
                f"model.keep_layers names block {max(kept)}, but the model has 0 to {saved.layers - 1}."
            )
        lacks_first_norm = saved.embedding_norm and saved.norm_place == "input"
        if lacks_first_norm and (kept[0] != 0 or 0 in kept[1:]):
            raise ConfigError(
                "model.keep_layers must begin with block 0, once, since it is unlike the others."
            )
        return saved.with_layers(kept)

    def context_defaults(self) -> dict[str, float]:
        """Return the keys for a longer context that follow from those that are set."""
        if not self._changes_context:
            return {}
        return context_defaults(self.settings, self.with_positions(self.saved_architecture), ModelConfig())

    def with_positions(self, architecture: TransformerConfig) -> TransformerConfig:
        """Add to the sizes of a model on the backend its rotary positions, if it has any that Etude knows."""
        rotary = read_backend_rotary(self.config) if self.uses_backend else None
        return replace(architecture, positions="rotary", rotary=rotary) if rotary else architecture

    @property
    def _changes_context(self) -> bool:
        model = self.settings  # without model.pretrained, these are about a new model that this one serves
        return bool(model.pretrained and (model.max_positions or model.rope_theta or model.rope_factor))

    def _extend_context(self, saved: TransformerConfig) -> TransformerConfig:
        if not self._changes_context:
            return saved
        model, saved = self.settings, self.with_positions(saved)
        family = FAMILIES.get(self.config["model_type"])
        if (model.rope_factor or 1) > 1 and (
            saved.rotary.switches_at or (family and not family.stretches_rotary)
        ):
            raise ConfigError(
                f"transformers has no YaRN for this {self.config['model_type']} model. To lengthen its "
                "context, give it a larger base with model.rope_theta, and leave model.rope_factor out."
            )
        extended = with_context_options(saved, model)
        if saved.positions == "learned" and extended.max_positions > saved.max_positions:
            if self.uses_backend:
                raise ConfigError(
                    "model.max_positions: on the transformers backend, only rotary positions grow."
                )
            if model.lora.rank or model.freeze is not None:
                raise ConfigError(
                    "model.max_positions adds learned positions, which model.lora and model.freeze would "
                    "leave untrained. Lengthen the context in a run without those first."
                )
        return extended

    def _count_trained_tokens(self, tokenizer: Tokenizer) -> int:
        """Count the tokens that the saved weights were trained on. The embedding may be padded past them."""
        if self.saved is None:
            return tokenizer.vocab_size
        rows = self.architecture().vocab_size
        try:
            original = self.saved.tokenizer()
        except ModelError:  # a folder of weights alone
            original = None
        if not (tokenizer.includes(original) if original else tokenizer.vocab_size >= rows):
            raise ConfigError(
                f"The run's tokenizer lacks or renumbers tokens of {self.saved.name}. A model's vocabulary "
                "can grow, with tokenizer.add_tokens, but cannot shrink or change."
            )
        return min(rows, original.vocab_size) if original else rows

    def _head_dropouts(self, kind: str) -> tuple[float, float] | None:
        """Return the dropouts of this head in `transformers`, or `model.dropout` in the same places."""
        if read_inherited(self.config) is None:  # an old run, which began with BERT's for every family
            return None
        dropouts, dropout = self._family.read_head_dropouts(self.config, kind), self.settings.dropout
        if dropouts is None or dropout is None:
            return dropouts
        return dropout if dropouts[0] else 0.0, dropout

    def _load_native(
        self, kind: str, tokenizer: Tokenizer, stream: Stream, task: TaskConfig | None
    ) -> tuple[Network, LoadReport]:
        """Load the weights into a network of the saved shape, and fill the run's network from that one."""
        cls = network_class(kind, self.saved_architecture)
        architecture = self.architecture(tokenizer.vocab_size)
        network = build_on_meta(
            cls, replace(architecture, task=task, task_dropouts=self._head_dropouts(kind))
        )
        if self.saved is None:
            return network, LoadReport([], [])
        saved_task = read_task_config(self.config)
        rows = match_head_rows(task, saved_task) if task else None
        if task and saved_task and rows:  # then its head is read as it was saved, and rearranged below
            cls = network_class(saved_task.kind, self.saved_architecture)
            task = replace(task, kind=saved_task.kind, labels=saved_task.outputs, one_logit=False)
        as_saved = build_on_meta(cls, replace(self.saved_architecture, task=task))
        for each in (network, as_saved):
            initialise(each, "classic", stream)
        tensors = self.saved.tensors()
        if task and not rows:  # any saved output layer is for other labels
            output = self._family.heads[kind]["head"]
            tensors = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[0] != output}
        with error_context(self.saved.name):
            report = import_tensors(as_saved, tensors, head_is_optional=True)
        _copy_weights(as_saved, network, self.settings.keep_layers or range(architecture.layers))
        if rows and isinstance(network, TaskNetwork) and isinstance(as_saved, TaskNetwork):
            head = as_saved.output_layer.named_parameters()
            _keep_head(network, {name: get_source(parameter) for name, parameter in head}, rows)
        if architecture.experts > as_saved.architecture.experts:
            logger.info(f"Copied each MLP into {architecture.experts} experts; the routers are new")
        return network, report

    def _load_on_backend(
        self, kind: str, tokenizer: Tokenizer, task: TaskConfig | None
    ) -> tuple[Network, LoadReport]:
        config = with_dropout(self.config, self.settings.dropout, self._attention_dropout)
        config = with_task_config(config, task)
        if self._changes_context:
            config = with_backend_context(config, self.architecture())
        text = text_section(config)
        # A reward model's rows may end in the config's own pad token, and its export takes the tokenizer's.
        if task and (text.get("pad_token_id") is None or kind == REWARD):
            text["pad_token_id"] = tokenizer.special_id("pad")
        if self.saved is None:
            network, report = HFModel.from_config(config, kind), LoadReport([], [])
        else:
            with error_context(self.saved.name):
                network, report = HFModel.from_saved(self.saved.as_folder(), config, kind)
                network.refuse_saved_quantization()
                if lacking := [name for name in report.new if _is_in_body(network, name)]:
                    raise ModelError(f"The weights lack {lacking[0]}, which config.json implies.")
            if isinstance(network, TaskNetwork):
                report = report._replace(new=self._fill_backend_head(network, self.saved, report.new))
        if tokenizer.vocab_size > network.architecture.vocab_size:
            network.grow(tokenizer.vocab_size)
        if read_inherited(self.config):
            network.freeze_other_modalities()
        else:  # an old run goes on as it began: with every weight in its optimizer, and with its own loss
            network.drop_router_losses()
        return network, report

    def _fill_backend_head(self, network: TaskNetwork, saved: SavedModel, new: list[str]) -> list[str]:
        """Keep the saved output layer or draw another. Return `new`, the weights not loaded, corrected."""
        layer = network.output_layer
        path = next(name for name, module in network.named_modules() if module is layer)
        names = {leaf: f"{path.removeprefix('model.')}.{leaf}" for leaf, _ in layer.named_parameters()}
        rows = match_head_rows(network.task, read_task_config(self.config))
        tensors = saved.tensors() if rows else {}
        if rows and tensors.keys() >= set(names.values()):
            _keep_head(network, {leaf: tensors[name].read for leaf, name in names.items()}, rows)
            return [name for name in new if name not in names.values()]
        for leaf, parameter in layer.named_parameters():
            if names[leaf] not in new:  # of the right shape, but for other labels
                parameter.detach().normal_(0, 0.02 if leaf == "weight" else 0.0)
        return sorted({*new, *names.values()})

    def _build_inheritance(self, kind: str, task: TaskConfig | None) -> Inheritance | None:
        """Return the part of the saved model's inheritance that still fits the run's network."""
        inherited = read_inherited(self.config)
        if inherited is None:
            return None
        config, saved_task = with_inherited(self.config, None), read_task_config(self.config)
        if saved_task and (task is None or len(task.outputs) != len(saved_task.outputs)):
            config, inherited = without_cross_encoder(config, inherited)
        # Multi-token prediction layers follow the last block of a causal model, and fit no other.
        keeps_mtp = kind == "causal" and self.settings.keep_layers is None
        towers = set(find_tower_tensors(config, (each.name for each in inherited.companions)))

        def is_kept(each: Companion) -> bool:
            if each.name in towers:
                return not self.uses_backend  # whose model holds them itself
            return keeps_mtp or each.file != WEIGHTS_FILE

        companions = tuple(filter(is_kept, inherited.companions))
        read = self.saved.read_companion if self.saved else None
        return Inheritance(config, replace(inherited, companions=companions), read)

    def _log_mismatches(self, report: LoadReport, inheritance: Inheritance | None) -> None:
        if report.new:
            cause = "" if read_task_config(self.config) else ", since the model has none"
            logger.info(f"Newly initialised{cause}: {', '.join(report.new)}")
        inherited = inheritance.tensors().get(WEIGHTS_FILE, {}) if inheritance else {}
        unused = [name for name in report.unused if name not in inherited]
        if heads := [name for name in unused if not is_in_a_block(name)]:
            logger.info(f"Left out, since this run's model has no place for them: {format_names(heads)}")
        in_blocks = [name for name in unused if is_in_a_block(name)]
        if in_blocks and self.saved:
            logger.warning(unused_tensors_warning(self.saved.name, in_blocks))


def upgrade_saved_configs(saved_configs: Mapping[str, Any], model: ModelConfig) -> dict[str, Any]:
    """Return a run's `saved_configs`, with that of `model.pretrained` describing what its checkpoints hold.

    A run whose record has no inheritance began when Etude read fewer of a config's fields.
    """
    name = model.pretrained or ""
    config = saved_configs.get(name)
    if not isinstance(config, dict) or INHERITANCE in config or not isinstance(config.get("model_type"), str):
        return dict(saved_configs)
    if model.family != BACKEND_FAMILY and config["model_type"] in FAMILIES:
        config = {field: value for field, value in config.items() if field not in _FIELDS_ONCE_IGNORED}
        rope = config.get("rope_parameters")
        if isinstance(rope, dict):
            config["rope_parameters"] = {key: rope[key] for key in ("rope_type", "rope_theta") if key in rope}
    elif is_multimodal(config):  # it was built as its type's causal class, which may be the text model alone
        config = config | {"architectures": None}
    return {**saved_configs, name: config}


def _copy_weights(saved: Network, network: Network, kept_layers: Sequence[int]) -> None:
    """Defer each of the network's weights to its counterpart in `saved`. New experts copy the dense MLP."""
    originals = dict(saved.named_parameters())
    for name, parameter in network.named_parameters():
        saved_name = re.sub(r"(?<=blocks\.)\d+", lambda block: str(kept_layers[int(block[0])]), name)
        original = originals.get(saved_name, originals.get(saved_name.replace(".experts.", ".")))
        if original is not None and name in _POSITION_EMBEDDINGS:
            first = network.architecture.positions_after + 1
            defer(parameter, partial(_read_positions, get_source(original), first, len(parameter)))
        elif original is not None:
            defer(parameter, partial(_read_enlarged, get_source(original), parameter.shape))


def _read_positions(source: Source, first: int, rows: int) -> Tensor:
    return repeat_positions(source(), first, rows)


def _read_enlarged(source: Source, shape: torch.Size) -> Tensor:
    """Repeat a dense layer for each expert, or give an embedding rows of zeros for new tokens."""
    values = source()
    if values.ndim < len(shape) or values.shape == shape:
        return values.expand(shape)
    return torch.cat([values, values.new_zeros(shape[0] - len(values), *shape[1:])])


def _keep_head(network: TaskNetwork, saved: Mapping[str, Source], rows: Sequence[int | None]) -> None:
    """Give each label its row of the `saved` weight and bias, as `match_head_rows` maps them."""
    for name, parameter in network.output_layer.named_parameters():
        # A saved regression head predicts in the target's unit, and one that trains in standardised units.
        shift = network.task.shift if name == "bias" else 0.0
        set_values(parameter, partial(_read_head_rows, saved[name], rows, shift, network.task.scale))


def _read_head_rows(source: Source, rows: Sequence[int | None], shift: float, scale: float) -> Tensor:
    """Select the saved rows. A new label starts at their mean, so that it changes no prediction at first.

    Beside a lone logit it starts at zero, since a softmax over zero and that logit is the logit's sigmoid.
    """
    saved = source().float()
    new = saved.mean(dim=0) if len(saved) > 1 else torch.zeros_like(saved[0])
    return (torch.stack([new if row is None else saved[row] for row in rows]) - shift) / scale


def _is_in_body(network: HFModel, tensor: str) -> bool:
    """Return whether a tensor is of a block or the embedding, which unlike a head may not start anew."""
    parts, modules = {*network.blocks, network.token_embedding}, network.model.named_modules()
    return any(tensor.startswith(f"{name}.") for name, module in modules if module in parts)
