"""Use the faiss index that a pool comes with, after checking that it belongs to its metadata."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import UserError
from ..core.settings import Settings
from ..core.storage import key_of
from .files import PoolFile, is_remote, reading
from .manifest import IndexedPart, Manifest, Segment
from .neighbours import faiss
from .rows import take_rows, usable_rows
from .store import Store

MIN_PROBES = 64
CHECKED_ROWS = 8
CHECKED_DEPTH = 100


def adopt(manifest: Manifest, file: PoolFile, store: Store, settings: Settings) -> Manifest:
    """Add `file` to `manifest`, as one segment of all parts."""
    place = file.place
    if is_remote(place):
        place = f"{key_of(asdict(file))}.faiss"
        store.make(place, lambda path: _download(file, path))
    index = _open(store.folder / place)
    if index.ntotal != manifest.starts[-1]:
        raise UserError(
            f"{file.place} has {index.ntotal:,} rows but its metadata has {manifest.starts[-1]:,}: "
            "put every metadata part, and no other, beside it."
        )
    if index.d != manifest.encoder.embed([""], settings).shape[1]:
        raise UserError(f"{file.place} was not made by {manifest.encoder}: set index.model.")
    if manifest.method == "prebuilt":
        for part, start in zip(manifest.parts, manifest.starts, strict=False):
            if part.usable and not _finds_own_rows(index, part, start, manifest, store, settings):
                raise UserError(
                    f"{file.place} does not find the captions of {part.name} in their rows: check "
                    f"that it was made by {manifest.encoder} (index.model) from these parts in "
                    "lexicographic order."
                )
    return replace(manifest, segments=(Segment(place, tuple(p.key for p in manifest.parts)),))


def search_prebuilt(
    manifest: Manifest, store: Store, queries: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Approximate scores and positions [Q, count]; -1 where there are too few."""
    index = _open(store.folder / manifest.segments[0].file)
    scores, positions = index.search(queries, count)
    return 1 - scores / 2 if index.metric_type == faiss.METRIC_L2 else scores, positions


def _download(file: PoolFile, path: Path) -> None:
    with reading(file.place) as source, path.open("wb") as copy:
        shutil.copyfileobj(source, copy, 2**24)


def _open(path: Path) -> Any:
    flags = faiss.IO_FLAG_MMAP_IFC
    if any(path.parent.glob("*.ivfdata")):
        flags = faiss.IO_FLAG_ONDISK_SAME_DIR | faiss.IO_FLAG_READ_ONLY
    try:
        index = faiss.read_index(str(path), flags)
    except RuntimeError as error:
        raise UserError(f"{path} is not a whole faiss index: fetch it again.") from error
    if (lists := faiss.try_extract_index_ivf(index)) is not None:
        lists.nprobe = max(lists.nprobe, MIN_PROBES)
    return index


def _finds_own_rows(
    index: Any, part: IndexedPart, start: int, manifest: Manifest, store: Store, settings: Settings
) -> bool:
    """An approximate index misses some rows, but one in another order misses nearly all."""
    table = part.open(store)
    usable = np.flatnonzero(usable_rows(table))
    rows = np.unique(usable[np.linspace(0, len(usable) - 1, CHECKED_ROWS, dtype=int)])
    captions = [row["caption"] for row in take_rows(table, rows)]
    depth = min(CHECKED_DEPTH, 1 + index.ntotal // 100)
    found = index.search(manifest.encoder.embed(captions, settings), depth)[1] - start
    inside = [np.unique(near[(near >= 0) & (near < part.rows)]) for near in found]
    nearby = [[row["caption"] for row in take_rows(table, near)] for near in inside]
    return 4 * sum(map(list.__contains__, nearby, captions)) >= len(captions)
