"""Read a part's captions, and where their images are, into a table that is fetched by row.

The table keeps one row for each of the part's, so that it lines up with published embeddings. A
row that is left out (unsafe, or without a caption or an image) is all null.
"""

import html
import json
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ..core.errors import UserError
from ..core.sources import is_image_name
from .files import PoolFile, reading
from .pools import Part
from .tables import SCORES, holds_urls, image_place, pc, read_table

MAX_CAPTION = 1000
"""Characters kept of a caption: more than CLIP's context holds."""
MAX_URL = 4096
TAG_SCORES = {"NSFW": 1.0, "TRUE": 1.0, "YES": 1.0, "UNSURE": 0.5}
SHARD_ROW = pa.schema(
    {"caption": pa.string(), "member": pa.string(), "offset": pa.int64(), "size": pa.int64()}
)

Batch = dict[str, pa.Array]
"""`caption`, with `url`, `path`, or a shard's `member`, `offset` and `size`; perhaps `unsafe`."""
Member = tuple[str, dict[str, Any]]
"""The name of a shard's image, caption or record, and what it tells of its sample."""


def write_rows(part: Part, path: Path, max_unsafe: float) -> dict[str, Any]:
    """Write the part's table to `path`, and return its counts and the digest of its captions."""
    batches = {"shard": _shard, "table": _table, "sidecars": _sidecars}[part.kind](part)
    counts, captions, writer = {"rows": 0, "usable": 0, "unsafe": 0}, xxhash.xxh3_128(), None
    with path.open("wb") as file:
        for batch in batches:
            rows, unsafe = _screen(batch, max_unsafe)
            writer = writer or pa.ipc.new_file(file, rows.schema)
            writer.write_batch(rows)
            captions.update(_joined(rows["caption"]))
            counts["rows"] += len(rows)
            counts["usable"] += len(rows) - rows["caption"].null_count
            counts["unsafe"] += unsafe
        (writer or pa.ipc.new_file(file, pa.schema({"caption": pa.string()}))).close()
    return counts | {"captions": captions.hexdigest()}


def open_rows(path: Path) -> pa.Table:
    """The table, memory-mapped: only the rows that are touched are read."""
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def take_rows(table: pa.Table, rows: np.ndarray) -> list[dict[str, Any]]:
    """The rising `rows`, taken batch by batch, since `Table.take` would first join all batches."""
    taken, start = [], 0
    for batch in table.to_batches():
        first, last = np.searchsorted(rows, [start, start + len(batch)])
        taken += batch.take(rows[first:last] - start).to_pylist() if last > first else []
        start += len(batch)
    return taken


def usable_rows(table: pa.Table) -> np.ndarray:
    """A mask of the rows that were not left out."""
    return table["caption"].is_valid().to_numpy()


def _joined(captions: pa.Array) -> pa.Buffer:
    whole = pa.ListArray.from_arrays([0, len(captions)], captions.fill_null(""))
    return pc.binary_join(whole, "\0")[0].as_buffer()


def _screen(batch: Batch, max_unsafe: float) -> tuple[pa.RecordBatch, int]:
    captions = _clean(batch["caption"])
    unsafe = np.asarray(batch.pop("unsafe", np.zeros(len(captions)))) > max_unsafe
    keep = ~unsafe & _has_length(captions, MAX_CAPTION)
    for image in batch.keys() & {"url", "path", "member"}:
        keep &= _has_length(batch[image], MAX_URL)
    columns = batch | {"caption": captions}
    kept = {name: pc.if_else(keep, column, None) for name, column in columns.items()}
    return pa.record_batch(kept), int(unsafe.sum())


def _has_length(texts: pa.Array, most: int) -> np.ndarray:
    lengths = pc.utf8_length(texts).fill_null(0).to_numpy()
    return (lengths > 0) & (lengths <= most)


def _clean(captions: pa.Array) -> pa.Array:
    """Short, trimmed, with HTML entities resolved and one spelling of a line break."""
    captions = pc.utf8_slice_codeunits(captions, 0, MAX_CAPTION).fill_null("")
    odd = pc.match_substring_regex(captions, r"&#?\w+;|[\r\n]")
    mended = [" ".join(html.unescape(text).split()) for text in captions.filter(odd).to_pylist()]
    return pc.utf8_trim_whitespace(
        pc.replace_with_mask(captions, odd, pa.array(mended, pa.string()))
    )


def _unsafe_scores(batch: Batch) -> np.ndarray:
    """The highest of a row's flags, from 0 to 1."""
    scores = np.zeros(len(batch["caption"]))
    if "tag" in batch:
        tags = pc.unique(batch["tag"])
        scores = np.array([_score(tag) for tag in tags.to_pylist()], float)
        scores = scores[pc.index_in(batch["tag"], tags).to_numpy()]
    for name in batch.keys() & SCORES:
        scores = np.fmax(scores, batch[name].to_numpy(zero_copy_only=False))
    return scores


def _score(flag: object) -> float:
    """A flag is a word, a truth value or a number."""
    with suppress(ValueError):
        return max(0.0, float(str(flag)))
    return TAG_SCORES.get(str(flag).strip().upper(), 0.0)


