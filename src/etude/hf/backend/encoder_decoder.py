"""For the transformers backend: encoder-decoders, with the fused loss and the library's own beam search."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from etude.hf.backend.head import adopt_linear_layers
from etude.hf.backend.loading import quiet_transformers, transformers_errors
from etude.hf.backend.model import HFModel
from etude.hf.backend.passes import Shortcuts
from etude.model.backbone import ModelInput
from etude.model.encoder_decoder import EncoderDecoder, EncoderDecoderInput
from etude.model.layers import Linear, OutputLayer, Projection
from etude.model.layout import select
from etude.model.networks import HeadOutput
from etude.model.transformer import Trace
from etude.tasks.replicas import replicas_share_weights

_TOKEN_FIELDS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id")


class HFEncoderDecoder(HFModel, EncoderDecoder):
    """T5, BART, Whisper or one of their relatives."""

    def __init__(self, model: Any, kind: str) -> None:
        super().__init__(model, kind)
        for stack in self._stacks:
            adopt_linear_layers(stack)
            stack.layerdrop = 0.0  # ranks that skipped different blocks would wait for each other forever
        for name, layer in model.named_modules():
            if name.endswith("DenseReluDense.wo") and type(layer) is Linear:
                layer.__class__ = _OverflowingLinear

    @property
    def text_model(self) -> nn.Module:
        return self.body

    @property
    def token_embedding(self) -> nn.Module:
        encoder, decoder = self._stacks
        return (decoder if self.architecture.audio else encoder).embed_tokens

    @property
    def start_id(self) -> int:
        return int(self._generation_fields()["decoder_start_token_id"])

    @property
    def target_context(self) -> int:
        return int(getattr(self.model.config, "max_target_positions", self.architecture.context))

    def block_groups(self) -> list[list[nn.Module]]:
        """Return the encoder's blocks, and then the decoder's."""
        return [list(stack.block if hasattr(stack, "block") else stack.layers) for stack in self._stacks]

    def describe_shortcuts(self, loaded: bool = True) -> str:
        return "On the transformers backend, with the fused loss"

    def outputs(self, inputs: ModelInput, trace: Trace | None = None) -> HeadOutput:
        assert isinstance(inputs, EncoderDecoderInput)
        (encoder, decoder), config = self._stacks, self.model.config
        source = self._source_arguments(inputs.source)
        hidden = decoder(
            input_ids=inputs.layout.pad(inputs.tokens),  # no token sees the padding after it
            encoder_hidden_states=encoder(**source).last_hidden_state,
            **({"encoder_attention_mask": source["attention_mask"]} if "attention_mask" in source else {}),
            use_cache=False,
        ).last_hidden_state
        hidden = select(inputs.layout.unpad(hidden), inputs.output_positions)
        if getattr(config, "scale_decoder_outputs", False):
            hidden = hidden * config.d_model**-0.5
        layer, bias = self.model.get_output_embeddings(), getattr(self.model, "final_logits_bias", None)
        return HeadOutput(hidden, layer if bias is None else _BiasedOutput(layer, bias[0]))

    def generate(self, source: ModelInput, **options: Any) -> list[list[int]]:
        from transformers import GenerationConfig

        fields = self._generation_fields() | options
        if "max_new_tokens" in options:
            fields.pop("max_length", None)
        # Whisper reads these from its arguments, and only then detects no language of its own.
        arguments = {name: fields.pop(name) for name in ("language", "task") if fields.get(name)}
        if fields.get("num_beams", 1) > 1 and fields.get("use_cache", True) and not self.architecture.audio:
            fields.pop("cache_implementation", None)
            arguments["past_key_values"] = _cache_for_beams()
        with transformers_errors():
            self.model.generation_config = GenerationConfig.from_dict(fields)
        with quiet_transformers(), warnings.catch_warnings(action="ignore"):
            written = self.model.generate(
                **self._source_arguments(source), **arguments, synced_gpus=replicas_share_weights()
            )
        self.model.generation_config = GenerationConfig()  # it refuses to save some that it can use
        return list(written.tolist())

    @property
    def _stacks(self) -> tuple[Any, Any]:
        return self.body.encoder, self.body.decoder

    def _find_shortcuts(self) -> Shortcuts:
        return Shortcuts()

    def _generation_fields(self) -> dict[str, Any]:
        own: Mapping[str, Any] = {name: getattr(self.model.config, name, None) for name in _TOKEN_FIELDS}
        given = (*own.items(), *self.generation.items())
        return {name: value for name, value in given if value is not None and name != "_from_model_config"}

    def _source_arguments(self, source: ModelInput) -> dict[str, Tensor]:
        padded = source.layout.pad(source.tokens)
        if self.architecture.audio:
            return {"input_features": padded.transpose(1, 2)}
        real = source.layout.pad(torch.ones_like(source.tokens))
        return {
            "input_ids": padded.masked_fill(real == 0, self.model.config.pad_token_id),
            "attention_mask": real,
        }


class _BiasedOutput(OutputLayer):
    """An output layer with the bias that BART and Marian keep apart from it."""

    def __init__(self, layer: OutputLayer, bias: Tensor) -> None:
        nn.Module.__init__(self)  # it has no weights of its own
        self.layer, self.offsets = layer, bias

    def forward(self, input: Tensor) -> Tensor:
        logits: Tensor = self.layer(input)
        return logits + self.offsets

    def projection(self, hidden: Tensor) -> Projection:
        return self.layer.projection(hidden)._replace(bias=self.offsets)


def _cache_for_beams() -> Any:
    """Return a cache that does not copy a source's keys between its beams, since all have the same."""
    from transformers import DynamicCache, EncoderDecoderCache

    of_sources = DynamicCache()
    of_sources.reorder_cache = lambda beams: None
    return EncoderDecoderCache(DynamicCache(), of_sources)


class _OverflowingLinear(Linear):
    """The last layer of a T5 block's MLP, whose outputs are too large for fp16, and so are made in fp32.

    The guard is around the whole call, since LoRA and frozen weights each give the layer another `forward`.
    """

    def __call__(self, x: Tensor) -> Any:
        device = x.device.type
        if not (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16):
            return super().__call__(x)
        with torch.autocast(device, enabled=False):
            return super().__call__(x.float())
