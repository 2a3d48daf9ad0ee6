"""What retrieval tells the report: `summary.json` and the thumbnails that it names.

    format             1
    alphas             ["0.1", "0.4", "0.7"]: the keys used below, rising
    steps              ["t2t", "style", "concept", "relevance", "gmm", "kept"], in order; a
                       researcher's own filters add "custom" before "kept"
    funnel             {label: {alpha: {step: images left after that step}}}, for every class
    kept               {label: [sorted pool ids kept at any alpha]}, for every class
    k                  T2T hits asked for per class
    candidates         distinct images that reached the filters
    images             distinct images kept at any alpha
    target_mean        the mean CLIP embedding of the target images, of unit length
    download_failures  {cause: count}
    notes              [sentence]
    galleries          for at most 12 classes, each
                       {"label": label, "target": [thumbnail], "kept": {alpha: [thumbnail]},
                        "rejected": {step: [thumbnail]}}
                       with at most 4 thumbnails in a list, and only steps that rejected some

A thumbnail is `{"file": "thumbnails/<digest>.jpg", "caption": text}`, at most 96 pixels a side,
with `file` relative to the summary. Labels, ids and captions are strangers' text: escape them.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import torch.nn.functional as F

from ..core.images import decode
from ..core.job import Job
from ..core.scan import Picture
from ..core.storage import write_json
from .candidates import Candidate, readable
from .cascade import Funnel
from .queries import Queries

T = TypeVar("T")
FORMAT = 1
GALLERIES = 12
THUMBNAILS = 4
THUMBNAIL_SIDE = 96
CAPTION_CHARACTERS = 120
THIN = 5
"""A class with fewer images than this, over all α, gets a note."""


def write_summary(
    job: Job,
    queries: Queries,
    funnels: Sequence[Funnel],
    k: int,
    failures: dict[str, int],
    notes: Sequence[str],
    out: Path,
) -> dict[str, Any]:
    by_class: dict[str, list[Funnel]] = {label: [] for label in job.classes.labels}
    for funnel in funnels:
        by_class[job.classes.labels[funnel.label]].append(funnel)
    kept = {label: _ids(group, "kept") for label, group in by_class.items()}
    (out / "thumbnails").mkdir(exist_ok=True)
    mean = F.normalize(queries.target.mean(0), dim=0).double()
    summary = {
        "format": FORMAT,
        "alphas": [str(alpha) for alpha in queries.stylised],
        "steps": list(funnels[0].left),
        "funnel": {label: _counts(group) for label, group in by_class.items()},
        "kept": kept,
        "k": k,
        "candidates": len(_ids(funnels, "t2t")),
        "images": len(_ids(funnels, "kept")),
        "target_mean": mean.round(decimals=6).tolist(),
        "download_failures": failures,
        "notes": [*notes, *_notes(kept)],
        "galleries": [
            _gallery(job, queries, group, out)
            for group in _spread(list(by_class.values()), GALLERIES)
        ],
    }
    write_json(out / "summary.json", summary)
    return summary


def _ids(funnels: Sequence[Funnel], step: str) -> list[str]:
    return sorted({one.hit.id for funnel in funnels for one in funnel.left[step]})


def _counts(funnels: Sequence[Funnel]) -> dict[str, dict[str, int]]:
    return {str(f.alpha): {step: len(left) for step, left in f.left.items()} for f in funnels}


def _notes(kept: dict[str, list[str]]) -> list[str]:
    thin = [label for label, ids in kept.items() if len(ids) < THIN]
    if not any(kept.values()):
        return [
            "No auxiliary image was kept, so the run learns from the target alone: the pool has "
            "nothing for these classes, or its captions do not belong to its images."
        ]
    if not thin:
        return []
    names = ", ".join(thin[:8]) + (f" and {len(thin) - 8} more" if len(thin) > 8 else "")
    return [
        f"The pool has fewer than {THIN} images for {names}: "
        "a larger pool, or synonyms in the class file, may find more."
    ]


def _gallery(job: Job, queries: Queries, funnels: Sequence[Funnel], out: Path) -> dict[str, Any]:
    """One class's thumbnails. Rejections are those at the lowest α, where every filter runs."""
    label = funnels[0].label
    sample = job.sample
    rows = (queries.guesses == label).nonzero()[:THUMBNAILS, 0].tolist()
    rejected = {step: _shown(lost, out) for step, lost in _rejections(funnels[0]).items()}
    return {
        "label": job.classes.labels[label],
        "target": [_thumbnail(sample[row], "target image", out) for row in rows],
        "kept": {str(funnel.alpha): _shown(funnel.survivors, out) for funnel in funnels},
        "rejected": {step: shown for step, shown in rejected.items() if shown},
    }


def _rejections(funnel: Funnel) -> dict[str, list[Candidate]]:
    """What each filter dropped. The last step is no filter: it mostly applies the limit."""
    steps, lost = list(funnel.left)[:-1], {}
    for before, step in pairwise(steps):
        passed = {one.hit.id for one in funnel.left[step]}
        lost[step] = [one for one in funnel.left[before] if one.hit.id not in passed]
    return lost


def _shown(candidates: Sequence[Candidate], out: Path) -> list[dict[str, str]]:
    """A fair few of `candidates`. One that was judged without being downloaded has no picture."""
    chosen = _spread([one for one in candidates if one.picture or one.hit.file], THUMBNAILS)
    local = readable({one.hit.id: one.hit.file for one in chosen if one.hit.file})
    pictures = [(one.picture or local.get(one.hit.id), one.caption) for one in chosen]
    return [_thumbnail(picture, caption, out) for picture, caption in pictures if picture]


def _thumbnail(picture: Picture, caption: str, out: Path) -> dict[str, str]:
    name = f"thumbnails/{picture.digest}.jpg"
    image = decode(picture.read(), THUMBNAIL_SIDE)
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    image.info.clear()  # Pillow would carry a comment over from the user's file.
    image.save(out / name, quality=70, optimize=True)
    return {"file": name, "caption": caption[:CAPTION_CHARACTERS]}


def _spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of `items`, evenly spaced from the first."""
    count = min(count, len(items))
    return [items[at * len(items) // count] for at in range(count)]
