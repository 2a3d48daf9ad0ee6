"""Compress unit vectors for inner-product search: a rotation, inverted lists and product codes.

Two things differ from faiss's `OPQ,IVF,PQ`. The rotation comes in closed form from the principal
axes, dealt out so that every byte gets an equal share of the variance. And one byte holds no
coordinates. Compressing x to x' takes q·(x − x') from its score against a query q, and a query that
is near x is about m + `NEARNESS` × (x − m), with m the pool's mean. That byte stores the loss for
such a query, and a search adds it back.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..core.settings import Settings
from .neighbours import cluster, faiss, nearest

NEARNESS = 0.25
LOSS_RANGE = (-0.15, 0.35)
AXES_PER_BYTE = 8
LEVELS = 256
CODEBOOK_ROWS = 32_768


@dataclass(frozen=True)
class Quantiser:
    """`rotation` [d, D], `centres` [lists, d] and `codebooks` [bytes, 256, d / bytes].

    The last byte's axes are outside the data: the rotation's rows for them are zero.
    """

    mean: np.ndarray
    rotation: np.ndarray
    centres: np.ndarray
    codebooks: np.ndarray

    @classmethod
    def train(
        cls, sample: np.ndarray, code_bytes: int, lists: int, settings: Settings
    ) -> "Quantiser":
        mean = sample.mean(0)
        few = sample[:: max(1, len(sample) // CODEBOOK_ROWS)] - mean
        rotation = _balanced_axes(few, code_bytes)
        centres = cluster(sample @ rotation.T - rotation @ mean, lists, settings)
        few = few @ rotation.T
        residuals = few - centres[nearest(few, centres, 1, faiss.METRIC_L2, settings)[1][:, 0]]
        # A sample of a tiny pool is repeated until there is a row for each level.
        residuals = np.resize(residuals, (max(len(few), LEVELS), few.shape[1]))
        groups = np.split(residuals, code_bytes, axis=1)
        books = [cluster(np.ascontiguousarray(group), LEVELS, settings) for group in groups[:-1]]
        losses = np.zeros_like(books[0])
        losses[:, 0] = np.linspace(*LOSS_RANGE, LEVELS)
        return cls(mean, rotation, centres, np.stack([*books, losses]))

    @classmethod
    def load(cls, path: Path) -> "Quantiser":
        with np.load(path) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(
                file,
                mean=self.mean,
                rotation=self.rotation,
                centres=self.centres,
                codebooks=self.codebooks,
            )

    def empty_index(self) -> Any:
        lists, width = self.centres.shape
        coarse = faiss.IndexFlatIP(width)
        coarse.add(self.centres)
        index = faiss.IndexIVFPQ(
            coarse, width, lists, len(self.codebooks), 8, faiss.METRIC_INNER_PRODUCT
        )
        index.pq, index.is_trained = self._product, True
        return index

    def add(self, index: Any, vectors: np.ndarray, ids: np.ndarray, settings: Settings) -> None:
        centred = vectors - self.mean
        rotated = self._rotate.apply(centred)
        lists = nearest(rotated, self.centres, 1, faiss.METRIC_L2, settings)[1]
        centres = self.centres[lists[:, 0]]
        codes = self._product.compute_codes(rotated - centres)
        near = self.mean + NEARNESS * centred
        turned = self._rotate.apply(self.mean[None]) + NEARNESS * rotated
        loss = _dots(near, centred) - _dots(turned, centres + self._product.decode(codes))
        codes[:, -1] = np.interp(loss, LOSS_RANGE, (0, LEVELS - 1)).round()
        prefix = lists.astype("<u8").view(np.uint8)[:, : index.coarse_code_size()]
        index.add_sa_codes(np.hstack([prefix, codes]), ids)

    def prepare(self, queries: np.ndarray) -> np.ndarray:
        """Queries as the index takes them. Its scores lack each query's product with `mean`."""
        rotated = self._rotate.apply(queries)
        rotated[:, -self.codebooks.shape[2]] = 1
        return rotated

    @cached_property
    def _rotate(self) -> Any:
        """The rotation in faiss, since NumPy's threads would compete with faiss's own."""
        transform = faiss.LinearTransform(self.rotation.shape[1], len(self.rotation), False)
        faiss.copy_array_to_vector(self.rotation.ravel(), transform.A)
        transform.is_trained = True
        return transform

    @cached_property
    def _product(self) -> Any:
        product = faiss.ProductQuantizer(len(self.rotation), len(self.codebooks), 8)
        faiss.copy_array_to_vector(self.codebooks.ravel(), product.centroids)
        return product


def _balanced_axes(centred: np.ndarray, code_bytes: int) -> np.ndarray:
    """The leading principal axes, dealt to the bytes back and forth, then the last byte's zeros."""
    groups, width = code_bytes - 1, centred.shape[1]
    each = min(AXES_PER_BYTE, width // groups)
    axes = np.linalg.eigh(centred.T @ centred)[1].T[::-1]
    dealt = np.arange(groups * each).reshape(each, groups)
    dealt[1::2] = dealt[1::2, ::-1]
    return np.vstack([axes[dealt.T.ravel()], np.zeros((each, width), np.float32)])


def _dots(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", first, second)
