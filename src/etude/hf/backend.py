"""Any other causal or masked `transformers` architecture, run padded and with its own head.

Packed documents as rows of their own, which keeps them apart in any architecture, recurrent or not.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
from etude.hf.task_config import CLASS_ENDINGS
from etude.model.heads import TaskNetwork
from etude.model.inputs import ModelInput
from etude.model.layout import Layout, select
from etude.model.networks import HeadOutput, NativeNetwork, Network, TokenPredictor
from etude.model.task import CHOICE, CLASSIFICATION, TASK_KINDS
from etude.model.transformer import Trace
from etude.model.xl_memory import XLMemory
from etude.ops.cross_entropy import TokenLoss, cross_entropy

_LEAST_FILLED = 0.7  # the share of a group's padded rows that real tokens fill


class Group(NamedTuple):
    """Documents of like lengths, which take one pass."""

    layout: Layout  # with a row for each of them
    places: Tensor | None  # [their tokens]: indices into the batch's flat tokens; None for all, in order


def groups_of(layout: Layout) -> list[Group]:
    """Padding them all to the longest could take many times the batch's memory, so they go by length."""
    if layout.bounds is None or len(layout.bounds) - 1 == layout.rows:
        return [Group(layout, None)]
    bounds, device = layout.bounds.cpu().numpy().astype(np.int64), layout.positions.device
    lengths = np.diff(bounds)
    waiting, groups = np.argsort(-lengths, kind="stable"), []
    while len(waiting):
        filled = np.cumsum(lengths[waiting]) / (lengths[waiting[0]] * np.arange(1, len(waiting) + 1))
        members, waiting = np.split(waiting, [np.count_nonzero(filled >= _LEAST_FILLED)])
        places = np.concatenate([np.arange(bounds[each], bounds[each + 1]) for each in members])
        rows = Layout.of(lengths[members].tolist(), causal=layout.causal)
        groups.append(Group(rows.to(device), torch.from_numpy(places).to(device)))
    return groups


def in_batch_order(groups: list[Group], results: list[Tensor]) -> Tensor:
    """Each group's [its tokens, ...], joined as the batch's [tokens, ...]."""
    places = [group.places for group in groups if group.places is not None]
    return torch.cat(results).index_select(0, torch.cat(places).argsort()) if places else results[0]


# From the padded arguments of a `transformers` model to some of its results, each [rows, width, ...].
_Pass = Callable[[dict[str, Any]], Sequence[Tensor]]


