"""The compressed index: segments that share one quantiser, so that new parts only add to it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..core.errors import UserError
from ..core.progress import track
from ..core.settings import Settings
from ..core.storage import key_of
from .manifest import Codec, IndexedPart, Manifest, Segment
from .neighbours import faiss
from .quantiser import Quantiser
from .rows import usable_rows
from .store import Store

CODE_BYTES = (64, 48, 32, 24, 16, 8)
ID_BYTES = 8
SEGMENT_ROWS = 4_000_000
SMALL_SEGMENTS = 8
"""More segments than this of under a quarter of the full size are joined."""
RETRAIN_GROWTH = 8
SAMPLE_PER_LIST = 48
SAMPLE_RUNS = 256
PROBES = 128


def choose_code_bytes(rows: int, width: int, size_gb: float) -> int:
    """The longest code that fits the budget: 32 bytes, and 8 of id, for 400M rows in 16 GB."""
    for size in CODE_BYTES:
        if size <= width and rows * (size + ID_BYTES) <= size_gb * 1e9:
            return size
    least = rows * (CODE_BYTES[-1] + ID_BYTES) / 1e9
    raise UserError(f"{rows:,} rows do not fit index.size_gb: raise it above {least:.3g}.")


def choose_lists(rows: int) -> int:
    """Placing a row costs a product with every list's centre, so their number is capped."""
    return max(1, min(rows // SAMPLE_PER_LIST, 2048 if rows < 50_000_000 else 8192))


def compress(
    manifest: Manifest, earlier: Sequence[Manifest], store: Store, settings: Settings
) -> Manifest:
    """Add segments to `manifest`, taking over what still holds of an `earlier` index."""
    parts = {part.key: part for part in manifest.parts if part.usable}
    width = next(part.text.shape()[1] for part in parts.values() if part.text)
    code_bytes = choose_code_bytes(manifest.rows, width, settings.index.size_gb)
    base = next((m for m in earlier if _can_extend(m, manifest, code_bytes, store)), None)
    codec = (
        base.codec if base and base.codec else _train(manifest, code_bytes, width, store, settings)
    )
    capacity = min(SEGMENT_ROWS, int(settings.index.memory_gb * 1e9 / 4 / (code_bytes + ID_BYTES)))
    kept = _still_valid(base.segments if base else (), parts, capacity, store)
    covered = {key for segment in kept for key in segment.parts}
    for group in _groups([part for key, part in parts.items() if key not in covered], capacity):
        keys = tuple(part.key for part in group)
        kept.append(Segment(f"{key_of(codec.file, keys)}.faiss", keys))
        store.make(kept[-1].file, partial(_write_segment, group, codec, store, settings))
    return replace(manifest, segments=tuple(kept), codec=codec)


def search_segments(
    manifest: Manifest, store: Store, queries: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Approximate scores and positions [Q, count], in no order; -1 where there are too few."""
    assert manifest.codec is not None
    quantiser = Quantiser.load(store.folder / manifest.codec.file)
    prepared, lists = quantiser.prepare(queries), len(quantiser.centres)
    # Whatever the pool's size, far more rows are scanned than are asked for.
    probes = min(lists, max(PROBES, math.ceil(20 * count * lists / manifest.rows)))
    # The segments fill one heap for each query, so a later one has only to beat the best so far.
    scores = np.full((len(queries), count), -np.inf, np.float32)
    ids = np.full(scores.shape, -1)
    for segment in manifest.segments:
        index = faiss.read_index(str(store.folder / segment.file), faiss.IO_FLAG_MMAP_IFC)
        index.nprobe, index.parallel_mode = probes, index.PARALLEL_MODE_NO_HEAP_INIT
        index.search(prepared, count, D=scores, I=ids)
        new = ids >= 0  # Earlier rows are held as -2 - position, apart from the next one's ids.
        ids[new] = -2 - _positions(ids[new], segment, manifest)
    return scores + (queries @ quantiser.mean)[:, None], -2 - ids


def _positions(ids: np.ndarray, segment: Segment, manifest: Manifest) -> np.ndarray:
    number = {part.key: at for at, part in enumerate(manifest.parts)}
    members = np.array([number[key] for key in segment.parts])
    firsts = np.cumsum([0, *np.diff(manifest.starts)[members][:-1]])
    shifts = manifest.starts[members] - firsts
    return ids + shifts[np.searchsorted(firsts, ids, "right") - 1]


def _can_extend(earlier: Manifest, manifest: Manifest, code_bytes: int, store: Store) -> bool:
    shared = {part.key for part in earlier.parts} & {part.key for part in manifest.parts}
    return bool(
        (codec := earlier.codec)
        and shared
        and earlier.encoder == manifest.encoder
        and codec.code_bytes == code_bytes
        and manifest.rows <= RETRAIN_GROWTH * codec.trained_rows
        and store.receipt(codec.file)
    )


def _still_valid(
    segments: Sequence[Segment], parts: dict[str, IndexedPart], capacity: int, store: Store
) -> list[Segment]:
    valid = [s for s in segments if parts.keys() >= set(s.parts) and store.receipt(s.file)]
    large = [s for s in valid if sum(parts[key].usable for key in s.parts) >= capacity / 4]
    return large if len(valid) - len(large) > SMALL_SEGMENTS else valid


def _groups(parts: Sequence[IndexedPart], capacity: int) -> Iterator[list[IndexedPart]]:
    group, rows = [], 0
    for part in parts:
        if group and rows + part.usable > capacity:
            yield group
            group, rows = [], 0
        group.append(part)
        rows += part.usable
    if group:
        yield group


def _train(
    manifest: Manifest, code_bytes: int, width: int, store: Store, settings: Settings
) -> Codec:
    lists = choose_lists(manifest.rows)
    affordable = int(settings.index.memory_gb * 1e9 / (width * 4) / 4)
    count = min(SAMPLE_PER_LIST * lists, affordable)

    def write(path: Path) -> None:
        sample = np.concatenate(list(_sample(manifest.parts, count, store)))
        Quantiser.train(sample, code_bytes, min(lists, len(sample)), settings).save(path)

    name = f"{key_of([part.key for part in manifest.parts], code_bytes, count)}.npz"
    store.make(name, write)
    return Codec(name, code_bytes, manifest.rows)


def _sample(parts: Sequence[IndexedPart], count: int, store: Store) -> Iterator[np.ndarray]:
    """About `count` usable rows, in runs spread evenly over the pool, as suits remote files."""
    ends = np.cumsum([part.usable for part in parts])
    marks = np.unique(np.linspace(0, ends[-1], SAMPLE_RUNS, endpoint=False, dtype=int))
    length = math.ceil(count / len(marks))
    for part, end in zip(parts, ends, strict=True):
        firsts = marks[(marks >= end - part.usable) & (marks < end)] - (end - part.usable)
        if len(firsts) and part.text:
            usable = np.flatnonzero(usable_rows(part.open(store)))
            with part.text.open() as array:
                for rows in (usable[first : first + length] for first in firsts):
                    yield array.read(int(rows[0]), int(rows[-1]) + 1)[rows - rows[0]]


def _write_segment(
    parts: Sequence[IndexedPart], codec: Codec, store: Store, settings: Settings, path: Path
) -> None:
    quantiser = Quantiser.load(store.folder / codec.file)
    index, first = quantiser.empty_index(), 0
    for part in track(parts, "Compressing embeddings", len(parts)):
        for rows, vectors in part.blocks(store):
            quantiser.add(index, vectors, first + rows, settings)
        first += part.rows
    with path.open("wb") as file:  # Through Python, a full disk is an ordinary OSError.
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))
