"""Read a part's captions, and where their images are, into a table that is fetched by row.

The table keeps one row for each of the part's, so that it lines up with published embeddings. A
row that is left out (unsafe, or without a caption or an image) is all null.
"""

import html
import json
import tarfile
from collections.abc import Iterator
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
TAG_SCORES = {"NSFW": 1.0, "TRUE": 1.0, "1": 1.0, "UNSURE": 0.5}

Batch = dict[str, pa.Array]
"""`caption`, with `url`, `path`, or a shard's `member`, `offset` and `size`; perhaps `unsafe`."""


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
        tags = pc.index_in(pc.utf8_upper(batch["tag"]), pa.array(TAG_SCORES))
        scores = pa.array(TAG_SCORES.values()).take(tags).fill_null(0).to_numpy()
    for name in batch.keys() & SCORES:
        scores = np.fmax(scores, batch[name].to_numpy(zero_copy_only=False))
    return scores


def _table(part: Part) -> Iterator[Batch]:
    (table,), urls = part.files, None
    for batch in read_table(table):
        images = pc.utf8_trim_whitespace(batch["image"])
        known = {"caption": batch["caption"], "unsafe": _unsafe_scores(batch)}
        urls = holds_urls(images) if urls is None else urls
        if urls:
            yield known | {"url": images}
        else:
            places = [name and image_place(table, name) for name in images.to_pylist()]
            yield known | {"path": pa.array(places, pa.string())}


def _sidecars(part: Part) -> Iterator[Batch]:
    images, captions = part.files[::2], part.files[1::2]
    yield {
        "caption": pa.array(map(_read_caption, captions), pa.string()),
        "path": pa.array([image.place for image in images]),
    }


def _read_caption(caption: PoolFile) -> str:
    with reading(caption.place) as file:
        data = file.read()
    try:
        caption.place.encode()
        return data.decode("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{caption.place!r} is not UTF-8, in name or text: save it so.") from error


def _shard(part: Part) -> Iterator[Batch]:
    (shard,) = part.files
    try:
        samples = [sample for sample in _samples(shard) if "member" in sample]
    except (tarfile.TarError, ValueError) as error:
        raise UserError(
            f"The shard {shard.place} is damaged ({error}): replace or remove it."
        ) from error
    types = {
        "caption": pa.string(),
        "member": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
    }
    batch = {name: pa.array([s.get(name) for s in samples], kind) for name, kind in types.items()}
    flags = {
        "caption": batch["caption"],
        "tag": pa.array([str(sample.get("NSFW")) for sample in samples], pa.string()),
        "punsafe": pa.array([sample.get("punsafe") for sample in samples], pa.float64()),
    }
    yield batch | {"unsafe": _unsafe_scores(flags)}


def _samples(shard: PoolFile) -> list[dict[str, Any]]:
    """Webdataset's rule: members whose names agree up to the first dot make one sample."""
    if shard.name.lower().endswith(".gz"):
        raise UserError(
            f"{shard.place} is compressed, so its images cannot be read singly: gunzip it."
        )
    samples: dict[tuple[str, str], dict[str, Any]] = {}
    with reading(shard.place) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            folder, _, name = member.name.rpartition("/")
            if member.isfile() and not name.startswith("."):
                sample = samples.setdefault((folder, name.partition(".")[0]), {})
                _add_member(sample, archive, member)
        # tarfile takes a cut or garbled header for the end of the archive.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it ends early")
    return list(samples.values())


def _add_member(sample: dict[str, Any], archive: Any, member: tarfile.TarInfo) -> None:
    name = member.name.lower()
    if is_image_name(name) and "member" not in sample:
        sample |= {"member": member.name, "offset": member.offset_data, "size": member.size}
    elif name.endswith(".txt"):
        text = archive.extractfile(member).read(4 * MAX_CAPTION)
        sample["caption"] = text.decode("utf-8-sig", errors="replace")
    elif name.endswith(".json"):
        record = json.load(archive.extractfile(member))
        if isinstance(record, dict):
            sample |= {flag: record[flag] for flag in ("NSFW", "punsafe") if flag in record}
            if isinstance(caption := record.get("caption", record.get("text")), str):
                sample.setdefault("caption", caption)
