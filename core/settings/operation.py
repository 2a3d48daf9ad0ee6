"""Settings for publishing results and bounding what is kept."""

from pydantic import Field

from .base import Section


class PublishSettings(Section):
    """When a result replaces the current one, and how many are kept."""

    keep: int = Field(default=3, ge=1)
    """Versions of an output folder to keep, the current one included, for `rollback`."""
    max_shrink: float = Field(default=0.3, ge=0, le=1)
    """A deployment does not publish if more than this share of its images or pool files is gone."""
    max_disagreement: float = Field(default=0.3, ge=0, le=1)
    """A deployment does not publish a model that relabels more than this share of the images."""
