"""Build time, peak memory, query time and recall at `--rows` and ten times that.

Each step runs in a fresh process, on derived vectors. A build includes loading CLIP to check the
embeddings. A query starts with CLIP loaded, and returns 1,000 hits with their metadata for each of
345 names. It is timed with all, some and none of its files dropped from Linux's page cache.
"""

import os
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import typer

from domainbridge.index.build import build_index, drop_index
from domainbridge.index.compressed import choose_lists

from . import material
from .material import apart, class_names, compressed_settings, peak_gb, timed

WEB_ROWS = 400_000_000
K = 1000
COLD = "query s, all on disk"
RECALL_STEP = 10
"""Recall is measured for every tenth name."""


def build(pool: Path, rows: int) -> dict[str, float]:
    drop_index(str(pool))
    index, seconds = timed(lambda: build_index(str(pool), compressed_settings(rows)))
    sizes = {
        f"{name} bytes a row": round(
            sum(p.stat().st_size for p in index.parent.glob(files)) / rows, 1
        )
        for name, files in (("index", "*.faiss"), ("metadata", "*.arrow"))
    }
    return {"build s": seconds, "build peak GB": peak_gb()} | sizes


def uncache(files: Iterable[Path]) -> None:
    for path in filter(Path.is_file, files):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def query(pool: Path, rows: int, data: Path) -> dict[str, float]:
    from domainbridge.core.clip import load_clip
    from domainbridge.index.search import search_index

    settings, names = compressed_settings(rows), class_names(data)
    clip, index = load_clip(settings), build_index(str(pool), settings)
    embeddings, figures = list(pool.glob("text_emb/*")), {}
    states = {
        COLD: [*embeddings, *index.parent.iterdir()],
        "query s, embeddings on disk": embeddings,
        "query s, all in memory": [],
    }
    for name, files in states.items():
        found = []  # Freeing the last hits is no part of the next query.
        uncache(files)
        found, figures[name] = timed(partial(search_index, index, names, K, settings, clip))
    figures |= {"hits": sum(map(len, found)), "query peak GB": peak_gb()}
    exact = material.exact_rows(pool, clip.embed_texts(names).numpy()[::RECALL_STEP], K)
    return figures | {f"recall@{K}": material.recall(material.rows_of(found[::RECALL_STEP]), exact)}


def project(small: dict[str, float], large: dict[str, float], rows: int) -> dict[str, float]:
    """Extend the line through both sizes; `rows` is the larger.

    More lists are taken to slow a row's whole build, and to speed its search, in proportion.
    """
    steps, lists = WEB_ROWS / (0.9 * rows), choose_lists(WEB_ROWS) / choose_lists(rows)
    build_s, query_s = (steps * (large[name] - small[name]) for name in ("build s", COLD))
    return {
        "build hours": round(build_s * lists / 3600, 1),
        "query s": round(small[COLD] + query_s / lists),
        "index GB": round(large["index bytes a row"] * WEB_ROWS / 1e9, 1),
        "metadata GB": round(large["metadata bytes a row"] * WEB_ROWS / 1e9, 1),
    }


def main(data: Path, rows: int = 1_000_000) -> None:
    """Index and search pools derived from DATA's captions. The larger takes 12 GB, for a while."""
    figures = {}
    for size in (rows, 10 * rows):
        pool = apart(material.derived_pool, data, size)
        figures[f"{size} rows"] = apart(build, pool, size) | apart(query, pool, size, data)
    figures["projected to 400M rows"] = project(*figures.values(), size)
    drop_index(str(pool))
    shutil.rmtree(pool)
    material.save("scale", figures)


if __name__ == "__main__":
    typer.run(main)
