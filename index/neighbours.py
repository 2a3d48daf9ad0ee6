"""faiss's exact search and clustering, on the GPU where there is one."""

import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import faiss as _faiss
import numpy as np

from ..core.settings import Settings

T = TypeVar("T")
faiss: Any = _faiss
GPU_MAX_K = 2048

if sys.platform == "darwin":  # There, faiss and torch abort if both start OpenMP threads.
    faiss.omp_set_num_threads(1)


def nearest(
    queries: np.ndarray, vectors: np.ndarray, k: int, metric: int, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """The scores and rows [Q, k] of each query's nearest `vectors`."""
    gpu = _gpu(settings)
    if gpu is None or k > GPU_MAX_K:
        return faiss.knn(queries, vectors, k, metric)
    return faiss.knn_gpu(_gpu_memory(), queries, vectors, k, metric=metric, device=gpu)


def paired_products(
    first: np.ndarray, first_rows: np.ndarray, second: np.ndarray, second_rows: np.ndarray
) -> np.ndarray:
    """`first[first_rows[n]] · second[second_rows[n]]`. Pair by pair, so equal rows tie exactly."""
    products = np.empty(len(first_rows), np.float32)
    arrays = map(faiss.swig_ptr, (first, first_rows, second, second_rows, products))
    faiss.pairwise_indexed_inner_product(first.shape[1], len(products), *arrays)
    return products


def side_by_side(work: Callable[[T], Any], pieces: Iterable[T]) -> list[Any]:
    """`map` on as many threads as faiss has, for work that also waits for the disk."""
    threads, alone = faiss.omp_get_max_threads(), partial(faiss.omp_set_num_threads, 1)
    with ThreadPoolExecutor(threads, initializer=alone) as pool:
        return list(pool.map(work, pieces))


def cluster(vectors: np.ndarray, count: int, settings: Settings) -> np.ndarray:
    """The centres of k-means. A fixed seed keeps an index the same for every run's seed."""
    gpu = _gpu(settings) is not None
    means = faiss.Kmeans(vectors.shape[1], count, niter=8, min_points_per_centroid=1, gpu=gpu)
    means.train(vectors)
    return means.centroids


def _gpu(settings: Settings) -> int | None:
    kind, _, number = settings.device.partition(":")
    return int(number or 0) if kind in ("auto", "cuda") and faiss.get_num_gpus() else None


@cache
def _gpu_memory() -> Any:
    return faiss.StandardGpuResources()
