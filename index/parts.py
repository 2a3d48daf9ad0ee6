"""Index one part: read its rows, then embed its captions or check the embeddings it comes with."""

import os
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..core.errors import UserError
from ..core.progress import track
from ..core.settings import Settings
from ..core.storage import key_of
from .encoder import Encoder
from .files import PoolFile, reading
from .manifest import IndexedPart
from .pools import Part
from .rows import open_rows, take_rows, usable_rows, write_rows
from .store import Store
from .vectors import BLOCK_ROWS, Vectors, write_header

CHECKED_ROWS = 4
"""At each end of a part, this many published embeddings are compared with fresh ones."""
SAME_ENCODER = 0.9


@dataclass(frozen=True)
class PartTask:
    """All that is needed to index `part`, on any machine that shares the `store`."""

    store: Store
    part: Part
    encoder: Encoder
    embed: bool
    settings: Settings

    @property
    def table(self) -> str:
        files = [asdict(file) for file in self.part.files]
        return f"{key_of(files, self.settings.index.max_unsafe)}.arrow"

    def read(self) -> dict[str, Any]:
        """The receipt of the part's table, with its counts."""
        limit = self.settings.index.max_unsafe
        return self.store.make(self.table, lambda path: write_rows(self.part, path, limit))

    def outcome(self, table: dict[str, Any]) -> str | None:
        """The file that completes the part. Embeddings go by content, so a touch costs nothing."""
        if table["usable"] and self.part.text_vectors:
            return f"{key_of(self.part.key, asdict(self.encoder))}.checked"
        if table["usable"] and self.embed:
            return f"{key_of(table['captions'], asdict(self.encoder), self.settings.precision)}.npy"
        return None

    def is_done(self) -> bool:
        table = self.store.receipt(self.table)
        return bool(table and (not (name := self.outcome(table)) or self.store.receipt(name)))


def build_part(task: PartTask) -> IndexedPart:
    """Do whatever is left of one part. Safe to repeat, to interrupt and to run twice at once."""
    part, table = task.part, task.read()
    text = published(part.text_vectors, "txt", task.settings)
    image = published(part.image_vectors, "img", task.settings)
    for vectors in filter(None, (text, image)):
        _check_length(vectors, table["rows"], part)
    if name := task.outcome(table):
        rows = open_rows(task.store.folder / task.table)
        if text:
            task.store.make(name, lambda path: _check_encoder(task, text, rows, path))
        else:
            task.store.make(name, lambda path: _embed(task, rows, path))
            text = Vectors(str(task.store.folder / name))
    if text and image and text.shape() != image.shape():
        raise UserError(f"{image.place} is not from the model of {text.place}: fetch both again.")
    first, counts = part.files[0], (table["rows"], table["usable"], table["unsafe"])
    key = key_of(task.table, name, part.key)
    return IndexedPart(key, first.name, first.place, part.key, task.table, *counts, text, image)


def published(file: PoolFile | None, side: str, settings: Settings) -> Vectors | None:
    """The embeddings in `file`. DataComp's hold two models': B/32's serve unless L/14 is named."""
    if file is None or file.suffix == ".npy":
        return file and Vectors(file.place)
    wanted = [f"b32_{side}", f"l14_{side}"]
    if "L-14" in (settings.index.model or settings.clip.model):
        wanted.reverse()
    with reading(file.place) as stream:
        present = zipfile.ZipFile(stream).namelist() if zipfile.is_zipfile(stream) else []
    for member in wanted:
        if f"{member}.npy" in present:
            return Vectors(file.place, member)
    raise UserError(
        f"{file.place} holds neither {' nor '.join(wanted)}: fetch it again or remove it."
    )


def _check_length(vectors: Vectors, rows: int, part: Part) -> None:
    if (count := vectors.shape()[0]) != rows:
        raise UserError(
            f"{vectors.place} has {count} rows but {part.name} has {rows}: fetch both again."
        )


def _check_encoder(task: PartTask, vectors: Vectors, rows: pa.Table, path: Path) -> None:
    """Another model's embeddings, or another part's, would silently return wrong rows."""
    usable = np.flatnonzero(usable_rows(rows))
    for end in (usable[:CHECKED_ROWS], usable[-CHECKED_ROWS:]):
        fresh = task.encoder.embed([row["caption"] for row in take_rows(rows, end)], task.settings)
        with vectors.open() as array:
            given = np.concatenate([array.read(row, row + 1) for row in end.tolist()])
        if given.shape != fresh.shape or np.median((given * fresh).sum(1)) < SAME_ENCODER:
            raise UserError(
                f"{vectors.place} does not hold {task.encoder}'s embeddings of the captions in "
                f"{task.part.name}: set index.model to the one model that made all parts."
            )
    path.touch()


def _embed(task: PartTask, rows: pa.Table, path: Path) -> None:
    """Append block by block to `path`, going on from the last whole block that is there."""
    width = task.encoder.embed([""], task.settings).shape[1]
    path.touch()
    with path.open("r+b") as file:
        write_header(file, len(rows), width)
        origin, block_bytes = file.tell(), BLOCK_ROWS * width * 2
        done = (file.seek(0, os.SEEK_END) - origin) // block_bytes
        file.truncate(file.seek(origin + done * block_bytes))
        starts = range(done * BLOCK_ROWS, len(rows), BLOCK_ROWS)
        if len(starts) > 1:
            starts = track(starts, f"Embedding {task.part.name}", len(starts))
        for start in starts:
            captions = rows["caption"].slice(start, BLOCK_ROWS).fill_null("").to_pylist()
            file.write(task.encoder.embed(captions, task.settings).astype(np.float16).data)
            file.flush()
