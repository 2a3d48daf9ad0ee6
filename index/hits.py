"""What a search returns, and how it is put together from a row."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..core.sources import ImageFile
from ..core.storage import digest
from .files import is_remote
from .manifest import IndexedPart

SECRETS = re.compile(
    r"(?<=://)[^/?#]*@|(?<=[?&])[\w-]*(?:sig|signature|token|credential|key|keyid|auth)=[^&#]*&?",
    re.IGNORECASE,
)
"""A link's login, and the parameters that sign it."""


@dataclass(frozen=True)
class RemoteImage:
    """An image that a remote pool holds itself: a whole file, or a range of a shard."""

    place: str
    stamp: str
    offset: int = 0
    size: int | None = None


@dataclass(frozen=True, slots=True)
class Hit:
    """A caption that was found, and its image: a local `file`, a `url`, or a `remote` file.

    `id` stays the same as the pool grows or moves. `origin` is fit to publish. `embedding` is the
    image's, of unit length, if the pool publishes one made by the run's CLIP.
    """

    id: str
    caption: str
    score: float
    origin: str
    file: ImageFile | None = None
    url: str | None = None
    embedding: np.ndarray | None = None
    remote: RemoteImage | None = None


def make_hit(
    row: dict[str, Any], score: float, embedding: np.ndarray | None, part: IndexedPart, root: str
) -> Hit:
    file = remote = None
    if url := row.get("url"):
        # Few links can hold a secret, and the pattern takes longer than all the rest.
        origin = (SECRETS.sub("", url) if "@" in url or "=" in url else url).rstrip("?&")
    else:
        place, offset, size = row.get("path", part.place), row.get("offset", 0), row.get("size")
        origin = place.removeprefix(root) + (f"/{row['member']}" if "member" in row else "")
        if is_remote(place):
            remote = RemoteImage(place, part.stamp, offset, size)
        else:
            file = ImageFile(origin, Path(place), offset, -1 if size is None else size)
    name = digest(f"{url or origin}\0{row['caption']}".encode())
    return Hit(name, row["caption"], score, origin, file, url, embedding, remote)
