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
from etude.model.architecture import Architecture
from etude.model.layout import Layout, select
from etude.model.networks import TokenPredictor
from etude.ops.cross_entropy import TokenLoss

ADAPTER = "adapter"
_DROPOUT_FIELD = re.compile(r"(?!summary|classifier).*(dropout(_prob|_rate)?|pdrop)")


class Adapter(TokenPredictor):
    """It cannot keep packed documents apart, and has no key-value cache."""

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__()
        self.model, self.kind = model, kind
        self.architecture = adapted_architecture(model.config.to_dict())
        model.get_output_embeddings().is_output = True

    @classmethod
    def from_config(cls, config: Mapping[str, Any], kind: str) -> "Adapter":
        with _explaining_failure():
            return cls(_auto_class(kind).from_config(_their_config(config), dtype=torch.float32), kind)

    @classmethod
    def from_folder(cls, folder: Path, config: Mapping[str, Any], kind: str) -> tuple["Adapter", list[str]]:
        """With the names of the weights that the folder lacks."""
        with _explaining_failure():
            model, loading = _auto_class(kind).from_pretrained(
                folder,
                config=_their_config(config),
                dtype=torch.float32,
                output_loading_info=True,
                trust_remote_code=False,
            )
        for (
            parameter
        ) in model.parameters():  # a view of the file is aligned otherwise, which changes rounding
            parameter.data = parameter.data.clone()
        return cls(model, kind), sorted(loading["missing_keys"])

    def repeated_blocks(self) -> Iterable[nn.Module]:
        return next((module for module in self.model.modules() if isinstance(module, nn.ModuleList)), ())

    def logits(self, tokens: Tensor, layout: Layout, scored: Tensor | None = None) -> Tensor:
        real = layout.pad(torch.ones_like(tokens))
        padded = layout.pad(tokens).masked_fill(real == 0, getattr(self.model.config, "pad_token_id", 0) or 0)
        options = {"use_cache": False} if getattr(self.model.config, "use_cache", False) else {}
        logits = layout.unpad(self.model(input_ids=padded, attention_mask=real, **options).logits)
        return select(logits, scored)

    def loss(
        self, tokens: Tensor, layout: Layout, targets: Tensor, scored: Tensor | None = None
    ) -> TokenLoss:
        logits = self.logits(tokens, layout, scored).float()
        each = F.cross_entropy(logits, targets, reduction="none")
        return TokenLoss(each.sum(), each.detach(), None if each.requires_grad else logits.argmax(dim=1))

    def grow(self, vocab_size: int) -> None:
        self.model.resize_token_embeddings(vocab_size, mean_resizing=False)
        self.model.get_output_embeddings().is_output = True
        self.architecture = adapted_architecture(self.model.config.to_dict())

    def vocabulary_tensors(self) -> list[Tensor]:
        output = self.model.get_output_embeddings()
        return [self.model.get_input_embeddings().weight, *output.parameters()]

    def save(self, folder: Path) -> None:
        with _explaining_failure():
            self.model.save_pretrained(folder)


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


def _auto_class(kind: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM if kind == "causal" else transformers.AutoModelForMaskedLM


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
