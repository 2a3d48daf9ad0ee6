"""A random sheet of a run's images for a person to label, and a page that shows them."""

import base64
import io
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import jinja2

from ..core.errors import UnreadableImage, UserError
from ..core.images import decode
from ..core.lists import read_list
from ..core.sources import ImageFile, list_images, one_or_several
from ..core.storage import read_json, replacing
from .predictions import read_answers, write_table

MAX_SAMPLE = 5000
THUMBNAIL_SIDE = 256
COLUMNS = ("number", "label", "path", "location")
TEMPLATE = Path(__file__).with_name("templates") / "sample.html"


def write_sample(run: Path, n: int, seed: int, out: Path | None = None) -> Path:
    """Write the sheet, by default `run/sample.csv`, and its page beside it. Returns the sheet.

    Neither shows a prediction, which would sway the labels in the model's favour.
    """
    if not 1 <= n <= MAX_SAMPLE:
        raise UserError(f"A sheet holds from 1 to {MAX_SAMPLE:,} images, not {n:,}: change -n.")
    if not (run / "run.json").is_file():
        raise UserError(f"{run} holds no run: give the folder that was `run`'s --out.")
    record, sheet = read_json(run / "run.json"), out or run / "sample.csv"
    page = sheet.with_name(f"{sheet.name.removesuffix('.csv')}.html")
    _protect(sheet, page)
    predicted = read_answers(run / "predictions.csv")
    images = one_or_several(map(Path, record["images"]))
    files = [file for file in list_images(images) if file.name in predicted]
    random.Random(seed).shuffle(files)
    drawn = list(islice(_with_thumbnails(files), n))
    if not drawn:
        raise UserError(f"The run's images have left {record['images'][0]}: run it again.")
    html = jinja2.Template(TEMPLATE.read_text(encoding="utf-8"), autoescape=True).render(
        sheet=sheet.name, classes=record.get("classes"), thumbnails=[one for _, one in drawn]
    )
    with replacing(page) as temporary:
        temporary.write_text(html, encoding="utf-8")
    rows = (_row(at, file) for at, (file, _) in enumerate(drawn, start=1))
    write_table(sheet, COLUMNS, rows, "utf-8-sig")  # Without the mark, Excel garbles accents.
    return sheet


def _row(number: int, file: ImageFile) -> tuple[str, ...]:
    is_in_shard = file.size >= 0
    return str(number), "", file.name, "" if is_in_shard else str(file.path)


def _protect(sheet: Path, page: Path) -> None:
    """Only an earlier sheet that is still blank, and its page, may be replaced."""
    title = b"<title>Images to label</title>"
    for path, mark in ((sheet, ",".join(COLUMNS).encode()), (page, title)):
        if path.exists() and not (path.is_file() and mark in _beginning(path)):
            raise UserError(f"{path} would be lost: move it, or choose another --out.")
    if sheet.exists() and any(row.get("label") for row in read_list(sheet)):
        raise UserError(f"{sheet} already holds labels: move it, or choose another --out.")


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(200)


def _with_thumbnails(files: list[ImageFile]) -> Iterator[tuple[ImageFile, str]]:
    for file in files:
        try:
            image = decode(file.read(), THUMBNAIL_SIDE)
        except (UnreadableImage, OSError):
            continue
        image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        image.save(buffer := io.BytesIO(), "JPEG", comment=b"")
        yield file, base64.b64encode(buffer.getvalue()).decode()
