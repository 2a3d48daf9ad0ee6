"""What the compressed index and the word shortlist keep of exact search, on real captions."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import typer

from domainbridge.core.settings import Settings, resolve_settings
from domainbridge.index.build import build_index
from domainbridge.index.compressed import search_segments
from domainbridge.index.manifest import read_manifest
from domainbridge.index.search import search_index
from domainbridge.index.shortlist import shortlist_size, word_shortlist
from domainbridge.index.store import Store

from . import material
from .material import class_names, embed, office_names, real_pool, recall, rows_of

CLOSE = 0.9
"""Below this cosine, vague captions that are near to every name begin to appear."""


def compressed(data: Path) -> dict[str, float]:
    names = class_names(data)
    settings = material.compressed_settings(len(material.real_captions(data)))
    exact = np.argsort(-embed(names) @ material.real_embeddings(data).T, kind="stable")[:, :100]
    index = build_index(str(real_pool(data)), settings)
    codes = search_segments(read_manifest(index), Store(index.parent), embed(names), 100)[1]
    found = rows_of(search_index(index, names, 100, settings))
    return {"recall@100": recall(found, exact), "without re-ranking": recall(codes, exact)}


def shortlisted(pool: Path, scores: np.ndarray, names: Sequence[str], k: int) -> dict[str, float]:
    """The shortlist is scored exactly, so an exact result is kept if it is on the shortlist."""
    index = build_index(str(pool), resolve_settings({"index.embed_rows": 0}))
    count = shortlist_size(k, Settings())
    found = word_shortlist(read_manifest(index), Store(index.parent), names, count)
    exact = np.argsort(-scores, kind="stable")[:, :k]
    kept = np.array([np.isin(true, rows) for true, rows in zip(exact, found, strict=True)])
    close = np.take_along_axis(scores, exact, 1) >= CLOSE
    return {
        "share kept": round(kept.mean(), 3),
        f"exact results at {CLOSE} or nearer": int(close.sum()),
        "share of those kept": round(kept[close].mean(), 3),
    }


def pool_embeddings(pool: Path) -> np.ndarray:
    parts = read_manifest(build_index(str(pool), Settings())).parts
    return np.concatenate(
        [np.load(part.text.place) for part in parts if part.text], dtype=np.float32
    )


def main(data: Path) -> None:
    """Search DATA's captions and its pool approximately and exactly."""
    names = office_names(data)
    figures = {"compressed, web captions, 40 bytes a row, 345 names": compressed(data)}
    pools = {
        "web captions": (real_pool(data) / "metadata", material.real_embeddings(data)),
        "sample pool": (data / "pool", pool_embeddings(data / "pool")),
    }
    for (name, (pool, vectors)), k in itertools.product(pools.items(), (10, 100)):
        scores = embed(names) @ vectors.T
        figures[f"shortlist, {name}, 31 names, k={k}"] = shortlisted(pool, scores, names, k)
    material.save("recall", figures)


if __name__ == "__main__":
    typer.run(main)
