"""Text-to-text search: the captions whose embeddings are nearest to a query's."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..core.clip import Clip
from ..core.errors import UserError
from ..core.settings import Settings
from .compressed import search_segments
from .encoder import Encoder, release_encoder
from .files import local_stamp
from .hits import Hit, make_hit
from .manifest import IndexedPart, Manifest, read_manifest
from .neighbours import faiss, nearest
from .prebuilt import search_prebuilt
from .remembered import caption_embeddings
from .rows import take_rows, usable_rows
from .shortlist import shortlist_size, word_shortlist
from .store import Store
from .vectors import unit

__all__ = ["Hit", "search_index"]
log = logging.getLogger(__name__)

RERANK = 3
RERANK_SPARE = 1000
"""An approximate index gives `RERANK` × k + `RERANK_SPARE` rows, which are scored exactly."""


def search_index(
    index: Path, texts: Sequence[str], k: int, settings: Settings, clip: Clip | None = None
) -> list[list[Hit]]:
    """For each of `texts`, its `k` nearest captions, best first and ties in the pool's order.

    `clip`, the run's CLIP, saves loading a model if it is also the index's encoder.
    """
    if k < 1:
        raise UserError(f"Cannot search for {k} captions: ask for at least one.")
    search = _Search(_read_checked(index), Store(index.parent), settings, clip)
    try:
        return search.run(texts, min(k, search.manifest.rows)) if texts else []
    finally:
        release_encoder()


def _read_checked(index: Path) -> Manifest:
    manifest = read_manifest(index)
    changed = [p for p, stamp in manifest.borrowed.items() if local_stamp(Path(p)) != stamp]
    if Encoder.named(manifest.encoder.model, manifest.encoder.pretrained) != manifest.encoder:
        changed.append(str(manifest.encoder))
    if not manifest.is_whole(Store(index.parent)):
        changed.append(str(index.parent))
    if changed:
        raise UserError(f"{changed[0]} has changed since it was indexed: run the command again.")
    return manifest


@dataclass
class _Pairs:
    """Candidates, flat and sorted by position: which query found which row, and how well."""

    queries: np.ndarray
    positions: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, positions: Any, scores: Any = None) -> "_Pairs":
        """From a row of positions for each query, in which -1 is padding."""
        queries = np.repeat(np.arange(len(positions)), [len(row) for row in positions])
        flat = np.concatenate(positions)
        values = np.zeros(len(flat), np.float32) if scores is None else np.concatenate(scores)
        return cls(queries, flat, values).select(np.argsort(flat)[(flat < 0).sum() :])

    def select(self, chosen: np.ndarray) -> "_Pairs":
        return _Pairs(self.queries[chosen], self.positions[chosen], self.scores[chosen])

    def ranking(self) -> np.ndarray:
        return np.lexsort((self.positions, -self.scores, self.queries))

    def best(self, k: int) -> "_Pairs":
        order = self.ranking()
        queries = self.queries[order]
        ranks = np.arange(len(order)) - np.searchsorted(queries, queries)
        return self.select(np.sort(order[ranks < k]))


@dataclass(frozen=True)
class _Search:
    manifest: Manifest
    store: Store
    settings: Settings
    clip: Clip | None

    def run(self, texts: Sequence[str], k: int) -> list[list[Hit]]:
        queries = self._embed(texts)
        pairs = self._candidates(texts, queries, k)
        if self.manifest.method in ("shortlist", "prebuilt-images"):
            self._score_captions(pairs, queries)
        else:
            self._rerank(pairs, queries)
        pairs = pairs.best(k)
        hits, found = list(self._hits(pairs)), [[] for _ in texts]
        order = pairs.ranking()
        for query, at in zip(pairs.queries[order].tolist(), order.tolist(), strict=True):
            found[query].append(hits[at])
        return found

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        return self.manifest.encoder.embed(texts, self.settings, self.clip)

    def _candidates(self, texts: Sequence[str], queries: np.ndarray, k: int) -> _Pairs:
        manifest, store, shortlist = self.manifest, self.store, shortlist_size(k, self.settings)
        if manifest.method == "exact":
            return self._scan(queries, k)
        if manifest.method == "shortlist":
            log.info("Comparing only the captions that share a word with a query.")
            return _Pairs.of(word_shortlist(manifest, store, texts, shortlist))
        count = shortlist if manifest.method == "prebuilt-images" else RERANK * k + RERANK_SPARE
        search = search_segments if manifest.method == "compressed" else search_prebuilt
        scores, positions = search(manifest, store, queries, min(count, int(manifest.starts[-1])))
        return self._usable(_Pairs.of(positions, scores))

    def _scan(self, queries: np.ndarray, k: int) -> _Pairs:
        best, metric = faiss.ResultHeap(len(queries), k, keep_max=True), faiss.METRIC_INNER_PRODUCT
        for part, start in zip(self.manifest.parts, self.manifest.starts, strict=False):
            for rows, vectors in part.blocks(self.store):
                scores, found = nearest(queries, vectors, min(k, len(rows)), metric, self.settings)
                best.add_result(scores, start + rows[found])
        best.finalize()
        return _Pairs.of(best.I, best.D)

    def _by_part(self, pairs: _Pairs) -> Iterator[tuple[IndexedPart, slice, np.ndarray]]:
        """Each part that has pairs, with their span and rows. One part is open at a time."""
        starts = self.manifest.starts
        edges = np.searchsorted(pairs.positions, starts)
        for at in np.flatnonzero(np.diff(edges)):
            span = slice(edges[at], edges[at + 1])
            yield self.manifest.parts[at], span, pairs.positions[span] - starts[at]

    def _usable(self, pairs: _Pairs) -> _Pairs:
        """A prebuilt index also holds the rows that were left out."""
        keep = np.zeros(len(pairs.positions), bool)
        for part, span, rows in self._by_part(pairs):
            keep[span] = part.usable == part.rows or usable_rows(part.open(self.store))[rows]
        return pairs.select(keep)

    def _rerank(self, pairs: _Pairs, queries: np.ndarray) -> None:
        """Exact scores wherever the embeddings are at hand."""
        for part, span, rows in self._by_part(pairs):
            if part.text and part.text.at_hand:
                pairs.scores[span] = _cosines(
                    part.text.mapped(), rows, queries, pairs.queries[span]
                )

    def _score_captions(self, pairs: _Pairs, queries: np.ndarray) -> None:
        tables = (take_rows(part.open(self.store), rows) for part, _, rows in self._by_part(pairs))
        captions = [row["caption"] for table in tables for row in table]
        encoder = self.manifest.encoder
        known = caption_embeddings(captions, self._embed, encoder, self.store, self.settings)
        for query in np.unique(pairs.queries):
            own = np.flatnonzero(pairs.queries == query)
            vectors = np.stack([known[captions[at]] for at in own])
            pairs.scores[own] = _cosines(vectors, np.arange(len(own)), queries, pairs.queries[own])

    def _hits(self, pairs: _Pairs) -> Iterator[Hit]:
        same_model = self.manifest.encoder == Encoder.of_run(self.settings)
        for part, span, rows in self._by_part(pairs):
            images: Any = [None] * len(rows)
            if same_model and part.image and part.image.at_hand:
                images = unit(part.image.mapped()[rows])
            table, scores = take_rows(part.open(self.store), rows), pairs.scores[span].tolist()
            for row, score, image in zip(table, scores, images, strict=True):
                yield make_hit(row, score, image, part, self.manifest.root)


def _cosines(
    vectors: np.ndarray, rows: np.ndarray, queries: np.ndarray, owners: np.ndarray
) -> np.ndarray:
    """Each row against its owner among `queries`, pair by pair, so that equal rows tie exactly."""
    scores, step = torch.empty(len(rows)), 1024
    for start in range(0, len(rows), step):
        span = slice(start, start + step)
        chosen = torch.from_numpy(vectors[rows[span]]).float()
        scores[span] = (F.normalize(chosen) * torch.from_numpy(queries[owners[span]])).sum(1)
    return scores.nan_to_num().numpy()
