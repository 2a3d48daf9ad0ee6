"""Disposable arrays on disk: an entry that is missing or damaged is simply not found."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash
from safetensors.numpy import load, save

from .storage import home, replacing

CHECKSUM = 8
BLOCK = 4096
"""The smallest piece of a disk that a file takes."""


def _root() -> Path:
    return home() / "cache" / "features"


class Shelf:
    """One checksummed array per key, dated by its last use."""

    def __init__(self, name: str) -> None:
        self.folder = _root() / name

    def has(self, key: str) -> bool:
        return (self.folder / key).exists()

    def get(self, key: str) -> np.ndarray | None:
        path = self.folder / key
        try:
            with path.open("rb", buffering=0) as file:
                checksum, data = file.read(CHECKSUM), file.read()
            os.utime(path)
        except OSError:
            return None
        return load(data)["row"] if xxhash.xxh3_64_digest(data) == checksum else None

    def put(self, key: str, row: np.ndarray) -> None:
        data = save({"row": np.ascontiguousarray(row)})
        with replacing(self.folder / key) as temporary:
            temporary.write_bytes(xxhash.xxh3_64_digest(data) + data)
        _last_limit().unlink(missing_ok=True)


def _last_limit() -> Path:
    """Holds the limit of the last pruning, until an entry is added."""
    return _root() / ".limit"


def prune_shelves(limit_gb: float) -> None:
    """Delete the least recently used entries until all shelves together fit in `limit_gb`."""
    with suppress(FileNotFoundError):
        if _last_limit().read_bytes() == str(limit_gb).encode():
            return
    entries = []
    for folder in filter(Path.is_dir, _root().glob("*")):
        for entry in os.scandir(folder):
            with suppress(FileNotFoundError):
                stat = entry.stat()
                entries.append((stat.st_mtime, stat.st_size + -stat.st_size % BLOCK, entry.path))
    excess = sum(size for _, size, _ in entries) - limit_gb * 1e9
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        Path(path).unlink(missing_ok=True)
        excess -= size
    with suppress(OSError):
        _last_limit().write_text(str(limit_gb))
