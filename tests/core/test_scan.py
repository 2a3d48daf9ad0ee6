import os
import shutil

import pytest
from PIL import Image

from domainbridge.core.errors import UserError
from domainbridge.core.images import decode
from domainbridge.core.scan import scan_files, scan_images
from domainbridge.core.sources import ImageFile, list_images


def test_names_and_copies_change_neither_order_nor_fingerprint(tmp_path, paint):
    first = scan_images(paint(tmp_path / "a", 2))
    (tmp_path / "b").mkdir()
    for number, picture in enumerate([*first.pictures[::-1], first.pictures[0]]):
        shutil.copy(picture.file.path, tmp_path / "b" / f"{number}.jpg")
    second = scan_images(tmp_path / "b")
    assert (len(second.pictures), second.fingerprint) == (7, first.fingerprint)
    assert [one.read() for one in second.distinct] == [one.read() for one in first.distinct]


def test_a_second_scan_reads_nothing(tmp_path, paint, monkeypatch):
    first = scan_images(paint(tmp_path, 2))
    monkeypatch.delattr(ImageFile, "read")
    assert scan_images(tmp_path) == first


def test_a_replaced_file_is_noticed_though_its_size_and_date_are_kept(tmp_path):
    Image.new("L", (8, 8), 0).save(path := tmp_path / "a.bmp")
    before, stat = scan_images(tmp_path), path.stat()
    Image.new("L", (8, 8), 9).save(other := tmp_path / "b.bmp")
    os.utime(other.replace(path), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert scan_images(tmp_path).fingerprint != before.fingerprint
    with pytest.raises(UserError, match="changed during the run"):
        before.pictures[0].read()


def test_a_damaged_photo_with_a_sound_thumbnail_is_skipped(tmp_path):
    path, options = tmp_path / "a.heic", {"enc_params": {"preset": "ultrafast"}}
    Image.linear_gradient("L").convert("RGB").save(path, thumbnails=[64], **options)
    before, mark, after = path.read_bytes().partition(b"mdat")
    path.write_bytes(before + mark + b"\xff" * 8 + after[8:])
    assert decode(path.read_bytes(), 64).size == (64, 64)
    assert list(scan_files(list_images(tmp_path)).skipped) == ["a.heic"]


def test_a_damaged_memory_is_started_afresh(tmp_path, paint, fresh_home):
    first = scan_images(paint(tmp_path / "images", 2))
    [memory] = fresh_home.glob("cache/*.sqlite")
    memory.write_bytes(b"damaged" * 1000)
    assert scan_images(tmp_path / "images") == first
    assert memory.read_bytes().startswith(b"SQLite")
