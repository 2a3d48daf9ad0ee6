"""Bring a pool's index up to date, doing only what no earlier build has done."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from ..core.errors import UserError
from ..core.progress import track
from ..core.settings import Settings
from ..core.storage import key_of
from .encoder import Encoder, release_encoder
from .files import is_remote, locate, reading
from .manifest import MANIFEST, IndexedPart, Manifest, Method, read_manifest, write_manifest
from .parts import PartTask, build_part, published
from .pools import Pool, open_pool
from .spread import current_mapper
from .store import Store, is_old
from .vectors import Vectors

log = logging.getLogger(__name__)


def build_index(pool: str, settings: Settings) -> Path:
    """The folder of the index of `pool` as it stands now. What is in that folder never changes."""
    found = open_pool(pool)
    store, index = Store.of(found.location), _index_folder(found, settings)
    with store.lock("build"):
        manifest = _current(index, store)
        if manifest is None:
            try:
                manifest = _assemble(found, store, settings)
            finally:
                release_encoder()
            write_manifest(index, manifest)
        (index / MANIFEST).touch()
        _prune(store)
    log.info("The pool's index (%s) has %s captions.", manifest.method, f"{manifest.rows:,}")
    for note in manifest.notes:
        log.warning("%s", note)
    return index


def drop_index(pool: str) -> None:
    """Delete everything that was built for `pool`."""
    Store.of(locate(pool)).drop()


def _index_folder(pool: Pool, settings: Settings) -> Path:
    encoder = asdict(Encoder.choose(settings))
    choices = settings.index.model_dump(exclude={"shortlist", "memory_gb"})
    folder = Store.of(pool.location).folder  # A manifest holds paths, which a moved home breaks.
    return folder / key_of(pool.key, encoder, choices, settings.precision, str(folder))


def _current(index: Path, store: Store) -> Manifest | None:
    with suppress(UserError):
        if (manifest := read_manifest(index)).is_whole(store):
            return manifest
    return None


def _plan(pool: Pool, store: Store, settings: Settings) -> list[PartTask]:
    """Whether to embed depends on the row count, so parts are read until that is clear."""
    width = _published_width(pool, settings)
    encoder, rows = Encoder.choose(settings, width), 0
    tasks = [PartTask(store, part, encoder, False, settings) for part in pool.parts]
    if width:
        return tasks
    for task in track(tasks, "Reading the pool", len(tasks)):
        rows += task.read()["usable"]
        if rows > settings.index.embed_rows:
            return tasks
    return [replace(task, embed=True) for task in tasks]


def _published_width(pool: Pool, settings: Settings) -> int | None:
    if pool.prebuilt:
        with reading(pool.prebuilt.place) as file:  # A faiss file starts with its type and width.
            return int.from_bytes(file.read(8)[4:], "little") or None
    vectors = published(pool.parts[0].text_vectors, "txt", settings)
    return vectors and vectors.shape()[1]


def _assemble(pool: Pool, store: Store, settings: Settings) -> Manifest:
    tasks = _plan(pool, store, settings)
    if (mapper := current_mapper()) and (pending := [t for t in tasks if not t.is_done()]):
        list(mapper(build_part, pending))
    parts = [build_part(task) for task in track(tasks, "Indexing captions", len(tasks))]
    if not (rows := sum(part.usable for part in parts)):
        unsafe = sum(part.unsafe for part in parts)
        raise UserError(
            f"No row of {pool.location} can be used: {unsafe} are flagged unsafe, and the rest "
            "lack a caption or an image."
        )
    small = rows <= settings.index.exact_rows
    method = _choose_method(pool, parts, small)
    if not (pool.parts[0].text_vectors or method == "prebuilt"):
        # Only published caption embeddings can show which model made the images' ones.
        parts = [replace(part, image=None) for part in parts]
    parts = tuple(_bring_to_hand(part, small, store) for part in parts)
    manifest = Manifest(pool.root, tasks[0].encoder, method, parts, borrowed=_borrowed(pool))
    if pool.prebuilt:
        from .prebuilt import adopt

        return adopt(manifest, pool.prebuilt, store, settings)
    if method == "compressed":
        from .compressed import compress

        release_encoder()
        return compress(manifest, list(_manifests(store).values()), store, settings)
    return manifest


def _choose_method(pool: Pool, parts: Sequence[IndexedPart], small: bool) -> Method:
    if pool.prebuilt:
        return "prebuilt" if "text.index" in pool.prebuilt.name else "prebuilt-images"
    if not any(part.text for part in parts):
        return "shortlist"
    return "exact" if small else "compressed"


def _bring_to_hand(part: IndexedPart, small: bool, store: Store) -> IndexedPart:
    """Unpack local .npz arrays. Remote embeddings are copied only if the pool is `small`."""

    def bring(vectors: Vectors | None) -> Vectors | None:
        if not vectors or vectors.at_hand or (is_remote(vectors.place) and not small):
            return vectors
        name = f"{key_of(part.key, asdict(vectors))}.npy"
        store.make(name, vectors.copy_to)
        return Vectors(str(store.folder / name))

    return replace(part, text=bring(part.text), image=bring(part.image))


def _borrowed(pool: Pool) -> dict[str, str]:
    shards = [part.files[0] for part in pool.parts if part.kind == "shard"]
    arrays = [file for part in pool.parts for file in (part.text_vectors, part.image_vectors)]
    files = filter(None, [*shards, *arrays, pool.prebuilt])
    return {file.place: file.stamp for file in files if not is_remote(file.place)}


def _manifests(store: Store) -> dict[Path, Manifest]:
    """The pool's indexes, the last used first."""
    manifests = {}
    for path in sorted(store.folder.glob(f"*/{MANIFEST}"), key=lambda p: -p.stat().st_mtime_ns):
        with suppress(UserError):
            manifests[path.parent] = read_manifest(path.parent)
    return manifests


def _prune(store: Store) -> None:
    """Keep the two indexes that were used last, and any that was used today."""
    needed = []
    for age, (index, manifest) in enumerate(_manifests(store).items()):
        if age >= 2 and is_old(index / MANIFEST):
            shutil.rmtree(index)
        else:
            needed += manifest.files(store)
    store.prune(needed)
