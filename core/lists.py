"""Read the list files and tables in which people name images and, perhaps, their labels."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from .errors import UserError
from .storage import read_text

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .avif .heic .heif .ppm .pgm".split()  # noqa: SIM905
)
_SUFFIX = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
_LINE = re.compile(rf'(.*(?:{_SUFFIX})"?)(?: *([,;\t|]) *| +|$)(.*)', re.IGNORECASE)
HEADER_WITHIN = 20
_FORMULA = r"'*[=+\-@\t\r]"
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image", "imagename", "img"),
    "label": ("label", "class", "classname", "category", "target"),
    "confidence": ("confidence",),
    "location": ("location",),
}


def as_cell(text: str) -> str:
    """`text` in a form that a spreadsheet shows and does not run."""
    return f"'{text}" if re.match(_FORMULA, text) else text


def from_cell(cell: str) -> str:
    """Undo `as_cell`."""
    return cell[1:] if re.match(f"'{_FORMULA}", cell) else cell


def read_list(path: Path) -> list[dict[str, str]]:
    """A row per image: its `path`, and its `label` and so on where the file has them.

    The file is a table under a header, or has a line per image: a path, then perhaps a label.
    """
    lines = io.StringIO(read_text(path)).readlines()
    try:
        rows = _table_rows(lines, path)
        if rows is None:
            rows = [_line_row(line, path) for line in _content(lines)]
    except csv.Error as error:
        raise UserError(f"{path} is not a list of images ({error}): check the path.") from error
    return [{key: from_cell(cell) for key, cell in row.items()} for row in rows if row.get("path")]


def _content(lines: list[str]) -> Iterator[str]:
    return (line.strip() for line in lines if line.strip(",; \t\n") and not line.startswith("# "))


def _table_rows(lines: list[str], path: Path) -> list[dict[str, str]] | None:
    """The rows under the header, if there is one. It may follow a title, but not an image."""
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        if _LINE.fullmatch(line.strip()):
            break
        for delimiter in ",;\t|":
            rows = csv.reader(lines[number:], delimiter=delimiter, skipinitialspace=True)
            header = next(rows)
            if len(header) > 1 and (columns := _columns(header)):
                return [_table_row(cells, columns, len(header), path) for cells in rows]
    return None


def _table_row(cells: list[str], columns: dict[str, int], width: int, path: Path) -> dict[str, str]:
    if any(map(str.strip, cells[width:])):
        raise UserError(
            f"The row {cells[0]!r} of {path} has more cells than the header: put quotes round a "
            "value that holds a comma."
        )
    return {name: cells[at].strip() for name, at in columns.items() if at < len(cells)}


def _columns(header: list[str]) -> dict[str, int]:
    """Where each known column is; nothing if `header` has no column of paths."""
    cells = [re.sub(r"[\s_-]", "", cell).casefold() for cell in header]
    columns = {}
    for column, spellings in _HEADINGS.items():
        if found := [cell for one in spellings for cell in (one, f"{one}s") if cell in cells]:
            columns[column] = cells.index(found[0])
    if "path" not in columns:
        return {}
    is_pair = len(cells) == 2 and len(columns) == 1  # The other is the label, as in `file,species`.
    return columns | {"label": 1 - columns["path"]} if is_pair else columns


def _line_row(line: str, path: Path) -> dict[str, str]:
    """A path ends with its extension, so both it and the label may hold spaces and commas."""
    match = _LINE.fullmatch(line)
    if not match:
        is_header = bool(_columns(line.split()))
        return {} if is_header and len(line.split()) <= 2 else {"path": line}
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
