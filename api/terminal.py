"""How the command line shows logs and progress. Both go to stderr; results go to stdout."""

import errno
import logging
import os
import time
from collections.abc import Generator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TaskID

from ..core.errors import UserError
from ..core.progress import listening
from ..core.storage import home

QUIET_SECONDS = 15
"""Where there is no terminal to draw a bar on, a line is written this often."""
NO_SPACE = (
    *map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)),
    *("database or disk is full", "disk I/O error"),
)
"""By their text, since safetensors, torch and SQLite each raise an error of their own."""

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def as_text(text: object) -> str:
    """File names and captions must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in str(text))


def follows_interrupt(error: BaseException | None) -> bool:
    """Whether Ctrl-C came first. At some moments Prefect fails in handling it."""
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def one_line(error: BaseException) -> str | None:
    """What to say of an error that the user can mend. None for a bug, which needs its traceback."""
    said = f"{error} {error.__cause__ or error.__context__}"
    if full := next((text for text in NO_SPACE if text in said), None):
        return (
            f"A file could not be written ({full}): free some space, for the output and for "
            f"{home()}, and run the command again."
        )
    return " ".join(as_text(error).splitlines()) if isinstance(error, UserError | OSError) else None


class LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Prefect's account of a failure is kept for its UI; the command reports it once.
        if not record.name.startswith("prefect"):
            warning = "warning: " * (record.levelno >= logging.WARNING)
            console.print(warning + as_text(self.format(record)))


class _Bars:
    def __init__(self) -> None:
        self.progress = Progress(
            console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self.tasks: dict[str, TaskID] = {}
        self.written = time.monotonic()

    def __call__(self, description: str, done: int, total: int) -> None:
        if description not in self.tasks:
            self.tasks[description] = self.progress.add_task(description)
        self.progress.update(self.tasks[description], completed=done, total=total)
        if done >= total:
            self.progress.remove_task(self.tasks.pop(description))
        elif not console.is_terminal and time.monotonic() - self.written > QUIET_SECONDS:
            self.written = time.monotonic()
            console.print(f"{description}: {done / total:.0%}")


@contextmanager
def showing_work() -> Generator[None]:
    root, handler, bars = logging.getLogger(), LogLines(), _Bars()
    handler.setFormatter(logging.Formatter())
    logging.getLogger("domainbridge").setLevel(logging.INFO)
    root.addHandler(handler)
    try:
        with bars.progress, listening(bars):
            yield
    finally:
        root.removeHandler(handler)
