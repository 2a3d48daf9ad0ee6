"""What the pool benchmarks share: real captions, pools derived from them, and saving results.

DATA holds `captions/*.txt` (a caption a line), `office31/amazon/<class>/` and `pool/*.tar`.
"""

import json
import os
import platform
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from domainbridge.core.settings import Settings, resolve_settings
from domainbridge.core.storage import home, key_of, replacing, write_json
from domainbridge.index.encoder import Encoder
from domainbridge.index.hits import Hit
from domainbridge.index.neighbours import faiss
from domainbridge.index.parts import CHECKED_ROWS
from domainbridge.index.vectors import Vectors, unit, write_header

from ..measuring import RESULTS

PART_ROWS = 1_000_000
BYTES_A_ROW = 40


def save(name: str, figures: dict[str, Any]) -> None:
    threads = os.environ.get("OMP_NUM_THREADS") or os.cpu_count()
    figures = figures | {"machine": f"{platform.machine()}, {threads} threads"}
    print(json.dumps(figures, indent=2))
    write_json(RESULTS / f"pools-{name}.json", figures)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(), round(time.perf_counter() - started, 2)


def apart(work: Callable[..., Any], *given: Any) -> Any:
    """Call `work` in a fresh process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *given).result()


def peak_gb() -> float:
    """Linux counts kibibytes."""
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)


def work_folder(*names: str) -> Path:
    folder = home().joinpath("benchmarks", "pools", *names)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def real_captions(data: Path) -> list[str]:
    texts = (path.read_text(encoding="utf-8") for path in sorted(data.glob("captions/*.txt")))
    return [line.strip() for text in texts for line in text.split("\n") if line.strip()]


def real_embeddings(data: Path) -> np.ndarray:
    path = work_folder() / f"{key_of(real_captions(data))}.npy"
    if not path.exists():
        with replacing(path) as temporary, temporary.open("wb") as file:
            np.save(file, embed(real_captions(data)).astype(np.float16))
    return unit(np.load(path))


def embed(texts: Sequence[str]) -> np.ndarray:
    return Encoder.of_run(Settings()).embed(texts, Settings())


def office_names(data: Path) -> list[str]:
    return sorted(path.name.replace("_", " ") for path in (data / "office31/amazon").iterdir())


def class_names(data: Path) -> list[str]:
    """345 names, as many as DomainNet has: Office-31's, and the rest from ImageNet's."""
    from open_clip import IMAGENET_CLASSNAMES

    return [*office_names(data), *IMAGENET_CLASSNAMES[::3]][:345]


def compressed_settings(rows: int) -> Settings:
    """The budget that 16 GB is for 400M rows."""
    return resolve_settings({"index": {"exact_rows": 0, "size_gb": rows * (BYTES_A_ROW + 1) / 1e9}})


def write_table(path: Path, captions: Sequence[str] | pa.Array, first: int = 0) -> None:
    urls = [f"https://images.example/photos/{first + n:012}.jpg" for n in range(len(captions))]
    with replacing(path) as temporary:
        pq.write_table(pa.table({"url": urls, "caption": captions}), temporary)


def rows_of(found: Sequence[Sequence[Hit]]) -> list[list[int]]:
    """The hits' row numbers, which `write_table` put into their URLs."""
    return [[int(Path(hit.url or "").stem) for hit in hits] for hits in found]


def real_pool(data: Path) -> Path:
    """The real captions as a table of URLs, with their embeddings."""
    folder = work_folder("real", "text_emb").parent
    if not (table := folder / "metadata" / "metadata_0.parquet").exists():
        np.save(folder / "text_emb" / "text_emb_0.npy", real_embeddings(data).astype(np.float16))
        write_table(table, real_captions(data))
    return folder


def derived_pool(data: Path, rows: int) -> Path:
    """LAION's layout, with each vector a random blend of two real captions' about their mean."""
    folder = work_folder(f"derived-{rows}", "text_emb").parent
    for part, first in enumerate(range(0, rows, PART_ROWS)):
        if not (table := folder / "metadata" / f"metadata_{part}.parquet").exists():
            random, count = np.random.default_rng(part), min(PART_ROWS, rows - first)
            main, other = random.integers(len(real_captions(data)), size=(2, count))
            shares = random.uniform(0.2, 0.8, (count, 1)).astype(np.float32)
            shares[:CHECKED_ROWS] = shares[-CHECKED_ROWS:] = 0  # The build checks these rows.
            path = folder / "text_emb" / f"text_emb_{part}.npy"
            _write_blends(path, real_embeddings(data), main, other, shares)
            write_table(table, pa.array(real_captions(data)).take(main), first)
    return folder


def _write_blends(
    path: Path, real: np.ndarray, main: np.ndarray, other: np.ndarray, shares: np.ndarray
) -> None:
    import torch

    mean, weights = torch.from_numpy(real.mean(0)), torch.from_numpy(shares)
    centred = torch.from_numpy(real) - mean
    with path.open("wb") as file:
        write_header(file, len(main), real.shape[1])
        for rows in (slice(start, start + 1024) for start in range(0, len(main), 1024)):
            blend = centred[main[rows]] * (1 - weights[rows] ** 2).sqrt()
            blend += centred[other[rows]] * weights[rows] + mean
            file.write(torch.nn.functional.normalize(blend).half().numpy().data)


def exact_rows(pool: Path, queries: np.ndarray, k: int) -> np.ndarray:
    """The `k` nearest rows of a derived pool, by comparing every one."""
    best = faiss.ResultHeap(len(queries), k, keep_max=True)
    for path in pool.glob("text_emb/*.npy"):
        first = PART_ROWS * int(path.stem.rpartition("_")[2])
        for start, block in Vectors(str(path)).blocks():
            rows = first + start + np.arange(len(block))
            best.add_result(queries @ block.T, np.tile(rows, (len(queries), 1)))
    best.finalize()
    return best.I


def recall(found: Any, exact: Any) -> float:
    """The mean share of each query's `exact` rows that are among those `found`."""
    shares = [np.isin(true, rows).mean() for rows, true in zip(found, exact, strict=True)]
    return round(float(np.mean(shares)), 3)
