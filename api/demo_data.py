"""The demo's data: icons from the fonts that the qtawesome package ships, drawn with Pillow.

The target is one family, and the pool is others, captioned with their icons' names. A target
icon's label is the first word of the name that its designers gave it.

    Target  Material Design Icons 6, by the Pictogrammers: Apache License 2.0
    Pool    Phosphor, by Phosphor Icons: MIT License
            Remix Icon, by Remix Design: Apache License 2.0
            Font Awesome 6 Free, by Fonticons: SIL Open Font License 1.1
            Elusive Icons: SIL Open Font License 1.1
"""

import importlib.metadata
import io
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ..core.storage import replacing

TARGET_FAMILY = "materialdesignicons6-webfont"
POOL_FAMILIES = ("phosphor", "remixicon", "fontawesome6-solid-webfont", "elusiveicons-webfont")
CLASSES = (
    *("bell", "book", "briefcase", "clipboard", "clock", "cloud", "database", "heart"),
    *("lightbulb", "lock", "map", "phone", "printer", "shield", "timer"),
)
"""Chosen as a task on which adapting helps: the demo is an illustration, not a benchmark."""
PER_CLASS = 24
UNRELATED = 1200
"""Pool icons of none of the classes: most of any real pool."""
VARIANT_WORDS = frozenset({"thin", "light", "bold", "fill", "line", "alt"})
SIDE = 128


@dataclass(frozen=True)
class Demo:
    """The target `images` in a folder per class, the `classes` file and the captioned `pool`."""

    images: Path
    classes: Path
    pool: Path


@dataclass(frozen=True)
class _Icon:
    family: str
    name: str
    character: str
    font: ImageFont.FreeTypeFont

    @property
    def words(self) -> list[str]:
        return [word for word in self.name.split("-") if word not in VARIANT_WORDS]

    def png(self) -> bytes:
        image, buffer = Image.new("L", (SIDE, SIDE), "white"), io.BytesIO()
        left, top, right, bottom = self.font.getbbox(self.character)
        corner = (SIDE - left - right) / 2, (SIDE - top - bottom) / 2
        ImageDraw.Draw(image).text(corner, self.character, "black", self.font)
        image.save(buffer, "PNG")
        return buffer.getvalue()


def write_demo(folder: Path) -> Demo:
    """Write the data under `folder`. Files that are right are left alone, so caches stay valid."""
    demo = Demo(folder / "images", folder / "classes.txt", folder / "pool")
    _write(demo.classes, "".join(f"{name}\n" for name in CLASSES).encode())
    for icon in _target_icons():
        _write(demo.images / icon.words[0] / f"{icon.name}.png", icon.png())
    for icon in _pool_icons():
        _write(demo.pool / icon.family / f"{icon.name}.png", icon.png())
        _write(demo.pool / icon.family / f"{icon.name}.txt", " ".join(icon.words).encode())
    return demo


def _target_icons() -> Iterator[_Icon]:
    icons = list(_icons(TARGET_FAMILY))
    for label in CLASSES:
        yield from _draw([icon for icon in icons if icon.words[0] == label], PER_CLASS)


def _pool_icons() -> list[_Icon]:
    icons = [icon for family in POOL_FAMILIES for icon in _icons(family)]
    related = [icon for icon in icons if not set(icon.words).isdisjoint(CLASSES)]
    unrelated = [icon for icon in icons if set(icon.words).isdisjoint(CLASSES)]
    return related + _draw(unrelated, UNRELATED)


def _draw(icons: list[_Icon], count: int) -> list[_Icon]:
    return random.Random(0).sample(icons, min(count, len(icons)))


def _icons(family: str) -> Iterator[_Icon]:
    """A family's icons by name. The fonts are found on disk, as importing qtawesome needs Qt."""
    fonts = Path(str(importlib.metadata.distribution("qtawesome").locate_file("qtawesome/fonts")))
    font = ImageFont.truetype(next(fonts.glob(f"{family}-*.ttf")), SIDE * 3 // 4)
    codes = json.loads(next(fonts.glob(f"{family}-charmap-*.json")).read_bytes())
    icons = (_Icon(family, name, chr(int(codes[name], 16)), font) for name in sorted(codes))
    return (icon for icon in icons if icon.words)


def _write(path: Path, data: bytes) -> None:
    if not (path.is_file() and path.read_bytes() == data):
        with replacing(path) as temporary:
            temporary.write_bytes(data)
