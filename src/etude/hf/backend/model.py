"""The transformers backend: any causal or masked architecture that Etude has no native family for.

It runs the `transformers` model itself, with whichever of Etude's shortcuts `probe.py` finds to give
the plain result: Etude's attention, the fused loss and a cache.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from etude.errors import ModelError
from etude.hf.backend.attention import install_attention
from etude.hf.backend.head import adopt_output_layer, read_logits, without_output_layer
from etude.hf.backend.loading import (
    LoadReport,
    build_hf_model,
    check_reads_text_alone,
    find_text_model,
    is_multimodal,
    load_hf_model,
    read_backend_config,
    transformers_errors,
)
from etude.hf.backend.passes import Passes, Shortcuts
from etude.hf.backend.probe import ATTENTION, CACHE, FUSED_LOSS, find_experts_per_token, find_shortcuts
from etude.model.backbone import (
    Backbone,
    Capabilities,
    ModelInput,
    ModelOutput,
    report_aux_losses,
    wants_aux_losses,
)
from etude.model.cache import Cache
from etude.model.config import CTC, SEQ2SEQ, SPEECH_SEQ2SEQ
from etude.model.experts import RouterLosses, router_losses
from etude.model.heads import TaskNetwork
from etude.model.layers import OutputLayer
from etude.model.layout import select
from etude.model.lazy_weights import get_source, has_source, swap_values
from etude.model.networks import HeadOutput, NativeNetwork, Network, TokenPredictor
from etude.model.transformer import Trace
from etude.ops.cross_entropy import TokenLoss
from etude.tasks.choice import MULTIPLE_CHOICE
from etude.tasks.registry import TASKS
from etude.utils.logging import logger

_DEFERRED = "loading a tensor at a time"


class HFModel(Network):
    """A `transformers` model as a network, and as that network's `Backbone`."""

    read_whole = False  # whether loading it took all of its weights into memory at once

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__()
        self.model, self.kind = model, kind
        self._read_config()
        self.shortcuts = shortcuts = self._find_shortcuts()
        if shortcuts.attention:
            install_attention(self.text_model)
        self._passes = Passes(model, shortcuts)
        self.capabilities = Capabilities(
            kv_cache=shortcuts.kv_cache,
            tree_layouts=shortcuts.kv_cache,  # which shows that tokens meet nowhere but in attention
            shared_prefixes=shortcuts.kv_cache and not shortcuts.routers,
            separate_head=shortcuts.separate_head,
            own_cache=shortcuts.own_cache,
            router_losses=shortcuts.routers,
        )

    @staticmethod
    def wrap(model: Any, kind: str) -> "HFModel":
        """Wrap a `transformers` model in the subclass that suits its kind of head."""
        from etude.hf.backend.encoder_decoder import HFEncoderDecoder  # these two subclass this
        from etude.hf.backend.wave_encoder import HFWaveEncoder

        own = {NativeNetwork.kind: HFModel, CTC: HFWaveEncoder} | dict.fromkeys(
            (SEQ2SEQ, SPEECH_SEQ2SEQ), HFEncoderDecoder
        )
        return own.get(kind, HFTaskModel if kind in TASKS else _HFLanguageModel)(model, kind)

    @staticmethod
    def from_config(config: Mapping[str, Any], kind: str) -> "HFModel":
        """Build a model whose weights a checkpoint is to fill."""
        model = build_hf_model(config, kind)
        with transformers_errors():
            return HFModel.wrap(model, kind)

    @staticmethod
    def from_saved(
        opened: AbstractContextManager[Path], config: Mapping[str, Any], kind: str
    ) -> tuple["HFModel", LoadReport]:
        """Load a saved model, and report the tensors that did not match.

        Its folder may be temporary, and is kept until the deferred weights have been read.
        """
        model, report, read_whole = load_hf_model(opened, config, kind)
        if is_multimodal(config) and not find_shortcuts(model.config.to_dict(), "causal", True).probed:
            check_reads_text_alone(model)
        network = HFModel.wrap(model, kind)
        network.read_whole = read_whole
        if isinstance(network, TaskNetwork):  # a run may draw it anew, for other labels
            _read_now(list(network.output_layer.parameters()))
        logger.info(network.describe_shortcuts())
        return network, network.complete(report)

    def complete(self, report: LoadReport) -> LoadReport:
        """Fill in any weights that a model may be saved without, and return the report without those."""
        return report

    @property
    def hf_model(self) -> Any:
        return self.model

    @property
    def backbone(self) -> Backbone:
        return self

    @property
    def body(self) -> Any:
        return self.model.base_model

    @property
    def token_embedding(self) -> nn.Module:
        return self.model.get_input_embeddings()

    @property
    def text_model(self) -> nn.Module:
        """The body without its parts for images or sound."""
        return find_text_model(self.model)

    def block_groups(self) -> list[list[nn.Module]]:
        """Return the text model's first list of modules, which is taken to be its blocks."""
        lists = (module for module in self.text_model.modules() if isinstance(module, nn.ModuleList))
        return [list(next(lists, ()))]

    def vocabulary_tensors(self) -> list[Tensor]:
        output = self.model.get_output_embeddings()
        return [self.model.get_input_embeddings().weight, *(output.parameters() if output else ())]

    def describe_shortcuts(self, loaded: bool = True) -> str:
        """Return a line on the shortcuts that it takes, and one with the reason for each of the others.

        Only a model that was `loaded` from its files can tell how that went.
        """
        found, declined = self.shortcuts, list(self.shortcuts.declined)
        taken = {
            ATTENTION: found.attention,
            FUSED_LOSS: found.logit_rule is not None,
            CACHE: found.kv_cache or found.own_cache,
            _DEFERRED: loaded and not self.read_whole,
        }
        if loaded and not taken[_DEFERRED]:
            declined.append((_DEFERRED, "transformers reads all of this model's weights at once"))
        names = ", ".join(name for name, is_taken in taken.items() if is_taken) or "none"
        lines = [f"  Without {name}: {reason}" for name, reason in declined]
        return "\n".join([f"Shortcuts on the transformers backend: {names}", *lines])

    def forward(self, inputs: ModelInput, cache: Cache | None = None) -> ModelOutput:
        """Return the body's last hidden states at the output positions."""
        [hidden], losses = self._run(self.body, lambda result: [result.last_hidden_state], inputs, cache)
        return ModelOutput(select(hidden, inputs.output_positions), inputs.layout, losses)

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        rule, traced = self.shortcuts.logit_rule, trace is not None
        with ExitStack() as stack:
            read = stack.enter_context(without_output_layer()) if rule else []

            def pick(result: Any) -> list[Tensor]:
                return [
                    read.pop() if rule else read_logits(result),
                    *(result.hidden_states if traced else ()),
                ]

            if self._pools_rows:
                arguments = self._passes.padded_arguments(inputs)
                values, *padded = pick(self._run_with_head(**arguments, output_hidden_states=traced))
                states = list(map(inputs.layout.unpad, padded))
            else:
                (values, *states), _ = self._run(self.model, pick, inputs, output_hidden_states=traced)
                values = select(values, inputs.output_positions)
        if trace:
            trace.states += states
        return rule.apply(self.model, values) if rule else HeadOutput(values)

    def apply_head(self, hidden: Tensor) -> HeadOutput:
        assert self.shortcuts.separate_head and self.shortcuts.logit_rule
        return self.shortcuts.logit_rule.apply(self.model, hidden)

    def traced(self, inputs: ModelInput, trace: Trace) -> Trace:
        trace.states += self._hidden_states(inputs, lambda result: result.hidden_states)
        return trace

    def states(self, inputs: ModelInput, depth: int) -> Tensor:
        return self._hidden_states(inputs, lambda result: [result.hidden_states[depth]])[0]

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

    def refuse_saved_quantization(self) -> None:
        """Raise if its weights are in another library's quantized format, in which they can only be run."""
        packed = any(
            type(each) is not nn.Parameter or not each.is_floating_point() for each in self.parameters()
        )
        if packed and getattr(self.model.config, "quantization_config", None):
            raise ModelError(
                "It was saved quantized, so it can be run, but not trained or exported. Take the model that "
                "it was made from. model.quantize=nf4 trains that one in as little memory."
            )

    def drop_router_losses(self) -> None:
        """Have a mixture of experts train without its routers' losses."""
        self.shortcuts = replace(self.shortcuts, routers=False)
        self.capabilities = replace(self.capabilities, router_losses=False)

    def allow_frozen_dropout_on_mps(self) -> None:
        # On MPS, PyTorch's attention refuses dropout if no input needs a gradient, as in a frozen block.
        if not self.shortcuts.attention and not all(
            parameter.requires_grad for parameter in self.parameters()
        ):
            self.model.set_attn_implementation("eager")

    def grow(self, vocab_size: int) -> None:
        """Add rows for new tokens to the embedding and the output layer."""
        _read_now(self.vocabulary_tensors())
        self.model.resize_token_embeddings(vocab_size, mean_resizing=False)
        self._read_config()

    def _read_config(self) -> None:
        self.architecture = read_backend_config(self.model.config.to_dict())
        adopt_output_layer(self.model)
        if output := self._output_layer():
            output.is_output = True  # for the optimizer, which treats it apart from the blocks' matrices

    def _output_layer(self) -> Any:
        return self.model.get_output_embeddings()

    @property
    def _pools_rows(self) -> bool:
        """Whether a row is one example with one result, which the head finds in the padded batch."""
        return self.kind in TASKS and not TASKS[self.kind].per_token

    def _find_shortcuts(self) -> Shortcuts:
        if self._pools_rows:
            return Shortcuts(declined=((ATTENTION, "its head reads padded rows"),))
        return find_shortcuts(self.model.config.to_dict(), self.kind, self.architecture.causal)

    def _hidden_states(self, inputs: ModelInput, pick: Callable[[Any], Sequence[Tensor]]) -> list[Tensor]:
        return self._run(self.body, pick, inputs, output_hidden_states=True)[0]

    def _run_with_head(self, **arguments: Any) -> Any:
        if type(self.model).__name__.endswith(MULTIPLE_CHOICE.stock_class):  # a row has one choice
            arguments = {name: v[:, None] if isinstance(v, Tensor) else v for name, v in arguments.items()}
        return self.model(**arguments)

    def _run(
        self,
        module: nn.Module,
        pick: Callable[[Any], Sequence[Tensor]],
        inputs: ModelInput,
        cache: Cache | None = None,
        **options: bool,
    ) -> tuple[list[Tensor], list[RouterLosses]]:
        """Return what `pick` takes from the module's result, as [tokens, ...], and the routers' losses."""
        routed, routers = self.shortcuts.routers and wants_aux_losses(self), 0

        def call(arguments: dict[str, Any]) -> list[Tensor]:
            nonlocal routers
            result = module(**arguments, **options, **({"output_router_logits": True} if routed else {}))
            shape = arguments["input_ids"].shape
            by_router = [each.reshape(*shape, -1) for each in result.router_logits] if routed else []
            routers = len(by_router)
            return [*by_router, *pick(result)]

        sharded = any(hasattr(block, "reshard") for block in self.blocks[:1])
        results, losses = self._passes.run(call, inputs, cache, sharded), []
        for logits in map(Tensor.float, results[:routers]):
            chosen = logits.topk(find_experts_per_token(self.model) or 1).indices
            losses.append(router_losses(logits, logits.softmax(dim=1), chosen, inputs.layout))
        report_aux_losses(self, losses)
        return results[routers:], losses


