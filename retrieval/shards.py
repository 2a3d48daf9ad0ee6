"""The auxiliary sets on disk: a folder of webdataset shards for each α.

Shards hold each image's original bytes, so its digest and its cached features carry over to
training. Samples are named by number, never by class or caption, and nothing in a shard depends on
the clock or the user, so equal sets give equal bytes.
"""

import io
import json
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ..core.classes import Classes
from ..core.errors import UserError
from ..core.images import FORMATS
from ..core.scan import Picture, scan_files
from ..core.sources import list_images
from ..core.storage import read_json, write_json

FORMAT = 1
MANIFEST = "manifest.json"
SAMPLES_PER_SHARD = 1000
SUFFIXES = {"JPEG": "jpg", "MPO": "jpg"}
"""Formats whose usual suffix is not their own name."""


@dataclass(frozen=True)
class AuxiliarySet:
    """The images retrieved at one α, each with the index of its class."""

    alpha: float
    pictures: list[Picture]
    labels: list[int]


def write_auxiliary(
    folder: Path, chosen: AuxiliarySet, records: Sequence[dict[str, Any]], classes: Classes
) -> None:
    """Write `folder/alpha-α/`. Each image's record holds its `caption` and becomes its `.json`."""
    folder = folder / f"alpha-{chosen.alpha}"
    folder.mkdir(parents=True)
    rows = list(enumerate(zip(chosen.pictures, chosen.labels, records, strict=True)))
    for number, start in enumerate(range(0, len(rows), SAMPLES_PER_SHARD)):
        with tarfile.open(folder / f"{number:05d}.tar", "w") as shard:
            for key, (picture, label, record) in rows[start : start + SAMPLES_PER_SHARD]:
                described = {"class": classes.labels[label], **record}
                for suffix, data in _members(picture, label, described).items():
                    member = tarfile.TarInfo(f"{key:08d}.{suffix}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))
    manifest = {
        "format": FORMAT,
        "alpha": chosen.alpha,
        "classes": classes.labels,
        "labels": chosen.labels,
        "digests": [picture.digest for picture in chosen.pictures],
    }
    write_json(folder / MANIFEST, manifest)


def read_auxiliary(folder: Path, classes: Classes) -> list[AuxiliarySet]:
    """The sets in an `auxiliary` folder by rising α. Empty sets are left out."""
    sets = [_read_set(path, classes) for path in folder.glob(f"alpha-*/{MANIFEST}")]
    return sorted((one for one in sets if one.pictures), key=lambda one: one.alpha)


def _members(picture: Picture, label: int, record: dict[str, Any]) -> dict[str, bytes]:
    data = picture.read()
    kind = str(Image.open(io.BytesIO(data), formats=FORMATS).format)
    return {
        SUFFIXES.get(kind, kind.lower()): data,
        "cls": str(label).encode(),
        "txt": record["caption"].encode(errors="replace"),
        "json": json.dumps(record).encode(),
    }


def _read_set(path: Path, classes: Classes) -> AuxiliarySet:
    manifest = read_json(path, FORMAT)
    fix = "run again with `--redo build-aux`."
    if tuple(manifest["classes"]) != classes.labels:
        raise UserError(f"{path.parent} was retrieved for other classes: {fix}")
    pictures = list(scan_files(list_images(path.parent)).pictures)
    if [picture.digest for picture in pictures] != manifest["digests"]:
        raise UserError(f"A shard in {path.parent} is missing or damaged: {fix}")
    return AuxiliarySet(manifest["alpha"], pictures, manifest["labels"])
