"""Settings for publishing results and bounding what is kept."""

from .base import Section


class PublishSettings(Section):
    """When a result replaces the current one, and how many are kept."""
