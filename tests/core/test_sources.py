import os
import tarfile

import pytest
from PIL import Image

from domainbridge.core.errors import UserError
from domainbridge.core.scan import scan_images
from domainbridge.core.sources import MAX_FILE_BYTES, RUN_STATE, list_images


def put(folder, *names):
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(folder / name, "PNG")
    return folder


def names_in(source):
    return [file.name for file in list_images(source)]


def test_any_name_at_any_depth_and_no_litter(tmp_path):
    wanted = ["A.JPG", "a, b [1]/c (2).png", "download", "x/y/z/写真.jpeg", "é.dat"]
    put(tmp_path, *wanted, "._A.JPG", "__MACOSX/x/b.jpg", ".git/a.png", "@eaDir/thumb.jpg")
    for name in (".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("BM is not a bitmap")
    scan = scan_images(tmp_path)
    assert [picture.file.name for picture in scan.pictures] == wanted and not scan.skipped


def test_links_are_followed_but_not_round_loops_or_upwards(tmp_path):
    put(tmp_path, "images/a/1.png", "elsewhere/2.png", "private/3.png")
    images = tmp_path / "images"
    for name, target in {"b": "../elsewhere", "a/loop": "..", "up": "..", "self": "self"}.items():
        (images / name).symlink_to(target)
    assert names_in(images) == ["a/1.png", "b/2.png"]


@pytest.mark.parametrize("out", ["out", "."])
def test_a_runs_output_among_the_images_is_not_input(tmp_path, out):
    put(tmp_path, "1.png", "cat/auxiliary/2.png", f"{out}/auxiliary/3.png")
    (tmp_path / out / RUN_STATE).mkdir()
    assert names_in(tmp_path) == ["1.png", "cat/auxiliary/2.png"]


def test_shards_give_their_members_bytes(tmp_path):
    put(tmp_path / "loose", "1.png", "._1.png", "2.png")
    (tmp_path / "shards").mkdir()
    with tarfile.open(shard := tmp_path / "shards" / "0.tar", "w") as archive:
        archive.add(tmp_path / "loose", "in")
    assert names_in(shard.parent) == ["0.tar/in/1.png", "0.tar/in/2.png"]
    assert scan_images(shard).fingerprint == scan_images(tmp_path / "loose").fingerprint
    shard.write_bytes(b"not a tar")
    with pytest.raises(UserError, match="is damaged"):
        names_in(shard)


@pytest.mark.parametrize(
    "text",
    [
        "a b/1.png\nc,d.png\n",
        "\ufeffa b\\1.png \r\n\r\n# a comment\r\nc,d.png",
        "a b/1.png guide dog\nc,d.png 7\n",
        'path\n"a b/1.png"\n"c,d.png"\n',
        "```\na b/1.png\nc,d.png\n```\n",
        'label,File Name\nx,a b/1.png\n,\n,"c,d.png"\n',
    ],
)
def test_a_list_names_images_from_its_own_folder(tmp_path, text):
    put(tmp_path, "a b/1.png", "c,d.png", "unlisted.png")
    (tmp_path / "list.txt").write_bytes(text.encode())
    scan = scan_images(tmp_path / "list.txt")
    assert [one.file.name for one in scan.pictures] == ["a b/1.png", "c,d.png"] and not scan.skipped


def test_a_listed_name_finds_its_file_however_accents_are_stored(tmp_path):
    put(tmp_path, "cafe\u0301.png", "th\u00e9.png")
    (tmp_path / "list").write_bytes("caf\u00e9.png\nthe\u0301.png\nnul\0.png".encode())
    scan = scan_images(tmp_path / "list")
    assert [one.file.name for one in scan.pictures] == ["caf\u00e9.png", "the\u0301.png"]
    assert scan.skipped == {"nul\0.png": "not a possible file name on this system"}


def test_what_cannot_be_read_is_listed_with_its_reason(tmp_path):
    put(tmp_path, "good.png")
    (tmp_path / "gone.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "huge.png").touch()
    os.truncate(tmp_path / "huge.png", MAX_FILE_BYTES + 1)
    assert scan_images(tmp_path).skipped == {
        "gone.png": "No such file or directory",
        "huge.png": "larger than 1 GB",
        "pipe.png": "not a file",
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "does not exist"), (".", "no images"), ("a.zip", "unpack"), ("a.txt", "UTF-8")],
)
def test_a_wrong_source_says_what_is_wrong(tmp_path, name, message):
    for other in ("a.zip", "a.txt"):
        (tmp_path / other).write_text("1.png", encoding="utf-16")
    with pytest.raises(UserError, match=message):
        scan_images(tmp_path / name)


def test_several_folders_are_named_from_the_folder_that_holds_them(tmp_path, paint):
    first, second = paint(tmp_path / "a/day", 1), paint(tmp_path / "b", 1)
    names = [file.name for file in list_images((first, second))]
    assert (len(names), names[0], names[-1]) == (
        6,
        "a/day/deep_blue/deep_blue-0-0.png",
        "b/red/red-0-0.png",
    )
    with pytest.raises(UserError, match="is inside"):
        list(list_images((first, first / "red")))
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=r"no images in .*empty"):
        list(list_images((first, tmp_path / "empty")))
