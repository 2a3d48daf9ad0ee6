"""The predictions file: `path,label,confidence`, safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..core.errors import UserError
from ..core.lists import as_cell, read_list
from ..core.storage import replacing


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float


HEADER = ",".join(Prediction._fields)


def write_predictions(path: Path, rows: Iterable[Prediction]) -> None:
    """Stream `rows` to a file that replaces `path` once they have all come."""
    write_table(
        path,
        Prediction._fields,
        ((name, label, f"{confidence:.4f}") for name, label, confidence in rows),
    )


def write_table(path: Path, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """A CSV file in UTF-8, even if a file's name is not, with no cell that is a formula."""
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(map(as_cell, row) for row in rows)


def read_predictions(path: Path) -> list[Prediction]:
    """Read our own file, or another model's table of paths and labels, whose confidence is 1."""
    if not path.is_file():
        raise UserError(f"There is no predictions file {path}: `domainbridge predict` writes one.")
    rows = read_list(path)
    if not any(row.get("label") for row in rows):
        raise UserError(f"{path} holds no predictions: it needs the columns {HEADER}.")
    return [_prediction(row, path) for row in rows if row.get("label")]


def is_predictions_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).strip() == HEADER.encode()


def _prediction(row: dict[str, str], path: Path) -> Prediction:
    written = row.get("confidence") or "1"
    try:
        return Prediction(row["path"], row["label"], float(written.replace(",", ".")))
    except ValueError:
        raise UserError(
            f"{path} gives {row['path']} the confidence {written!r}: write a number from 0 to 1."
        ) from None
