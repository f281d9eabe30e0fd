"""Any other causal or masked `transformers` architecture, run padded and with its own head."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from etude.errors import ModelError
from etude.hub.adapter_config import adapted_architecture, explaining_failure, their_config
from etude.hub.task_config import CLASS_ENDINGS
from etude.hub.tensor_files import LazyTensor, open_weights
from etude.model.inputs import Inputs
from etude.model.labellers import Labeller
from etude.model.layout import Layout, select
from etude.model.memory import Memory
from etude.model.networks import Network, Outputs, OwnNetwork, TokenPredictor
from etude.model.task import CHOICE, CLASSIFICATION, TASK_KINDS
from etude.model.transformer import Trace
from etude.ops.cross_entropy import TokenLoss, cross_entropy

# What `transformers` may make beyond a folder's weights: a new head; masks and tables of positions.
_SPARE_PARAMETERS = 2**24
_SPARE_BUFFERS = 2**28


class Adapter(Network):
    """It cannot keep packed documents apart, and has no key-value cache."""

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__()
        self.model, self.kind = model, kind
        self._describe()

    @staticmethod
    def from_config(config: Mapping[str, Any], kind: str) -> "Adapter":
        with explaining_failure():
            theirs = their_config(config)
            return _wrapped(_auto_class(kind, theirs).from_config(theirs, dtype=torch.float32), kind)

    @staticmethod
    def from_folder(folder: Path, config: Mapping[str, Any], kind: str) -> tuple["Adapter", list[str]]:
        """With the names of the weights that the folder lacks, or has for other labels."""
        check_size(config, kind, open_weights(folder))
        with explaining_failure():
            theirs = their_config(config)
            model, loading = _auto_class(kind, theirs).from_pretrained(
                folder,
                config=theirs,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=kind in TASK_KINDS,
                trust_remote_code=False,
            )
        _check_depth(model, loading["unexpected_keys"])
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

    @property
    def token_table(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def repeated_blocks(self) -> Iterable[nn.Module]:
        return self.blocks

    def states(self, inputs: Inputs, depth: int) -> Tensor:
        return inputs.layout.unpad(self._padded_states(inputs)[depth])

    def traced(self, inputs: Inputs, trace: Trace) -> Trace:
        trace.states += map(inputs.layout.unpad, self._padded_states(inputs))
        return trace

    def outputs(self, inputs: Inputs, trace: Trace | None = None) -> Outputs:
        arguments = self._padded(inputs.tokens, inputs.layout, inputs.types)
        result = self._run(arguments, output_hidden_states=trace is not None)
        if trace:
            trace.states += map(inputs.layout.unpad, result.hidden_states)
        by_row = self.kind in (CLASSIFICATION, CHOICE)
        return Outputs(result.logits if by_row else select(inputs.layout.unpad(result.logits), inputs.read))

    def padded_outputs(self, **arguments: Tensor) -> Tensor:
        """For a graph that serves it: a task's logits, or else the last hidden states."""
        if not isinstance(self, Labeller):
            return self.body(**arguments).last_hidden_state
        return self._run(arguments).logits * self.task.scale + self.task.shift

    def _padded_states(self, inputs: Inputs) -> tuple[Tensor, ...]:
        arguments = self._padded(inputs.tokens, inputs.layout, inputs.types)
        return self.body(**arguments, output_hidden_states=True).hidden_states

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
        with explaining_failure():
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
        self,
        tokens: Tensor,
        layout: Layout,
        targets: Tensor,
        scored: Tensor | None = None,
        memory: Memory | None = None,
    ) -> TokenLoss:
        assert memory is None
        return cross_entropy(self.logits(tokens, layout, scored), targets)


class _AdaptedLabeller(Adapter, Labeller):
    @property
    def output_layer(self) -> nn.Linear:
        layers = self.model.named_modules()
        return [layer for name, layer in layers if isinstance(layer, nn.Linear) and ".lora." not in name][-1]


def check_size(config: Mapping[str, Any], kind: str, tensors: Mapping[str, LazyTensor]) -> None:
    """`transformers` makes all that a config describes, and only then says what the weights lacked."""
    with explaining_failure(), torch.device("meta"), torch.random.fork_rng([]):
        theirs = their_config(config)
        model = _auto_class(kind, theirs).from_config(theirs)
    saved = sum(math.prod(tensor.shape) for tensor in tensors.values())
    parameters, buffers = (sum(map(Tensor.numel, own)) for own in (model.parameters(), model.buffers()))
    # A language model's head may be as large as all the rest, and quantised weights lie several to a value.
    factor = 32 if config.get("quantization_config") else 2
    if parameters > factor * saved + _SPARE_PARAMETERS or buffers > saved + _SPARE_BUFFERS:
        raise ModelError(
            f"Its config implies {parameters + buffers:,} values, but the weights have {saved:,}."
        )


def _check_depth(model: Any, unused: Iterable[str]) -> None:
    """A config with too few layers would silently give the lower part of the model."""
    lists = {
        name: len(own) for name, own in model.base_model.named_modules() if isinstance(own, nn.ModuleList)
    }
    for name in sorted(unused):
        found = re.match(r"(.+?)\.(\d{1,9})\.", name.removeprefix(f"{model.base_model_prefix}."))
        if found and found[1] in lists:
            spare = getattr(model.config, "num_nextn_predict_layers", 0)  # which are never run
            if int(found[2]) >= lists[found[1]] + (spare if isinstance(spare, int) else 0):
                raise ModelError(
                    f"The weights have {name}, but config.json gives only {lists[found[1]]} layers."
                )


def _wrapped(model: Any, kind: str) -> Adapter:
    if kind == OwnNetwork.kind:
        return Adapter(model, kind)
    return _AdaptedLabeller(model, kind) if kind in TASK_KINDS else _AdaptedPredictor(model, kind)


def _auto_class(kind: str, config: Any) -> Any:
    import transformers

    if kind == CHOICE and type(config) not in transformers.MODEL_FOR_MULTIPLE_CHOICE_MAPPING:
        kind = CLASSIFICATION
    endings = {"causal": "ForCausalLM", OwnNetwork.kind: "", **CLASS_ENDINGS}
    return getattr(transformers, "AutoModel" + endings.get(kind, "ForMaskedLM"))
