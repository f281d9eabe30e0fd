"""Any other causal or masked `transformers` architecture, run padded and with its own head."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.errors import ModelError
from etude.hub.task_config import CLASS_ENDINGS, task_of
from etude.model.architecture import Architecture
from etude.model.inputs import Inputs
from etude.model.labellers import Labeller
from etude.model.layout import Layout, select
from etude.model.networks import Network, OwnNetwork, TokenPredictor
from etude.model.task import CHOICE, CLASSIFICATION, TAGGING, TASK_KINDS
from etude.ops.cross_entropy import TokenLoss

ADAPTER = "adapter"
_DROPOUT_FIELD = re.compile(r".*(dropout(_prob|_rate)?|pdrop)")


class Adapter(Network):
    """It cannot keep packed documents apart, and has no key-value cache."""

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__()
        self.model, self.kind = model, kind
        self._describe()

    @staticmethod
    def from_config(config: Mapping[str, Any], kind: str) -> "Adapter":
        with _explaining_failure():
            theirs = _their_config(config)
            return _wrapped(_auto_class(kind, theirs).from_config(theirs, dtype=torch.float32), kind)

    @staticmethod
    def from_folder(folder: Path, config: Mapping[str, Any], kind: str) -> tuple["Adapter", list[str]]:
        """With the names of the weights that the folder lacks, or has for other labels."""
        with _explaining_failure():
            theirs = _their_config(config)
            model, loading = _auto_class(kind, theirs).from_pretrained(
                folder,
                config=theirs,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=kind in TASK_KINDS,
                trust_remote_code=False,
            )
        for parameter in model.parameters():
            # A view of the file is aligned otherwise, which changes rounding.
            parameter.data = parameter.data.clone()
        return _wrapped(model, kind), sorted(
            [*loading["missing_keys"], *(m[0] for m in loading["mismatched_keys"])]
        )

    @property
    def body(self) -> nn.Module:
        return self.model.base_model

    @property
    def blocks(self) -> list[nn.Module]:
        return list(
            next((module for module in self.model.modules() if isinstance(module, nn.ModuleList)), ())
        )

    def repeated_blocks(self) -> Iterable[nn.Module]:
        return self.blocks

    def states(self, inputs: Inputs, depth: int) -> Tensor:
        arguments = self._padded(inputs.tokens, inputs.layout, inputs.types)
        return inputs.layout.unpad(self.body(**arguments, output_hidden_states=True).hidden_states[depth])

    def grow(self, vocab_size: int) -> None:
        self.model.resize_token_embeddings(vocab_size, mean_resizing=False)
        self._describe()

    def vocabulary_tensors(self) -> list[Tensor]:
        output = self.model.get_output_embeddings()
        return [self.model.get_input_embeddings().weight, *(output.parameters() if output else ())]

    def save(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        with _explaining_failure():
            self.model.save_pretrained(folder, state_dict=tensors)

    def _describe(self) -> None:
        self.architecture = adapted_architecture(self.model.config.to_dict())
        if output := self.output_layer if isinstance(self, Labeller) else self.model.get_output_embeddings():
            output.is_output = True

    def _padded(self, tokens: Tensor, layout: Layout, types: Tensor | None = None) -> dict[str, Any]:
        config, real = self.model.config, layout.pad(torch.ones_like(tokens))
        padded = layout.pad(tokens).masked_fill(real == 0, getattr(config, "pad_token_id", 0) or 0)
        arguments: dict[str, Any] = {"input_ids": padded, "attention_mask": real}
        if types is not None and getattr(config, "type_vocab_size", 0) > 1:
            arguments["token_type_ids"] = layout.pad(types)
        return arguments | ({"use_cache": False} if getattr(config, "use_cache", False) else {})


class _AdaptedPredictor(Adapter, TokenPredictor):
    def logits(self, tokens: Tensor, layout: Layout, scored: Tensor | None = None) -> Tensor:
        return select(layout.unpad(self.model(**self._padded(tokens, layout)).logits), scored)

    def loss(
        self, tokens: Tensor, layout: Layout, targets: Tensor, scored: Tensor | None = None
    ) -> TokenLoss:
        logits = self.logits(tokens, layout, scored).float()
        each = F.cross_entropy(logits, targets, reduction="none")
        return TokenLoss(each.sum(), each.detach(), None if each.requires_grad else logits.argmax(dim=1))


class _AdaptedLabeller(Adapter, Labeller):
    @property
    def output_layer(self) -> nn.Linear:
        layers = self.model.named_modules()
        return [layer for name, layer in layers if isinstance(layer, nn.Linear) and ".lora." not in name][-1]

    def scores(self, inputs: Inputs) -> Tensor:
        arguments = self._padded(inputs.tokens, inputs.layout, inputs.types)
        if type(self.model).__name__.endswith(
            CLASS_ENDINGS[CHOICE]
        ):  # each row as a question with one choice
            arguments = {name: v[:, None] if isinstance(v, Tensor) else v for name, v in arguments.items()}
        logits = self.model(**arguments).logits
        return select(inputs.layout.unpad(logits), inputs.read) if self.kind == TAGGING else logits


def _wrapped(model: Any, kind: str) -> Adapter:
    if kind == OwnNetwork.kind:
        return Adapter(model, kind)
    return _AdaptedLabeller(model, kind) if kind in TASK_KINDS else _AdaptedPredictor(model, kind)


def language_kind(config: Mapping[str, Any]) -> str:
    """Whether the architecture is a causal or a masked one."""
    from transformers.models.auto import modeling_auto

    classes, model_type = config.get("architectures") or (), config.get("model_type")
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    masked = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.get(model_type)
    if config.get("is_encoder_decoder") or not (causal or masked):
        raise ModelError(f"{model_type} is not a causal or masked language model that transformers has.")
    return "causal" if causal and (not masked or causal in classes or config.get("is_decoder")) else "masked"


def adapted_architecture(config: Mapping[str, Any]) -> Architecture:
    """Only its sizes, which are all that defaults and limits need."""
    with _explaining_failure():
        theirs = _their_config(config).get_text_config()
    hidden, heads = theirs.hidden_size, getattr(theirs, "num_attention_heads", 1)
    counts_from_pad = re.search("roberta|camembert|mpnet|longformer|data2vec", theirs.model_type)
    return Architecture(
        family=ADAPTER,
        vocab_size=theirs.vocab_size,
        max_positions=getattr(theirs, "max_position_embeddings", None) or 2048,
        positions_after=theirs.pad_token_id if counts_from_pad else -1,
        layers=theirs.num_hidden_layers,
        hidden=hidden,
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        ffn=4 * hidden,
        causal=language_kind(config) == "causal",
        task=task_of(config),
    )


def with_dropout(config: Mapping[str, Any], dropout: float | None, attention: float | None) -> dict[str, Any]:
    """Architectures name these fields as they please, but recognisably."""
    with _explaining_failure():
        full = _their_config(config).to_dict()
    for name, value in full.items():
        wanted = attention if name.startswith(("attention", "attn")) else dropout
        if wanted is not None and isinstance(value, float | int) and _DROPOUT_FIELD.fullmatch(name):
            full[name] = wanted
    return full


def _their_config(config: Mapping[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))


def _auto_class(kind: str, config: Any) -> Any:
    import transformers

    if kind == CHOICE and type(config) not in transformers.MODEL_FOR_MULTIPLE_CHOICE_MAPPING:
        kind = CLASSIFICATION
    endings = {"causal": "ForCausalLM", OwnNetwork.kind: "", **CLASS_ENDINGS}
    return getattr(transformers, "AutoModel" + endings.get(kind, "ForMaskedLM"))


@contextmanager
def _explaining_failure() -> Iterator[None]:
    """And silencing the library's own reports, which ours replace."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except (ValueError, KeyError, RuntimeError, OSError, ImportError, AttributeError) as error:
        raise ModelError(
            f"transformers cannot use this model: {str(error).strip().partition(chr(10))[0]}"
        ) from None
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
