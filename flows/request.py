"""What a run is asked to do, and the checks that need neither Prefect nor a model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from ..core.classes import Classes
from ..core.errors import UserError
from ..core.scan import no_images_error
from ..core.settings import Settings
from ..core.sources import Images, list_images
from .output import OutputFolder
from .stages import STEPS, Step


@dataclass(frozen=True)
class Request:
    """One domain's run. `images` and `out` are absolute.

    A `guarded` run has nobody watching it, so it refuses to publish a suspicious result.
    """

    name: str
    images: Images
    out: Path
    classes: Classes | None
    settings: Settings
    pool: str | None = None
    source_models: tuple[Any, ...] = ()
    until: Step = "distill"
    redo: Step | None = None
    guarded: bool = False
    filters: tuple[Callable[..., Any], ...] = ()
    loss: Callable[..., Any] | None = None

    @property
    def retrieves(self) -> bool:
        return self.pool is not None and self.settings.retrieval.enabled

    @cached_property
    def pool_key(self) -> str | None:
        if self.pool is None or not self.retrieves:
            return None
        from ..index.pools import pool_fingerprint

        return pool_fingerprint(self.pool, self.settings)

    @cached_property
    def pool_files(self) -> int | None:
        if self.pool is None or not self.retrieves:
            return None
        from ..index.pools import open_pool

        return sum(len(part.files) for part in open_pool(self.pool).parts)

    def check(self) -> None:
        for step in (self.redo, self.until):
            if step not in (None, *STEPS):
                raise UserError(f"There is no stage {step!r}: choose from {', '.join(STEPS)}.")
        if self.settings.open_set and not self.settings.refine.enabled:
            raise UserError("--open-set needs label refinement: set refine.enabled=true.")
        if next(list_images(self.images), None) is None:
            raise no_images_error(self.images, {})
        if self.classes is None and not self.source_models:
            raise UserError(
                "No classes were named: give --classes, or a source model that has them."
            )
        if not self.pool_key and self.until == "build-aux":
            raise UserError("build-aux needs a pool: give --pool, and leave retrieval.enabled on.")
        OutputFolder(self.out).check()


def pool_address(pool: str | PathLike[str], base: Path = Path()) -> str:
    """A URL without credentials, or an absolute path: it means the same to every process."""
    from ..index.files import locate

    if "://" in str(pool):
        return locate(str(pool))
    return str((base / Path(pool).expanduser()).resolve())
