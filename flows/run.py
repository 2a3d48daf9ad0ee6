"""A request with its inputs read, and the stage outputs that it has so far."""

import ctypes
import gc
import logging
import platform
import time
import uuid
from collections.abc import Callable, Generator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..adapt.importing import import_source_models
from ..adapt.model_store import model_fingerprint
from ..core.classes import some_of
from ..core.job import Job
from ..core.scan import scan_images
from ..core.storage import key_of
from .caches import mark_used
from .files import content_key, part_of
from .output import OutputFolder
from .request import Request
from .stages import STAGES, Stage, comes_after
from .store import Made

log = logging.getLogger(__name__)


class Run:
    """Not a dataclass, so that Prefect hands it from task to task without copying every image."""

    def __init__(self, request: Request) -> None:
        self.request, self.settings = request, request.settings
        self.output = OutputFolder(request.out)
        self.job = _read_inputs(request)
        labels = self.job.classes.labels
        log.info("%s classes: %s.", f"{len(labels):,}", some_of(labels))
        self.source_keys = [model_fingerprint(folder) for folder in self.job.source_models]
        self.names_key = key_of([[p.file.name, p.digest] for p in self.job.target.pictures])
        self.made: dict[str, Made] = {}
        self.index_seconds: float | None = None
        # A function can read anything, so nothing that used one is ever reused.
        self._once = uuid.uuid4().hex

    def wants(self, name: str) -> bool:
        """Whether this run includes a stage."""
        return self.enabled(name) and not comes_after(STAGES[name].step, self.request.until)

    def enabled(self, name: str) -> bool:
        switches = {
            "build-aux": self.request.retrieves,
            "finetune": self.settings.finetune.enabled,
            "distill": self.settings.distill.enabled,
        }
        return switches.get(name, True)

    def stage(self, name: str, work: Callable[[Path], object]) -> Path:
        """The stage's output folder, calling `work` to fill it unless that is done already."""
        key, store = self.key(name, self.made), self.output.store
        if self._redoes(STAGES[name]):
            store.forget(name, key)
        if found := store.find(name, key):
            log.info("%s: up to date.", name)
            self.made[name] = found
        else:
            log.info("%s: started.", name)
            self.made[name] = store.make(name, key, work)
            _release_memory()
            log.info("%s: done in %.0f s.", name, self.made[name].seconds)
        return self.made[name].folder

    @contextmanager
    def timing_index(self) -> Generator[None]:
        """The index keeps its own store, since every domain shares it."""
        started = time.perf_counter()
        yield
        self.index_seconds = round(time.perf_counter() - started, 2)

    def check_models(self) -> None:
        """Find a wrong device or model name now, rather than after indexing and retrieval."""
        if (first := self._pending()) is None:
            return
        from ..core.compute import Compute
        from ..core.network import create_timm

        settings, refine = self.settings, self.settings.refine
        Compute.choose(settings)
        if first == "build-aux" and self.wants("label"):
            if not self.job.source_models and (refine.enabled or self.wants("distill")):
                create_timm(settings.student.arch)
            if refine.enabled and refine.backbone != "none":
                create_timm(refine.backbone)

    def _pending(self) -> str | None:
        """The first stage that is going to be computed."""
        made: dict[str, Made] = {}
        for name in filter(self.wants, STAGES):
            found = self.output.store.find(name, self.key(name, made))
            if found is None or self._redoes(STAGES[name]):
                return name
            made[name] = found
        return None

    def key(self, name: str, made: Mapping[str, Made]) -> str:
        """Earlier stages count by what they gave: if that comes out the same, this is reused."""
        job, order = self.job, list(STAGES)
        earlier = {one: _given(one, made[one]) for one in order[: order.index(name)] if one in made}
        if name == "build-aux":
            own = [self.request.pool_key, job.filters and self._once]
        else:
            own = [self.source_keys, name == "distill" and job.loss is not None and self._once]
        if name == "recommend":
            own.append(self.names_key)
        task = [job.target.fingerprint, job.classes.labels, job.classes.phrases]
        return key_of(name, STAGES[name].recipe_key(self.settings), task, own, earlier)

    def _redoes(self, stage: Stage) -> bool:
        return self.request.redo is not None and not comes_after(self.request.redo, stage.step)


def _release_memory() -> None:
    """A stage's models must not stay in memory beside the next one's, as glibc would have them."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _given(name: str, made: Made) -> str:
    """What later stages can read. Retrieval's funnel and thumbnails are only for the report."""
    return content_key(part_of(made.files, "auxiliary") if name == "build-aux" else made.files)


def _read_inputs(request: Request) -> Job:
    target, settings = scan_images(request.images), request.settings
    folders, classes = import_source_models(request.source_models, request.classes, settings)
    mark_used(folders)
    return Job(target, classes, settings, folders, request.filters, request.loss)
