"""Name images by their content and set aside the unreadable ones, remembering both."""

import sqlite3
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .errors import UnreadableImage, UserError
from .images import decode
from .progress import track
from .sources import ImageFile, list_images
from .storage import digest, home, key_of


@dataclass(frozen=True)
class Picture:
    """A readable image and the digest of its bytes."""

    file: ImageFile
    digest: str

    def read(self) -> bytes:
        """The bytes that were scanned: features must never be stored under another's digest."""
        try:
            data = self.file.read()
        except OSError:
            data = b""
        if digest(data) != self.digest:
            raise UserError(f"{self.file.path} changed during the run: run the command again.")
        return data


@dataclass(frozen=True)
class Scan:
    """The readable `pictures` in listing order, and each `skipped` name with its reason."""

    pictures: tuple[Picture, ...]
    skipped: dict[str, str]

    @cached_property
    def distinct(self) -> list[Picture]:
        """One picture per content, in an order that file names do not influence."""
        by_digest = {picture.digest: picture for picture in self.pictures}
        return [by_digest[name] for name in sorted(by_digest)]

    @cached_property
    def fingerprint(self) -> str:
        """Changes exactly when the set of contents does."""
        return key_of([picture.digest for picture in self.distinct])


def scan_images(source: Path) -> Scan:
    """Scan a folder, list file or shard, which must hold a readable image."""
    scan = scan_files(list_images(source))
    if not scan.pictures:
        raise no_images_error(source, scan.skipped)
    return scan


def no_images_error(source: Path, skipped: dict[str, str]) -> UserError:
    if not skipped:
        return UserError(f"There are no images in {source}: check the path.")
    name, reason = next(iter(skipped.items()))
    return UserError(f"None of the {len(skipped)} images in {source} reads ({name}: {reason}).")


def scan_files(files: Iterable[ImageFile]) -> Scan:
    """Read only the files that have changed since they were last scanned."""
    files = list(files)
    stamps = [_stamp(file) for file in files]
    with closing(_open_memory()) as memory, ThreadPoolExecutor(8) as pool:
        query = "SELECT digest FROM scans WHERE place = ? AND stamp = ?"
        digests = [(memory.execute(query, stamp).fetchone() or [None])[0] for stamp in stamps]
        unseen = [row for row, known in enumerate(digests) if known is None]
        outcomes = pool.map(_inspect, (files[row] for row in unseen))
        skipped = {}
        for outcome, row in zip(
            track(outcomes, "Reading images", len(unseen)), unseen, strict=True
        ):
            digests[row], reason = outcome
            if reason:
                skipped[files[row].name] = reason
        with memory:
            fresh = [(*stamps[row], digests[row]) for row in unseen if digests[row]]
            memory.executemany("INSERT OR REPLACE INTO scans VALUES (?, ?, ?)", fresh)
    pictures = (Picture(file, name) for file, name in zip(files, digests, strict=True) if name)
    return Scan(tuple(pictures), skipped)


def _inspect(file: ImageFile) -> tuple[str | None, str | None]:
    """The file's digest, or else the reason to skip it."""
    try:
        data = file.read()
        decode(data, min_side=1)
    except UnreadableImage as error:
        return None, str(error)
    except OSError as error:
        return None, error.strerror or str(error)
    return digest(data), None


def _stamp(file: ImageFile) -> tuple[str, str]:
    """Where a file is, and what changes when it is rewritten, even with its old date put back."""
    place = key_of(str(file.path.absolute()), file.offset)
    try:
        stat = file.path.stat()
    except OSError:
        return place, ""
    return place, f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def _open_memory() -> sqlite3.Connection:
    path = home() / "cache" / "scans-1.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    memory = sqlite3.connect(path, timeout=60)
    memory.execute("CREATE TABLE IF NOT EXISTS scans (place TEXT PRIMARY KEY, stamp, digest)")
    return memory
