"""List the image files in a folder, a list file or webdataset shards, without opening them."""

import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .errors import UserError
from .lists import IMAGE_SUFFIXES, read_list

RUN_STATE = ".domainbridge"
"""The hidden folder that marks a run's output folder."""


@dataclass(frozen=True)
class ImageFile:
    """Where an image's bytes are: a whole file, or `size` bytes from `offset` in a shard."""

    name: str
    path: Path
    offset: int = 0
    size: int = -1

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def list_images(source: Path) -> Iterator[ImageFile]:
    """The images of `source` in a fixed order, named relative to it."""
    if source.is_dir():
        for path in walk(source):
            name = path.relative_to(source).as_posix()
            if path.suffix.lower() == ".tar":
                yield from _shard_images(path, prefix=f"{name}/")
            elif is_image_name(name):
                yield ImageFile(name, path)
    elif not source.exists():
        raise UserError(f"{source} does not exist: give a folder, a list file or a .tar shard.")
    elif is_list_file(source):
        yield from (listed_file(row, source) for row in read_list(source))
    elif is_image_name(source.name):
        yield ImageFile(source.name, source)
    else:
        yield from _shard_images(source, prefix="")


def is_list_file(source: Path) -> bool:
    return source.is_file() and source.suffix.lower() != ".tar" and not is_image_name(source.name)


def listed_file(row: dict[str, str], listing: Path) -> ImageFile:
    """The image in a row of `read_list`. A relative path starts from the list's folder."""
    name = row["path"].replace("\\", "/")
    return ImageFile(name, listing.parent / (row.get("location") or name))


def is_image_name(name: str) -> bool:
    path = Path(name)
    return path.suffix.lower() in IMAGE_SUFFIXES and not _is_litter(path.name)


def walk(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Files at any depth, through links but not round loops, without litter or runs' outputs."""
    real = folder.resolve()
    if real in _above:
        return
    holds_run = (folder / RUN_STATE).is_dir()
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if _is_litter(entry.name) or (holds_run and entry.name == "auxiliary"):
            continue
        if entry.is_dir():
            yield from walk(Path(entry), _above | {real})
        else:
            yield Path(entry)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _shard_images(shard: Path, prefix: str) -> Iterator[ImageFile]:
    try:
        with tarfile.open(shard, "r:") as archive:
            for member in archive:
                if member.isfile() and is_image_name(member.name):
                    yield ImageFile(prefix + member.name, shard, member.offset_data, member.size)
    except tarfile.TarError as error:
        raise UserError(f"The shard {shard} is damaged ({error}): replace or remove it.") from error
