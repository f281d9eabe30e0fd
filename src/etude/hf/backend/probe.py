"""For the transformers backend: finding which shortcuts give a model's plain result.

Each is tried on a miniature, against the library's own call on one document at a time. The outcome depends on
the config alone, so it is the same on every rank, in a plan, and when a run resumes.
"""

import json
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.errors import ModelError, first_line
from etude.hf.backend.attention import install_attention
from etude.hf.backend.cache import OwnCache
from etude.hf.backend.head import adopt_output_layer, list_logit_rules, read_logits, without_output_layer
from etude.hf.backend.loading import find_text_model, transformers_errors
from etude.hf.backend.miniature import ORDINARY_TOKENS, build_miniature
from etude.hf.backend.passes import Passes, Shortcuts
from etude.model.attention import AttentionContext
from etude.model.backbone import ModelInput
from etude.model.kv_cache import KeyValueCache
from etude.model.layers import OutputLayer
from etude.model.layout import Layout
from etude.ops.dispatch import on_one_thread

ATTENTION, FUSED_LOSS, CACHE = "Etude's attention", "the fused loss", "a key-value cache"
# The longest is beyond every window of a miniature, and all together are beyond its positions.
_DOCUMENTS, _ROWS = [17, 6, 17, 6], [23, 17, 6]
_PADDED_WIDTH = 21
_TOLERANCE = 1e-4  # Rounding stays far below it, and a wrong mask is far above.
_LOUDNESS = 100.0  # makes logits large enough for any cap to show


def find_shortcuts(config: Mapping[str, Any], kind: str, causal: bool) -> Shortcuts:
    """Return the shortcuts for a model of this config and kind, whose results are one for each token."""
    return _find_shortcuts(json.dumps(config, sort_keys=True, default=str), kind, causal)


@lru_cache(maxsize=16)
def _find_shortcuts(config: str, kind: str, causal: bool) -> Shortcuts:
    # A new thread has none of its caller's modes, such as autocast or the planner's fake tensors.
    with ThreadPoolExecutor(1) as thread, torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)  # some layers draw as they are built, or run
        return thread.submit(_probe, json.loads(config), kind, causal).result()


@torch.no_grad()
def _probe(config: Mapping[str, Any], kind: str, causal: bool) -> Shortcuts:
    wanted = {"causal": [ATTENTION, FUSED_LOSS, CACHE], "masked": [ATTENTION, FUSED_LOSS]}.get(
        kind, [ATTENTION]
    )
    for heads in (2, 4):  # some architectures split their heads in four
        # On one thread it rounds alike, however many the command has.
        with suppress(ModelError), transformers_errors(), on_one_thread():
            return _Probe(build_miniature(config, kind, heads), causal).run(wanted)
    return Shortcuts(declined=tuple((name, "no miniature of it runs, to try that on") for name in wanted))


