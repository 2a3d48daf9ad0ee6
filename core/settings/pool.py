"""Settings for indexing a pool and downloading from it."""

from .base import Section


class IndexSettings(Section):
    """How a pool's captions are indexed."""


class DownloadSettings(Section):
    """How the images of a pool of URLs are fetched."""
