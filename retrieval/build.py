"""The `build-aux` stage: PDB's Algorithm 1 for every class and α, written out as shards."""

import logging
from collections.abc import Sequence
from pathlib import Path
from shutil import rmtree
from typing import Any

from ..core.clip import Clip, load_clip
from ..core.job import Job
from ..core.progress import track
from ..index.manifest import read_manifest
from ..index.search import Hit
from .candidates import (
    Arrivals,
    Candidate,
    choose_k,
    fetch_images,
    published_candidates,
    t2t_retrieval,
    with_spares,
)
from .cascade import Funnel, cascade, finish
from .queries import Queries, make_queries
from .relevance import relevance_filter
from .shards import AuxiliarySet, write_auxiliary
from .summary import write_summary

log = logging.getLogger(__name__)

DUPLICATE_SPARES = 1.2


def build_auxiliary(job: Job, index: Path, out: Path) -> None:
    """Write `out/auxiliary/alpha-α/`, `out/summary.json` and `out/thumbnails/`."""
    clip = load_clip(job.settings)
    queries = make_queries(job, clip)
    k = choose_k(job, index)
    funnels, arrivals = _retrieve(job, clip, queries, t2t_retrieval(job, index, k, clip))
    for left_by_a_crash in ("auxiliary", "thumbnails"):
        rmtree(out / left_by_a_crash, ignore_errors=True)
    for alpha in queries.stylised:
        _write_set(job, queries, alpha, funnels, out / "auxiliary")
    notes = read_manifest(index).notes
    summary = write_summary(job, queries, funnels, k, arrivals.failures, notes, out)
    log.info("Kept %d of %d candidate images.", summary["images"], summary["candidates"])


def _retrieve(
    job: Job, clip: Clip, queries: Queries, hits: Sequence[Sequence[Hit]]
) -> tuple[list[Funnel], Arrivals]:
    """Filter first and fetch the survivors if the pool publishes embeddings; else the reverse."""
    if published := published_candidates(hits):
        funnels = _filter(job, clip, queries, published)
        wanted = [hit for funnel in funnels for hit in _worth_fetching(job, funnel)]
        arrivals = fetch_images(job, wanted, clip)
    else:
        arrivals = fetch_images(job, [hit for row in hits for hit in row], clip)
        funnels = _filter(job, clip, queries, [arrivals.candidates(row) for row in hits])
    for funnel in funnels:
        finish(job, queries, funnel, arrivals.candidates(_worth_fetching(job, funnel)))
    return funnels, arrivals


def _filter(
    job: Job, clip: Clip, queries: Queries, candidates: Sequence[list[Candidate]]
) -> list[Funnel]:
    checked = job.settings.retrieval.relevance_filter
    relevant = relevance_filter(candidates, job.classes, clip) if checked else None
    return [
        cascade(job, queries, row, relevant[label] if relevant else None, label, alpha)
        for label, row in track(enumerate(candidates), "Filtering candidates", len(candidates))
        for alpha in queries.stylised
    ]


def _worth_fetching(job: Job, funnel: Funnel) -> list[Hit]:
    """The survivors in hand, or else the best ones, with spares for dead links and duplicates."""
    hits = [candidate.hit for candidate in funnel.survivors]
    if job.filters or any(candidate.picture for candidate in funnel.survivors):
        return hits
    return hits[: with_spares(round(DUPLICATE_SPARES * job.settings.retrieval.per_class), hits)]


def _write_set(
    job: Job, queries: Queries, alpha: float, funnels: Sequence[Funnel], folder: Path
) -> None:
    kept = [(one, f.label) for f in funnels if f.alpha == alpha for one in f.survivors]
    chosen = AuxiliarySet(alpha, [one.fetched for one, _ in kept], [label for _, label in kept])
    records = [_record(one, label, queries, alpha) for one, label in kept]
    write_auxiliary(folder, chosen, records, job.classes)


def _record(candidate: Candidate, label: int, queries: Queries, alpha: float) -> dict[str, Any]:
    hit, similarities = candidate.hit, queries.stylised[alpha] @ candidate.embedding
    scores = {
        "t2t": hit.score,
        "style": similarities[label],
        "concept": (queries.scale * similarities).softmax(0)[label],
    }
    return {
        "id": hit.id,
        "caption": hit.caption,
        "origin": hit.origin,
        "scores": {name: round(float(score), 3) for name, score in scores.items()},
    }
