from typing import Annotated

import typer

from etude import api


def command(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A recipe to print.")] = None,
) -> None:
    """List the recipes, or print one with every key explained."""
    print(api.recipes(name), end="")
