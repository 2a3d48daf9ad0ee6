"""Decode image bytes to what a person sees, and prepare that for a model."""

import io
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from .errors import UnreadableImage

pillow_heif.register_heif_opener()

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
MAX_PIXELS = 120_000_000
DECODE_SIDE = 448
"""Large JPEGs are decoded at a reduced size, never below this many pixels a side."""


def decode(data: bytes, min_side: int = DECODE_SIDE) -> Image.Image:
    """An upright 8-bit RGB image, with transparency laid over white."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImage(f"larger than {MAX_PIXELS // 10**6} megapixels")
        image.draft("RGB", (min_side, min_side))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("not an image" if data else "empty file") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UnreadableImage(str(error)) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@dataclass(frozen=True)
class Preprocess:
    """A model's own input recipe. It travels with the weights.

    The image is scaled so that its shorter side (with `squash`, each side) is `resize` pixels,
    and the central `size` × `size` square is kept.
    """

    size: int = 224
    resize: int = 224
    squash: bool = False
    interpolation: Literal["bilinear", "bicubic"] = "bicubic"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def crop(self, image: Image.Image, view: np.random.Generator | None = None) -> np.ndarray:
        """The model's view of `image` as uint8 [size, size, 3]; with `view`, a random one."""
        short = min(image.size)
        width, height = (
            self.resize if self.squash else int(self.resize * side / short) for side in image.size
        )
        spare = np.array([width - self.size, height - self.size])
        left, top = (spare / 2).round() if view is None else view.integers(spare + 1)
        x, y = image.width / width, image.height / height
        right, bottom = (left + self.size) * x, (top + self.size) * y
        # Scaling only the kept box stays cheap however narrow the image is.
        box = (left * x, top * y, min(right, image.width), min(bottom, image.height))
        resample = Image.Resampling[self.interpolation.upper()]
        pixels = np.asarray(image.resize((self.size, self.size), resample, box))
        return pixels[:, ::-1] if view is not None and view.random() < 0.5 else pixels

    def read(self, data: bytes, view: np.random.Generator | None = None) -> np.ndarray:
        """Decode and crop."""
        return self.crop(decode(data, max(DECODE_SIDE, self.resize)), view)
