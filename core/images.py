"""Decode image bytes to what a person sees, and prepare that for a model."""

import io
import threading
import warnings
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from .errors import UnreadableImage

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS decides.

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
MAX_PIXELS = 120_000_000
DECODE_SIDE = 448
"""Images whose shorter side is at least twice this many pixels are reduced to it."""


class _Budget:
    """Makes threads wait until what they hold together is within `limit`."""

    def __init__(self, limit: int) -> None:
        self._free, self._changed = limit, threading.Condition()

    @contextmanager
    def holding(self, amount: int) -> Generator[None]:
        with self._changed:
            self._changed.wait_for(lambda: amount <= self._free)
            self._free -= amount
        try:
            yield
        finally:
            with self._changed:
                self._free += amount
                self._changed.notify_all()


_DECODING = _Budget(MAX_PIXELS)
"""Decoding takes up to 16 bytes a pixel, so large images take turns, however many cores."""


def decode(data: bytes, min_side: int = DECODE_SIDE) -> Image.Image:
    """An upright 8-bit RGB image, with transparency laid over white."""
    try:
        return _load(Image.open(io.BytesIO(data), formats=FORMATS), min_side)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("not an image" if data else "empty file") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"larger than {MAX_PIXELS // 10**6} megapixels") from error
    except MemoryError:
        raise
    except Exception as error:  # Each decoder fails in its own way.
        raise UnreadableImage(" ".join(str(error).split()) or "damaged") from error


def _load(image: Image.Image, min_side: int) -> Image.Image:
    pixels, large = image.width * image.height, min(image.size) >= 2 * min_side
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.draft("RGB", (min_side, min_side))
    # A progressive JPEG is held at its full size, however small it comes out.
    with _DECODING.holding(pixels if image.info.get("progressive") else image.width * image.height):
        image.load()
        with suppress(Exception):  # Broken EXIF is no reason to lose the picture.
            ImageOps.exif_transpose(image, in_place=True)
        return _reduce(to_rgb(image), min_side) if large else to_rgb(image)


def _reduce(image: Image.Image, side: int) -> Image.Image:
    scale = side / min(image.size)
    size = round(scale * image.width), round(scale * image.height)
    return image.resize(size, Image.Resampling.HAMMING, reducing_gap=1.5)


def holds_image(path: Path) -> bool:
    """Whether a file begins as an image does, whatever it is called."""
    with suppress(Exception), Image.open(path, formats=FORMATS):
        return True
    return False


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = _flatten(image if image.mode == "RGBA" else image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """A TIFF of 32-bit numbers does not say what white is: take the first usual level that fits."""
    levels, white = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0), 65535
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        peak = float(levels.max())
        white = next((usual for usual in (1, 255, 65535) if peak < 1.5 * usual), peak)
    levels *= 255 / white
    return Image.fromarray(levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8))


def _flatten(image: Image.Image) -> Image.Image:
    """Over white, or over black for white art, which would vanish."""
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.min(flat.getextrema()) < 240 or not image.getchannel("A").getbbox():
        return flat
    del flat
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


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

    @property
    def decode_side(self) -> int:
        return max(DECODE_SIDE, self.resize)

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

    def read(self, data: bytes) -> np.ndarray:
        """Decode and crop."""
        return self.crop(decode(data, self.decode_side))
