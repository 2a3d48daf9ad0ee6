"""Stream caption tables as they are published or saved, under one set of column names."""

import csv
import gzip
import itertools
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet

from ..core.errors import UserError
from ..core.sources import is_image_name
from ..core.text import HEADER_LINES, Layout, find_header, match_columns, read_lines, read_rows
from .files import URL, PoolFile, is_remote, reading

pc: Any = pyarrow.compute

TABLE_SUFFIXES = ((".parquet",), (".h5", ".hdf5"), (".csv", ".tsv", ".jsonl"), (".txt",))
BATCH_ROWS = 65_536
SCORES = ("punsafe", "nsfw_score_opennsfw2", "nsfw_score_gantman")
COLUMNS = {
    "caption": ("caption", "text", "txt", "alt_text", "alt", "description", "title", "comment"),
    "image": (
        *("url", "image_url", "link", "image_path", "file_name", "filename", "filepath"),
        *("file_path", "path", "file", "image", "image_name"),
    ),
    "tag": ("nsfw",),
    **{name: (name,) for name in SCORES},
}
NEEDED = {"caption", "image"}
STRAY = re.compile(r'(?<![^\t])(?! *"(?:[^"\t]|"")*" *(?:\t|$)) *"[^\t\n]*')
"""A cell between tabs that begins with a quote, and is not a quoted cell."""
HEADLESS_DIALECTS: list[dict[str, Any]] = [
    {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
    *({"delimiter": delimiter} for delimiter in "\t,;"),
]


def read_table(table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    """Batches of the `COLUMNS` that `table` has, with one entry for each of its rows."""
    readers = {".parquet": _parquet, ".h5": _hdf5, ".hdf5": _hdf5, ".jsonl": _json_lines}
    try:
        with reading(table.place) as raw:
            file: Any = gzip.open(raw) if table.name.lower().endswith(".gz") else raw  # noqa: SIM115
            for batch in readers.get(table.suffix, _delimited)(file, table):
                yield {role: _typed(role, column) for role, column in batch.items()}
    except (pa.ArrowException, csv.Error, OSError, EOFError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"The table {table.place} cannot be read ({cause}): mend or remove it."
        ) from error


def listed_images(table: PoolFile) -> list[str] | None:
    """Where the images of a table of paths are. None, after one batch, for a table of URLs."""
    places = []
    for batch in read_table(table):
        if not places and holds_urls(batch["image"]):
            return None
        places += [image_place(table, name) for name in batch["image"].to_pylist() if name]
    return places


def holds_urls(images: pa.Array) -> bool:
    """Decided for a whole table, so that a stray row among URLs never names a local file."""
    return bool(pc.any(pc.match_substring_regex(images, URL)).as_py())


def image_place(table: PoolFile, name: str) -> str:
    """A listed path is relative to its table or, in a `metadata` folder, to the folder above."""
    folder = posixpath.dirname(table.place)
    if table.suffix == ".parquet":
        folder = folder.removesuffix("/metadata")
    name = name.strip().replace("\\", "/")
    if is_remote(folder) and re.search(r"^/|::|(^|/)\.\.(/|$)", name):
        return ""  # A remote table is a stranger's, and may name only files beside it.
    return posixpath.join(folder, name)


def _typed(role: str, column: pa.Array) -> pa.Array:
    """Scores as numbers, with an empty cell as null; all else as text."""
    if role not in SCORES:
        return column.cast(pa.string())
    if pa.types.is_string(column.type):
        column = pc.replace_substring(pc.utf8_trim_whitespace(column), ",", ".")
        column = pc.if_else(pc.equal(column, ""), None, column)
    return column.cast(pa.float64())


def _require(names: Sequence[str], table: PoolFile) -> dict[str, str]:
    columns = match_columns(names, COLUMNS)
    if not columns.keys() >= NEEDED:
        raise UserError(
            f"{table.place} has the columns {list(names)!r:.200}: name one of them `caption` and "
            "one `url` or `path`."
        )
    return {role: names[at] for role, at in columns.items()}


def _parquet(file: IO[bytes], table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**22, pre_buffer=False)
    columns = _require(parquet.schema_arrow.names, table)
    for batch in parquet.iter_batches(BATCH_ROWS, columns=list(columns.values())):
        yield {role: batch[name] for role, name in columns.items()}


def _json_lines(file: IO[bytes], table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    """Not with pyarrow's reader, which refuses NaN, and any field whose type varies."""
    lines = enumerate(read_lines(file, table.place), start=1)
    records = (_record(line, number, table) for number, line in lines if line.strip())
    names: list[str] = []
    while batch := list(itertools.islice(records, BATCH_ROWS)):
        names = list(dict.fromkeys(itertools.chain(names, *batch)))
        yield {
            role: pa.array([_json_cell(record.get(name)) for record in batch], pa.string())
            for role, name in _require(names, table).items()
        }


def _record(line: str, number: int, table: PoolFile) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(record := json.loads(line), dict):
            return record
    raise UserError(f"Line {number} of {table.place} is not a JSON object: write one on each line.")


def _json_cell(value: Any) -> Any:
    """A single value as text, which may end in half an emoji. NaN, unequal to itself, is empty."""
    if value is None or value != value:
        return None
    return value if isinstance(value, list | dict) else str(value).encode(errors="replace")


def _hdf5(file: IO[bytes], table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    import h5py

    with h5py.File(file) as store:
        group: Any = store.get("dataset", store)
        columns = _require(list(group), table)
        for start in range(0, len(group[columns["caption"]]), BATCH_ROWS):
            rows = slice(start, start + BATCH_ROWS)
            yield {role: pa.array(group[name][rows]) for role, name in columns.items()}


def _delimited(file: IO[bytes], table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    lines = read_lines(file, table.place)
    head = list(itertools.islice(lines, HEADER_LINES))
    layout = find_header(head, COLUMNS, NEEDED) or _guess_columns(head, table)
    lines = itertools.chain(head, lines)
    if layout.skip and layout.dialect["delimiter"] == "\t":
        lines = _quote_strays(lines, layout)
    rows = read_rows(lines, layout, table.place)
    while batch := list(itertools.islice(rows, BATCH_ROWS)):
        yield {
            role: pa.array([row[at] if at < len(row) else None for row in batch], pa.string())
            for role, at in layout.columns.items()
        }


def _quote_strays(lines: Iterator[str], layout: Layout) -> Iterator[str]:
    """CC3M is often given a header. Where two lines are whole rows, no quote runs between them."""

    def is_row(line: str) -> bool:
        cells = line.split("\t")
        return len(cells) == layout.width and _names_image(cells[layout.columns["image"]].strip())

    for line, following in itertools.pairwise(itertools.chain(lines, [""])):
        plain = '"' in line and is_row(line) and (is_row(following) or not following)
        yield (
            STRAY.sub(lambda cell: '"' + cell[0].replace('"', '""') + '"', line) if plain else line
        )


def _guess_columns(head: Sequence[str], table: PoolFile) -> Layout:
    """Two columns without a header, in either order. CC3M's and CC12M's quotes are plain text."""
    for dialect in HEADLESS_DIALECTS:
        rows = [row[:2] for row in csv.reader(head, **dialect) if row[1:] and not any(row[2:])]
        votes = [sum(_names_image(row[at].strip()) for row in rows) for at in (0, 1)]
        if max(votes) > sum(bool(line.strip()) for line in head) / 2:
            image = votes.index(max(votes))
            if "image" in match_columns([rows[0][image]], COLUMNS):
                _require(rows[0], table)  # There is a header after all, and it names no captions.
            return Layout({"image": image, "caption": 1 - image}, 2, dialect)
    raise UserError(
        f"{table.place} is not a caption table: head its columns `caption` and `url` or `path`."
    )


def _names_image(text: str) -> bool:
    return is_remote(text) or is_image_name(text)
