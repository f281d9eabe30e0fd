"""The checks of `etude doctor`: each runs what training would run, beside plain PyTorch in float64 on a CPU.

They go through the same entries as a model does, so whichever kernel Etude picks here is the one that is
checked. Their sizes are the least at which the tuned kernels are picked.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from etude.assembly.architecture import derive_architecture
from etude.config.schema import ModelConfig, ResolvedOptimConfig
from etude.model.layout import Layout
from etude.model.lazy_weights import build_on_meta, defer, materialize
from etude.model.masks import choose_mask
from etude.model.networks import CausalLM
from etude.ops import attention, cross_entropy, dispatch, grouped, layers, linear, matmul, rotary, storage
from etude.optim.optimizer import Optimizer

# Several times the relative error that rounding alone gives. A broken kernel's is near 1.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_HEADS, _KV_HEADS, _HEAD_DIM, _HIDDEN, _TOKENS, _VOCABULARY = 4, 2, 32, 128, 300, 1001
_EPS = 1e-6


class Comparison(NamedTuple):
    """Tensors from Etude's kernels and from the plain reference, by what they are."""

    tuned: Mapping[str, Tensor]
    plain: Mapping[str, Tensor]
    tolerance: float

    def errors(self) -> dict[str, float]:
        """Return each tensor's relative error, which is infinite if its shape is wrong or it has a NaN."""
        return {name: _relative_error(self.tuned[name], plain) for name, plain in self.plain.items()}


def _relative_error(tuned: Tensor, plain: Tensor) -> float:
    if tuned.shape != plain.shape:
        return math.inf
    tuned, plain = tuned.detach().cpu().double(), plain.detach()  # in this order, since MPS has no float64
    error = float((tuned - plain).norm() / plain.norm())
    return error if math.isfinite(error) else math.inf


class Trial:
    """One device in one precision, with random values that are the same in every run."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)
        # NVIDIA's containers turn TF32 on, whose products round as those of fp16 do.
        is_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        self.tolerance = _TOLERANCES[torch.float16 if is_tf32 and dtype == torch.float32 else dtype]

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context that a forward pass runs in."""
        is_mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_mixed else None, enabled=is_mixed)

    def activations(self, *shape: int) -> Tensor:
        """Return values of unit size, in the precision of the pass."""
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def weights(self, *shape: int) -> Tensor:
        """Return values in fp32: gains near 1 for a vector, and otherwise a matrix that keeps sizes."""
        noise = torch.randn(shape, generator=self.generator)
        return 1 + 0.3 * noise if len(shape) == 1 else noise * shape[-1] ** -0.5

    def ids(self, count: int) -> Tensor:
        """Return token ids."""
        return torch.randint(_VOCABULARY, (count,), generator=self.generator)

    def compare(
        self, tuned: Callable[..., Tensor], plain: Callable[..., Tensor], **inputs: Tensor
    ) -> Comparison:
        """Run two functions of the inputs, forward and backward."""
        exact = [x.to(torch.float64, copy=True).requires_grad_() for x in inputs.values()]
        placed = [x.to(self.device, copy=True).requires_grad_() for x in inputs.values()]
        expected = plain(*exact)
        with self.autocast():
            output = tuned(*placed)
        upstream = self.activations(*expected.shape)

        def with_gradients(result: Tensor, leaves: list[Tensor]) -> dict[str, Tensor]:
            gradients = torch.autograd.grad(result, leaves, upstream.to(result.device, result.dtype))
            return {"output": result} | {
                f"gradient of {n}": g for n, g in zip(inputs, gradients, strict=True)
            }

        return Comparison(with_gradients(output, placed), with_gradients(expected, exact), self.tolerance)


