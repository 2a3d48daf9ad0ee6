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


def write_predictions(path: Path, rows: Iterable[Prediction]) -> None:
    """Stream `rows` to a file that replaces `path` once they have all come."""
    write_table(
        path,
        Prediction._fields,
        ((name, label, f"{confidence:.4f}") for name, label, confidence in rows),
    )


def write_table(
    path: Path, header: Iterable[str], rows: Iterable[Iterable[str]], encoding: str = "utf-8"
) -> None:
    """A CSV file that is valid text even if a file's name is not, and holds no formula."""
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding=encoding, newline="") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(map(as_cell, row) for row in rows)


def read_predictions(path: Path) -> list[Prediction]:
    """Read a file as `write_predictions` left it."""
    rows = read_list(path)
    return [Prediction(row["path"], row["label"], float(row["confidence"])) for row in rows]


def read_answers(path: Path) -> dict[str, str]:
    """Each image's label, from a file that a spreadsheet or another model may have written."""
    if not path.is_file():
        raise UserError(f"There is no predictions file {path}: `domainbridge predict` writes one.")
    answers: dict[str, str] = {}
    for row in read_list(path):
        name, label = row["path"], row.get("label")
        if label and answers.setdefault(name, label) != label:
            raise UserError(
                f"{path} gives {name} both {answers[name]!r} and {label!r}: keep one of them."
            )
    if not answers:
        raise UserError(f"{path} holds no predictions: it needs the columns `path` and `label`.")
    return answers


def is_predictions_file(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline(100).strip() == ",".join(Prediction._fields).encode()


def is_of_a_run(path: Path) -> bool:
    return path.name == "predictions.csv" and path.with_name("run.json").is_file()
