"""The `etude doctor` command."""

import json

import typer

from etude import api
from etude.cli.arguments import Json


def doctor_command(as_json: Json = False) -> None:
    """Check this machine's devices and kernels, and print what a bug report needs."""
    checkup = api.doctor()
    print(json.dumps(checkup.as_dict()) if as_json else checkup)
    if not checkup.passed:
        raise typer.Exit(1)
