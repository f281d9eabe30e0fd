"""The transformers backend: any causal or masked architecture that Etude has no native family for.

It runs the `transformers` model itself, padded and with its own head. Each packed document gets a row of its
own, which keeps documents apart in any architecture, recurrent or not.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from etude.hf.backend_loading import (
    LoadReport,
    build_hf_model,
    load_hf_model,
    read_backend_config,
    transformers_errors,
)
from etude.model.backbone import Backbone, Capabilities, ModelInput, ModelOutput
from etude.model.cache import Cache
from etude.model.heads import TaskNetwork
from etude.model.layout import Layout, select
from etude.model.networks import HeadOutput, NativeNetwork, Network, TokenPredictor
from etude.model.transformer import Trace
from etude.tasks.choice import MULTIPLE_CHOICE
from etude.tasks.registry import TASKS

_LEAST_FILLED = 0.7  # the share of a group's padded rows that real tokens must fill

# Takes the padded arguments of a `transformers` model, and returns some results, each [rows, width, ...].
_PaddedPass = Callable[[dict[str, Any]], Sequence[Tensor]]


class HFModel(Network):
    """A `transformers` model as a network, and as that network's `Backbone`."""

    capabilities = Capabilities()

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__()
        self.model, self.kind = model, kind
        self._read_config()

    @staticmethod
    def wrap(model: Any, kind: str) -> "HFModel":
        """Wrap a `transformers` model in the subclass that suits its kind of head."""
        if kind == NativeNetwork.kind:
            return HFModel(model, kind)
        return _HFTaskModel(model, kind) if kind in TASKS else _HFLanguageModel(model, kind)

    @staticmethod
    def from_config(config: Mapping[str, Any], kind: str) -> "HFModel":
        """Build a model with random weights."""
        model = build_hf_model(config, kind)
        with transformers_errors():
            return HFModel.wrap(model, kind)

    @staticmethod
    def from_folder(folder: Path, config: Mapping[str, Any], kind: str) -> tuple["HFModel", LoadReport]:
        """Load a saved model, and report the tensors that did not match."""
        model, report = load_hf_model(folder, config, kind)
        return HFModel.wrap(model, kind), report

    @staticmethod
    def from_saved(
        opened: AbstractContextManager[Path], config: Mapping[str, Any], kind: str
    ) -> tuple["HFModel", LoadReport]:
        """Load from a folder that may be temporary. It is kept until the weights have been read."""
        with opened as folder:
            return HFModel.from_folder(folder, config, kind)

    @property
    def hf_model(self) -> Any:
        return self.model

    @property
    def backbone(self) -> Backbone:
        return self

    @property
    def body(self) -> nn.Module:
        return self.model.base_model

    @property
    def token_embedding(self) -> nn.Module:
        return self.model.get_input_embeddings()

    @property
    def text_model(self) -> nn.Module:
        """The body without its parts for images or sound: the innermost model with the token embedding."""
        from transformers import PreTrainedModel

        if self.model.config.get_text_config() is self.model.config:
            return self.body
        models = [module for module in self.model.modules() if isinstance(module, PreTrainedModel)]
        return [model for model in models if self.token_embedding in model.modules()][-1]

    def block_groups(self) -> list[list[nn.Module]]:
        """Return the text model's first list of modules, which is taken to be its blocks."""
        lists = (module for module in self.text_model.modules() if isinstance(module, nn.ModuleList))
        return [list(next(lists, ()))]

    def vocabulary_tensors(self) -> list[Tensor]:
        output = self.model.get_output_embeddings()
        return [self.model.get_input_embeddings().weight, *(output.parameters() if output else ())]

    def forward(self, inputs: ModelInput, cache: Cache | None = None) -> ModelOutput:
        """Return the body's last hidden states at the output positions."""
        assert cache is None, "the transformers backend has no key-value cache"
        [hidden] = self._run_documents(lambda arguments: [self.body(**arguments).last_hidden_state], inputs)
        return ModelOutput(select(hidden, inputs.output_positions), inputs.layout)

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        def run(arguments: dict[str, Any]) -> list[Tensor]:
            result = self._run_with_head(arguments, output_hidden_states=trace is not None)
            return [result.logits, *(result.hidden_states if trace else ())]

        if self.kind in TASKS and not TASKS[self.kind].per_token:  # a row is one example, with one result
            logits, *padded = run(self._pad(inputs.layout, inputs.tokens, inputs.token_types))
            states = list(map(inputs.layout.unpad, padded))
        else:
            logits, *states = self._run_documents(run, inputs)
            logits = select(logits, inputs.output_positions)
        if trace:
            trace.states += states
        return HeadOutput(logits)

    def traced(self, inputs: ModelInput, trace: Trace) -> Trace:
        trace.states += self._run_documents(self._hidden_states, inputs)
        return trace

    def states(self, inputs: ModelInput, depth: int) -> Tensor:
        return self._run_documents(lambda arguments: [self._hidden_states(arguments)[depth]], inputs)[0]

    def padded_outputs(self, **arguments: Tensor) -> Tensor:
        """Return what an exported graph gives: the last hidden states, or for a task its logits."""
        return self.body(**arguments).last_hidden_state

    def freeze_other_modalities(self) -> None:
        """Freeze any vision or audio tower: text gives it no gradient, and weight decay would erode it."""
        text = self.text_model
        if text is not self.body:
            head = self._output_layer()
            trained = {*text.parameters(), *(head.parameters() if head else ())}
            for parameter in set(self.model.parameters()) - trained:
                parameter.requires_grad_(False)

    def allow_frozen_dropout_on_mps(self) -> None:
        # On MPS, PyTorch's attention refuses dropout if no input needs a gradient, as in a frozen block.
        if not all(parameter.requires_grad for parameter in self.parameters()):
            self.model.set_attn_implementation("eager")

    def grow(self, vocab_size: int) -> None:
        """Add rows for new tokens to the embedding and the output layer."""
        self.model.resize_token_embeddings(vocab_size, mean_resizing=False)
        self._read_config()

    def _read_config(self) -> None:
        self.architecture = read_backend_config(self.model.config.to_dict())
        if output := self._output_layer():
            output.is_output = True  # for the optimizer, which treats it apart from the blocks' matrices

    def _output_layer(self) -> Any:
        return self.model.get_output_embeddings()

    def _hidden_states(self, arguments: Mapping[str, Any]) -> tuple[Tensor, ...]:
        return self.body(**arguments, output_hidden_states=True).hidden_states

    def _run_with_head(self, arguments: Mapping[str, Any], **options: Any) -> Any:
        if type(self.model).__name__.endswith(MULTIPLE_CHOICE.stock_class):  # a row has one choice
            arguments = {name: v[:, None] if isinstance(v, Tensor) else v for name, v in arguments.items()}
        return self.model(**arguments, **options)

    def _run_documents(self, run: _PaddedPass, inputs: ModelInput) -> list[Tensor]:
        """Return each result of `run` as [tokens, ...], with no document seeing another."""
        groups, results, types = _group_by_length(inputs.layout), [], inputs.token_types
        idle_passes = self._most_passes(len(groups), inputs.tokens.device) - len(groups)
        for layout, indices in groups:
            own_types = None if types is None else select(types, indices)
            arguments = self._pad(layout, select(inputs.tokens, indices), own_types)
            results.append([layout.unpad(result) for result in run(arguments)])
        joined = [_in_batch_order(groups, parts) for parts in zip(*results, strict=True)]
        for _ in range(idle_passes):
            # It adds nothing, but takes part in the forward and backward collectives of other ranks' pass.
            idle = run({name: v[:1] if isinstance(v, Tensor) else v for name, v in arguments.items()})
            joined = [real + result[:0].sum() for real, result in zip(joined, idle, strict=True)]
        return joined

    def _most_passes(self, passes: int, device: torch.device) -> int:
        """FSDP gathers a block's weights in each pass, so every rank must make as many passes as any does."""
        if not (dist.is_initialized() and any(hasattr(block, "reshard") for block in self.blocks[:1])):
            return passes
        most = torch.tensor(passes, device=device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return int(most)

    def _pad(self, layout: Layout, tokens: Tensor, types: Tensor | None) -> dict[str, Any]:
        """Return flat tokens as the padded arguments of a `transformers` model."""
        config, real = self.model.config.get_text_config(), layout.pad(torch.ones_like(tokens))
        padded = layout.pad(tokens).masked_fill(real == 0, getattr(config, "pad_token_id", 0) or 0)
        arguments: dict[str, Any] = {"input_ids": padded, "attention_mask": real}
        if types is not None and getattr(config, "type_vocab_size", 0) > 1:
            arguments["token_type_ids"] = layout.pad(types)
        return arguments | ({"use_cache": False} if getattr(config, "use_cache", False) else {})


class _HFLanguageModel(HFModel, TokenPredictor):
    pass


class _HFTaskModel(HFModel, TaskNetwork):
    @property
    def output_layer(self) -> nn.Linear:
        layers = self.model.named_modules()
        return [layer for name, layer in layers if isinstance(layer, nn.Linear) and ".lora." not in name][-1]

    def padded_outputs(self, **arguments: Tensor) -> Tensor:
        return self._run_with_head(arguments).logits * self.task.scale + self.task.shift

    def _output_layer(self) -> Any:
        return self.output_layer


class _Group(NamedTuple):
    """Documents of similar lengths, which take one pass together."""

    layout: Layout  # with a row for each of them
    indices: Tensor | None  # of their tokens among the batch's; None for all of them, in order


def _group_by_length(layout: Layout) -> list[_Group]:
    """Group the documents, since padding all to the longest could take many times the batch's memory."""
    if layout.bounds is None or len(layout.bounds) - 1 == layout.rows:
        return [_Group(layout, None)]
    bounds, device = layout.bounds.cpu().numpy().astype(np.int64), layout.positions.device
    lengths = np.diff(bounds)
    waiting, groups = np.argsort(-lengths, kind="stable"), []
    while len(waiting):
        filled = np.cumsum(lengths[waiting]) / (lengths[waiting[0]] * np.arange(1, len(waiting) + 1))
        members, waiting = np.split(waiting, [np.count_nonzero(filled >= _LEAST_FILLED)])
        indices = np.concatenate([np.arange(bounds[each], bounds[each + 1]) for each in members])
        rows = Layout.of(lengths[members].tolist(), causal=layout.causal)
        groups.append(_Group(rows.to(device), torch.from_numpy(indices).to(device)))
    return groups


def _in_batch_order(groups: list[_Group], results: tuple[Tensor, ...]) -> Tensor:
    """Join each group's [its tokens, ...] into the batch's [tokens, ...]."""
    indices = [group.indices for group in groups if group.indices is not None]
    return torch.cat(results).index_select(0, torch.cat(indices).argsort()) if indices else results[0]