class _Probe:
    """A miniature, and its plain results for a few documents."""

    def __init__(self, model: Any, causal: bool) -> None:
        self._model, self._causal, self._found = model, causal, Shortcuts(probed=True)
        ids = torch.randperm(len(ORDINARY_TOKENS), generator=torch.Generator().manual_seed(0))
        vocabulary = model.config.get_text_config().vocab_size
        self._tokens = (ORDINARY_TOKENS.start + ids.repeat(2)[: sum(_DOCUMENTS)]) % vocabulary
        self._documents = self._tokens.split(_DOCUMENTS)
        # Rows of one length need no padding, so each has the result that it has alone.
        long, short = (self._run_plainly(torch.stack(self._documents[first::2])) for first in (0, 1))
        self._expected = [long[0], short[0], long[1], short[1]]

    def run(self, wanted: list[str]) -> Shortcuts:
        """Try the shortcuts. Attention comes late, since it changes the model."""
        self._found = replace(self._found, takes_padding=self._failure(self._check_padding) is None)
        if not self._found.takes_padding:
            self._found = replace(self._found, shortest=self._find_shortest())
        if CACHE in wanted:
            self._found = replace(self._found, looks_ahead=self._looks_ahead())
        reasons = {}
        if FUSED_LOSS in wanted:
            self._failure(self._try_routers)
            reasons[FUSED_LOSS] = self._failure(self._try_fused_loss)
        if CACHE in wanted:
            reasons[CACHE] = self._failure(self._try_own_cache)
        reasons[ATTENTION] = self._failure(partial(self._try_attention, False))
        if reasons[ATTENTION] and not self._failure(partial(self._try_attention, True)):
            reasons[ATTENTION] = None
        if CACHE in wanted and self._found.attention:
            self._found = replace(self._found, own_cache=False)  # it was tried with the other attention
            reasons[CACHE] = self._failure(self._try_cache) and self._failure(self._try_own_cache)
        return replace(self._found, declined=tuple((name, why) for name in wanted if (why := reasons[name])))

    @staticmethod
    def _failure(attempt: Callable[[], object]) -> str | None:
        try:
            attempt()
        except ModelError as error:
            return str(error)
        except Exception as error:  # each architecture meets what it does not expect in its own way
            if AttentionContext.__name__ in str(error):
                return "it computes with its attention masks itself"
            return f"its code fails with that ({first_line(error).rstrip('.')})"
        return None

    def _call(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        result = self._model(**arguments)
        has_logits = "logits" in result or "start_logits" in result  # Moshi gives its hidden states too
        return [read_logits(result) if has_logits else result.last_hidden_state]

    def _arguments(self, rows: Tensor) -> dict[str, Any]:
        inputs = ModelInput(Layout.of([rows.size(1)] * len(rows), causal=self._causal), rows.flatten())
        return Passes(self._model, Shortcuts()).padded_arguments(inputs)

    def _run_plainly(self, rows: Tensor) -> Tensor:
        return self._call(self._arguments(rows))[0]

    def _check_padding(self) -> None:
        layout = Layout.of([*_DOCUMENTS, _PADDED_WIDTH], causal=self._causal)
        inputs = ModelInput(layout, torch.cat([self._tokens, self._tokens[:_PADDED_WIDTH]]))
        [padded] = self._call(Passes(self._model, Shortcuts()).padded_arguments(inputs))
        _check(
            layout.unpad(padded)[:-_PADDED_WIDTH], torch.cat(self._expected), "padding changes its results"
        )

    def _find_shortest(self) -> int:
        runs = (partial(self._run_plainly, self._tokens[None, :length]) for length in range(1, _DOCUMENTS[1]))
        return 1 + max((length for length, run in enumerate(runs, start=1) if self._failure(run)), default=0)

    def _looks_ahead(self) -> bool:
        first, other = self._documents[::2]
        [changed] = self._run_plainly(torch.cat([first[:7], other[7:]])[None])
        return not _agree(changed[:7], self._expected[0][:7], 10 * _TOLERANCE)  # in doubt, it may train

    def _try_routers(self) -> None:
        rows = self._documents[0][None]
        result = self._model(**self._arguments(rows), output_router_logits=True)
        shapes = {logits.flatten(0, -2).shape for logits in result.router_logits}
        fits = len(shapes) == 1 and shapes.pop()[0] == rows.numel() and find_experts_per_token(self._model)
        self._found = replace(self._found, routers=bool(fits) and isinstance(result.aux_loss, Tensor))

    def _try_fused_loss(self) -> None:
        model, arguments = self._model, self._arguments(self._documents[0][None])
        adopt_output_layer(model)
        layer = model.get_output_embeddings()
        if not isinstance(layer, OutputLayer):
            raise ModelError("its output layer is not a plain linear one")
        with layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * _LOUDNESS):
            [[loud]] = self._call(arguments)
        with without_output_layer() as read:
            model(**arguments)
        if len(read) != 1:
            raise ModelError("it does not call its output layer once")
        [hidden] = read[0]
        for rule in list_logit_rules(model.config.get_text_config()):
            logits = (rule.apply(model, each).logits() for each in (hidden, hidden * _LOUDNESS))
            if all(map(_agree, logits, (self._expected[0], loud))):
                self._found = replace(self._found, logit_rule=rule)
                self._failure(partial(self._try_separate_head, arguments, hidden))
                return
        raise ModelError("it changes its logits after the output layer")

    def _try_separate_head(self, arguments: Mapping[str, Any], hidden: Tensor) -> None:
        [last] = self._model.base_model(**arguments).last_hidden_state
        self._found = replace(self._found, separate_head=torch.equal(last, hidden))

    def _try_attention(self, counts_from_pad: bool) -> None:
        install_attention(find_text_model(self._model))
        trial = replace(self._found, attention=True, counts_from_pad=counts_from_pad)
        opens = np.isin(np.arange(len(self._tokens)), np.cumsum(_DOCUMENTS))
        inputs = ModelInput(Layout.of(_ROWS, causal=self._causal, opens=opens), self._tokens)
        [packed] = Passes(self._model, trial).run(self._call, inputs)
        _check(packed, torch.cat(self._expected), "a packed document gets another result than it does alone")
        self._found = trial

    def _try_cache(self) -> None:
        if not self._found.separate_head:
            raise ModelError("its head is not apart from its body")
        passes, cache = Passes(self._model, self._found), KeyValueCache(self._tokens.device)

        def read(prompts: list[Tensor]) -> Tensor:
            reads = cache.passes({at: prompt.tolist() for at, prompt in enumerate(prompts)})
            run = partial(passes.run, self._call, cache=cache)
            return torch.cat([run(ModelInput(layout, tokens))[0][last] for layout, tokens, last in reads])

        def advance(tokens: Tensor, positions: list[int]) -> Tensor:
            return read([each[: last + 1] for each, last in zip(self._documents, positions, strict=False)])

        self._check_generation(read, advance)
        self._found = replace(self._found, kv_cache=True)

    def _try_own_cache(self) -> None:
        cache = OwnCache(self._model)

        def read(prompts: list[Tensor]) -> Tensor:  # with one more row, which ends at once
            return cache.read([each.tolist() for each in (prompts[0], *prompts)], prompts[0].device)[1:]

        def advance(tokens: Tensor, positions: list[int]) -> Tensor:
            return cache.advance(tokens.tolist(), range(cache.rows)[-len(tokens) :])

        self._check_generation(read, advance)
        self._found = replace(self._found, own_cache=True)

    def _check_generation(
        self, read: Callable[[list[Tensor]], Tensor], advance: Callable[[Tensor, list[int]], Tensor]
    ) -> None:
        """Read two prompts, one within the windows and one beyond, and add the last two tokens of each."""
        documents, reason = self._documents[:2], "its cached results differ from its plain ones"
        for back in (3, 2, 1):
            if back == 3:
                logits = read([document[:-2] for document in documents])
            else:
                tokens = torch.stack([document[-back] for document in documents])
                logits = advance(tokens, [len(document) - back for document in documents])
            _check(logits, torch.stack([expected[-back] for expected in self._expected[:2]]), reason)


def find_experts_per_token(model: Any) -> int | None:
    """Return the number of experts that a token goes to, as the model's own balancing loss takes it."""
    owners = model, model.config.get_text_config()
    return next(filter(None, (getattr(owner, "num_experts_per_tok", None) for owner in owners)), None)


def _agree(got: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    """Compare [tokens, ...] by how far the tokens differ. What they all share would hide a mistake."""
    if got.shape != expected.shape:
        return False
    return bool((got - expected).abs().max() < tolerance * (expected - expected.mean(dim=0)).abs().max())


def _check(got: Tensor, expected: Tensor, reason: str) -> None:
    if not _agree(got, expected):
        raise ModelError(reason)
