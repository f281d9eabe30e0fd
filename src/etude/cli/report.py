from typing import Annotated

import typer

from etude import api
from etude.files import shown
from etude.reporting.text import one_line


def command(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Run folders, or folders of them. Default: all in runs/."),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            help="The file to write. Default: a run's report.html, or comparison.html beside the runs."
        ),
    ] = None,
) -> None:
    """Write a run's page, or one that compares runs, and print its path."""
    print(one_line(shown(api.report(*runs or (), output=output))))
