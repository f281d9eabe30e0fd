import json
import os
import re
from functools import partial
from typing import Annotated

import typer

from etude import api
from etude.cli.arguments import Json, Overrides, Recipe, settings_from
from etude.errors import ConfigError


def command(
    recipe: Recipe,
    overrides: Overrides = None,
    devices: Annotated[
        int | None, typer.Option(help="Plan for this many devices, with a process on each.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The memory of each, such as 80GB.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda|mps", help="Their kind. It need not be here.")
    ] = None,
    tflops: Annotated[float | None, typer.Option(help="The peak TFLOP/s of each.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Plan a run that would replace the one there.")
    ] = False,
    as_json: Json = False,
) -> None:
    """What train would do: parameters, tokens, steps, memory, disk, time and an example. Trains nothing."""
    machine = {"devices": devices, "memory": memory, "device": device, "tflops": tflops}
    try:
        plan = api.plan(recipe, overwrite=overwrite, machine=machine, **settings_from(overrides))
    except ConfigError as error:
        error.args = (re.sub(r"(?m)^machine\.(\w+)=", r"--\1 ", str(error)),)
        raise
    if as_json:
        print(json.dumps(plan.as_dict()))
    else:  # which leaves the colour out of a file
        typer.echo(plan.text(str if os.environ.get("NO_COLOR") else partial(typer.style, fg="green")))
