"""Text-to-text search: the captions whose embeddings are nearest to a query's."""

import gc
import logging
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..core.clip import Clip
from ..core.errors import UserError
from ..core.settings import Settings
from .compressed import search_segments
from .encoder import Encoder, release_encoder
from .files import local_stamp
from .hits import Hit, make_hit
from .manifest import IndexedPart, Manifest, read_manifest
from .neighbours import faiss, nearest, paired_products, side_by_side
from .prebuilt import search_prebuilt
from .remembered import caption_embeddings
from .rows import take_rows, usable_rows
from .shortlist import shortlist_size, word_shortlist
from .store import Store
from .vectors import BLOCK_ROWS, unit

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

    def rescore(
        self, span: slice, vectors: np.ndarray, rows: np.ndarray, queries: np.ndarray
    ) -> None:
        """Score a `span` of pairs, whose embeddings are `vectors[rows]`."""
        self.scores[span] = paired_products(vectors, rows, queries, self.queries[span])

    def ranking(self) -> np.ndarray:
        """By query, then best first. The sort is stable, so ties stay in the pool's order."""
        return np.lexsort((-self.scores, self.queries))

    def best(self, k: int) -> "_Pairs":
        order = self.ranking()
        queries = self.queries[order]
        ranks = np.arange(len(order)) - np.searchsorted(queries, queries)
        return self.select(np.sort(order[ranks < k]))


class _Block(NamedTuple):
    """A `span` of pairs that lie in one `part`, and their `rows` there."""

    part: IndexedPart
    span: slice
    rows: np.ndarray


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
        hits = self._hits(pairs)
        ends = np.cumsum(np.bincount(pairs.queries, minlength=len(texts)))
        return [[hits[at] for at in own.tolist()] for own in np.split(pairs.ranking(), ends[:-1])]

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

    def _blocks(self, pairs: _Pairs, whole_parts: bool = False) -> Iterator[_Block]:
        """All pairs in order, few enough at a time that their embeddings take little memory."""
        starts, most = self.manifest.starts, sys.maxsize if whole_parts else BLOCK_ROWS
        edges = np.searchsorted(pairs.positions, starts).tolist()
        for at, part in enumerate(self.manifest.parts):
            for first in range(edges[at], edges[at + 1], most):
                span = slice(first, min(first + most, edges[at + 1]))
                yield _Block(part, span, pairs.positions[span] - starts[at])

    def _usable(self, pairs: _Pairs) -> _Pairs:
        """A prebuilt index also holds the rows that were left out."""
        keep = np.zeros(len(pairs.positions), bool)
        for part, span, rows in self._blocks(pairs, whole_parts=True):
            keep[span] = part.usable == part.rows or usable_rows(part.open(self.store))[rows]
        return pairs.select(keep)

    def _rerank(self, pairs: _Pairs, queries: np.ndarray) -> None:
        """Exact scores wherever the embeddings are at hand. Queries share many of their rows."""

        def score(block: _Block) -> None:
            part, span, rows = block
            if part.text and part.text.at_hand:
                distinct, which = np.unique(rows, return_inverse=True)
                pairs.rescore(span, part.text.take(distinct), which, queries)

        side_by_side(score, self._blocks(pairs))

    def _score_captions(self, pairs: _Pairs, queries: np.ndarray) -> None:
        blocks, encoder = list(self._blocks(pairs)), self.manifest.encoder
        captions = [row["caption"] for block in blocks for row in self._records(block)]
        known = caption_embeddings(captions, self._embed, encoder, self.store, self.settings)
        for _, span, rows in blocks:
            vectors = unit(np.stack([known[caption] for caption in captions[span]]))
            pairs.rescore(span, vectors, np.arange(len(rows)), queries)

    def _records(self, block: _Block) -> list[dict[str, Any]]:
        return take_rows(block.part.open(self.store), block.rows)

    def _hits(self, pairs: _Pairs) -> list[Hit]:
        same_model = self.manifest.encoder == Encoder.of_run(self.settings)

        def make(block: _Block) -> list[Hit]:
            part, span, rows = block
            images: Any = [None] * len(rows)
            if same_model and part.image and part.image.at_hand:
                images = part.image.take(rows)
            found = zip(self._records(block), pairs.scores[span].tolist(), images, strict=True)
            return [make_hit(*one, part, self.manifest.root) for one in found]

        with _collector_paused():
            return list(chain.from_iterable(side_by_side(make, self._blocks(pairs))))


@contextmanager
def _collector_paused() -> Generator[None]:
    """Hits form no cycles, and looking for some as they pile up takes longer than making them."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
