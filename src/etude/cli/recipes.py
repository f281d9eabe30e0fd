import json
from typing import Annotated

import typer

from etude import api
from etude.errors import ConfigError


def command(
    name: Annotated[
        str | None, typer.Argument(metavar="[RECIPE]", help="A built-in recipe, or a YAML file, to print.")
    ] = None,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print a JSON Schema of recipe files, for an editor.")
    ] = False,
) -> None:
    """List the recipes, or print one with every key explained."""
    if not schema:
        print(api.recipes(name), end="")
        return
    if name is not None:
        raise ConfigError(f"One schema serves every recipe. Leave out {name}.")
    from etude.workflows.recipe_schema import recipe_schema

    print(json.dumps(recipe_schema(), indent=1))
