"""Index build against autofaiss at 40 bytes a row, on derived vectors.

autofaiss needs NumPy 1, so PYTHON is the interpreter of an environment with autofaiss,
`pyarrow<21` and `faiss-cpu==1.13.2`. It chooses its own index type. It is spared the time to tune
its search, and probes twice the share of its lists that ours does.
"""

import json
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import typer

from domainbridge.index.build import build_index
from domainbridge.index.compressed import PROBES, choose_lists, search_segments
from domainbridge.index.manifest import read_manifest
from domainbridge.index.neighbours import faiss
from domainbridge.index.search import search_index
from domainbridge.index.store import Store

from . import material
from .material import BYTES_A_ROW, apart, compressed_settings, recall, rows_of
from .scale import K, build

THEIR_BUILD = """
import json, sys, time
import autofaiss
started = time.perf_counter()
_, facts = autofaiss.build_index(
    sys.argv[1], sys.argv[2], sys.argv[2] + ".json", max_index_memory_usage=sys.argv[3],
    current_memory_available="8G", index_param="nprobe=16", should_be_memory_mappable=True,
    nb_cores=int(sys.argv[4]), verbose=30,
)
print(json.dumps({"type": facts["index_key"], "build s": round(time.perf_counter() - started, 2)}))
"""


def theirs(
    python: Path, pool: Path, rows: int, queries: np.ndarray, exact: np.ndarray
) -> dict[str, Any]:
    path, budget = material.work_folder() / "autofaiss.index", f"{rows * (BYTES_A_ROW + 1)}B"
    given = [pool / "text_emb", path, budget, str(faiss.omp_get_max_threads())]
    printed = subprocess.check_output([python, "-I", "-c", THEIR_BUILD, *given])
    index = faiss.read_index(str(path))
    lists = faiss.extract_index_ivf(index)
    lists.nprobe = min(lists.nlist, 2 * lists.nlist * PROBES // choose_lists(rows))
    if hasattr(coarse := faiss.downcast_index(lists.quantizer), "hnsw"):
        coarse.hnsw.efSearch = 2 * lists.nprobe
    return json.loads(printed.splitlines()[-1]) | {
        "code and id bytes": lists.code_size + 8,
        "index bytes a row": round(path.stat().st_size / rows, 1),
        f"recall@{K}": recall(index.search(queries, K)[1], exact),
    }


def ours(pool: Path, rows: int, names: list[str], exact: np.ndarray) -> dict[str, Any]:
    figures, settings = apart(build, pool, rows), compressed_settings(rows)
    index = build_index(str(pool), settings)
    codes = search_segments(read_manifest(index), Store(index.parent), material.embed(names), K)[1]
    found = rows_of(search_index(index, names, K, settings))
    del figures["build peak GB"]  # A child inherits its parent's peak.
    return figures | {f"recall@{K}": recall(codes, exact), "with re-ranking": recall(found, exact)}


def main(data: Path, python: Path, rows: int = 1_000_000) -> None:
    """Index a pool derived from DATA's captions, and have autofaiss, under PYTHON, do so too."""
    pool, names = material.derived_pool(data, rows), material.class_names(data)
    queries = material.embed(names)
    exact = material.exact_rows(pool, queries, K)
    peer, own = theirs(python, pool, rows, queries, exact), ours(pool, rows, names, exact)
    ratio = round(peer["build s"] / own["build s"], 2)
    figures = {"rows": rows, "domainbridge": own, "autofaiss": peer, "times as fast": ratio}
    material.save("autofaiss", figures)


if __name__ == "__main__":
    typer.run(main)
