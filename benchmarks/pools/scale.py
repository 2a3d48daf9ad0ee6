"""Build time, peak memory and query time at `--rows` and ten times that, on derived vectors.

Each step runs in a fresh process. A build includes loading CLIP to check the embeddings. A query
starts with CLIP loaded, and returns 1,000 hits with their metadata for each of 345 names.
"""

import resource
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from domainbridge.index.build import build_index, drop_index
from domainbridge.index.compressed import choose_lists

from .material import arguments, class_names, compressed_settings, derived_pool, save, timed

WEB_ROWS = 400_000_000


def apart(work: Callable[..., Any], *given: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *given).result()


def peak_gb() -> float:
    """Linux counts kibibytes."""
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)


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


def query(pool: Path, rows: int, data: Path) -> dict[str, float]:
    from domainbridge.core.clip import load_clip
    from domainbridge.index.search import search_index

    settings, names = compressed_settings(rows), class_names(data)
    clip, index = load_clip(settings), build_index(str(pool), settings)
    found, seconds = timed(lambda: search_index(index, names, 1000, settings, clip))
    return {"query s": seconds, "hits": sum(map(len, found)), "query peak GB": peak_gb()}


def project(small: dict[str, float], large: dict[str, float], rows: int) -> dict[str, float]:
    """Extend the line through both sizes; `rows` is the larger.

    More lists are taken to slow a row's whole build, and to speed its search, in proportion.
    """
    steps, lists = WEB_ROWS / (0.9 * rows), choose_lists(WEB_ROWS) / choose_lists(rows)
    build_s, query_s = (steps * (large[name] - small[name]) for name in ("build s", "query s"))
    return {
        "build hours": round(build_s * lists / 3600, 1),
        "query s": round(small["query s"] + query_s / lists),
        "index GB": round(large["index bytes a row"] * WEB_ROWS / 1e9, 1),
        "metadata GB": round(large["metadata bytes a row"] * WEB_ROWS / 1e9, 1),
    }


def main() -> None:
    given, figures = arguments(__doc__, rows=1_000_000), {}
    for rows in (given.rows, 10 * given.rows):
        pool = apart(derived_pool, given.data, rows)
        figures[f"{rows} rows"] = apart(build, pool, rows) | apart(query, pool, rows, given.data)
    figures["projected to 400M rows"] = project(*figures.values(), rows)
    drop_index(str(pool))
    shutil.rmtree(pool)
    save("scale", figures, given)


if __name__ == "__main__":
    main()
