"""For the transformers backend: running a `transformers` model on flat tokens, with or without shortcuts.

With Etude's attention, a batch takes one pass and has no padding. Without it, each packed document gets a
padded row of its own, which keeps documents apart in any architecture, recurrent or not.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from etude.errors import DataError
from etude.hf.backend.attention import attending, find_head_dim
from etude.hf.backend.head import LogitRule
from etude.model.backbone import ModelInput, embedding_as
from etude.model.cache import Cache
from etude.model.layout import Layout, select
from etude.utils.formatting import format_count

_LEAST_FILLED = 0.7  # the share of a group's padded rows that real tokens must fill

# Takes the arguments of a `transformers` model, and returns some results, each [rows, width, ...].
Call = Callable[[dict[str, Any]], Sequence[Tensor]]


@dataclass(frozen=True)
class Shortcuts:
    """What a probe has found of a model. The defaults are the plain call."""

    probed: bool = False  # its miniature runs
    attention: bool = False  # it takes Etude's attention, and flat tokens
    counts_from_pad: bool = False  # then: its first position is the one after the padding token's id
    logit_rule: LogitRule | None = None  # with one, it takes the fused loss
    separate_head: bool = False  # its output layer reads its body's last hidden states as they are
    kv_cache: bool = False  # it takes Etude's cache
    own_cache: bool = False  # it can generate with the cache of `transformers`
    takes_padding: bool = True  # padding changes no real token's result
    shortest: int = 1  # the fewest tokens that it can read without padding
    routers: bool = False  # it has a balancing loss in `transformers`, and gives its routers' logits
    looks_ahead: bool = False  # a token's result depends on later ones, though it is built as causal
    declined: tuple[tuple[str, str], ...] = ()  # the shortcuts that it does not take, each with the reason


class _Group(NamedTuple):
    """Documents of similar lengths, which take one pass together."""

    layout: Layout  # with a row for each of them
    indices: Tensor | None  # of their tokens among the batch's; None for all of them, in order


class Passes:
    """Turns a batch into the calls of one model, and their results back into flat tokens."""

    def __init__(self, model: Any, shortcuts: Shortcuts) -> None:
        self._config, self._shortcuts = model.config.get_text_config(), shortcuts
        self._head_dim = find_head_dim(self._config) if shortcuts.attention else 0
        self._short_limits = sorted(_list_short_limits(getattr(self._config, "rope_parameters", None)))

    def run(
        self, call: Call, inputs: ModelInput, cache: Cache | None = None, sharded: bool = False
    ) -> list[Tensor]:
        """Return each result of `call` as [tokens, ...], with no document seeing another."""
        if self._shortcuts.attention:
            return self._run_flat(call, inputs, cache)
        assert cache is None, "only Etude's attention takes its cache"
        groups, results = self._group_by_length(inputs.layout), []
        idle_passes = _most_passes(len(groups), inputs.tokens.device) - len(groups) if sharded else 0
        if groups[-1].layout.width < self._shortcuts.shortest:
            tokens = format_count(groups[-1].layout.width, "token")
            raise DataError(
                f"A text has only {tokens}, but {self._config.model_type} "
                f"reads at least {self._shortcuts.shortest}. Leave out the shortest texts, or if they are "
                "packed set data.isolate_documents=false."
            )
        for group in groups:
            arrange = partial(_pad_group, group)
            arguments = self._arguments(inputs, arrange)
            with embedding_as(arrange):
                results.append([group.layout.unpad(result) for result in call(arguments)])
        joined = [_in_batch_order(groups, parts) for parts in zip(*results, strict=True)]
        for _ in range(idle_passes):
            # It adds nothing, but takes part in the forward and backward collectives of other ranks' pass.
            with embedding_as(lambda x: arrange(x)[:1]):
                idle = call({name: v[:1] if isinstance(v, Tensor) else v for name, v in arguments.items()})
            joined = [real + result[:0].sum() for real, result in zip(joined, idle, strict=True)]
        return joined

    def padded_arguments(self, inputs: ModelInput) -> dict[str, Any]:
        """Return the arguments for one plain call, with the layout's rows as they are."""
        return self._arguments(inputs, inputs.layout.pad)

    def _run_flat(self, call: Call, inputs: ModelInput, cache: Cache | None) -> list[Tensor]:
        layout = inputs.layout
        rows = layout.rows if layout.slots is None else 1  # full rows keep the shape that is compiled

        def arrange(x: Tensor) -> Tensor:
            return x.unflatten(0, (rows, -1))

        first = self._config.pad_token_id + 1 if self._shortcuts.counts_from_pad else 0
        arguments = self._arguments(inputs, arrange) | {"position_ids": arrange(layout.positions + first)}
        with attending(layout, cache, self._head_dim), embedding_as(arrange):
            return [result.flatten(0, 1) for result in call(arguments)]

    def _arguments(self, inputs: ModelInput, arrange: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        config, real = self._config, arrange(torch.ones_like(inputs.tokens))
        tokens = arrange(inputs.tokens).masked_fill(real == 0, getattr(config, "pad_token_id", 0) or 0)
        arguments: dict[str, Any] = {"input_ids": tokens, "attention_mask": real}
        if inputs.token_types is not None and getattr(config, "type_vocab_size", 0) > 1:
            arguments["token_type_ids"] = arrange(inputs.token_types)
        return arguments | ({"use_cache": False} if getattr(config, "use_cache", False) else {})

    def _group_by_length(self, layout: Layout) -> list[_Group]:
        """Group the documents, since padding all to the longest could take many times the batch's memory."""
        limits, takes_padding = self._short_limits, self._shortcuts.takes_padding
        any_lengths = takes_padding and not (limits and limits[0] < layout.width)
        if layout.bounds is None or (any_lengths and len(layout.bounds) - 1 == layout.rows):
            return [_Group(layout, None)]
        bounds, device = layout.bounds.cpu().numpy().astype(np.int64), layout.positions.device
        lengths = np.diff(bounds)
        waiting, groups = np.argsort(-lengths, kind="stable"), []
        while len(waiting):
            own = lengths[waiting]
            fits = np.cumsum(own) / (own[0] * np.arange(1, len(own) + 1)) >= _LEAST_FILLED
            kinds = np.searchsorted(limits, own) if takes_padding else own
            members, waiting = np.split(waiting, [np.count_nonzero(fits & (kinds == kinds[0]))])
            indices = np.concatenate([np.arange(bounds[each], bounds[each + 1]) for each in members])
            rows = Layout.of(lengths[members].tolist(), causal=layout.causal)
            groups.append(_Group(rows.to(device), torch.from_numpy(indices).to(device)))
        return groups


def _list_short_limits(rope: Any) -> Iterator[int]:
    """Yield each length beyond which LongRoPE takes its other table, for all the rows of a call."""
    if isinstance(rope, dict):
        if rope.get("rope_type") == "longrope":
            yield rope["original_max_position_embeddings"]
        for of_some_layers in rope.values():
            yield from _list_short_limits(of_some_layers)


def _most_passes(passes: int, device: torch.device) -> int:
    """Return the most passes that any rank needs. All must make as many, since FSDP gathers in each."""
    most = torch.tensor(passes, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def _pad_group(group: _Group, x: Tensor) -> Tensor:
    return group.layout.pad(select(x, group.indices))


def _in_batch_order(groups: list[_Group], results: tuple[Tensor, ...]) -> Tensor:
    """Join each group's [its tokens, ...] into the batch's [tokens, ...]."""
    indices = [group.indices for group in groups if group.indices is not None]
    return torch.cat(results).index_select(0, torch.cat(indices).argsort()) if indices else results[0]
