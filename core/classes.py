"""The user's class names, and the phrases that stand for them in prompts."""

import csv
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import UserError
from .text import find_header, read_rows, read_text

MAX_CLASSES = 5000
HEADINGS = ("class", "classes", "class name", "class names")
TITLES = ("classes:", "class names:", "labels:", "categories:")
TABLE_HEADINGS = {"name": ("class name", "name", "class", "classes", "label", "category")}
"""Only a table is sure enough to have a header for words that could also be classes."""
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

    @classmethod
    def from_labels(cls, labels: Sequence[str]) -> "Classes":
        return cls(tuple(labels), tuple((plain(label),) for label in labels))

    @classmethod
    def parse(cls, entries: Sequence[str]) -> "Classes":
        """Read `label`, `label: description` or `label: synonym | synonym` entries."""
        labels, phrases = [], []
        for entry in filter(str.strip, entries):
            label, *described = re.split(r":(?:\s|$)", entry, maxsplit=1)
            synonyms = map(plain, "".join(described).split("|"))
            labels.append(label.strip())
            phrases.append(tuple(filter(None, synonyms)) or (plain(label),))
        return cls(tuple(labels), tuple(phrases))


def read_classes(given: str | Path | Sequence[str]) -> Classes:
    """Read a file with a name per line, names separated by commas, or a sequence of names."""
    if not isinstance(given, str | Path):
        return Classes.parse(list(map(str, given)))
    # Path's own methods raise on a long list of names, and on an unknown user.
    if os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH111, PTH113
        return Classes.parse(_entries(Path(path)))
    if isinstance(given, Path) or "," not in given:
        raise UserError(
            f"There is no class file {str(given)!r}: give a file with a name per line, "
            "or at least two names separated by commas."
        )
    return Classes.parse(_cells(given))


def _entries(path: Path) -> list[str]:
    """A class file's entries, without comments, a heading or what a spreadsheet adds."""
    text = read_text(path, "class file")
    if re.match(r"""\s*[\[{]\s*["']""", text) or path.suffix.lower() in (".yaml", ".yml"):
        raise UserError(f"{path} is JSON or YAML: write one class name on each line instead.")
    # In a file of nothing but hashtags, they are the names.
    comment = r"#(?!\d)" if re.search(r"(?m)^\s*[^#\s]", text) else "# "
    ignored = re.compile(rf"\s*{comment}|[\s,;]*$")
    lines = ["" if ignored.match(line) else line for line in text.split("\n")]
    if len(filled := list(filter(None, lines))) <= 1:
        return _cells("".join(filled).rstrip("; \t"))
    is_table = path.suffix.lower() in (".csv", ".tsv")
    names = _column(lines, path) if is_table else _listed(filled, path)
    names = names[1:] if names and match_key(names[0]) in (*HEADINGS, *TITLES) else names
    _refuse_ambiguous(names, path)
    return names


def _listed(lines: list[str], path: Path) -> list[str]:
    """A name on each line. Commas throughout could also part names, in a list that was wrapped."""
    crowded = [re.match(r'[^":]*,\s*[^\s,;]', line) for line in lines]
    if all(crowded[: max(2, len(lines) - 1)]):
        raise UserError(
            f"The lines of {path} hold commas ({lines[0].strip()!r}): give one name a line or, if "
            "these are single names, put them in double quotes."
        )
    return list(map(_bare, lines))


def _column(lines: list[str], path: Path) -> list[str]:
    """A table's names: under a heading in its first row, or else in its only column."""
    top = next(number for number, line in enumerate(lines, start=1) if line)
    layout = find_header(lines[:top], TABLE_HEADINGS, ["name"])
    if layout:
        at, rows = layout.columns["name"], read_rows((f"{one}\n" for one in lines), layout, path)
        names = [row[at] for row in rows if at < len(row)]
        headings = set(map(match_key, re.split(r'[,;\t|"]', lines[top - 1])))
        if "".join(names).isdigit() and len(headings.intersection(TABLE_HEADINGS["name"])) > 1:
            raise UserError(f"{path} has numbers for names: head the right column `class name`.")
        return names
    unquoted = (re.sub('"[^"]*"', "", line.rstrip(",; \t")) for line in lines)
    if any(re.search(r"[,;\t]", line) for line in unquoted):
        raise UserError(f"{path} has several columns: head the names `class`, in the first row.")
    return list(map(_bare, filter(None, lines)))


def _bare(line: str) -> str:
    """A line without a bullet, quotes or empty cells."""
    line = re.sub(r"^[-*•]\s", "", line.strip()).rstrip(",; \t")
    return ",".join(_cells(line)) if re.fullmatch('".*"', line) else line


def _refuse_ambiguous(names: list[str], path: Path) -> None:
    """A title or a numbering would otherwise become classes, or part of each prompt."""
    if late := next((name for name in names if match_key(name) in HEADINGS), None):
        raise UserError(
            f"{path} has the heading {late!r} below other lines: remove those, or write "
            f"`{late}:` if it is a class."
        )
    if [name.endswith(":") for name in names] == [True] + [False] * (len(names) - 1) and (
        match_key(names[0][:-1]) not in HEADINGS
    ):
        raise UserError(
            f"{path} begins with {names[0]!r}, like a title: remove the line or its colon."
        )
    found = (re.match(r"(\d+)[.),;\s]+[^\W\d]", name) for name in names)
    numbers = [int(one[1]) if one else None for one in found]
    if len(names) > 1 and any(numbers == [*range(at, at + len(names))] for at in (0, 1)):
        raise UserError(
            f"The lines of {path} are numbered ({names[0]!r}): remove the numbers or, if they are "
            "part of the names, join them on with `_`."
        )


def _cells(line: str) -> list[str]:
    """The names between commas. Quotes keep a comma inside a name."""
    try:
        return next(csv.reader([line], skipinitialspace=True), [])
    except csv.Error as error:
        raise UserError(f"The class names cannot be read ({error}): give one a line.") from error