def describe_kernels(trial: Trial) -> dict[str, str]:
    """Say which kernel Etude picks for each job. Asking runs the trials by which it picks them."""
    device, is_cpu = trial.device, trial.device.type == "cpu"
    sample = torch.empty(_TOKENS, 512, dtype=trial.dtype, device=device)
    with trial.autocast():
        has_varlen = attention.has_varlen_kernel(device, _HEAD_DIM)
        has_triton = trial.dtype.itemsize == 2 and dispatch.has_triton(device)
        usual_attention = "tiled, or PyTorch's fused" if is_cpu else "PyTorch's fused"
        return {
            "products": "oneDNN" if matmul.suits_onednn(sample, 512) else "PyTorch's",
            "attention": "variable-length FlashAttention" if has_varlen else usual_attention,
            "loss": "Triton" if has_triton else "chunked",
            "experts": "grouped product" if grouped.has_grouped_kernel(device) else "loop",
            "norms and activations": "Etude's" if is_cpu else "PyTorch's",
        }


def _check_matmul(trial: Trial) -> Comparison:
    """Each order of the factors in memory has a path of its own."""
    left, right = trial.activations(_TOKENS, 256), trial.activations(256, _HIDDEN)
    expected, left, right = left.double() @ right.double(), left.to(trial.device), right.to(trial.device)
    with torch.no_grad():
        products = {
            "product": matmul.matmul(left, right),
            "product with a transposed left": matmul.matmul(left.T.contiguous().T, right),
            "product with a transposed right": matmul.matmul(left, right.T.contiguous().T),
        }
    return Comparison(products, dict.fromkeys(products, expected), trial.tolerance)


def _check_linear(trial: Trial) -> Comparison:
    x, weight, bias = trial.activations(_TOKENS, 256), trial.weights(_HIDDEN, 256), trial.weights(_HIDDEN)
    return trial.compare(linear.linear, F.linear, x=x, weight=weight, bias=bias)


def _check_linear_in_generation(trial: Trial) -> Comparison:
    """A few rows at a time go through a frozen weight: as it is, in 16 bits, and packed for oneDNN."""
    weight, x = trial.weights(264, 256).bfloat16().float(), trial.activations(40, 256)
    stored = {"fp32": torch.float32, "bf16": torch.bfloat16, "packed": torch.float32}
    frozen = {name: nn.Parameter(weight.to(trial.device, dtype), False) for name, dtype in stored.items()}
    matmul.pack_weights([frozen["packed"]], trial.dtype, room=math.inf)
    tuned, plain = {}, {}
    with torch.no_grad(), trial.autocast():
        for name, each in frozen.items():
            for rows in (1, 8, 40):
                label = f"output of {rows} by {name} weights"
                tuned[label] = linear.linear(x[:rows].to(trial.device), each, None)
                plain[label] = x[:rows].double() @ weight.double().T
    return Comparison(tuned, plain, trial.tolerance)


def _check_lora(trial: Trial) -> Comparison:
    return trial.compare(
        lambda base, x, down, up: linear.add_low_rank(base.clone(), x, down, up, 2.0),
        lambda base, x, down, up: base + 2.0 * x @ down.T @ up.T,
        base=trial.activations(_TOKENS, _HIDDEN),
        x=trial.activations(_TOKENS, 256),
        down=trial.weights(8, 256),
        up=trial.weights(_HIDDEN, 8),
    )


@dataclass(frozen=True)
class _Layer:
    """An attention layer, as a mask sees it."""

    index: int = 0
    scale: float = _HEAD_DIM**-0.5
    active_dropout: float = 0.0


