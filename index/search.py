"""Text-to-text search of an index."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..core.settings import Settings
from ..core.sources import ImageFile
from ..core.storage import key_of, read_json
from .rows import open_rows

if TYPE_CHECKING:
    from ..core.clip import Clip


@dataclass(frozen=True)
class Hit:
    """A caption that was found, and its image: a local `file`, or a `url` to download."""

    id: str
    caption: str
    score: float
    origin: str
    file: ImageFile | None = None
    url: str | None = None
    embedding: np.ndarray | None = None


def search_index(
    index: Path, texts: Sequence[str], k: int, settings: Settings, clip: "Clip | None" = None
) -> list[list[Hit]]:
    """For each of `texts`, the `k` nearest captions, best first."""
    from ..core.clip import load_clip

    parts = read_json(index / "index.json")["parts"]
    vectors = np.concatenate([np.load(index.parent / f"{key}.npy") for key, _ in parts])
    rows = [
        (p, r) for key, p in parts for r in open_rows(index.parent / f"{key}.arrow").to_pylist()
    ]
    scores = (clip or load_clip(settings)).embed_texts(texts).numpy() @ vectors.astype("f4").T
    usable = np.flatnonzero([row["caption"] for _, row in rows])
    best = usable[np.argsort(-scores[:, usable], kind="stable")[:, :k]]
    return [[_hit(*rows[at], s[at]) for at in top] for top, s in zip(best, scores, strict=True)]


def _hit(place: str, row: dict, score: float) -> Hit:
    if "member" in row:
        origin = f"{Path(place).name}/{row['member']}"
        file = ImageFile(origin, Path(place), row["offset"], row["size"])
    else:
        origin = Path(row["path"]).name
        file = ImageFile(origin, Path(row["path"]))
    return Hit(key_of(origin, row["caption"]), row["caption"], float(score), origin, file)
