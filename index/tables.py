"""Stream caption tables as they are published or saved, under one set of column names."""

import csv
import gzip
import io
import itertools
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute
import pyarrow.json
import pyarrow.parquet

from ..core.errors import UserError
from ..core.sources import is_image_name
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
"""For each column that is read, the names that it goes by, the most telling first."""
HEADER_LINES = 20
"""How far down a header is looked for, below titles and empty rows."""
HEADLESS_DIALECTS: list[dict[str, Any]] = [
    {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
    {"delimiter": ","},
    {"delimiter": ";"},
]

csv.field_size_limit(2**24)


def read_table(table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    """Batches of the `COLUMNS` that `table` has, with one entry for each of its rows."""
    readers = {".parquet": _parquet, ".h5": _hdf5, ".hdf5": _hdf5, ".jsonl": _json_lines}
    try:
        with reading(table.place) as raw:
            file: Any = gzip.open(raw) if table.name.lower().endswith(".gz") else raw  # noqa: SIM115
            for batch in readers.get(table.suffix, _delimited)(file, table):
                yield {role: _typed(role, column) for role, column in batch.items()}
    except UnicodeDecodeError as error:
        raise UserError(f"{table.place} is not UTF-8 text: save it as UTF-8.") from error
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
        column = pc.if_else(pc.equal(column, ""), None, column)
    return column.cast(pa.float64())


def _match(names: Iterable[str]) -> dict[str, str]:
    plain = {re.sub(r"[\s-]+", "_", name.strip().lower()): name for name in names}
    known = ((role, alias) for role, aliases in COLUMNS.items() for alias in reversed(aliases))
    return {role: plain[alias] for role, alias in known if alias in plain}


def _require(names: Sequence[str], table: PoolFile) -> dict[str, str]:
    columns = _match(names)
    if not columns.keys() >= {"caption", "image"}:
        raise UserError(
            f"{table.place} has the columns {list(names)!r:.200}: name one of them `caption` and "
            "one `url` or `path`."
        )
    return columns


def _parquet(file: IO[bytes], table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**22, pre_buffer=False)
    columns = _require(parquet.schema_arrow.names, table)
    for batch in parquet.iter_batches(BATCH_ROWS, columns=list(columns.values())):
        yield {role: batch[name] for role, name in columns.items()}


def _json_lines(file: IO[bytes], table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    for batch in pyarrow.json.open_json(file, pyarrow.json.ReadOptions(block_size=2**24)):
        yield {role: batch[name] for role, name in _require(batch.schema.names, table).items()}


def _hdf5(file: IO[bytes], table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    import h5py

    with h5py.File(file) as store:
        group: Any = store.get("dataset", store)
        columns = _require(list(group), table)
        for start in range(0, len(group[columns["caption"]]), BATCH_ROWS):
            rows = slice(start, start + BATCH_ROWS)
            yield {role: pa.array(group[name][rows]) for role, name in columns.items()}


class _Layout(NamedTuple):
    """How a text table is laid out: the lines above its rows, and its `width` in cells."""

    skip: int
    dialect: dict[str, Any]
    width: int
    columns: dict[str, int]


def _delimited(file: IO[bytes], table: PoolFile) -> Iterator[dict[str, pa.Array]]:
    text = io.TextIOWrapper(file, encoding="utf-8-sig", newline="")
    head = list(itertools.islice(text, HEADER_LINES))
    layout = _find_header(head) or _guess_columns(head, table)
    rows = _rows(itertools.chain(head[layout.skip :], text), layout)
    while batch := list(itertools.islice(rows, BATCH_ROWS)):
        yield {
            role: pa.array([row[at] if at < len(row) else None for row in batch], pa.string())
            for role, at in layout.columns.items()
        }


def _rows(lines: Iterable[str], layout: _Layout) -> Iterator[list[str]]:
    """Strictly, since a stray quote or comma would pair captions with the wrong images."""
    reader = csv.reader(
        (line.rstrip(" \r\n") + "\n" for line in lines), strict=True, **layout.dialect
    )
    try:
        for row in filter(any, reader):
            if not any(row[layout.width :]):
                yield row
            elif reader.dialect.quoting != csv.QUOTE_NONE:
                raise csv.Error("more cells than columns; a caption may need quotes")
    except csv.Error as error:
        raise csv.Error(f"line {layout.skip + reader.line_num}: {error}") from error


def _find_header(head: Sequence[str]) -> _Layout | None:
    for (number, line), delimiter in itertools.product(enumerate(head), ",\t;|"):
        dialect = {"delimiter": delimiter, "skipinitialspace": True}
        names = next(csv.reader([line], **dialect), [])
        if (columns := _match(names)).keys() >= {"caption", "image"}:
            places = {role: names.index(name) for role, name in columns.items()}
            return _Layout(number + 1, dialect, len(names), places)
    return None


def _guess_columns(head: Sequence[str], table: PoolFile) -> _Layout:
    """Two columns without a header, in either order. CC3M's and CC12M's quotes are plain text."""
    for dialect in HEADLESS_DIALECTS:
        rows = [row for row in csv.reader(head, **dialect) if len(row) == 2]
        votes = [sum(_names_image(row[at].strip()) for row in rows) for at in (0, 1)]
        if max(votes) > sum(bool(line.strip()) for line in head) / 2:
            image = votes.index(max(votes))
            return _Layout(0, dialect, 2, {"image": image, "caption": 1 - image})
    raise UserError(
        f"{table.place} is not a caption table: head its columns `caption` and `url` or `path`."
    )


def _names_image(text: str) -> bool:
    return is_remote(text) or is_image_name(text)
