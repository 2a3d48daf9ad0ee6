"""Name images by their content and set aside the unreadable ones, remembering both."""

import os
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

from PIL import Image

from .decoded import Decoded
from .errors import UnreadableImage, UserError
from .images import DECODE_SIDE, decode
from .progress import track
from .sources import ImageFile, Images, list_images
from .storage import digest, home, key_of

PART = 256
"""An interrupted scan repeats at most this many files."""
MAX_REMEMBERED = 2_000_000
_SCHEMA = "CREATE TABLE IF NOT EXISTS scans (place TEXT PRIMARY KEY, stamp, digest)"
_Outcome = tuple[str | None, str | None]
"""A file's digest, or else the reason to skip it."""


@dataclass(frozen=True)
class Picture:
    """A readable image and the digest of its bytes."""

    file: ImageFile
    digest: str
    decoded: Decoded = field(compare=False, repr=False)

    def image(self, min_side: int = DECODE_SIDE) -> Image.Image:
        """`decode` of these bytes, which for a large file runs only once."""
        if min_side != DECODE_SIDE:
            return decode(self.read(), min_side)
        return self.decoded.get(self.digest) or _decode(self.read(), self.digest, self.decoded)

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


def scan_images(source: Images) -> Scan:
    """Scan a folder, list file or shard, which must hold a readable image."""
    scan = scan_files(list_images(source))
    if not scan.pictures:
        raise no_images_error(source, scan.skipped)
    return scan


def no_images_error(source: Images, skipped: dict[str, str]) -> UserError:
    place = " and ".join(map(str, source)) if isinstance(source, tuple) else source
    if not skipped:
        return UserError(f"There are no images in {place}: check the path.")
    name, reason = next(iter(skipped.items()))
    return UserError(f"None of the {len(skipped)} images in {place} reads ({name}: {reason}).")


def scan_files(files: Iterable[ImageFile]) -> Scan:
    """Read only the files that have changed since they were last scanned."""
    files = list(files)
    stamps = {file: _stamp(file) for file in files}
    digests, skipped, decoded = _recall(stamps), {}, Decoded()
    unseen, fresh = [file for file in stamps if file not in digests], []
    for file, (name, reason) in track(_inspections(unseen, decoded), "Reading images", len(unseen)):
        if name:
            digests[file] = name
            fresh.append((*stamps[file], name))
        else:
            skipped[file.name] = reason
        if len(fresh) == PART:
            _remember(fresh)
            fresh.clear()
    _remember(fresh)
    pictures = (Picture(file, digests[file], decoded) for file in files if file in digests)
    return Scan(tuple(pictures), skipped)


def _recall(stamps: dict[ImageFile, tuple[str, str]]) -> dict[ImageFile, str]:
    query, digests = "SELECT digest FROM scans WHERE place = ? AND stamp = ?", {}
    with _memory() as memory:
        memory.execute(_SCHEMA)
        for file, stamp in stamps.items():
            if row := memory.execute(query, stamp).fetchone():
                digests[file] = row[0]
    return digests


def _remember(rows: Sequence[tuple[str, str, str]]) -> None:
    with _memory() as memory:
        memory.execute(_SCHEMA)
        memory.executemany("INSERT OR REPLACE INTO scans VALUES (?, ?, ?)", rows)
        oldest = "DELETE FROM scans WHERE rowid <= (SELECT max(rowid) FROM scans) - ?"
        memory.execute(oldest, [MAX_REMEMBERED])


def _inspections(
    files: Sequence[ImageFile], decoded: Decoded
) -> Iterator[tuple[ImageFile, _Outcome]]:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for part in (files[start : start + PART] for start in range(0, len(files), PART)):
            yield from zip(part, pool.map(partial(_inspect, decoded=decoded), part), strict=True)


def _inspect(file: ImageFile, decoded: Decoded) -> _Outcome:
    try:
        name = digest(data := file.read())
        _decode(data, name, decoded)  # In full: a smaller size could come from a sound thumbnail.
    except (UnreadableImage, OSError) as error:
        return None, reason_to_skip(error)
    return name, None


def _decode(data: bytes, name: str, decoded: Decoded) -> Image.Image:
    decoded.offer(name, image := decode(data), len(data))
    return image


def reason_to_skip(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _stamp(file: ImageFile) -> tuple[str, str]:
    """Where a file is, and what changes when it is rewritten, even with its old date put back."""
    place = key_of(str(file.path.absolute()), file.offset)
    try:
        stat = file.path.stat()
    except (OSError, ValueError):
        return place, ""
    return place, f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


@contextmanager
def _memory() -> Generator[sqlite3.Connection]:
    """What earlier scans found. It only saves time, so a damaged file is deleted."""
    path = home() / "cache" / "scans-1.sqlite"
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=60)) as memory:
        try:
            with memory:
                yield memory
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise
            path.unlink(missing_ok=True)
