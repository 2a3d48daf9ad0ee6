"""Read labelled images. Only `evaluate` and `train-source` may call this."""

import logging
from collections.abc import Collection
from pathlib import Path

from .classes import match_key
from .errors import UserError
from .lists import read_list
from .sources import ImageFile, is_list_file, list_images, listed_file
from .text import check_size

log = logging.getLogger(__name__)

MAX_LIST_MB = 100
Labelled = list[tuple[ImageFile, str]]


def read_labelled(path: Path, known: Collection[str] = ()) -> Labelled:
    """The images of a folder per class, or of a list of paths and labels, each with its label.

    Images without a label are left out. Spellings that differ only in case or underscores become
    the first one met. `known` class names settle what a number or a lone folder stands for.
    """
    keys = set(map(match_key, known))
    pairs = _from_list(path, keys) if is_list_file(path) else _from_folders(path, keys)
    labelled = [(file, label) for file, label in pairs if label]
    if not labelled:
        raise UserError(
            f"{path} holds no labelled images: give a folder per class, or a file with a path and "
            "a label on each line (in a sample sheet, fill in the label column)."
        )
    if len(labelled) < len(pairs):
        log.warning(
            "%d images in %s have no label and are left out.", len(pairs) - len(labelled), path
        )
    return _without_repeats(labelled, path)


def _from_folders(root: Path, known: set[str]) -> Labelled:
    files = list(list_images(root))
    folders = [file.name.split("/")[:-1] for file in files]
    while all(len(parts) > 1 for parts in folders) and len({parts[0] for parts in folders}) == 1:
        if match_key(folders[0][0]) in known:
            break
        folders = [parts[1:] for parts in folders]  # A wrapper, as in `images/<class>/`.
    return [(file, parts[0] if parts else "") for file, parts in zip(files, folders, strict=True)]


def _from_list(path: Path, known: set[str]) -> Labelled:
    check_size(path, "list of labels", MAX_LIST_MB)
    pairs = [(listed_file(row, path), row.get("label", "")) for row in read_list(path)]
    labels = {label for _, label in pairs if label}
    if labels <= known or not all(map(str.isdecimal, labels)):
        return pairs
    # Numbers stand for the names of the folders if the two go together one to one.
    links = {(label, Path(file.name).parent.name) for file, label in pairs if label}
    if len(links) == len(labels) == len({folder for _, folder in links if folder}):
        return [(file, label and Path(file.name).parent.name) for file, label in pairs]
    return pairs


def _without_repeats(pairs: Labelled, path: Path) -> Labelled:
    spellings: dict[str, str] = {}
    labels: dict[ImageFile, str] = {}
    for file, written in pairs:
        label = spellings.setdefault(match_key(written), written)
        if labels.setdefault(file, label) != label:
            raise UserError(
                f"{path} labels {file.name} both {labels[file]!r} and {label!r}: keep one of them."
            )
    return list(labels.items())
