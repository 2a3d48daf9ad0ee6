"""Shortlist captions by the words of a query, for a pool too big to embed."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from ..core.progress import track
from ..core.settings import Settings
from .manifest import Manifest
from .store import Store
from .tables import pc

FILLER = frozenset(["", "a", "an", "the", "of", "and", "or", "in", "on", "with", "for", "to"])
PUNCTUATION = r"[^\pL\pN\pM]+"
RARITY_ROWS = 200_000
"""How rare a word is, is judged from about this many rows."""
LENGTH_PENALTY = 0.1
MIN_SHORTLIST = 1000


def shortlist_size(k: int, settings: Settings) -> int:
    """Words rank captions only roughly, so even a few results need a long shortlist."""
    return max(MIN_SHORTLIST, settings.index.shortlist * k)


def word_shortlist(
    manifest: Manifest, store: Store, texts: Sequence[str], count: int
) -> list[np.ndarray]:
    """For each text, the positions of up to `count` captions that best share its words.

    As in BM25, a rare word counts for more and a long caption for less.
    """
    words = _Words(texts)
    step = max(1, manifest.rows // RARITY_ROWS)
    sample = itertools.islice(_batches(manifest, store), 0, None, step)
    weights = words.weights(sparse.vstack([words.find(batch)[0] for _, batch in sample]))
    best = [(np.empty(0), np.empty(0, np.int64))] * len(texts)
    total = sum(1 for _ in _batches(manifest, store))
    for start, captions in track(_batches(manifest, store), "Shortlisting captions", total):
        found, lengths = words.find(captions)
        shared = (found @ weights).tocsc()
        for query, (first, last) in enumerate(itertools.pairwise(shared.indptr)):
            rows = shared.indices[first:last].astype(np.int64)
            scores = shared.data[first:last] / (1 + LENGTH_PENALTY * lengths[rows])
            best[query] = _merge(best[query], (scores, start + rows), count)
    return [positions for _, positions in best]


class _Words:
    """The queries' words, and the spellings that count for each: "backpacks" for "back pack"."""

    def __init__(self, texts: Sequence[str]) -> None:
        phrases = [[w for w in p if w not in FILLER] for p in _split(pa.array(texts)).to_pylist()]
        # Each query has its own words, so that its result does not depend on the other queries.
        self._owners = [query for query, phrase in enumerate(phrases) for _ in phrase]
        self._queries = len(texts)
        variants = [_spellings(phrase, at) for phrase in phrases for at in range(len(phrase))]
        known = {form: at for at, form in enumerate(sorted(set().union(*variants)))}
        self._spellings = pa.array(known, pa.string())
        pairs = [(known[form], word) for word, forms in enumerate(variants) for form in forms]
        forms, words = np.reshape(pairs, (-1, 2)).T
        self._meaning = _marks(forms, words, (len(known), len(variants)))

    def find(self, captions: pa.Array) -> tuple[Any, np.ndarray]:
        """Which words each caption has [N, words], and how long it is."""
        split = _split(captions.fill_null(""))
        spelling = pc.index_in(split.flatten(), self._spellings)
        rows = pc.list_parent_indices(split).filter(spelling.is_valid()).to_numpy()
        spelt = _marks(rows, spelling.drop_null().to_numpy(), (len(split), len(self._spellings)))
        return (spelt @ self._meaning).sign(), pc.list_value_length(split).to_numpy()

    def weights(self, found: Any) -> Any:
        """What each word is worth to each query [words, Q]: its inverse frequency in `found`."""
        rarity = np.log1p(found.shape[0] / (1 + found.sum(0)))
        places = (np.arange(len(rarity)), np.array(self._owners, int))
        return sparse.csr_array((rarity, places), shape=(len(rarity), self._queries))


def _spellings(phrase: Sequence[str], at: int) -> set[str]:
    """A word, alone or joined to a neighbour, in the singular and the plural."""
    forms = {phrase[at], "".join(phrase[at : at + 2]), "".join(phrase[max(0, at - 1) : at + 1])}
    forms |= {form.removesuffix("s") for form in forms if len(form) > 3}
    plurals = {form + ending for form in forms for ending in ("s", "es")}
    return forms | plurals | {form[:-1] + "ies" for form in forms if form.endswith("y")}


def _split(texts: pa.Array) -> pa.ListArray:
    return pc.split_pattern_regex(pc.utf8_lower(texts), PUNCTUATION)


def _marks(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Any:
    return sparse.csr_array((np.ones(len(rows)), (rows.astype(int), columns.astype(int))), shape)


def _merge(
    old: tuple[np.ndarray, np.ndarray], new: tuple[np.ndarray, np.ndarray], count: int
) -> tuple[np.ndarray, np.ndarray]:
    scores, positions = map(np.concatenate, zip(old, new, strict=True))
    order = np.lexsort((positions, -scores))[:count]
    return scores[order], positions[order]


def _batches(manifest: Manifest, store: Store) -> Iterator[tuple[int, pa.Array]]:
    start = 0
    for part in manifest.parts:
        for captions in part.open(store)["caption"].chunks:
            yield start, captions
            start += len(captions)
