"""Settings for building the auxiliary sets."""

from .base import Section


class RetrievalSettings(Section):
    """PDB's Algorithm 1."""

    enabled: bool = True
    """Retrieve auxiliary images when there is a pool."""
