"""Read the list files and tables in which people name images and, perhaps, their labels."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile
from pathlib import Path

from .errors import UserError
from .text import HEADER_LINES, Layout, find_header, match_columns, read_lines, read_rows

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .avif .heic .heif .ppm .pgm".split()  # noqa: SIM905
)
_SUFFIX = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
_LINE = re.compile(rf'(.*(?:{_SUFFIX})"?)(?:[^\S\t]*([,;\t|]) *|\s+|$)(.*)', re.IGNORECASE)
"""A path ends with its extension, so both it and the label may hold spaces and commas."""
_FORMULA = r"'*[=+\-@\s]"
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img"),
    "label": ("classname", "label", "class", "category", "target"),
    "confidence": ("confidence",),
    "location": ("location",),
}

Row = dict[str, str]


def escaped(text: str) -> str:
    """`text` with an escape for what a file name can hold and a text file cannot keep."""
    return text.encode(errors="backslashreplace").decode().replace("\r", "\\r")


def as_cell(text: str) -> str:
    """`text` in a form that a spreadsheet shows, and neither runs nor trims."""
    text = escaped(text)
    return f"'{text}" if re.match(_FORMULA, text) else text


def from_cell(cell: str) -> str:
    """Undo `as_cell`."""
    return cell[1:] if re.match(f"'{_FORMULA}", cell) else cell


def read_list(path: Path) -> Iterator[Row]:
    """A row per image: its `path`, and its `label` and so on where the file has them.

    The file is a table under a header, or has a line per image: a path, then perhaps a label.
    """
    with path.open("rb") as file:
        for row in _rows(read_lines(file, path), path):
            if row.get("path"):
                yield {column: from_cell(cell) for column, cell in row.items()}


def _rows(lines: Iterator[str], path: Path) -> Iterator[Row]:
    """The first lines decide the form, so that a large file of another kind is refused at once."""
    head = list(islice(lines, HEADER_LINES))
    uncommented = ("" if line.startswith("# ") else line for line in head)
    above = takewhile(lambda line: not _LINE.fullmatch(line.strip()), uncommented)
    layout = find_header(above, _HEADINGS, ["path"])
    if layout and layout.width > 1:
        return _table_rows(chain(head, lines), layout, path)
    rest = _content(chain(head[layout.skip if layout else 0 :], lines))
    first = list(islice(rest, HEADER_LINES))
    if first and not layout and not any(map(_LINE.fullmatch, first)):
        raise UserError(
            f"{path} is not a list of images: begin it with an image's path, or with the heading "
            "`path`."
        )
    return (_line_row(line, path) for line in chain(first, rest))


def _content(lines: Iterable[str]) -> Iterator[str]:
    return (line.strip() for line in lines if line.strip(",; \t\n") and not line.startswith("# "))


def _table_rows(lines: Iterable[str], layout: Layout, path: Path) -> Iterator[Row]:
    columns = layout.columns
    if layout.width == 2 and len(columns) == 1:  # The other is the label, as in `file,species`.
        columns = columns | {"label": 1 - columns["path"]}
    for cells in read_rows(lines, layout, path):
        yield {column: cells[at].strip() for column, at in columns.items() if at < len(cells)}


def _line_row(line: str, path: Path) -> Row:
    if not (match := _LINE.fullmatch(line)):
        is_header = len(line.split()) <= 2 and "path" in match_columns(line.split(), _HEADINGS)
        return {} if is_header else {"path": line}
    name, delimiter, rest = match.groups()
    labels = list(filter(None, next(csv.reader([rest], delimiter=delimiter or "\t"), [])))
    if len(labels) > 1:
        raise UserError(
            f"{path} has several values after {name}: add a header that names the columns "
            "`path` and `label`."
        )
    if name.startswith('"') and name.endswith('"'):
        name = name[1:-1].replace('""', '"')
    return {"path": name, "label": "".join(labels).strip()}
