"""Text as people and spreadsheets save it: its lines, and a table under a header."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import IO, Any, NamedTuple

from .errors import UserError

MAX_TEXT_MB = 1
MAX_LINE = 10**7
HEADER_LINES = 20
"""How far down a header is looked for, below titles and empty rows."""
DELIMITERS = ",\t;|"
_WRAPPING = re.compile(r"(```\w*|sep=.)\s*")
"""A Markdown fence, or the line that tells Excel the delimiter."""

Headings = Mapping[str, Sequence[str]]
"""For each column that is read, the names that it goes by, the most telling first."""

csv.field_size_limit(MAX_LINE)


def read_lines(file: IO[bytes], place: str | Path) -> Iterator[str]:
    """Stream a UTF-8 file's lines. One that only wraps the content comes as a blank one."""
    try:
        with io.TextIOWrapper(file, encoding="utf-8-sig") as text:
            while line := text.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    raise UserError(
                        f"{place} has a line of {MAX_LINE:,} characters or more: check the path."
                    )
                yield "\n" if _WRAPPING.fullmatch(line) else line
    except UnicodeDecodeError as error:
        raise UserError(
            f"{place} is not UTF-8 text: save it as UTF-8 (from a spreadsheet, as CSV UTF-8)."
        ) from error


def read_text(path: Path, kind: str) -> str:
    """The whole of a small file, which the user gave as a `kind` of file."""
    check_size(path, kind, MAX_TEXT_MB)
    return "".join(read_lines(path.open("rb"), path))


def check_size(path: Path, kind: str, megabytes: int) -> None:
    """What is held in memory whole has a limit, so that a wrong file is refused unread."""
    if path.stat().st_size > megabytes * 10**6:
        raise UserError(
            f"{path} is larger than {megabytes} MB, the limit for a {kind}: check the path."
        )


class Layout(NamedTuple):
    """A table's `columns` by position, its `width` in cells, and the lines above its rows."""

    columns: dict[str, int]
    width: int
    dialect: dict[str, Any]
    skip: int = 0


def match_columns(names: Iterable[str], headings: Headings) -> dict[str, int]:
    """Where each known column is among `names`, whatever their case, spacing and number."""
    keys, columns = list(map(_heading_key, names)), {}
    for column, spellings in headings.items():
        wanted = (_heading_key(one) + plural for plural in ("", "s") for one in spellings)
        if found := next((key for key in wanted if key in keys), None):
            columns[column] = keys.index(found)
    return columns


def find_header(head: Iterable[str], headings: Headings, needed: Collection[str]) -> Layout | None:
    """The first line that names the `needed` columns. A lone word, perhaps a title, comes last."""
    lone = None
    for (number, line), delimiter in product(enumerate(head, start=1), DELIMITERS):
        dialect = {"delimiter": delimiter, "skipinitialspace": True}
        names = next(csv.reader([line], **dialect), [])
        if (columns := match_columns(names, headings)).keys() >= set(needed):
            layout = Layout(columns, len(names), dialect, number)
            if sum(map(bool, names)) > 1:
                return layout
            lone = lone or layout
    return lone


def read_rows(lines: Iterable[str], layout: Layout, place: str | Path) -> Iterator[list[str]]:
    """The rows that are not blank. Strictly, since a stray quote or comma would shift cells.

    Where quotes are plain text, a row with too many cells cannot be mended, and comes empty.
    """
    trimmed = (re.sub('" +$', '"', line) for line in islice(lines, layout.skip, None))
    reader = csv.reader(trimmed, strict=True, **layout.dialect)
    try:
        for row in reader:
            if "".join(row[layout.width :]).strip():
                if reader.dialect.quoting != csv.QUOTE_NONE:
                    raise csv.Error("more cells than columns")
                yield []
            elif "".join(row).strip():
                yield row
    except csv.Error as error:
        raise UserError(
            f"{place} cannot be read (line {layout.skip + reader.line_num}: {error}): put a pair "
            f"of quotes round a value that holds {layout.dialect['delimiter']!r}."
        ) from error


def _heading_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