def _read_record(data: bytes) -> dict[str, Any]:
    """What a sample's .json says: how `unsafe` it is, and perhaps a `spare` caption."""
    record = json.loads(data)
    record = record if isinstance(record, dict) else {}
    flags = [_score(flag) for name, flag in record.items() if name.lower() in ("nsfw", *SCORES)]
    known: dict[str, Any] = {"unsafe": max(flags)} if flags else {}
    if isinstance(caption := record.get("caption", record.get("text")), str):
        known["spare"] = caption.encode(errors="replace").decode()  # It may end in half an emoji.
    return known


def _table(part: Part) -> Iterator[Batch]:
    (table,), urls = part.files, None
    for batch in read_table(table):
        images = pc.utf8_trim_whitespace(batch["image"])
        known = {"caption": batch["caption"], "unsafe": _unsafe_scores(batch)}
        urls = holds_urls(images) if urls is None else urls
        if urls:
            yield known | {"url": images}
        else:
            yield known | {"path": _places(table, images)}


def _places(table: PoolFile, names: pa.Array) -> pa.Array:
    places = [name and image_place(table, name) for name in names.to_pylist()]
    try:
        return pa.array(places, pa.string())
    except UnicodeEncodeError as error:
        raise UserError(
            f"The path {table.place!r} is not UTF-8 here: rename it, or use a UTF-8 locale."
        ) from error


def _sidecars(part: Part) -> Iterator[Batch]:
    samples: list[dict[str, Any]] = []
    for file in part.files:
        if file.suffix in (".txt", ".json"):
            samples[-1] |= _read_sidecar(file)
        else:
            samples.append({"path": file.place})
    yield _as_batch(samples, pa.schema({"caption": pa.string(), "path": pa.string()}))


def _read_sidecar(sidecar: PoolFile) -> dict[str, Any]:
    with reading(sidecar.place) as file:
        data = file.read()
    try:
        sidecar.place.encode()
        text = data.decode("utf-8-sig")
        return {"caption": text} if sidecar.suffix == ".txt" else _read_record(data)
    except UnicodeError as error:
        raise UserError(f"{sidecar.place!r} is not UTF-8, in name or text: save it so.") from error
    except ValueError as error:
        raise UserError(f"{sidecar.place} is damaged ({error}): mend or remove it.") from error


def _as_batch(samples: Sequence[dict[str, Any]], schema: pa.Schema) -> Batch:
    batch = {f.name: pa.array([sample.get(f.name) for sample in samples], f.type) for f in schema}
    return batch | {"unsafe": np.array([sample.get("unsafe", 0) for sample in samples])}


def _shard(part: Part) -> Iterator[Batch]:
    (shard,) = part.files
    if shard.name.lower().endswith(".gz"):
        raise UserError(
            f"{shard.place} is compressed, so its images cannot be read singly: gunzip it."
        )
    try:
        yield _as_batch(list(_samples(list(_members(shard)))), SHARD_ROW)
    except (tarfile.TarError, ValueError) as error:
        raise UserError(
            f"The shard {shard.place} is damaged ({error}): replace or remove it."
        ) from error


def _samples(members: Sequence[Member]) -> Iterator[dict[str, Any]]:
    """Webdataset's rule: members whose names agree up to the first dot make one sample.

    Alone it would give `a.1.jpg` the caption `a.2.txt`, and `a.txt` the image `a.depth.png`, so
    names that agree in full come first.
    """
    images = {_stem(name) for name, known in members if "member" in known}
    paired = images & {_stem(name) for name, known in members if "member" not in known}
    for group in _group(members, paired):
        pictures = [name for name, known in group.items() if "member" in known]
        if picture := max(pictures, key=lambda name: _stem(name) in paired, default=None):
            sample = {field: value for known in group.values() for field, value in known.items()}
            yield {"caption": sample.get("spare")} | sample | group[picture]


def _group(members: Sequence[Member], paired: set[str]) -> list[dict[str, dict[str, Any]]]:
    """A name that comes again, as in shards that were joined, starts a new sample."""
    groups, latest = [], {}
    for name, known in members:
        folder, slash, last = name.rpartition("/")
        key = _stem(name) if _stem(name) in paired else folder + slash + last.partition(".")[0]
        if key not in latest or name in latest[key]:
            latest[key] = {}
            groups.append(latest[key])
        latest[key][name] = known
    return groups


def _stem(name: str) -> str:
    """`a` for `a.jpg`, `a.txt` and `a.jpg.txt`."""
    stem = name.rpartition(".")[0]
    return _stem(stem) if "." in stem and is_image_name(stem) else stem


def _members(shard: PoolFile) -> Iterator[Member]:
    with reading(shard.place) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            hidden = member.name.rpartition("/")[2].startswith(".")
            if member.isfile() and not hidden and (known := _read_member(archive, member)):
                yield member.name, known
        # tarfile takes a cut or garbled header for the end of the archive.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it ends early")


def _read_member(archive: Any, member: tarfile.TarInfo) -> dict[str, Any]:
    name = member.name.lower()
    if is_image_name(name):
        return {"member": member.name, "offset": member.offset_data, "size": member.size}
    if name.endswith(".txt"):
        text = archive.extractfile(member).read(4 * MAX_CAPTION)
        return {"caption": text.decode("utf-8-sig", errors="replace")}
    return _read_record(archive.extractfile(member).read()) if name.endswith(".json") else {}
