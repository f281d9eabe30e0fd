"""Networks that are built without their weights, and the starting weights of new ones.

A deferred parameter is on the meta device, and has a source: a function that draws or reads its whole
value. So a rank can take its shard of one tensor at a time, and no rank need hold the whole model.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from etude.errors import ConfigError
from etude.model.experts import StackedBranchOutput, find_routers
from etude.model.layers import BranchOutput, OutputLayer
from etude.model.transformer import Block, Transformer
from etude.ops.storage import is_compact, is_nf4, pack_nf4, widen
from etude.utils.rng import Stream

Source = Callable[[], Tensor]
ModuleT = TypeVar("ModuleT", bound=nn.Module)
_CLASSIC_STD = 0.02
_BRANCH_OUTPUTS = (BranchOutput, StackedBranchOutput)
_FASTEST_WAVE = 2.5  # radians a token
_GAIN = 0.8  # sharp enough to prefer the offset, and soft enough to learn another


def build_on_meta(build: Callable[..., ModuleT], *arguments: Any) -> ModuleT:
    """Build a module whose parameters take no memory. Each still needs a source."""
    with torch.device("meta"):
        return build(*arguments)


def defer(parameter: Any, source: Source) -> None:
    """Give a parameter on the meta device the source of its values."""
    parameter.deferred = source, parameter._version


def set_values(tensor: Tensor, source: Source) -> None:
    """Give a tensor new values: at once, or as its source if it is deferred."""
    if tensor.is_meta:
        defer(tensor, source)
    else:
        tensor.detach().copy_(source())


def has_source(tensor: Tensor) -> bool:
    """Return whether the tensor has values or a source of them, and is not left for a checkpoint to fill."""
    return not tensor.is_meta or hasattr(tensor, "deferred")


def get_source(tensor: Tensor) -> Source:
    """Return a function that gives the tensor's values, whether or not it is deferred.

    They are floats in the full shape, though they may be in 16 bits. NF4's are as it has rounded them.
    """
    if get_unrounded(tensor) is not None:
        return lambda: as_saved(tensor).to(tensor.device)
    source = _get_stored_source(tensor)
    return partial(_read_nf4, source) if is_nf4(tensor) else source


def keep_unrounded(weight: Any, values: Tensor) -> None:
    """Keep on the host the `values` that a frozen weight was rounded from, for checkpoints and exports."""
    weight.unrounded = values


def get_unrounded(weight: Tensor) -> Tensor | None:
    """Return what `keep_unrounded` was last given for this weight, if anything."""
    return getattr(weight, "unrounded", None)


def as_saved(weight: Tensor) -> Tensor:
    """Return a weight as checkpoints and exports take it: itself, or on the host what it was rounded from.

    A value that a hook has changed since is the weight's own.
    """
    kept = get_unrounded(weight)
    if kept is None:
        return weight.detach()
    moved = kept.to(weight.device)
    same = moved.to(weight.dtype) == weight
    if not same.all():
        kept = torch.where(same, moved.float(), weight.float()).cpu()
        keep_unrounded(weight, kept)
    return kept


def _read_nf4(source: Source) -> Tensor:
    values = source()
    return widen(values if is_nf4(values) else pack_nf4(values, values.device))


def _get_stored_source(tensor: Any) -> Source:
    """Return the source as it was given. That of an NF4 weight gives it packed, or else unrounded."""
    if not tensor.is_meta:
        return tensor.detach().detach
    source, version = tensor.deferred
    if version != tensor._version:
        raise ConfigError(
            "The objective wrote to a network's weights while it was being built, when they had no values. "
            "Do that in before_phase."
        )
    return source


def edit_values(parameter: Tensor, change: Callable[[Tensor], object]) -> None:
    """Have `change` rewrite the values in place: at once, or when they are made if they are deferred."""
    if not parameter.is_meta:
        change(parameter.detach())
        return
    source = get_source(parameter)

    def changed() -> Tensor:
        values = source().to(torch.float32, copy=True)
        change(values)
        return values

    defer(parameter, changed)


def swap_values(parameter: Tensor, values: Tensor) -> None:
    """Make `values` the parameter. It stays the same object, so whatever is tied to it follows.

    In 16 bits or in NF4 it is frozen.
    """
    trains = parameter.requires_grad and not is_compact(values)
    torch.utils.swap_tensors(parameter, nn.Parameter(values, trains))


def store_as(parameter: Any, like: Tensor) -> None:
    """Defer a parameter, with the same values, in the format of `like`, which is on the meta device."""
    read = _get_stored_source if is_nf4(like) else get_source
    source = read(parameter) if has_source(parameter) else None
    swap_values(parameter, like)
    if source:
        defer(parameter, source)


def read_stored(parameter: Tensor, device: torch.device | str, keeps_16_bits: bool) -> Tensor:
    """Read a parameter's whole value, and return it in the format that it is to be held in.

    That is its own. But one in fp32 that `keeps_16_bits` takes those, if its source gives them. NF4 is packed
    on `device`.
    """
    values = _get_stored_source(parameter)()
    if is_nf4(parameter):
        return values if is_nf4(values) else pack_nf4(values, device)
    keeps = keeps_16_bits and is_compact(values) and not is_compact(parameter)
    return values if keeps else values.to(parameter.dtype)


def materialize(
    module: ModuleT, device: torch.device | str = "cpu", frozen: Collection[Tensor] = ()
) -> ModuleT:
    """Give a module all of its weights on one device, unsharded, and return it.

    The `frozen` ones stay in 16 bits if their source gives those, and so hold exactly the same values.
    """
    for parameter in module.parameters():
        if parameter.is_meta:
            values = read_stored(parameter, device, parameter in frozen)
            swap_values(
                parameter, torch.empty(parameter.shape, dtype=values.dtype, device=device).copy_(values)
            )
    return module.to(device)


def initialise(network: Any, scheme: str, stream: Stream) -> None:
    """Give each parameter of a `NativeNetwork` on the meta device its source, by the `model.init` scheme.

    Each tensor has its own random stream, so none depends on the others.
    """
    outputs = {id(module.weight) for module in network.modules() if isinstance(module, OutputLayer)}
    routers = {id(router.weight) for router in find_routers(network)}
    embeddings = network.transformer.embeddings
    # Where rotation tells positions apart from the start, random embeddings would only be noise.
    zeroed = (embeddings.positions, embeddings.spans) if network.architecture.rotary_places else ()
    for name, parameter in network.named_parameters():
        path, _, leaf = name.rpartition(".")
        module = network.get_submodule(path)
        if leaf == "bias" or parameter.ndim == 1:
            defer(parameter, partial(torch.zeros if leaf == "bias" else torch.ones, parameter.shape))
            continue
        if id(parameter) in routers:
            std = _CLASSIC_STD
        elif scheme == "scaled" and module in zeroed:
            std = 0.0
        elif scheme == "scaled":
            std = _scaled_std(module, parameter.size(-1), is_output=id(parameter) in outputs)
        else:
            depth = 2 * network.architecture.layers if isinstance(module, _BRANCH_OUTPUTS) else 1
            std = _CLASSIC_STD / depth**0.5
        defer(parameter, partial(_normal, parameter.shape, std, stream.fork(path)))
    if scheme == "neighbours":
        _attend_to_neighbours(network.transformer)


def _scaled_std(module: nn.Module, inputs: int, is_output: bool) -> float:
    if isinstance(module, (*_BRANCH_OUTPUTS, OutputLayer)):
        return 0.0
    if isinstance(module, nn.Embedding) and not is_output:
        return 1.0
    return inputs**-0.5


def _normal(shape: torch.Size, std: float, stream: Stream) -> Tensor:
    return torch.empty(shape).normal_(0, std, generator=torch.Generator().manual_seed(stream.key))


def _attend_to_neighbours(transformer: Transformer) -> None:
    """Rewrite some of an encoder's random weights, so that its attention starts on neighbouring tokens.

    From random weights, a masked model predicts by token frequency alone for a long while, until attention
    finds which positions are adjacent. Here the first features of the position embedding are waves, and each
    head's queries are those waves shifted by its own offset: -1, +1, -2, +2 and so on.
    """
    architecture, embeddings = transformer.architecture, transformer.embeddings
    waves = min(architecture.head_dim // 2, architecture.embedding_dim // 8)
    if embeddings.positions is None or not waves:
        return
    rows = architecture.max_positions
    frequencies = _FASTEST_WAVE * (1 / rows) ** torch.linspace(0, 1, waves)
    angles = torch.arange(rows)[:, None] * frequencies
    edit_values(embeddings.tokens.weight, lambda tokens: tokens[:, : 2 * waves].zero_())
    tokens = get_source(embeddings.tokens.weight)

    def lay_waves(positions: Tensor) -> None:
        amplitude = tokens().norm(dim=1).mean() / waves**0.5  # positions weigh as much as tokens
        positions.zero_()[:, : 2 * waves] = amplitude * torch.cat([angles.sin(), angles.cos()], dim=1)

    edit_values(embeddings.positions.weight, lay_waves)
    for embedding in filter(None, (embeddings.types, embeddings.spans)):
        edit_values(embedding.weight, Tensor.zero_)
    if isinstance(embeddings.widen, torch.nn.Linear):
        edit_values(embeddings.widen.weight, torch.nn.init.eye_)
    # After the norm, the waves hold half of each vector's energy, however wide it is.
    gain = _GAIN * (128 / architecture.hidden * (architecture.head_dim / 32) ** 0.5) ** 0.5
    shifts = gain * torch.stack([_shift(frequencies, head) for head in range(architecture.heads)])

    unshifted = gain * torch.eye(2 * waves)

    def on_waves(weight: Tensor) -> Tensor:
        return weight.view(architecture.heads, architecture.head_dim, -1)[:, : 2 * waves, : 2 * waves]

    for block in transformer.blocks:
        assert isinstance(block, Block)
        edit_values(block.attention.query.weight, lambda weight: on_waves(weight).copy_(shifts))
        edit_values(block.attention.key.weight, lambda weight: on_waves(weight).copy_(unshifted))


def _shift(frequencies: Tensor, head: int) -> Tensor:
    """Return the matrix that moves the waves by the head's offset."""
    turn = frequencies * (head // 2 + 1) * (1 if head % 2 else -1)
    cos, sin = turn.cos().diag(), turn.sin().diag()
    return torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
