import io
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms

from domainbridge.core import images
from domainbridge.core.errors import UnreadableImage
from domainbridge.core.images import Preprocess, decode

QUARTERS = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (220, 220, 220)]], np.uint8)
PICTURE = Image.fromarray(QUARTERS).resize((64, 32), Image.Resampling.NEAREST)
GREYS = np.array([[0, 64], [128, 255]])


def saved(image, form, **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def quarters(image):
    """The colour in the middle of each quarter."""
    assert image.mode == "RGB"
    rows, columns = ([side // 4, 3 * side // 4] for side in (image.height, image.width))
    return np.asarray(image, int)[np.ix_(rows, columns)]


@pytest.mark.parametrize(
    ("form", "mode"),
    [
        *((form, "RGB") for form in ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF")),
        *[("PNG", "P"), ("PNG", "RGBA"), ("JPEG", "CMYK"), ("TIFF", "CMYK")],
    ],
)
def test_every_format_gives_the_same_colours(form, mode):
    image = PICTURE.quantize() if mode == "P" else PICTURE.convert(mode)
    np.testing.assert_allclose(quarters(decode(saved(image, form))), QUARTERS, atol=6)


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_ordinary_files_keep_their_exact_pixels(form):
    data = saved(PICTURE, form)
    assert decode(data).tobytes() == Image.open(io.BytesIO(data)).tobytes()


@pytest.mark.parametrize(
    ("form", "levels"),
    [
        ("PNG", GREYS.astype(np.uint8)),
        ("PNG", (257 * GREYS).astype(np.uint16)),
        ("PPM", (257 * GREYS).astype(np.uint16)),
        ("TIFF", (257 * GREYS).astype(">u2")),
        ("TIFF", GREYS.astype(np.int32)),
        ("TIFF", (GREYS / 255).astype(np.float32)),
    ],
)
def test_greys_of_any_depth(form, levels):
    image = decode(saved(Image.fromarray(levels), form))
    np.testing.assert_array_equal(np.asarray(image), GREYS[:, :, None].repeat(3, 2))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_rotation_is_applied_once(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = decode(saved(PICTURE.transpose(Image.Transpose.ROTATE_90), form, exif=exif.tobytes()))
    assert image.size == PICTURE.size
    np.testing.assert_allclose(quarters(image), QUARTERS, atol=6)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0MM\0*\0\0\0\x08\xff\xff\x01"])
def test_broken_exif_is_ignored(form, exif):
    np.testing.assert_allclose(quarters(decode(saved(PICTURE, form, exif=exif))), QUARTERS, atol=6)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
def test_line_art_on_transparency_stays_visible(mode, ink, paper):
    art = Image.new("RGBA", (4, 4), (ink, ink, ink, 0))
    art.putpixel((1, 1), (ink, ink, ink, 255))
    image = decode(saved(art.convert(mode), "PNG"))
    assert (image.getpixel((1, 1)), image.getpixel((3, 3))) == ((ink,) * 3, (paper,) * 3)


@pytest.mark.parametrize(("form", "size"), [("JPEG", (8160, 6120)), ("PNG", (1600, 1200))])
def test_a_large_photo_is_decoded_small(form, size):
    image = decode(saved(Image.new("L", size, 90), form))
    assert image.size == (597, 448) and image.getpixel((9, 9)) == (90, 90, 90)


def test_reducing_hardly_changes_what_a_model_sees():
    photo = Image.effect_noise((90, 60), 60).resize((2700, 1800), Image.Resampling.BICUBIC)
    plain = Preprocess().crop(photo.convert("RGB")).astype(int)
    assert np.abs(Preprocess().read(saved(photo, "BMP")) - plain).mean() < 1.5


@pytest.mark.parametrize("size", [(1, 1), (8, 8), (3, 20_000), (20_000, 1)])
def test_tiny_and_narrow_images_fill_the_crop(size):
    crop = Preprocess(resize=256).read(saved(Image.new("RGB", size, (9, 99, 199)), "PNG"))
    assert crop.shape == (224, 224, 3) and (crop == (9, 99, 199)).all()


@pytest.mark.parametrize("size", [(90, 61), (47, 120)])
def test_the_crop_is_torchvisions(size):
    noise = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    image = Image.fromarray(noise)
    plain = transforms.CenterCrop(32)(transforms.Resize(40)(image))
    crop = Preprocess(32, 40, interpolation="bilinear").crop(image)
    np.testing.assert_allclose(crop.astype(int), np.asarray(plain), atol=1)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF"])
def test_a_truncated_file_is_unreadable(form):
    data = saved(Image.effect_noise((64, 64), 60).convert("RGB"), form)
    with pytest.raises(UnreadableImage):
        decode(data[: len(data) * 2 // 3])


def test_images_are_decoded_together_only_as_far_as_they_fit(monkeypatch):
    """Room for two: four threads must meet in pairs, and never be more."""
    pair, inside, crowds = threading.Barrier(2, timeout=60), set(), []

    def last_step(image):
        inside.add(id(image))
        pair.wait()
        time.sleep(0.02)
        crowds.append(len(inside))
        pair.wait()
        inside.remove(id(image))

    monkeypatch.setattr(images, "_DECODING", images._Budget(2 * PICTURE.width * PICTURE.height))
    monkeypatch.setattr(images, "to_rgb", last_step)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(decode, [saved(PICTURE, "PNG")] * 4))
    assert crowds == [2] * 4


def png_claiming(side):
    data = bytearray(saved(PICTURE, "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty file"),
        (b"<html>404</html>", "not an image"),
        (png_claiming(11_000), "larger than 120 megapixels"),
        (png_claiming(100_000), "larger than 120 megapixels"),
    ],
    ids=["empty", "html", "large", "huge"],
)
def test_the_reason_names_the_cause(data, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(data)
