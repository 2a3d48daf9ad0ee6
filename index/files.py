"""List and open a pool's files, local or behind an fsspec URL, without reading them."""

import glob
import re
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import fsspec
from braceexpand import braceexpand

from ..core.errors import UserError
from ..core.sources import walk

URL = r"^[A-Za-z][A-Za-z0-9+.-]*://"
SECRET = r"(?i)://[^/]*:[^/]*@|^https?://([^/]*@|.*\?)"
"""A password in any URL, or a token where web addresses carry one."""
REVISION_FIELDS = ("blob_id", "ETag", "etag", "Last-Modified", "LastModified", "mtime", "created")
"""What file systems call a file's version, the most exact first."""


@dataclass(frozen=True)
class PoolFile:
    """A file's `name` within its pool, where it is, and a `stamp` that changes when it does."""

    name: str
    place: str
    stamp: str

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name.lower().removesuffix(".gz")).suffix

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]


def is_remote(place: str) -> bool:
    return re.match(URL, place) is not None


def locate(pool: str) -> str:
    """The one spelling of a pool: a URL, or an absolute path."""
    if re.search(SECRET, pool):
        raise UserError(
            "The pool's URL has a login or a query, which would be stored with every run: leave "
            "it out, and put credentials in fsspec's configuration."
        )
    pool = pool.removeprefix("file://")
    return pool.rstrip("/") if is_remote(pool) else str(Path(pool).expanduser().resolve())


def list_files(location: str) -> list[PoolFile]:
    """The files of a folder, file, glob or `{000..009}` range, in lexicographic order."""
    literal = not is_remote(location) and Path(location).exists()
    find = _remote_stamps if is_remote(location) else _local_stamps
    stamps: dict[str, str] = {}
    for pattern in [location] if literal else braceexpand(location, escape=False):
        with _naming_failures(pattern):
            stamps |= find(pattern)
    root = _root(location, stamps)
    return [PoolFile(p[len(root) + 1 :], p, stamp) for p, stamp in sorted(stamps.items())]


def local_stamp(path: Path) -> str:
    """Changes when the file is rewritten, even with its old date put back. Empty if it is gone."""
    with suppress(OSError, ValueError):
        stat = path.stat()
        return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    return ""


@contextmanager
def reading(place: str) -> Generator[IO[bytes]]:
    """Open a pool's file. A name is never taken as a pattern or a command."""
    if is_remote(place):  # The network can fail at any read.
        with _naming_failures(place):
            system, path = fsspec.url_to_fs(place)
            with system.open(path, "rb") as file:
                yield file
        return
    with _naming_failures(place):
        file = Path(place).open("rb")  # noqa: SIM115
    with file:
        yield file


def read_range(place: str, start: int, size: int) -> bytes:
    """Up to `size` bytes of a remote file, in one request."""
    with _naming_failures(place):
        system, path = fsspec.url_to_fs(place)
        return system.cat_file(path, start, start + size)


def _root(location: str, places: dict[str, str]) -> str:
    """The folder that names are relative to: the last one that the user spelt in full."""
    root = location.replace("\\", "/")
    if is_remote(location):
        system, path = fsspec.url_to_fs(location)
        root = system.unstrip_protocol(path)
    while "/" in root and not all(place.startswith(f"{root}/") for place in places):
        root = root.rpartition("/")[0]
    return root


def _local_stamps(pattern: str) -> dict[str, str]:
    found = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    if not found:
        raise FileNotFoundError
    paths = (path for top in map(Path, found) for path in (walk(top) if top.is_dir() else [top]))
    return {path.as_posix(): local_stamp(path) for path in paths}


def _remote_stamps(pattern: str) -> dict[str, str]:
    system, path = fsspec.url_to_fs(pattern, skip_instance_cache=True)
    if "*" in path:
        found = system.glob(path, detail=True)
    elif (details := system.info(path))["type"] == "directory":
        found = system.find(path, detail=True)
    else:
        found = {path: details}
    files = {name: details for name, details in found.items() if details["type"] == "file"}
    return {system.unstrip_protocol(name): _revision(details) for name, details in files.items()}


def _revision(details: dict[str, Any]) -> str:
    revision = next((details[field] for field in REVISION_FIELDS if details.get(field)), "")
    return f"{details.get('size')} {revision}"


@contextmanager
def _naming_failures(place: str) -> Generator[None]:
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(
            f"{place} does not exist or cannot be reached: check the pool's path."
        ) from error
    except Exception as error:  # Each file system has its own errors for access and the network.
        cause = " ".join(str(error).split())
        raise UserError(
            f"Could not read {place} ({cause}): check the path and your access."
        ) from error
