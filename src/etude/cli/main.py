"""The `etude` command, and how its failures become exit statuses."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from typer.core import TyperGroup

from etude.addresses import redacted
from etude.cli import embed, evaluate, export, generate, predict, prepare, recipes, search, train
from etude.cli.exits import INTERRUPTED, status_of_pause
from etude.errors import EtudeError, PausedEarly
from etude.parallel.environment import collect_garbage_rarely, speaks
from etude.reporting.text import printable


@contextmanager
def _printable_usage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # their class is click's or typer's, by the version
        if isinstance(message := getattr(error, "message", None), str):
            vars(error)["message"] = printable(message)
        raise


class _Verbs(TyperGroup):
    """A usage error quotes the arguments, and a glob may have made those from any file's name."""

    def make_context(self, *arguments: Any, **options: Any) -> Any:
        with _printable_usage_errors():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: Any) -> Any:
        with _printable_usage_errors():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Verbs,
    name="etude",
    help="Train transformers: fast, exactly resumable, and at home with Hugging Face models.\n\n"
    "Start with: etude train gpt data.train=my.txt",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time to --help
)
app.command("train")(train.command)
app.command("prepare")(prepare.command)
app.command("eval")(evaluate.command)
app.command("generate")(generate.command)
app.command("predict")(predict.command)
app.command("embed")(embed.command)
app.command("export")(export.command)
app.command("search")(search.command)
app.command("recipes")(recipes.command)


def main() -> None:
    collect_garbage_rarely()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="etude")
    except PausedEarly as pause:
        _fail("Stopped before training began. The same command starts again.", status_of_pause(pause.reason))
    except EtudeError as error:
        _fail(f"Error: {error}", error.exit_status, everywhere=error.local)
    except OSError as error:  # a full disk, say
        _fail(f"Error: {error}", 1, everywhere=True)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _fail(message: str, status: int, everywhere: bool = False) -> None:
    if speaks() or everywhere:
        print(printable(redacted(message)), file=sys.stderr)
    sys.exit(status)
