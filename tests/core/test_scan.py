import os
import pickle
import shutil

import pytest
from PIL import Image

from domainbridge.core import decoded, scan
from domainbridge.core.errors import UserError
from domainbridge.core.images import decode
from domainbridge.core.progress import listening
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


def test_an_interrupted_scan_keeps_its_finished_parts(tmp_path, paint, monkeypatch, decodings):
    def interrupt(_description, done, _total):
        if done == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(scan, "PART", 2)
    with listening(interrupt), pytest.raises(KeyboardInterrupt):
        scan_images(paint(tmp_path, 4))
    assert len(scan_images(tmp_path).pictures) == 12 and len(decodings) <= 12 + 2


def test_only_the_latest_files_are_remembered(tmp_path, paint, fresh_home, monkeypatch, decodings):
    monkeypatch.setattr(scan, "MAX_REMEMBERED", 4)
    assert scan_images(paint(tmp_path / "images", 2)) == scan_images(tmp_path / "images")
    assert len(decodings) == 6 + 2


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


@pytest.fixture
def photos(tmp_path):
    """Two files that are large enough to be kept decoded."""
    (folder := tmp_path / "photos").mkdir()
    for name, size in (("a.bmp", (1000, 900)), ("b.bmp", (300, 400))):
        Image.effect_noise(size, 60).convert("RGB").save(folder / name)
    return folder


@pytest.fixture
def decodings(monkeypatch):
    calls = []
    monkeypatch.setattr(scan, "decode", lambda *given: calls.append(1) or decode(*given))
    return calls


def test_a_large_file_is_decoded_once_and_leaves_no_copy(photos, fresh_home, decodings):
    for scans in (1, 2):  # The second one recalls the digests, and decodes on first use.
        for picture in scan_images(photos).pictures * 3:
            assert picture.image().tobytes() == decode(picture.read()).tobytes()
        assert len(decodings) == 2 * scans
    assert [path.suffix for path in fresh_home.rglob("*") if path.is_file()] == [".sqlite"]


def test_past_the_bound_a_file_is_decoded_each_time(photos, fresh_home, decodings, monkeypatch):
    monkeypatch.setattr(decoded, "MAX_BYTES", 3 * 300 * 400)
    sizes = [picture.image().size for picture in scan_images(photos).pictures * 2]
    assert sizes == [(498, 448), (300, 400)] * 2 and len(decodings) == 2 + 2


def test_a_picture_can_go_to_another_process(photos):
    picture = scan_images(photos).pictures[0]
    assert pickle.loads(pickle.dumps(picture)).image().tobytes() == picture.image().tobytes()
