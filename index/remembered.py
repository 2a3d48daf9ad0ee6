"""Embeddings of single captions, kept so that a shortlist is embedded only once."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ..core.progress import track
from ..core.settings import Settings
from ..core.storage import key_of
from .encoder import Encoder
from .store import Store
from .vectors import BLOCK_ROWS

Embed = Callable[[Sequence[str]], np.ndarray]


def caption_embeddings(
    captions: Sequence[str], embed: Embed, encoder: Encoder, store: Store, settings: Settings
) -> dict[str, np.ndarray]:
    """Each distinct caption's float16 embedding, from `embed` if it has not been seen before."""
    path = store.folder / "captions" / f"{key_of(asdict(encoder), settings.precision)}.sqlite"
    path.parent.mkdir(exist_ok=True)
    with store.lock(path.name):
        try:
            return _recall_or_embed(path, captions, embed)
        except sqlite3.OperationalError as error:
            raise OSError(f"{path}: {error}") from error
        except sqlite3.DatabaseError:  # Damaged, and nothing that cannot be made again.
            path.unlink()
            return _recall_or_embed(path, captions, embed)


def _recall_or_embed(path: Path, captions: Sequence[str], embed: Embed) -> dict[str, np.ndarray]:
    with closing(sqlite3.connect(path)) as memory:
        memory.execute("CREATE TABLE IF NOT EXISTS seen (caption TEXT PRIMARY KEY, vector BLOB)")
        query = "SELECT caption, vector FROM seen WHERE caption = ?"
        known = dict(row for text in set(captions) for row in memory.execute(query, [text]))
        missing = sorted(set(captions) - known.keys(), key=lambda text: (len(text), text))
        starts = range(0, len(missing), BLOCK_ROWS)
        for start in track(starts, "Embedding the shortlist", len(starts)):
            block = missing[start : start + BLOCK_ROWS]
            fresh = dict(zip(block, map(bytes, embed(block).astype(np.float16)), strict=True))
            with memory:
                memory.executemany("INSERT INTO seen VALUES (?, ?)", fresh.items())
            known |= fresh
    return {text: np.frombuffer(vector, np.float16) for text, vector in known.items()}