class _HFLanguageModel(HFModel, TokenPredictor):
    def plain_output_layer(self) -> OutputLayer | None:
        rule = self.shortcuts.logit_rule
        return self.model.get_output_embeddings() if rule and not rule.cap else None

    def loss(self, *arguments: Any, **options: Any) -> TokenLoss:
        if self.shortcuts.looks_ahead:
            raise ModelError(
                f"This {self.model.config.model_type} model is not causal: it would see the tokens that it "
                "is to predict. If its config.json has is_decoder, causal or is_causal, set that to true."
            )
        return super().loss(*arguments, **options)


class HFTaskModel(HFModel, TaskNetwork):
    """A `transformers` model with the head of a labelling task."""

    @property
    def output_layer(self) -> nn.Linear:
        layers = self.model.named_modules()
        return [layer for name, layer in layers if isinstance(layer, nn.Linear) and ".lora." not in name][-1]

    def padded_outputs(self, **arguments: Tensor) -> Tensor:
        return read_logits(self._run_with_head(**arguments)) * self.task.scale + self.task.shift

    def _output_layer(self) -> Any:
        return self.output_layer


def _read_now(parameters: Sequence[Any]) -> None:
    """Give these parameters their values, if they are deferred and have a source."""
    for parameter in parameters:
        if parameter.is_meta and has_source(parameter):
            swap_values(parameter, get_source(parameter)().to(parameter.dtype, copy=True))
