"""Pictures for the report, as `data:` URIs: a page and a Prefect artifact can both show those."""

import base64
import io
from collections.abc import Sequence
from contextlib import suppress
from html import escape

from PIL import Image

from ..core.errors import UnreadableImage, UserError
from ..core.images import decode
from ..core.scan import Picture
from ..core.sources import ImageFile

THUMBNAIL_SIDE = 64
INK, ACCENT = "#7a8290", "#3b82c4"
"""Both can be read on a light and on a dark page."""


def strip(files: Sequence[Picture | ImageFile]) -> str:
    """Thumbnails side by side in one picture, since Prefect's UI puts each on a line of its own."""
    pitch = THUMBNAIL_SIDE + 2
    sheet = Image.new("RGB", (pitch * len(files), THUMBNAIL_SIDE), "white")
    for at, file in enumerate(files):
        with suppress(UnreadableImage, UserError):  # It has changed since it was scanned.
            image = decode(file.read(), THUMBNAIL_SIDE)
            image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            left, top = ((THUMBNAIL_SIDE - side) // 2 for side in image.size)
            sheet.paste(image, (at * pitch + left, top))
    sheet.save(buffer := io.BytesIO(), "JPEG", quality=80)
    return _data_uri(buffer.getvalue(), "jpeg")


def line_chart(title: str, values: Sequence[float]) -> str:
    """One value per epoch."""
    left, right, top, bottom = 56, 270, 32, 130
    low, high = min(values), max(values)
    step, scale = (right - left) / max(len(values) - 1, 1), (bottom - top) / (high - low or 1)
    points = [(left + at * step, bottom - (v - low) * scale) for at, v in enumerate(values)]
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    shapes = [
        _text(left, 16, title, "start"),
        _text(left - 8, top + 4, f"{high:.3g}" * (high > low), "end"),
        _text(left - 8, bottom + 4, f"{low:.3g}", "end"),
        _text(left, bottom + 22, "1", "middle"),
        _text(right, bottom + 22, f"epoch {len(values)}" * (len(values) > 1), "end"),
        f'<path d="M{left - 4} {top - 4}V{bottom + 6}H{right}" fill="none" stroke="{INK}"/>',
        f'<polyline points="{path}" fill="none" stroke="{ACCENT}" stroke-width="2"/>',
        '<circle cx="{:.1f}" cy="{:.1f}" r="3" fill="{}"/>'.format(*points[-1], ACCENT),
    ]
    return _svg(280, 160, shapes)


def bar_chart(counts: Sequence[tuple[str, int]], longest: int) -> str:
    """A labelled bar per row, where `longest` fills the width."""
    left, width, height, shapes = 190, 380, 18, []
    for row, (label, count) in enumerate(counts):
        y, length = row * height, width * count / longest
        shapes += [
            _text(left - 8, y + 13, label if len(label) <= 26 else f"{label[:25]}…", "end"),
            f'<rect x="{left}" y="{y + 3}" width="{length:.1f}" height="12" fill="{ACCENT}"/>',
            _text(left + length + 6, y + 13, f"{count:,}", "start"),
        ]
    return _svg(left + width + 70, len(counts) * height, shapes)


def printable(text: object) -> str:
    """One line without control characters, which neither XML nor a terminal takes as text."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(printable(text))}</text>'


def _svg(width: int, height: int, shapes: Sequence[str]) -> str:
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" fill="{INK}" '
        f'font-family="sans-serif" font-size="12">{"".join(shapes)}</svg>'
    )
    return _data_uri(svg.encode(), "svg+xml")


def _data_uri(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
