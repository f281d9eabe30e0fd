"""For the transformers backend: a language model's output layer apart from the rest, for the fused loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from etude.model.layers import Linear, OutputLayer
from etude.model.networks import HeadOutput
from etude.ops.cross_entropy import SoftTargets, TokenLoss, cross_entropy, log_probs

_LOGITS_AT_ONCE = 2**26
_skipped_inputs: ContextVar[list[Tensor] | None] = ContextVar("skipped_inputs", default=None)


class LogitRule(NamedTuple):
    """What a model does to its output layer's result, as the fields of its config that give the numbers."""

    times: str | None = None
    over: str | None = None
    cap: str | None = None

    def apply(self, model: Any, hidden: Tensor) -> HeadOutput:
        """Return the head's output for the [tokens, hidden] that its output layer reads."""
        config, layer = model.config.get_text_config(), model.get_output_embeddings()
        if self.times or self.over:
            factor = getattr(config, self.times) if self.times else 1 / getattr(config, str(self.over))
            hidden = hidden * factor
        return HeadOutput(hidden, _CappedOutput(layer, getattr(config, self.cap)) if self.cap else layer)


def list_logit_rules(config: Any) -> list[LogitRule]:
    """Return the rules that the config's fields suggest, the simplest first."""
    fields = [name for name, value in config.to_dict().items() if type(value) in (int, float) and value]
    names = [name for name in fields if any(word in name for word in ("logit", "lm_head", "output_mult"))]
    factors = [LogitRule(), *(LogitRule(**{way: name}) for name in names for way in ("times", "over"))]
    return factors + [rule._replace(cap=name) for name in names if "cap" in name for rule in factors]


def read_logits(result: Any) -> Tensor:
    """Return the logits in a model's result. Those of an answer's start and end become [..., 2]."""
    return (
        result.logits if "logits" in result else torch.stack([result.start_logits, result.end_logits], dim=-1)
    )


def adopt_output_layer(model: Any) -> None:
    """Give the model's output layer the fused loss, if it is a plain linear one."""
    layer = model.get_output_embeddings()
    if type(layer) is nn.Linear:
        layer.__class__ = _SkippableOutput


def adopt_linear_layers(body: nn.Module) -> None:
    """Give the plain linear layers Etude's products, which are faster on a CPU."""
    for layer in body.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


@contextmanager
def without_output_layer() -> Iterator[list[Tensor]]:
    """Within the context, a model skips its adopted output layer. The list gets what that would have read."""
    inputs = list[Tensor]()
    token = _skipped_inputs.set(inputs)
    try:
        yield inputs
    finally:
        _skipped_inputs.reset(token)


class _SkippableOutput(OutputLayer):
    def __call__(self, input: Tensor) -> Any:
        skipped = _skipped_inputs.get()
        if skipped is None:
            return super().__call__(input)
        skipped.append(input)
        return input[..., :1]  # for the model to take as its logits, at no cost


class _CappedOutput(OutputLayer):
    """An output layer whose logits are squeezed to within `cap` of zero, as Gemma's are."""

    def __init__(self, layer: nn.Linear, cap: float) -> None:
        nn.Module.__init__(self)  # it has no weights of its own
        self.layer, self.cap = layer, cap

    def forward(self, input: Tensor) -> Tensor:
        logits: Tensor = self.layer(input)
        return (logits.float() / self.cap).tanh() * self.cap

    def loss(self, hidden: Tensor, targets: Tensor, soft: SoftTargets | None = None) -> TokenLoss:
        def score(tokens: slice) -> TokenLoss:
            own = soft and soft._replace(logits=lambda _: soft.logits(tokens))
            return cross_entropy(self(hidden[tokens]), targets[tokens], own)

        totals, *by_token = zip(*self._in_chunks(score, len(hidden)), strict=True)
        joined: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in by_token]
        return TokenLoss(torch.stack(totals).sum(), *joined)

    def log_probs(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        def score(tokens: slice) -> Tensor:
            return log_probs(self(hidden[tokens]) / temperature, targets[tokens])

        return torch.cat(self._in_chunks(score, len(hidden)))

    def _in_chunks(self, score: Callable[[slice], Any], tokens: int) -> list[Any]:
        """Score some tokens at a time. The backward pass computes their logits again."""
        size = max(1, _LOGITS_AT_ONCE // self.layer.out_features)
        run = partial(checkpoint, score, use_reentrant=False, preserve_rng_state=False)
        run_chunk = run if torch.is_grad_enabled() else score
        return [run_chunk(slice(start, start + size)) for start in range(0, max(1, tokens), size)]
