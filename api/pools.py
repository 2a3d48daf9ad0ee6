"""Indexing and searching a pool of captioned images."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from .arguments import PathArgument, SettingsArgument, as_settings

if TYPE_CHECKING:
    from ..index.search import Hit


def index(pool: PathArgument, settings: SettingsArgument = None, redo: bool = False) -> Path:
    """Bring the pool's index up to date, or with `redo` build it anew. Returns its folder."""
    from ..flows.once import index_pool
    from ..flows.request import pool_address

    return index_pool(pool_address(pool), as_settings(settings), redo)


def search(
    pool: PathArgument, text: str, k: int = 10, settings: SettingsArgument = None
) -> list[Hit]:
    """The `k` captions nearest to `text`, best first. The pool is indexed if it has not been."""
    from ..flows.request import pool_address
    from ..index.build import build_index
    from ..index.search import search_index

    settings = as_settings(settings)
    return search_index(build_index(pool_address(pool), settings), [text], k, settings)[0]
