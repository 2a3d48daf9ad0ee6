"""Recognise a pool's layout and cut it into parts, each of which is indexed on its own."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from ..core.errors import UserError
from ..core.settings import Settings
from ..core.sources import is_image_name
from ..core.storage import key_of
from .files import PoolFile, is_remote, list_files, local_stamp, locate
from .tables import TABLE_SUFFIXES, listed_images

FILES_PER_PART = 1000
PREBUILT = (
    "text.index",
    "text.index/populated.index",
    "image.index",
    "image.index/populated.index",
)
NUMBERED = re.compile(
    r"(?P<folder>.*/)?(?P<role>metadata|text_emb|img_emb)/(?P=role)_(?P<n>\d+)\.\w+"
)
"""A file of clip-retrieval's layout, in which LAION publishes its embeddings."""


@dataclass(frozen=True)
class Part:
    """A shard, a table, or a run of images, each before its sidecars, with any embeddings."""

    kind: Literal["shard", "table", "sidecars"]
    files: tuple[PoolFile, ...]
    text_vectors: PoolFile | None = None
    image_vectors: PoolFile | None = None

    @property
    def name(self) -> str:
        return self.files[0].name

    @cached_property
    def key(self) -> str:
        return key_of(asdict(self))


@dataclass(frozen=True)
class Pool:
    """The `parts` in lexicographic order, which is also the row order of a `prebuilt` index."""

    location: str
    parts: tuple[Part, ...]
    prebuilt: PoolFile | None = None

    @property
    def root(self) -> str:
        """What a file's place has in front of its name."""
        first = self.parts[0].files[0]
        return first.place.removesuffix(first.name)

    @property
    def key(self) -> str:
        return key_of([part.key for part in self.parts], self.prebuilt and asdict(self.prebuilt))


def pool_fingerprint(pool: str, settings: Settings) -> str:
    """Changes whenever a search of `pool` could find other captions or images."""
    found = open_pool(pool)
    tables = (part.files[0] for part in found.parts if part.kind == "table")
    images = []
    for table in () if is_remote(found.location) else tables:
        if (listed := listed_images(table)) is None:
            break
        images.append(key_of([local_stamp(Path(image)) for image in listed]))
    return key_of(found.key, images, settings.index.model_dump())


def open_pool(pool: str) -> Pool:
    """List `pool`, reading none of its files."""
    location = locate(pool)
    files = list_files(location)
    parts = _numbered(files) or _shards(files) or list(_sidecars(files)) or _tables(files)
    if not parts:
        raise UserError(
            f"There are no captions in {pool}: a pool is .tar shards, images with a .txt each, "
            "or a table of captions with paths or URLs."
        )
    _require_all_features(parts)
    indexes = (f for name in PREBUILT for f in files if f"/{f.name}".endswith(f"/{name}"))
    return Pool(location, tuple(parts), next(indexes, None))


def _require_all_features(parts: Sequence[Part]) -> None:
    lacking = [part for part in parts if not part.text_vectors]
    if 0 < len(lacking) < len(parts):
        raise UserError(
            f"The pool lacks {lacking[0].files[0].stem}.npz, though other parts have their "
            f"embeddings: fetch it, or remove {lacking[0].name}."
        )


def _numbered(files: Sequence[PoolFile]) -> list[Part]:
    roles: dict[str, dict[tuple[str, str], PoolFile]] = {}
    for file in files:
        if (match := NUMBERED.fullmatch(file.name)) and file.suffix in (".npy", ".parquet"):
            roles.setdefault(match["role"], {})[match["folder"] or "", match["n"]] = file
    if not roles.keys() - {"metadata"}:
        return []
    tables, texts, images = (roles.get(role, {}) for role in ("metadata", "text_emb", "img_emb"))
    for role, wanted in (("metadata", texts | images), ("text_emb", tables if texts else {})):
        for folder, number in sorted(wanted.keys() - roles.get(role, {}).keys()):
            raise UserError(
                f"The pool lacks {folder}{role}/{role}_{number}: fetch it, or remove the other "
                f"files of part {number}."
            )
    return [Part("table", (table,), texts.get(n), images.get(n)) for n, table in tables.items()]


def _shards(files: Sequence[PoolFile]) -> list[Part]:
    return _with_features("shard", [file for file in files if file.suffix == ".tar"], files)


def _tables(files: Sequence[PoolFile]) -> list[Part]:
    """Tables of the most telling type present, so that notes beside them are not taken for one."""
    for suffixes in TABLE_SUFFIXES:
        if tables := [file for file in files if file.suffix in suffixes]:
            return _with_features("table", tables, files)
    return []


def _with_features(
    kind: Literal["shard", "table"], chosen: Sequence[PoolFile], files: Sequence[PoolFile]
) -> list[Part]:
    """DataComp publishes both kinds of embedding in an .npz named after each part."""
    features = {file.stem: file for file in files if file.suffix == ".npz"}
    return [Part(kind, (f,), features.get(f.stem), features.get(f.stem)) for f in chosen]


def _sidecars(files: Sequence[PoolFile]) -> Iterator[Part]:
    """Parts end at names chosen by hash, so that a new file changes one part and shifts none."""
    captions = {file.stem: file for file in files if file.suffix == ".txt"}
    records = {file.stem: file for file in files if file.suffix == ".json"}
    run: list[PoolFile] = []
    for image in files:
        caption = captions.get(image.stem) or captions.get(image.name)
        if caption and is_image_name(image.name):
            run += filter(None, [image, caption, records.get(caption.stem)])
            if int(key_of(image.name), 16) % FILES_PER_PART == 0:
                yield Part("sidecars", tuple(run))
                run = []
    if run:
        yield Part("sidecars", tuple(run))
