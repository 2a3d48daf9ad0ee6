"""Get the images of search hits."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.settings import Settings
from ..core.sources import ImageFile
from ..index.search import Hit


@dataclass(frozen=True)
class Fetched:
    """The image of each hit that has one, by `Hit.id`, and how many failed for each cause."""

    files: dict[str, ImageFile]
    failures: dict[str, int]


def fetch(hits: Sequence[Hit], settings: Settings) -> Fetched:
    return Fetched({hit.id: hit.file for hit in hits if hit.file}, {})
