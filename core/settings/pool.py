"""Settings for indexing a pool and downloading from it."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from .base import Section

Host = Annotated[str, Field(pattern=r"^[^/\s]+$")]


class IndexSettings(Section):
    """How a pool's captions are indexed."""

    model: str = ""
    """The index's text encoder, named like `clip.model`. By default it is the OpenAI CLIP that has
    the width of the pool's published embeddings, or else the run's CLIP."""
    pretrained: str = "openai"
    """The open_clip tag or checkpoint file of `index.model`."""
    max_unsafe: float = Field(default=0.1, ge=0, le=1)
    """Leave out rows with a higher unsafe score. The tags NSFW and UNSURE count as 1 and 0.5."""
    embed_rows: NonNegativeInt = 200_000
    """A pool with more captions than this to embed is searched through a word shortlist."""
    shortlist: PositiveInt = 3
    """The word shortlist embeds this many captions for each result, and at least 1,000."""
    exact_rows: NonNegativeInt = 500_000
    """Up to this many rows are searched exactly; more get a compressed index."""
    size_gb: PositiveFloat = 16.0
    """The size budget of a compressed index, which decides its bytes a row."""
    memory_gb: float = Field(default=2.0, ge=0.25)
    """The working memory for training and filling a compressed index."""


class DownloadSettings(Section):
    """How the images of a pool of URLs are fetched."""

    allow_hosts: tuple[Host, ...] = ()
    """Your own image servers, as HOST or HOST:PORT. These may have private addresses."""
    max_mb: PositiveFloat = 20.0
    """Larger files are not downloaded."""
    max_megapixels: PositiveFloat = 50.0
    """Larger images are not decoded."""
    timeout: PositiveFloat = 15.0
    """Seconds for one URL in all, with its redirects."""
    threads: PositiveInt = 32
    """Downloads at a time."""
    min_success: float = Field(default=0.1, ge=0, le=1)
    """The run fails when a smaller share of the candidates' images can be had."""
    cache_gb: PositiveFloat = 20.0
    """Beyond this size, the oldest downloads are deleted."""
