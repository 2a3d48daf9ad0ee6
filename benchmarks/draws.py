"""Folders as real users have them, drawn from a labelled domain."""

import io
import tarfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import ImageEnhance

from domainbridge.core.images import decode
from domainbridge.core.scan import Picture

Pictures = Sequence[Picture]
Draw = Callable[[Pictures, Generator], Pictures]


def class_of(picture: Picture) -> str:
    return picture.file.name.split("/")[0]


def shuffled(items: Sequence, random: Generator) -> list:
    return [items[at] for at in random.permutation(len(items))]


def by_class(pictures: Pictures, random: Generator) -> list[list[Picture]]:
    """The classes in a random order, each shuffled."""
    groups = defaultdict(list)
    for picture in pictures:
        groups[class_of(picture)].append(picture)
    return [shuffled(group, random) for group in shuffled(list(groups.values()), random)]


def long_tail(pictures: Pictures, random: Generator) -> Pictures:
    """Class sizes fall geometrically from the median size to a twentieth of it."""
    groups = by_class(pictures, random)
    sizes = np.median([len(group) for group in groups]) * np.geomspace(1, 1 / 20, len(groups))
    return [
        p for group, size in zip(groups, sizes, strict=True) for p in group[: max(1, round(size))]
    ]


def third_of_classes(pictures: Pictures, random: Generator) -> Pictures:
    groups = by_class(pictures, random)
    return [picture for group in groups[: round(len(groups) / 3)] for picture in group]


def mostly_one_class(pictures: Pictures, random: Generator) -> Pictures:
    first, *others = by_class(pictures, random)
    return first + shuffled([p for group in others for p in group], random)[: round(len(first) / 9)]


def forty_images(pictures: Pictures, random: Generator) -> Pictures:
    return shuffled(pictures, random)[:40]


SKEWS: dict[str, Draw] = {
    "long tail": long_tail,
    "a third of the classes": third_of_classes,
    "90% one class": mostly_one_class,
    "40 images": forty_images,
}


def write_near_copies(pictures: Pictures, folder: Path, random: Generator) -> Path:
    """Ten copies of each, cropped by up to 4% a side, relit by up to 10% and compressed anew."""
    for picture in pictures:
        image = decode(picture.read())
        (folder / class_of(picture)).mkdir(parents=True, exist_ok=True)
        for number in range(10):
            box = (np.array([0, 0, 1, 1]) + random.uniform(0, 0.04, 4) * [1, 1, -1, -1]) * (
                image.size * 2
            )
            copy = ImageEnhance.Brightness(image.crop(tuple(box))).enhance(random.uniform(0.9, 1.1))
            name = folder / class_of(picture) / f"{picture.digest}-{number}.jpg"
            copy.save(name, quality=int(random.integers(70, 95)))
    return folder


def write_list(path: Path, pictures: Pictures, labels: Sequence[str]) -> Path:
    """A list file that gives `pictures` other labels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [
        f"{p.file.path.absolute()} {label}\n" for p, label in zip(pictures, labels, strict=True)
    ]
    path.write_text("".join(lines), encoding="utf-8")
    return path


def write_shuffled_pool(pool: Path, folder: Path, random: Generator) -> Path:
    """The pool's shards, with the captions within each dealt out at random."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard in sorted(pool.glob("*.tar")):
        if (folder / shard.name).exists():
            continue
        with tarfile.open(shard) as old, tarfile.open(folder / shard.name, "w") as new:
            members = [
                (member, old.extractfile(member).read()) for member in old if member.isfile()
            ]
            captions = shuffled([data for m, data in members if m.name.endswith(".txt")], random)
            for member, data in members:
                if not member.name.endswith(".json"):
                    content = captions.pop() if member.name.endswith(".txt") else data
                    member.size = len(content)
                    new.addfile(member, io.BytesIO(content))
    return folder
