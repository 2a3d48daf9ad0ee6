"""Settings for building the auxiliary sets."""

from typing import Annotated

from pydantic import Field, PositiveInt

from .base import Section

Share = Annotated[float, Field(ge=0, le=1)]


class RetrievalSettings(Section):
    """PDB's Algorithm 1."""

    enabled: bool = True
    """Retrieve auxiliary images when there is a pool."""
    alphas: tuple[Share, ...] = Field(default=(0.1, 0.4, 0.7), min_length=1)
    """The weight of the target's style in the queries, one value per auxiliary set."""
    k: PositiveInt | None = None
    """Captions retrieved per class. By default it grows with the pool, up to 10 × `per_class`."""
    per_class: PositiveInt = 100
    """The most images of one class in one set (the paper's N_max)."""
    style_filter: bool = True
    """Keep the candidates that are nearest to the class's stylised query."""
    concept_filter: bool = True
    """Drop images that match another class about as well."""
    gamma: Share = 0.5
    """The probability of its class that an image needs to pass the concept filter."""
    relevance_filter: bool = True
    """Drop images of none of the classes, so that a class the pool lacks gets few or none."""
    gmm_filter: bool = True
    """Drop images that show only text, from the set with the lowest α."""
