"""What every stage of one run is given."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .classes import Classes
from .scan import Picture, Scan
from .settings import Settings


@dataclass(frozen=True)
class Job:
    """A checked request. It holds no labels, and stages use no file names.

    `source_models` are model folders in domainbridge's own format, with outputs in the order of
    `classes`. `filters` and `loss` are a researcher's own, passed through the Python API.
    """

    target: Scan
    classes: Classes
    settings: Settings
    source_models: tuple[Path, ...] = ()
    filters: tuple[Callable[..., Any], ...] = ()
    loss: Callable[..., Any] | None = None

    @cached_property
    def sample(self) -> list[Picture]:
        """The target images to learn from. Digests are as good as random: a fair draw."""
        return self.target.distinct[: self.settings.max_images]
