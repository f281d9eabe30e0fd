"""Exporting an encoder or a task's model as ONNX, with the inputs and outputs of `transformers`' exports."""

import logging
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from etude.data.text.tokenizer import Tokenizer
from etude.errors import ModelError, first_line
from etude.hf.backend.model import HFModel
from etude.hf.convert import export_config
from etude.hf.download import CONFIG_FILE
from etude.hf.export_model import write_inherited_files
from etude.model.backbone import ModelInput
from etude.model.config import ENCODER
from etude.model.frozen import dequantize
from etude.model.heads import TaskNetwork
from etude.model.layout import Layout
from etude.model.lazy_weights import materialize
from etude.model.networks import Network
from etude.tasks.registry import TASKS
from etude.utils.files import to_json, write_files

_FILE = "model.onnx"
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_REFUSAL = "This model cannot be written as ONNX"
_TOLERANCE = 1e-3  # of the largest output


class _PaddedModel(nn.Module):
    """A network that takes padded [rows, length] inputs, and gives a task's logits or the hidden states."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        network, (rows, length) = self.network, input_ids.shape
        counts, causal = attention_mask.cumsum(dim=1), network.architecture.causal
        layout = Layout(rows, length, (counts - 1).clamp_min(0).flatten(), causal, segments=attention_mask)
        types = None if token_type_ids is None else token_type_ids.flatten()
        if isinstance(network, HFModel):
            typed = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
            return network.padded_outputs(input_ids=input_ids, attention_mask=attention_mask, **typed)
        if not isinstance(network, TaskNetwork):
            inputs = ModelInput(layout, input_ids.flatten(), types, None)
            return layout.pad(network.states(inputs, network.architecture.layers))
        per_token = TASKS[network.kind].per_token
        # A decoder's head reads the last real token of each row, and an encoder's the first.
        pooled = (counts < counts[:, -1:] if causal else counts < 1).sum(dim=1) + length * torch.arange(rows)
        inputs = ModelInput(layout, input_ids.flatten(), types, None if per_token else pooled)
        scores = network.outputs(inputs).values  # with one logit for two classes, as its stock class has
        return layout.pad(scores) if per_token else scores * network.task.scale + network.task.shift


def write_onnx(folder: Path, network: Network, tokenizer: Tokenizer, dtype: torch.dtype) -> None:
    """Write the graph, then check it in onnxruntime on another shape. On an error, discard the folder."""
    architecture, has_task = network.architecture, isinstance(network, TaskNetwork)
    if architecture.audio:
        raise ModelError("ONNX is for models that read text.")
    if (architecture.body != ENCODER and not has_task) or architecture.experts or network.cloze:
        raise ModelError(
            "ONNX is for encoders and for models with a task's head, without experts or a pattern."
        )
    # An attention bias that wants a gradient is traced with one kernel's strides, and lowered with another's.
    dequantize(network)
    model = _PaddedModel(materialize(network)).eval().requires_grad_(False)
    names = _INPUTS[: 3 if tokenizer.uses_token_types else 2]
    traced, checked = (
        dict(zip(names, _example_inputs(rows, length, tokenizer.vocab_size), strict=False))
        for rows, length in ((2, 5), (3, 7))
    )
    output = "logits" if has_task else "last_hidden_state"
    # Or checking a file would report to Microsoft. It is read once, when onnxruntime is first imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    folder.mkdir(exist_ok=True)
    _export(folder / _FILE, model, traced, output, architecture.context)
    _check_outputs(folder / _FILE, model, checked)
    if network.inheritance:
        write_inherited_files(folder, network.inheritance)
    tokenizer_files = tokenizer.with_max_length(network.seq_len).files()
    write_files(folder, {CONFIG_FILE: to_json(export_config(network))} | tokenizer_files)


def _example_inputs(rows: int, length: int, vocab_size: int) -> tuple[Tensor, ...]:
    ids = torch.randint(vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))
    return ids, (torch.arange(length) < length - torch.arange(rows)[:, None]).long(), torch.zeros_like(ids)


def _export(path: Path, model: _PaddedModel, inputs: dict[str, Tensor], output: str, context: int) -> None:
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("sequence", max=context)}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=[output],
                dynamic_shapes=[axes] * len(inputs),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(f"{_REFUSAL}: {first_line(error.__cause__ or error)}") from None
    assert program is not None
    program.save(path)


@torch.no_grad()
def _check_outputs(path: Path, model: nn.Module, inputs: dict[str, Tensor]) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    expected, feed = model(**inputs), {each.name: inputs[each.name].numpy() for each in session.get_inputs()}
    errors = (torch.from_numpy(session.run(None, feed)[0]) - expected).abs()
    error = float((errors[inputs["attention_mask"] > 0] if errors.ndim == 3 else errors).max())
    if not error <= _TOLERANCE * max(1.0, float(expected.abs().max())):
        raise ModelError(f"{_REFUSAL}: its outputs in onnxruntime are off by {error:.2g}.")
