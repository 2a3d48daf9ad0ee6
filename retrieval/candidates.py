"""From class names to candidate images: T2T retrieval, then fetching and embedding."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..core.clip import Clip
from ..core.features import Features
from ..core.job import Job
from ..core.scan import Picture, scan_files
from ..core.sources import ImageFile
from ..index.manifest import read_manifest
from ..index.search import Hit, search_index
from .download import fetch

MIN_K = 16
POOL_SHARE = 0.2
"""In a small pool, the classes together ask for this share of the rows: the rest is unrelated."""
OVER_FETCH = 1.5
"""About a third of the links in public pools are dead."""
SAME_PICTURE = 0.8
"""A download less like its published embedding than this is no longer the published image."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A pool row that was retrieved for a class, with its image's CLIP embedding."""

    hit: Hit
    embedding: Tensor
    picture: Picture | None = None
    """None while only the embedding that the pool publishes is known."""

    @property
    def caption(self) -> str:
        return self.hit.caption

    @property
    def fetched(self) -> Picture:
        assert self.picture is not None
        return self.picture

    def image(self) -> Image.Image:
        return self.fetched.image()


def embeddings_of(candidates: Sequence[Candidate]) -> Tensor:
    return torch.stack([candidate.embedding for candidate in candidates])


def choose_k(job: Job, index: Path) -> int:
    """K grows with the pool: each candidate costs an embedding, and a small pool has few hits."""
    chosen = job.settings.retrieval
    affordable = round(POOL_SHARE * read_manifest(index).rows / len(job.classes))
    return chosen.k or min(10 * chosen.per_class, max(MIN_K, affordable))


def t2t_retrieval(job: Job, index: Path, k: int, clip: Clip) -> list[list[Hit]]:
    """Algorithm 1, line 1: per class, the `k` rows whose captions are nearest to its name.

    A class with synonyms takes the best over all of them, and links come with spares.
    """
    texts = [phrase for phrases in job.classes.phrases for phrase in phrases]
    found = iter(search_index(index, texts, round(k * OVER_FETCH), job.settings, clip))
    merged = [_best_first(list(islice(found, len(group)))) for group in job.classes.phrases]
    return [hits[: with_spares(k, hits)] for hits in merged]


def with_spares(count: int, hits: Sequence[Hit]) -> int:
    """How many of `hits` to ask for so that about `count` arrive."""
    return round(count * OVER_FETCH) if any(hit.url for hit in hits) else count


def published_candidates(hits: Sequence[Sequence[Hit]]) -> list[list[Candidate]] | None:
    """Candidates that cost no download, if the pool publishes an embedding for every hit."""
    if any(hit.embedding is None for row in hits for hit in row):
        return None
    return [[Candidate(hit, _published(hit)) for hit in row] for row in hits]


@dataclass(frozen=True)
class Arrivals:
    """The picture and embedding of each pool id that could be had, and why the others could not."""

    images: dict[str, tuple[Picture, Tensor]]
    failures: dict[str, int]

    def candidates(self, hits: Sequence[Hit]) -> list[Candidate]:
        arrived = [(hit, *self.images[hit.id]) for hit in hits if hit.id in self.images]
        return [Candidate(hit, embedding, picture) for hit, picture, embedding in arrived]


def fetch_images(job: Job, hits: Sequence[Hit], clip: Clip) -> Arrivals:
    """Download and embed each row once for all classes and α. Target files are left out."""
    rows = {hit.id: hit for hit in hits}
    fetched = fetch(list(rows.values()), job.settings)
    pictures = readable(fetched.files)
    embeddings = Features(clip, "Embedding candidates").embeddings(list(pictures.values()))
    images = {
        name: (picture, embedding)
        for (name, picture), embedding in zip(pictures.items(), embeddings, strict=True)
        if rows[name].embedding is None or _published(rows[name]) @ embedding >= SAME_PICTURE
    }
    lost = Counter(
        unreadable=len(fetched.files) - len(pictures), replaced=len(pictures) - len(images)
    )
    target = {picture.digest for picture in job.target.distinct}  # All, not only the sample.
    foreign = {name: image for name, image in images.items() if image[0].digest not in target}
    return Arrivals(foreign, dict(sorted((Counter(fetched.failures) + lost).items())))


def readable(files: dict[str, ImageFile]) -> dict[str, Picture]:
    """Those of `files` that decode, under the same keys, in sorted order."""
    pictures = {picture.file: picture for picture in scan_files(files.values()).pictures}
    return {name: pictures[files[name]] for name in sorted(files) if files[name] in pictures}


def _published(hit: Hit) -> Tensor:
    """Not a copy: the hits of 345 classes hold a gigabyte of these."""
    return torch.as_tensor(hit.embedding)


def _best_first(lists: Sequence[Sequence[Hit]]) -> list[Hit]:
    best: dict[str, Hit] = {}
    for hit in sorted((hit for hits in lists for hit in hits), key=lambda hit: -hit.score):
        best.setdefault(hit.id, hit)
    return list(best.values())