class _Rows(NamedTuple):
    """Rows of tokens, and who attends to whom in them."""

    documents: Sequence[Sequence[int]]  # the lengths of those in each row
    causal: bool = True
    window: int | None = None
    prefix: int = 0  # how many of each row's first tokens see each other

    @property
    def positions(self) -> Tensor:
        """Each token's position in its document."""
        return torch.cat([torch.arange(length) for row in self.documents for length in row])

    def layout(self, device: torch.device) -> Layout:
        """Describe the rows to Etude."""
        opens = np.asarray(self.positions == 0)
        layout = Layout.of(list(map(sum, self.documents)), causal=self.causal, opens=opens)
        prefixes = torch.full((layout.rows,), self.prefix) if self.prefix else None
        return replace(layout, window=self.window, prefixes=prefixes).to(device)

    def attend_plainly(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend over flat tokens, [tokens, heads, head_dim], with a mask that owes nothing to `layout`."""
        positions = self.positions
        document, behind = (positions == 0).cumsum(0), positions[:, None] - positions
        seen = (behind >= 0) | (not self.causal) | (positions < self.prefix)
        seen &= (document[:, None] == document) & (behind.abs() < (self.window or len(positions)))
        keys, values = (x.repeat_interleave(_HEADS // _KV_HEADS, dim=1) for x in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * _HEAD_DIM**-0.5
        weights = scores.masked_fill(~seen, -torch.inf).softmax(dim=2)
        return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def _check_attention(rows: _Rows, trial: Trial) -> Comparison:
    layout, tokens = rows.layout(trial.device), len(rows.positions)
    return trial.compare(
        lambda *parts: choose_mask(layout, None, _HEAD_DIM).attend(_Layer(), *parts),
        rows.attend_plainly,
        queries=trial.activations(tokens, _HEADS, _HEAD_DIM),
        keys=trial.activations(tokens, _KV_HEADS, _HEAD_DIM),
        values=trial.activations(tokens, _KV_HEADS, _HEAD_DIM),
    )


def _check_cross_entropy(trial: Trial) -> Comparison:
    targets = trial.ids(_TOKENS)
    return trial.compare(
        lambda x, weight: (
            cross_entropy.linear_cross_entropy(x, weight, None, targets.to(x.device), 128).total
        ),
        lambda x, weight: F.cross_entropy(x @ weight.T, targets, reduction="sum"),
        x=trial.activations(_TOKENS, _HIDDEN),
        weight=trial.weights(_VOCABULARY, _HIDDEN),
    )


def _plain_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(dim=-1, keepdim=True) + _EPS).rsqrt() * weight


def _check_rms_norm(trial: Trial) -> Comparison:
    x, weight = trial.activations(_TOKENS, _HIDDEN), trial.weights(_HIDDEN)
    return trial.compare(partial(layers.rms_norm, eps=_EPS), _plain_rms_norm, x=x, weight=weight)


def _check_layer_norm(trial: Trial) -> Comparison:
    return trial.compare(
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, _EPS),
        lambda x, weight, bias: _plain_rms_norm(x - x.mean(dim=-1, keepdim=True), weight) + bias,
        x=trial.activations(_TOKENS, _HIDDEN).float(),  # as the residual stream is
        weight=trial.weights(_HIDDEN),
        bias=trial.weights(_HIDDEN),
    )


def _check_activations(trial: Trial) -> Comparison:
    return trial.compare(
        lambda gate, up, x: layers.swiglu(gate, up) + layers.gelu_tanh(x.clone()),
        lambda gate, up, x: gate * gate.sigmoid() * up + F.gelu(x, approximate="tanh"),
        **{name: trial.activations(_TOKENS, _HIDDEN) for name in ("gate", "up", "x")},
    )


def _angles(positions: Tensor, theta: float = 10_000.0) -> Tensor:
    return positions[:, None] * theta ** -(torch.arange(0, _HEAD_DIM, 2, dtype=torch.float64) / _HEAD_DIM)


def _plain_rotate(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos()[:, None], angles.sin()[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _check_rotary(trial: Trial) -> Comparison:
    angles = _angles(torch.arange(_TOKENS))
    return trial.compare(
        lambda x: rotary.rotate(x, rotary.Rotation.by(angles.float().to(x.device))),
        lambda x: _plain_rotate(x, angles),
        x=trial.activations(_TOKENS, _HEADS, _HEAD_DIM),
    )


def _check_grouped(trial: Trial) -> Comparison:
    sizes = [37, 0, 200, 63]
    return trial.compare(
        lambda x, weights, biases: grouped.grouped_linear(
            x, weights, biases, grouped.Groups.of(sizes, x.device)
        ),
        lambda x, weights, biases: torch.cat(list(map(F.linear, x.split(sizes), weights, biases))),
        x=trial.activations(sum(sizes), _HIDDEN),
        weights=trial.weights(len(sizes), 64, _HIDDEN),
        biases=trial.weights(len(sizes), 64),
    )


def _check_nf4(trial: Trial) -> Comparison:
    """The weights lie close to NF4's levels, so what they must be rounded to is known without the library."""
    # The levels are quantiles of the normal distribution (Dettmers et al., 2023): 8 above zero and 7 below.
    above, below = (torch.special.ndtri(torch.linspace(0.9677083, 0.5, n).double()) for n in (9, 8))
    levels = torch.cat([above, -below[:-1]]) / above[0]
    chosen = torch.randint(len(levels), (_HIDDEN, 4, storage.NF4_BLOCK), generator=trial.generator)
    chosen[..., 0] = 0  # the level of 1, which sets each block's scale
    scales = 0.05 + 0.1 * torch.rand(_HIDDEN, 4, 1, generator=trial.generator)
    rounded = (levels[chosen] * scales).flatten(1)
    near = levels[chosen] * torch.where(chosen == 0, 1.0, 0.97)
    packed = storage.pack_nf4((near * scales).flatten(1).float(), trial.device)
    x = trial.activations(_TOKENS, rounded.size(1))
    return trial.compare(lambda x: linear.linear(x, packed, None), lambda x: x @ rounded.T, x=x)


def _optimizer_config(name: Any, **options: Any) -> ResolvedOptimConfig:
    return ResolvedOptimConfig(name=name, adamw_lr_ratio=1, embedding_lr_ratio=1, decay=0, **options)


def _check_optimizer(name: str, trial: Trial) -> Comparison:
    """Three updates, with gradients so large that they are clipped."""
    config, start = _optimizer_config(name, lr=0.1, weight_decay=0.1), trial.weights(192, 256)
    layer = build_on_meta(nn.Linear, 256, 192, False)
    defer(layer.weight, start.clone)
    optimizer = Optimizer(materialize(layer, trial.device), config)
    weight, mean, square = start.double(), torch.zeros(()), torch.zeros(())
    for update in (1, 2, 3):
        gradient = trial.weights(*start.shape)
        layer.weight.grad = gradient.to(trial.device, copy=True)
        optimizer.step(1.0, update, float(optimizer.gradient_norm()))
        gradient = gradient.double() * config.clip / gradient.double().norm()
        if name == "muon":
            mean = config.momentum * mean + gradient
            step = _plain_newton_schulz(gradient + config.momentum * mean)
        else:
            beta1, beta2 = config.betas
            mean, square = beta1 * mean + (1 - beta1) * gradient, beta2 * square + (1 - beta2) * gradient**2
            step = mean / (1 - beta1**update) / ((square / (1 - beta2**update)).sqrt() + config.eps)
        weight = weight - config.lr * (step + 0.1 * weight)
    # On CUDA, Muon orthogonalises in bf16 whatever the precision, and five steps compound the rounding.
    is_rounded = name == "muon" and trial.device.type == "cuda"
    tolerance = 3 * _TOLERANCES[torch.bfloat16] if is_rounded else trial.tolerance
    return Comparison({"update": layer.weight.detach().cpu() - start}, {"update": weight - start}, tolerance)


def _plain_newton_schulz(x: Tensor) -> Tensor:
    """Orthogonalise a wide matrix as Jordan et al. (2024) do."""
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


def _check_whole_step(trial: Trial) -> Comparison:
    """A Qwen3 of two layers takes a step on packed rows: its loss, its gradients and its update."""
    rows = _Rows([[100, 60], [140]])
    shape = ModelConfig(family="qwen3", layers=2, hidden=_HIDDEN, heads=_HEADS, kv_heads=_KV_HEADS)
    network = build_on_meta(CausalLM, derive_architecture(shape, _VOCABULARY, 160))
    start = {name: trial.weights(*parameter.shape) for name, parameter in network.named_parameters()}
    for name, parameter in network.named_parameters():
        defer(parameter, start[name].clone)
    parameters = dict(materialize(network, trial.device).named_parameters())
    tokens, targets = trial.ids(_TOKENS), trial.ids(_TOKENS)
    with trial.autocast():
        loss = network.loss(
            tokens.to(trial.device), rows.layout(trial.device), targets.to(trial.device)
        ).total
    loss.backward()
    tuned = {"loss": loss} | {f"gradient of {name}": _gradient(each) for name, each in parameters.items()}
    # With so large an epsilon, Adam's first update is smooth in the gradient, and not its sign.
    config = _optimizer_config("adamw", lr=1.0, eps=100.0, weight_decay=0.0, clip=0.0)
    Optimizer(network, config).step(1.0, 1, 1.0)
    tuned |= {f"update of {name}": each.detach().cpu() - start[name] for name, each in parameters.items()}

    weights = {name: each.double().requires_grad_() for name, each in start.items()}
    logits = _plain_qwen3(weights, tokens, rows, shape.layers or 0)
    plain = {"loss": F.cross_entropy(logits, targets, reduction="sum")}
    for name, gradient in zip(weights, torch.autograd.grad(plain["loss"], [*weights.values()]), strict=True):
        plain[f"gradient of {name}"] = gradient
        plain[f"update of {name}"] = -gradient / (gradient.abs() + config.eps)
    return Comparison(tuned, plain, 3 * trial.tolerance)  # rounding adds up over the layers


def _gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()


def _plain_qwen3(weights: Mapping[str, Tensor], tokens: Tensor, rows: _Rows, depth: int) -> Tensor:
    x, angles = weights["transformer.embeddings.tokens.weight"][tokens], _angles(rows.positions)
    for index in range(depth):
        prefix = f"transformer.blocks.{index}."
        own = {name.removeprefix(prefix).removesuffix(".weight"): each for name, each in weights.items()}
        normed = _plain_rms_norm(x, own["attention_norm"])
        queries, keys, values = (
            (normed @ own[f"attention.{part}"].T).unflatten(1, (-1, _HEAD_DIM))
            for part in ("query", "key", "value")
        )
        queries = _plain_rotate(_plain_rms_norm(queries, own["attention.query_norm"]), angles)
        keys = _plain_rotate(_plain_rms_norm(keys, own["attention.key_norm"]), angles)
        x = x + rows.attend_plainly(queries, keys, values) @ own["attention.output"].T
        normed = _plain_rms_norm(x, own["mlp_norm"])
        x = x + (F.silu(normed @ own["mlp.gate"].T) * (normed @ own["mlp.up"].T)) @ own["mlp.down"].T
    return _plain_rms_norm(x, weights["transformer.final_norm.weight"]) @ weights["head.weight"].T


NF4 = "NF4 weights"
CHECKS: dict[str, Callable[[Trial], Comparison]] = {
    "matmul": _check_matmul,
    "linear": _check_linear,
    "linear in generation": _check_linear_in_generation,
    "LoRA": _check_lora,
    "causal attention": partial(_check_attention, _Rows([[_TOKENS]])),
    "attention in packed rows": partial(_check_attention, _Rows([[1, 130, 29], [90, 70]])),
    "attention in padded rows": partial(_check_attention, _Rows([[100], [7], [63]], causal=False)),
    "attention in a window": partial(_check_attention, _Rows([[200, 100]], window=17)),
    "attention with a prefix": partial(_check_attention, _Rows([[80], [80]], prefix=30)),
    "cross-entropy": _check_cross_entropy,
    "RMSNorm": _check_rms_norm,
    "LayerNorm": _check_layer_norm,
    "SwiGLU and GELU": _check_activations,
    "rotary positions": _check_rotary,
    "grouped products": _check_grouped,
    NF4: _check_nf4,
    "whole step": _check_whole_step,
}
# The weights and the optimizer's state are in fp32 in any precision, so these run once on a device.
FP32_CHECKS: dict[str, Callable[[Trial], Comparison]] = {
    "AdamW": partial(_check_optimizer, "adamw"),
    "Muon": partial(_check_optimizer, "muon"),
}
