"""List the image files in a folder, a list file or webdataset shards, without opening them."""

import os
import stat
import tarfile
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, permutations
from pathlib import Path

from .errors import UserError
from .images import holds_image
from .lists import IMAGE_SUFFIXES, Row, read_list

RUN_STATE = ".domainbridge"
"""The hidden folder that marks a run's output folder."""
RUN_OUTPUTS = ("auxiliary", "set-aside")
"""The folders in it that hold images."""
ARCHIVE_SUFFIXES = (".zip", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
MAX_FILE_BYTES = 10**9
LISTED_FIRST = 1000
"""A list is refused when none of this many images at its top exists."""


@dataclass(frozen=True)
class ImageFile:
    """Where an image's bytes are: a whole file, or `size` bytes from `offset` in a shard."""

    name: str
    path: Path
    offset: int = 0
    size: int = -1

    def read(self) -> bytes:
        try:
            status = self.path.stat()
        except ValueError as error:  # A listed name can hold a NUL, or letters the locale lacks.
            raise OSError("not a possible file name on this system") from error
        if not stat.S_ISREG(status.st_mode):
            raise OSError("not a file")
        if (status.st_size if self.size < 0 else self.size) > MAX_FILE_BYTES:
            raise OSError(f"larger than {MAX_FILE_BYTES // 10**9} GB")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


Images = Path | tuple[Path, ...]
"""A folder, a list file or a shard; or several of them, which are then one target."""


def one_or_several(sources: Iterable[Path]) -> Images:
    distinct = tuple(dict.fromkeys(source.resolve() for source in sources))
    if not distinct:
        raise UserError("No images were named: give a folder, a list file or a .tar shard.")
    return distinct[0] if len(distinct) == 1 else distinct


def list_images(source: Images) -> Iterator[ImageFile]:
    """The images of `source` in a fixed order, named relative to it or to the common folder."""
    if isinstance(source, tuple):
        yield from _list_several(source)
    elif source.is_dir():
        yield from _list_folder(source)
    elif not source.exists():
        raise UserError(f"{source} does not exist: give a folder, a list file or a .tar shard.")
    elif source.suffix.lower() in ARCHIVE_SUFFIXES:
        raise UserError(f"{source} is a compressed archive: unpack it and give the folder.")
    elif is_list_file(source):
        yield from _list_listed(source)
    elif source.suffix.lower() == ".tar":
        yield from _shard_images(source, prefix="")
    else:
        yield ImageFile(source.name, source)


def _list_folder(folder: Path) -> Iterator[ImageFile]:
    for path in walk(folder):
        name = path.relative_to(folder).as_posix()
        if path.suffix.lower() == ".tar":
            yield from _shard_images(path, prefix=f"{name}/")
        elif is_image_name(name) or (path.is_file() and holds_image(path)):
            yield ImageFile(name, path)


def _list_listed(listing: Path) -> Iterator[ImageFile]:
    files = (listed_file(row, listing) for row in read_list(listing))
    first = list(islice(files, LISTED_FIRST))
    if first and not any(os.path.lexists(file.path) for file in first):
        raise UserError(
            f"None of the first {len(first):,} images in {listing} exists "
            f"({first[0].name!r:.200}): a relative path starts from the list's own folder."
        )
    return chain(first, files)


def _list_several(sources: tuple[Path, ...]) -> Iterator[ImageFile]:
    for outer, inner in permutations(sources, 2):
        if inner.is_relative_to(outer):
            raise UserError(f"{inner} is inside {outer}: name only one of them.")
    root = Path(os.path.commonpath(sources))
    for source in sources:
        files, prefix = list_images(source), source.relative_to(root).as_posix()
        if (first := next(files, None)) is None:
            raise UserError(f"There are no images in {source}: check the path.")
        for file in chain([first], files):
            yield replace(file, name=prefix if is_image_name(prefix) else f"{prefix}/{file.name}")


def is_list_file(source: Path) -> bool:
    others = {".tar", *ARCHIVE_SUFFIXES, *IMAGE_SUFFIXES}
    return source.is_file() and source.suffix.lower() not in others


def listed_file(row: Row, listing: Path) -> ImageFile:
    """The image in a row of `read_list`. A relative path starts from the list's folder."""
    name = row["path"].replace("\\", "/")
    return ImageFile(name, _on_disk(listing.parent, row.get("location") or name))


def _on_disk(folder: Path, name: str) -> Path:
    """macOS stores an accent apart from its letter, and keyboards type the two as one."""
    if name.isascii():
        return folder / name
    spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    return next(filter(os.path.lexists, (folder / one for one in spellings)), folder / name)


def is_image_name(name: str) -> bool:
    path = Path(name)
    return path.suffix.lower() in IMAGE_SUFFIXES and not _is_litter(path.name)


def walk(folder: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Files at any depth, through links but not round loops, without litter or runs' outputs."""
    real = folder.resolve()
    if any(above.is_relative_to(real) for above in _above):
        return
    try:
        names = sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise UserError(f"Cannot list {folder} ({error.strerror}): mend or move it.") from error
    outputs = RUN_OUTPUTS if RUN_STATE in names else ()
    for path in (folder / name for name in names if not _is_litter(name) and name not in outputs):
        if path.is_dir():
            yield from walk(path, (*_above, real))
        else:
            yield path


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def _shard_images(shard: Path, prefix: str) -> Iterator[ImageFile]:
    try:
        with tarfile.open(shard, "r:") as archive:
            for member in archive:
                if member.isfile() and is_image_name(member.name):
                    yield ImageFile(prefix + member.name, shard, member.offset_data, member.size)
    except tarfile.TarError as error:
        raise UserError(f"The shard {shard} is damaged ({error}): replace or remove it.") from error
