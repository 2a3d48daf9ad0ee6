"""Bound the caches that every run adds to."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..core.settings import Settings
from ..core.shelf import prune_shelves
from ..core.storage import home
from .files import discard

MODELS_KEPT = 10
GRACE_SECONDS = 24 * 3600
"""A converted model that is younger may be in use by another process."""


def mark_used(models: Iterable[Path]) -> None:
    for folder in models:
        folder.touch()


def prune_caches(settings: Settings) -> None:
    """Keep `cache_gb` of features, and the converted source models that were used last."""
    prune_shelves(settings.cache_gb)
    with suppress(FileNotFoundError):  # Another run is at it too.
        folders = filter(Path.is_dir, (home() / "cache" / "models").iterdir())
        dated = sorted(((folder.stat().st_mtime, folder) for folder in folders), reverse=True)
        for used, folder in dated[MODELS_KEPT:]:
            if time.time() - used > GRACE_SECONDS:
                discard(folder)
