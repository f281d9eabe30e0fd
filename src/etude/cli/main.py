"""The `etude` command, and how its failures become exit statuses."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_command

from etude.cli import completion, doctor_command, model_commands, run_commands
from etude.cli.arguments import Command
from etude.cli.run_commands import INTERRUPTED, pause_exit_status
from etude.distributed.environment import collect_garbage_rarely, is_rank_zero
from etude.errors import EtudeError, PausedEarly
from etude.utils.formatting import escape_controls
from etude.utils.urls import redact
from etude.version import __version__

_COMMANDS: dict[str, Callable[..., None]] = {
    "train": run_commands.train_command,
    "sweep": run_commands.sweep_command,
    "plan": run_commands.plan_command,
    "prepare": run_commands.prepare_command,
    "eval": model_commands.eval_command,
    "generate": model_commands.generate_command,
    "predict": model_commands.predict_command,
    "embed": model_commands.embed_command,
    "export": model_commands.export_command,
    "search": run_commands.search_command,
    "report": run_commands.report_command,
    "recipes": run_commands.recipes_command,
    "doctor": doctor_command.doctor_command,
}


@contextmanager
def _reword_usage_errors() -> Iterator[None]:
    """Escape usage errors, which quote what a glob may have made of any file's name, and advise on flags."""
    try:
        yield
    except Exception as error:  # their class is click's or typer's, by the version
        if isinstance(message := getattr(error, "message", None), str):
            from etude.config.other_trainers import advise_on

            flag = getattr(error, "option_name", "")
            if flag.startswith("--") and (advice := advise_on(flag[2:].replace("-", "_"))):
                message = f"{message.rstrip('.')}. {advice} Keys are given as key=value."
                vars(error)["possibilities"] = None
            vars(error)["message"] = escape_controls(message)
        raise


class _CommandGroup(TyperGroup):
    """The commands, with their usage errors reworded."""

    def make_context(self, *arguments: Any, **options: Any) -> Any:
        with _reword_usage_errors():
            return super().make_context(*arguments, **options)

    def invoke(self, ctx: Any) -> Any:
        with _reword_usage_errors():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_CommandGroup,
    name="etude",
    help="Train transformers: fast, exactly resumable, and at home with Hugging Face models.\n\n"
    "Start with: etude train gpt data.train=my.txt",
    no_args_is_help=True,
    add_completion=False,  # typer's own cannot complete after the sign in key=value
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time to --help
)
for name, command in _COMMANDS.items():
    app.command(name, cls=Command)(command)


def _print_version(given: bool) -> None:
    if given:
        print(f"etude {__version__}")
        raise typer.Exit


def _print_completion(shell: str | None) -> None:
    if shell is not None:
        print(completion.read_script(shell), end="")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    shell: Annotated[
        str | None,
        typer.Option(
            "--completion",
            metavar="|".join(completion.SHELLS),
            callback=_print_completion,
            help="Print the script with which that shell completes commands and keys.",
        ),
    ] = None,
) -> None:
    """Declare the options that take no command. Their callbacks do the work."""


def main() -> None:
    """Run the command line, and turn errors into a message and an exit status."""
    collect_garbage_rarely()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if sys.argv[1:2] == ["--complete"]:  # at each Tab, where typer's parsing would double the wait
        print(completion.answer(get_command(app), sys.argv[-1]))
        sys.exit(0)
    try:
        app(prog_name="etude")
    except PausedEarly as pause:
        status = pause_exit_status(pause.reason)
        _fail("Stopped before training began. The same command starts again.", status)
    except EtudeError as error:
        _fail(f"Error: {error}", error.exit_status, everywhere=error.local)
    except OSError as error:  # a full disk, say
        _fail(f"Error: {error}", 1, everywhere=True)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _fail(message: str, status: int, everywhere: bool = False) -> None:
    if is_rank_zero() or everywhere:
        print(escape_controls(redact(message)), file=sys.stderr)
    sys.exit(status)
