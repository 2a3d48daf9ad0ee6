"""What an index consists of. It is written last and never changed, so none is seen half built."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from ..core.errors import UserError
from ..core.storage import read_json, write_json
from .encoder import Encoder
from .rows import open_rows, usable_rows
from .store import FORMAT, Store
from .vectors import Vectors

MANIFEST = "manifest.json"
Method = Literal["exact", "compressed", "prebuilt", "prebuilt-images", "shortlist"]


@dataclass(frozen=True)
class IndexedPart:
    """A part's `table` in the store, and the embeddings whose rows line up with it."""

    key: str
    name: str
    place: str
    stamp: str
    table: str
    rows: int
    usable: int
    unsafe: int
    text: Vectors | None = None
    image: Vectors | None = None

    def open(self, store: Store) -> pa.Table:
        return open_rows(store.folder / self.table)

    def blocks(self, store: Store) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The usable rows' numbers and caption embeddings, a block at a time."""
        usable = usable_rows(self.open(store))
        for start, block in self.text.blocks() if self.text else ():
            rows = np.flatnonzero(usable[start : start + len(block)])
            if len(rows):
                yield start + rows, block if len(rows) == len(block) else block[rows]


@dataclass(frozen=True)
class Segment:
    """A faiss file whose ids count through the rows of `parts`, given by their keys."""

    file: str
    parts: tuple[str, ...]


@dataclass(frozen=True)
class Codec:
    """The trained quantisers that the segments of a compressed index share."""

    file: str
    code_bytes: int
    trained_rows: int


@dataclass(frozen=True)
class Manifest:
    """A row's position counts through the `parts` in order, rows that were left out included."""

    root: str
    encoder: Encoder
    method: Method
    parts: tuple[IndexedPart, ...]
    segments: tuple[Segment, ...] = ()
    codec: Codec | None = None
    borrowed: dict[str, str] = field(default_factory=dict)
    """The pool's own local files that a search reads or points into, with their stamps."""
    format: int = FORMAT

    @property
    def rows(self) -> int:
        """How many rows a search can return."""
        return sum(part.usable for part in self.parts)

    @cached_property
    def starts(self) -> np.ndarray:
        """Each part's first position, and the position after the last."""
        return np.cumsum([0, *(part.rows for part in self.parts)])

    @property
    def notes(self) -> list[str]:
        """What a user should know about the results."""
        unsafe = sum(part.unsafe for part in self.parts)
        notes = [f"{unsafe:,} rows of the pool are flagged unsafe and left out."] * bool(unsafe)
        if self.method == "shortlist":
            notes.append(
                f"The pool's {self.rows:,} captions have no embeddings, so only those that share "
                "a word with a class name are compared. Raise index.embed_rows to embed them all."
            )
        if self.method == "prebuilt-images":
            notes.append("The pool has no text.index, so image.index shortlists the captions.")
        return notes

    def files(self, store: Store) -> list[str]:
        """The files of `store` that this index needs."""
        arrays = [Path(v.place) for part in self.parts for v in (part.text, part.image) if v]
        paths = arrays + [store.folder / segment.file for segment in self.segments]
        names = [path.name for path in paths if path.parent == store.folder]
        names += [self.codec.file] if self.codec else []
        return names + [part.table for part in self.parts]

    def is_whole(self, store: Store) -> bool:
        return all(map(store.receipt, self.files(store)))


_ADAPTER = TypeAdapter(Manifest)


def read_manifest(index: Path) -> Manifest:
    """The record of the index in the folder that `build_index` returned."""
    try:
        return _ADAPTER.validate_python(read_json(index / MANIFEST, FORMAT))
    except (FileNotFoundError, ValidationError) as error:
        raise UserError(f"{index} holds no index: run `domainbridge index POOL`.") from error


def write_manifest(index: Path, manifest: Manifest) -> None:
    write_json(index / MANIFEST, _ADAPTER.dump_python(manifest, mode="json"))
