from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import Model
from etude.files import shown
from etude.reporting.text import one_line


def command(
    model: Model,
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    format: Annotated[
        str,
        typer.Option(
            metavar="hf|peft|onnx",
            help="hf: a folder that `transformers` loads. peft: the adapter of a LoRA run. "
            "onnx: an encoder or a classifier.",
        ),
    ] = "hf",
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="fp32|bf16|fp16",
            help="The precision of the weights. By default that of the model, or of the base that it was "
            "trained from; for peft and onnx, fp32.",
        ),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", help="A sub-model of a BERT, as in layers=3,hidden=128,ffn=512,qkv=192."
        ),
    ] = None,
) -> None:
    """Write a model that stands on its own."""
    print(one_line(shown(api.export(model, destination, format=format, dtype=dtype, shape=shape))))
