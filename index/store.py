"""The files of one pool's indexes, each named by what it was made from and made only once."""

import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from ..core.errors import UserError
from ..core.storage import home, key_of, read_json, write_json
from .files import local_stamp

FORMAT = 1
"""Raise it only when stored files can no longer be read: every pool is then indexed again."""
GRACE_SECONDS = 24 * 3600
"""What no index needs is kept this long, for searches and builds that are under way."""


@dataclass(frozen=True)
class Store:
    """A file counts once it has a receipt, which holds its checksum and its maker's findings."""

    folder: Path

    @classmethod
    def of(cls, location: str) -> "Store":
        return cls(home() / "indexes" / f"v{FORMAT}-{key_of(location)}")

    def lock(self, name: str) -> FileLock:
        (self.folder / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / "locks" / name)

    def receipt(self, name: str) -> dict[str, Any] | None:
        """None if the file is missing or damaged. It is read only if it has been touched."""
        path, slip = self.folder / name, self.folder / f"{name}.json"
        with suppress(FileNotFoundError, UserError):
            receipt, stamp = read_json(slip), local_stamp(path)
            if receipt["stamp"] == stamp:
                return receipt
            if receipt["checksum"] == _checksum(path):
                write_json(slip, receipt | {"stamp": stamp})
                return receipt
        return None

    def make(self, name: str, write: Callable[[Path], dict[str, Any] | None]) -> dict[str, Any]:
        """The receipt of `name`, calling `write` if need be, on a path that outlives a crash."""
        with self.lock(name):
            if not (receipt := self.receipt(name)):
                partial = self.folder / f"{name}.partial"
                receipt = (write(partial) or {}) | {"checksum": _checksum(partial)}
                receipt["stamp"] = local_stamp(partial.replace(self.folder / name))
                write_json(self.folder / f"{name}.json", receipt)
        return receipt

    def prune(self, needed: Iterable[str]) -> None:
        """Delete the files that are neither `needed` nor recent."""
        kept = {name.partition(".")[0] for name in needed}
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if path.is_file() and path.name.partition(".")[0] not in kept and is_old(path):
                    path.unlink()

    def drop(self) -> None:
        with self.lock("build"):
            for path in set(self.folder.iterdir()) - {self.folder / "locks"}:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def is_old(path: Path) -> bool:
    return time.time() - path.stat().st_mtime > GRACE_SECONDS


def _checksum(path: Path) -> str:
    checksum = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum.update(block)
    return checksum.hexdigest()
