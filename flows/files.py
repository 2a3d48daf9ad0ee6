"""Tell the files that a run wrote from any others, and move trees without tearing them."""

import ctypes
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from ..core.storage import key_of

Manifest = dict[str, list[Any]]
"""Each file's size, modification time and digest, by its path within a tree."""

BULKY = (".safetensors", ".tar")
"""Files that are shared by hard links. The rest are copied, since people edit them in place."""


def files_under(path: Path) -> Iterator[Path]:
    """`path` itself, or every file below it. A symbolic link counts as a file."""
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            yield from files_under(child)
    elif os.path.lexists(path):
        yield path


def describe(file: Path) -> list[Any]:
    stat = file.stat()
    with file.open("rb") as stream:
        content = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # pyright: ignore[reportArgumentType]
    return [stat.st_size, stat.st_mtime_ns, content]


def manifest_of(folder: Path) -> Manifest:
    return {file.relative_to(folder).as_posix(): describe(file) for file in files_under(folder)}


def part_of(manifest: Manifest, entry: str) -> Manifest:
    """The files of one top-level file or folder."""
    return {name: facts for name, facts in manifest.items() if name.partition("/")[0] == entry}


def content_key(manifest: Manifest) -> str:
    return key_of({name: facts[2] for name, facts in manifest.items()})


def matches(file: Path, facts: list[Any]) -> bool:
    """Whether `file` is still as described. A bulky one is read only if its date has changed."""
    if file.is_symlink() or not file.is_file() or file.stat().st_size != facts[0]:
        return False
    if file.suffix in BULKY and file.stat().st_mtime_ns == facts[1]:
        return True
    return describe(file)[2] == facts[2]


def intact(folder: Path, manifest: Manifest) -> bool:
    return all(matches(folder / name, facts) for name, facts in manifest.items())


def altered(folder: Path, manifest: Manifest) -> Iterator[str]:
    """The files in `folder` that `manifest` lacks or describes otherwise, hidden ones apart."""
    for file in files_under(folder):
        name = file.relative_to(folder).as_posix()
        if "/." not in f"/{name}" and not (name in manifest and matches(file, manifest[name])):
            yield name


def clone(source: Path, manifest: Manifest, target: Path) -> None:
    """Put the listed files of `source` in `target`, taking no more space for the bulky ones."""
    for name in manifest:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(BULKY):
            with suppress(OSError):  # Some file systems have no hard links.
                (target / name).hardlink_to(source / name)
                continue
        shutil.copy2(source / name, target / name)


def discard(folder: Path) -> None:
    """Delete a tree such that a crash never leaves a part of it under its name."""
    if folder.exists():
        folder.rename(folder.with_name(f".trash-{uuid.uuid4().hex}"))
    for trash in folder.parent.glob(".trash-*"):
        shutil.rmtree(trash, ignore_errors=True)


def exchange(one: Path, other: Path) -> bool:
    """Swap two paths in one step. False where the system or the file system cannot."""
    paths, swap, here = (os.fsencode(one), os.fsencode(other)), 2, -100
    with suppress(AttributeError):
        if sys.platform == "linux":
            return not ctypes.CDLL(None).renameat2(here, paths[0], here, paths[1], swap)
        if sys.platform == "darwin":
            return not ctypes.CDLL(None).renamex_np(*paths, swap)
    return False
