"""Turn downloaded bytes into a small JPEG without metadata, or say why they are of no use."""

import io

import numpy as np
from PIL import Image

from ..core.images import DECODE_SIDE, FORMATS, decode
from ..core.settings.pool import DownloadSettings
from .download_guard import Failure

MIN_LONG_SIDE, MIN_SHORT_SIDE = 32, 8
"""Anything smaller is a tracking pixel, a spacer or an icon of a broken link."""
MAX_SIDE = 4 * DECODE_SIDE


def as_stored(data: bytes, limits: DownloadSettings) -> bytes:
    """Pixels are counted from the header, before anything is decoded."""
    try:
        width, height = Image.open(io.BytesIO(data), formats=FORMATS).size
        if width * height > limits.max_megapixels * 1e6:
            raise Failure("too many pixels")
        image = decode(data)
    except Image.DecompressionBombError as error:
        raise Failure("too many pixels") from error
    except (Failure, MemoryError):
        raise
    except Exception as error:  # Each decoder fails in its own way.
        raise Failure("not an image") from error
    longest = min(MAX_SIDE, DECODE_SIDE * max(image.size) // min(image.size))
    image.thumbnail((longest, longest), Image.Resampling.LANCZOS)
    small = max(width, height) < MIN_LONG_SIDE or min(width, height) < MIN_SHORT_SIDE
    if small or np.ptp(np.asarray(image), axis=(0, 1)).max() <= 2:
        raise Failure("placeholder")
    image.info.clear()
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=95)
    return jpeg.getvalue()
