"""Hand independent pieces of work to whoever is able to spread them over machines."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""Like `map`, for a picklable function and pieces. Results are left in the shared home."""

_mapper: ContextVar[Mapper | None] = ContextVar("mapper", default=None)


@contextmanager
def spreading(mapper: Mapper) -> Generator[None]:
    """Inside the block, index parts and batches of downloads go through `mapper`."""
    token = _mapper.set(mapper)
    try:
        yield
    finally:
        _mapper.reset(token)


def current_mapper() -> Mapper | None:
    return _mapper.get()