class HFModel(Network):
    """It gives each packed document a row of its own, and has no key-value cache."""

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__()
        self.model, self.kind = model, kind
        self._describe()

    @staticmethod
    def from_config(config: Mapping[str, Any], kind: str) -> "HFModel":
        model = build_hf_model(config, kind)
        with transformers_errors():
            return _wrapped(model, kind)

    @staticmethod
    def from_folder(folder: Path, config: Mapping[str, Any], kind: str) -> tuple["HFModel", LoadReport]:
        model, loading = load_hf_model(folder, config, kind)
        return _wrapped(model, kind), loading

    @property
    def body(self) -> nn.Module:
        return self.model.base_model

    @property
    def text_model(self) -> nn.Module:
        """The body without its parts for images or sound: the innermost model that has the token table."""
        from transformers import PreTrainedModel

        if self.model.config.get_text_config() is self.model.config:
            return self.body
        models = [module for module in self.model.modules() if isinstance(module, PreTrainedModel)]
        return [model for model in models if self.token_embedding in model.modules()][-1]

    @property
    def blocks(self) -> list[nn.Module]:
        return list(next((each for each in self.text_model.modules() if isinstance(each, nn.ModuleList)), ()))

    @property
    def token_embedding(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def repeated_blocks(self) -> Iterable[nn.Module]:
        return self.blocks

    def freeze_other_modalities(self) -> None:
        """Text gives no gradient to a vision or audio tower, and weight decay alone would wear it away."""
        if (text := self.text_model) is not self.body:
            head = self._output_layer()
            trained = {*text.parameters(), *(head.parameters() if head else ())}
            for parameter in set(self.model.parameters()) - trained:
                parameter.requires_grad_(False)

    def states(self, inputs: ModelInput, depth: int) -> Tensor:
        def run(arguments: dict[str, Any]) -> list[Tensor]:
            return [self._hidden_states(arguments)[depth]]

        return self._by_token(run, inputs.tokens, inputs.layout, inputs.types)[0]

    def traced(self, inputs: ModelInput, trace: Trace) -> Trace:
        trace.states += self._by_token(self._hidden_states, inputs.tokens, inputs.layout, inputs.types)
        return trace

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        def run(arguments: dict[str, Any]) -> list[Tensor]:
            result = self._run(arguments, output_hidden_states=trace is not None)
            return [result.logits, *(result.hidden_states if trace else ())]

        if self.kind in (CLASSIFICATION, CHOICE):  # a row is one example, with one result
            logits, *padded = run(self._padded(inputs.tokens, inputs.layout, inputs.types))
            states = list(map(inputs.layout.unpad, padded))
        else:
            logits, *states = self._by_token(run, inputs.tokens, inputs.layout, inputs.types)
            logits = select(logits, inputs.read)
        if trace:
            trace.states += states
        return HeadOutput(logits)

    def padded_outputs(self, **arguments: Tensor) -> Tensor:
        """For a graph that serves it: a task's logits, or else the last hidden states."""
        if not isinstance(self, TaskNetwork):
            return self.body(**arguments).last_hidden_state
        return self._run(arguments).logits * self.task.scale + self.task.shift

    def _hidden_states(self, arguments: Mapping[str, Any]) -> tuple[Tensor, ...]:
        return self.body(**arguments, output_hidden_states=True).hidden_states

    def _by_token(self, run: _Pass, tokens: Tensor, layout: Layout, types: Tensor | None) -> list[Tensor]:
        """Each result of `run` as [tokens, ...], with no document seeing another."""
        groups, results = groups_of(layout), []
        idle_passes = self._most_passes(len(groups), tokens.device) - len(groups)
        for rows, places in groups:
            arguments = self._padded(
                select(tokens, places), rows, None if types is None else select(types, places)
            )
            results.append([rows.unpad(result) for result in run(arguments)])
        joined = [in_batch_order(groups, list(parts)) for parts in zip(*results, strict=True)]
        for _ in range(idle_passes):
            # It adds nothing, but takes part in the forward and backward collectives of the others' pass.
            idle = run(
                {name: each[:1] if isinstance(each, Tensor) else each for name, each in arguments.items()}
            )
            joined = [real + result[:0].sum() for real, result in zip(joined, idle, strict=True)]
        return joined

    def _most_passes(self, passes: int, device: torch.device) -> int:
        """Sharded blocks gather their weights in each pass, so every rank must make as many as any does."""
        if not (dist.is_initialized() and any(hasattr(block, "reshard") for block in self.blocks[:1])):
            return passes
        most = torch.tensor(passes, device=device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        return int(most)

    def _run(self, arguments: Mapping[str, Any], **options: Any) -> Any:
        if type(self.model).__name__.endswith(CLASS_ENDINGS[CHOICE]):
            # Each row as a question with one choice.
            arguments = {name: v[:, None] if isinstance(v, Tensor) else v for name, v in arguments.items()}
        return self.model(**arguments, **options)

    def grow(self, vocab_size: int) -> None:
        self.model.resize_token_embeddings(vocab_size, mean_resizing=False)
        self._describe()

    def vocabulary_tensors(self) -> list[Tensor]:
        output = self.model.get_output_embeddings()
        return [self.model.get_input_embeddings().weight, *(output.parameters() if output else ())]

    def save(self, folder: Path, tensors: dict[str, Tensor]) -> None:
        with transformers_errors():
            self.model.save_pretrained(folder, state_dict=tensors)

    def _describe(self) -> None:
        self.architecture = read_backend_config(self.model.config.to_dict())
        if output := self._output_layer():
            output.is_output = True

    def _output_layer(self) -> Any:
        return self.output_layer if isinstance(self, TaskNetwork) else self.model.get_output_embeddings()

    def _padded(self, tokens: Tensor, layout: Layout, types: Tensor | None = None) -> dict[str, Any]:
        config, real = self.model.config.get_text_config(), layout.pad(torch.ones_like(tokens))
        padded = layout.pad(tokens).masked_fill(real == 0, getattr(config, "pad_token_id", 0) or 0)
        arguments: dict[str, Any] = {"input_ids": padded, "attention_mask": real}
        if types is not None and getattr(config, "type_vocab_size", 0) > 1:
            arguments["token_type_ids"] = layout.pad(types)
        return arguments | ({"use_cache": False} if getattr(config, "use_cache", False) else {})


class _AdaptedPredictor(HFModel, TokenPredictor):
    def logits(self, tokens: Tensor, layout: Layout, scored: Tensor | None = None) -> Tensor:
        [logits] = self._by_token(lambda arguments: [self.model(**arguments).logits], tokens, layout, None)
        return select(logits, scored)

    def loss(
        self,
        tokens: Tensor,
        layout: Layout,
        targets: Tensor,
        scored: Tensor | None = None,
        memory: XLMemory | None = None,
    ) -> TokenLoss:
        assert memory is None
        return cross_entropy(self.logits(tokens, layout, scored), targets)


class _AdaptedLabeller(HFModel, TaskNetwork):
    @property
    def output_layer(self) -> nn.Linear:
        layers = self.model.named_modules()
        return [layer for name, layer in layers if isinstance(layer, nn.Linear) and ".lora." not in name][-1]


def _wrapped(model: Any, kind: str) -> HFModel:
    if kind == NativeNetwork.kind:
        return HFModel(model, kind)
    return _AdaptedLabeller(model, kind) if kind in TASK_KINDS else _AdaptedPredictor(model, kind)
