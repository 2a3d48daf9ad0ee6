"""The user's class names, and the phrases that stand for them in prompts."""

import csv
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import UserError
from .storage import read_text

MAX_CLASSES = 5000
HEADINGS = ("class", "classes", "class name", "class names")
UNKNOWN = "unknown"
"""The label of an open-set model's extra outputs, of which there may be several."""


def plain(label: str) -> str:
    """A label as words: `back_pack` is "back pack"."""
    return " ".join(unicodedata.normalize("NFC", label).replace("_", " ").split())


def match_key(label: str) -> str:
    """What two spellings of one label have in common."""
    return plain(label).casefold()


def some_of(names: Sequence[str], shown: int = 5) -> str:
    """The first few of `names`, for a message of one line."""
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(map(repr, names[:shown])) + more or "none"


@dataclass(frozen=True)
class Classes:
    """`labels` as the user spelt them; for each, the `phrases` that CLIP reads, main one first."""

    labels: tuple[str, ...]
    phrases: tuple[tuple[str, ...], ...]

    def __post_init__(self) -> None:
        if len(self) < 2:
            named = "Only one class was" if self.labels else "No classes were"
            raise UserError(f"{named} named: a classifier needs at least two.")
        if len(self) > MAX_CLASSES:
            raise UserError(f"{len(self):,} classes were named: the limit is {MAX_CLASSES:,}.")
        seen: set[str] = set()
        for label in self.labels:
            if not match_key(label):
                raise UserError("A class has an empty name: give it one.")
            if any(unicodedata.category(letter) == "Cc" for letter in label):
                raise UserError(f"The class {label!r} has a tab or a control character: remove it.")
            if match_key(label) in seen:
                raise UserError(f"The class {label!r} is named twice: remove the duplicate.")
            seen.add(match_key(label))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def names(self) -> list[str]:
        """Each class's main phrase."""
        return [phrases[0] for phrases in self.phrases]

    @classmethod
    def from_labels(cls, labels: Sequence[str]) -> "Classes":
        return cls(tuple(labels), tuple((plain(label),) for label in labels))

    @classmethod
    def parse(cls, entries: Sequence[str]) -> "Classes":
        """Read `label`, `label: description` or `label: synonym | synonym` entries."""
        labels, phrases = [], []
        for entry in filter(str.strip, entries):
            label, described, *_ = *re.split(r":(?:\s|$)", entry, maxsplit=1), ""
            labels.append(label.strip())
            phrases.append(tuple(filter(None, map(plain, described.split("|")))) or (plain(label),))
        return cls(tuple(labels), tuple(phrases))


def read_classes(given: str | Path | Sequence[str]) -> Classes:
    """Read a file with a name per line, names separated by commas, or a sequence of names."""
    if not isinstance(given, str | Path):
        return Classes.parse(given)
    if os.path.isfile(given):  # noqa: PTH113 (Path.is_file raises on a long list of names)
        return Classes.parse(_entries(Path(given)))
    if isinstance(given, Path) or "," not in given:
        raise UserError(
            f"There is no class file {str(given)!r}: give a file with a name per line, "
            "or at least two names separated by commas."
        )
    return Classes.parse(_cells(given))


def _entries(path: Path) -> list[str]:
    """A class file's lines, without comments, a heading or what a spreadsheet adds."""
    text = read_text(path)
    if re.match(r'\s*[\[{]\s*"', text):
        raise UserError(f"{path} is JSON: write one class name on each line instead.")
    lines = [line.strip().rstrip(",; \t") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("# ")]
    if len(lines) == 1:
        return _cells(lines[0])
    names = [",".join(_cells(line)) if re.fullmatch('".*"', line) else line for line in lines]
    return names[1:] if names and match_key(names[0]) in HEADINGS else names


def _cells(line: str) -> list[str]:
    """The names between commas. Quotes keep a comma inside a name."""
    try:
        return next(csv.reader([line], skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"The class names cannot be read ({error}): give one a line.") from error
