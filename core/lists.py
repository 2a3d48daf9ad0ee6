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
        rows = _table_rows(lines) or [_line_row(line, path) for line in _content(lines)]
    except csv.Error as error:
        raise UserError(f"{path} is not a list of images ({error}): check the path.") from error
    return [{key: from_cell(cell) for key, cell in row.items()} for row in rows if row.get("path")]


def _content(lines: list[str]) -> Iterator[str]:
    return (line.strip() for line in lines if line.strip(",; \t\n") and not line.startswith("# "))


def _table_rows(lines: list[str]) -> list[dict[str, str]]:
    """The rows under the header, which may follow a title but not an image."""
    for number, line in enumerate(lines):
        if _LINE.fullmatch(line.strip()):
            break
        for delimiter in ",;\t|":
            rows = csv.reader(lines[number:], delimiter=delimiter, skipinitialspace=True)
            if columns := _columns(next(rows)):
                named = ({k: r[at].strip() for k, at in columns if at < len(r)} for r in rows)
                return list(named) or [{}]
    return []


def _columns(header: list[str]) -> list[tuple[str, int]]:
    """Where each known column is; nothing if `header` is not one."""
    cells = [re.sub(r"[\s_-]", "", cell).casefold().removesuffix("s") for cell in header]
    columns = {}
    for column, spellings in _HEADINGS.items():
        found = [one for spelt in spellings if (one := spelt.removesuffix("s")) in cells]
        if found:
            columns[column] = cells.index(found[0])
    # One word alone could be the title of a table, or the first word of a wider header.
    return list(columns.items()) if "path" in columns and len(cells) > 1 else []


def _line_row(line: str, path: Path) -> dict[str, str]:
    """A path ends with its extension, so both it and the label may hold spaces and commas."""
    match = _LINE.fullmatch(line)
    if not match:
        is_header = bool(_columns([*line.split(), ""]))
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
