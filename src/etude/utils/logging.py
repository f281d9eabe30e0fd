"""Notes, warnings and progress: `logger.info(...)`, `logger.warning(...)` and `report_progress(...)`.

Where they go depends on the command that is running, so the handlers are held in a context variable. Two
commands in two threads each have their own, and a thread that works for a command must run in a copy of its
context (`contextvars.copy_context`). Records also reach handlers that the user adds to the `etude` logger.
They do not propagate to the root logger, whose handlers would print each line a second time.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from etude.utils.urls import redact

WITHHELD = "[withheld]"

Item = TypeVar("Item")
ProgressCallback = Callable[[str, int, int], None]  # the task, how much is done, and the total (0 if unknown)


@dataclass(frozen=True)
class _Scope:
    """Where the current command's records and progress go."""

    handlers: tuple[logging.Handler, ...] = ()
    reaches_user_handlers: bool = True
    rewordings: list[Callable[[str], str]] = field(default_factory=list)
    show_progress: ProgressCallback = lambda task, done, total: None
    check_cancelled: Callable[[], None] = lambda: None


_scope = ContextVar("log_scope", default=_Scope())  # noqa: B039  only a command's own scope is changed
_confidential_blocks: list[bool] = []  # not in the scope, which the threads that read files do not inherit


class _ScopedLogger(logging.LoggerAdapter[logging.Logger]):
    """Redacts each message before its record is made, and hands the record to the scope's handlers.

    They are called directly, so that `logging.disable` or a `dictConfig` in the user's program cannot keep a
    warning from the terminal or from a run's history.
    """

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        scope, text = _scope.get(), reword(str(msg) % args if args else str(msg))
        file, line, function, _ = self.logger.findCaller(stacklevel=2)
        record = self.logger.makeRecord(self.logger.name, level, file, line, text, (), None, function)
        for handler in scope.handlers:
            if level >= handler.level:
                handler.handle(record)
        if scope.reaches_user_handlers and self.isEnabledFor(level):
            self.logger.handle(record)


logger = _ScopedLogger(logging.getLogger("etude"))
logger.logger.propagate = False
logger.logger.addHandler(logging.NullHandler())  # without one, `logging` would print warnings to stderr


class MessageHandler(logging.Handler):
    """A handler that passes the text of each record, by default of each warning, to a function."""

    def __init__(self, take: Callable[[str], object], level: int = logging.WARNING) -> None:
        super().__init__(level)
        self._take = take

    def emit(self, record: logging.LogRecord) -> None:
        """Pass the record's text to the function."""
        self._take(record.getMessage())


@contextmanager
def _use_scope(scope: _Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def command_scope(*handlers: logging.Handler) -> AbstractContextManager[None]:
    """Log to these handlers within the block, and to none of an enclosing command's."""
    return _use_scope(_Scope(handlers))


def log_to(handler: logging.Handler) -> AbstractContextManager[None]:
    """Log to this handler too within the block."""
    scope = _scope.get()
    return _use_scope(replace(scope, handlers=(*scope.handlers, handler)))


def silenced(active: bool = True) -> AbstractContextManager[None]:
    """Drop notes, warnings and progress within the block, as for work that was reported the first time."""
    scope = _Scope(reaches_user_handlers=False, rewordings=_scope.get().rewordings)
    return _use_scope(scope) if active else nullcontext()


def add_rewording(rewording: Callable[[str], str]) -> None:
    """Pass every later message of this command through `rewording`, to call a file what the user calls it."""
    _scope.get().rewordings.append(rewording)


def reword(message: str) -> str:
    """Return the message as the user may see it: reworded for this command, and without credentials."""
    for rewording in _scope.get().rewordings:
        message = rewording(message)
    return redact(message)


def report_progress(task: str, done: int, total: int) -> None:
    """Show how far a task outside the training steps has come. A `total` of 0 means that it is unknown.

    Within `cancellable`, this is also where the task is stopped.
    """
    scope = _scope.get()
    scope.show_progress(task, done, total)
    scope.check_cancelled()


def progress_to(show: ProgressCallback) -> AbstractContextManager[None]:
    """Send progress to `show` within the block."""
    return _use_scope(replace(_scope.get(), show_progress=show))


def progress_as_part(start: int, size: int, whole: int) -> AbstractContextManager[None]:
    """Show the block's progress as the stretch from `start` to `start + size` of a task of size `whole`."""
    show = _scope.get().show_progress
    return progress_to(lambda task, done, total: show(task, start + size * done // max(1, total), whole))


def cancellable(check: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `check`, which raises to stop the work, at each report of progress within the block."""
    return _use_scope(replace(_scope.get(), check_cancelled=check))


def keep_scope(items: Iterable[Item]) -> Iterator[Item]:
    """Return an iterator that makes each item in the present scope, whenever and in any thread it is read."""
    context, iterator = copy_context(), iter(items)
    end: Any = object()

    def read() -> Iterator[Item]:
        while (item := context.run(next, iterator, end)) is not end:
            yield item

    return read()


@contextmanager
def confidential(active: bool) -> Iterator[None]:
    """Keep the user's data out of the messages made within the block, as `data.confidential` asks."""
    _confidential_blocks.append(active)
    try:
        yield
    finally:
        _confidential_blocks.remove(active)


def quote_data(sample: str) -> str:
    """Return a piece of the user's data for use in a message, or a placeholder if it is confidential."""
    return WITHHELD if True in _confidential_blocks else sample
