"""Progress of long loops, for whichever interface is listening."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Listener = Callable[[str, int, int], None]
"""Called with a description of the work, the steps done and the steps in all."""

_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening(listener: Listener) -> Generator[None]:
    """Send the progress of the work inside the block to `listener` too."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def track(steps: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Yield `steps`, reporting each one once it is done."""
    for done, step in enumerate(steps, start=1):
        yield step
        for listener in _listeners.get():
            listener(description, done, total)
