"""Each layout gives the right caption with the right image, or a message that names the cause."""

import csv
import gzip
import io
import json
import os
import tarfile

import fsspec
import h5py
import numpy as np
import pytest
from aiohttp import test_utils, web
from fsspec.asyn import get_loop, sync
from hypothesis import given
from hypothesis import strategies as st

from domainbridge.core.errors import UserError
from domainbridge.core.images import decode
from domainbridge.index.files import locate
from domainbridge.index.pools import open_pool, pool_fingerprint
from domainbridge.index.tables import read_table
from domainbridge.retrieval.download import fetch
from tests.index.making import CAPTIONS, picture, url_of, write_parquet, write_shard, write_tar

PAIRS = {"a mug, white": picture(1), 'the "café" bike': picture(2)}


def contents(hits):
    return {hit.caption: hit.url or hit.file.read() for hit in hits}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pool [1]" / "sub dir").mkdir(parents=True)
    for name, data in zip(("one.PNG", "sub dir/2, b.png"), PAIRS.values(), strict=True):
        (tmp_path / "pool [1]" / name).write_bytes(data)
    return tmp_path / "pool [1]"


def test_a_30_row_pool_returns_each_image_with_its_caption(tmp_path, find):
    write_shard(tmp_path / "0.tar", range(30))
    hits = find(tmp_path, CAPTIONS[7])
    assert contents(hits) == {CAPTIONS[n]: picture(n) for n in range(30)}
    assert (hits[0].origin, hits[0].score) == ("0.tar/00007.png", pytest.approx(1, abs=1e-3))


def test_odd_samples_in_a_shard(tmp_path, find):
    members = {"a.jpg": b"a", "a.txt": b" \n", "b.jpg": b"b", "b.txt": b"long " * 12_000}
    members |= {"c.txt": b"no image", "d.jpg": b"d", "d.json": {"caption": "R&amp;D"}}
    members |= {"e.jpg": b"e", "e.txt": b"flagged", "e.json": {"punsafe": 0.9}, "._d.jpg": b"x"}
    write_tar(tmp_path / "0.tar", members)
    write_tar(tmp_path / "empty.tar", {})
    assert contents(find(tmp_path, "x")) == {("long " * 200).strip(): b"b", "R&D": b"d"}


def test_dotted_and_repeated_names_keep_their_own_captions(tmp_path, find):
    members = {"a.1.jpg": b"a1", "a.2.jpg": b"a2", "a.2.txt": b"two", "a.1.txt": b"one"}
    members |= {"b.depth.png": b"depth", "b.jpg": b"b", "b.txt": b"first b"}
    members |= {
        "e.1.jpg": b"e1",
        "e.1.jpg.txt": b"e one",
        "e.2.jpg": b"e2",
        "e.2.jpg.txt": b"e two",
    }
    members |= {"f.jpg": b"uncaptioned", "c.main.jpg": b"c", "c.en.txt": b"see"}
    members |= {"d.jpg": b"d", "d.json": {"caption": "cut \ud83d"}}
    write_tar(tmp_path / "0.tar", members)
    again = {"b.jpg": b"other", "b.txt": b"second b", "f.jpg": b"f", "f.txt": b"second f"}
    with tarfile.open(tmp_path / "0.tar", "a") as archive:
        for name, data in again.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    assert contents(find(tmp_path, "x")) == {
        **{"one": b"a1", "two": b"a2", "first b": b"b", "second b": b"other"},
        **{"see": b"c", "cut ?": b"d", "e one": b"e1", "e two": b"e2", "second f": b"f"},
    }


@pytest.mark.parametrize("layout", ["shard", "folder"])
def test_every_flag_in_a_samples_record_counts(tmp_path, find, layout):
    records = [{"NSFW": "UNLIKELY", "punsafe": float("nan")}, {"punsafe": None}, {"NSFW": "NSFW"}]
    records += [{"nsfw": True}, {"punsafe": "0.9"}, {"nsfw_score_opennsfw2": 0.4, "punsafe": 0}]
    members = {}
    for n, record in enumerate(records):
        members |= {
            f"{n}.jpg": b"x",
            f"{n}.txt": b"%d" % n,
            f"{n}.json": json.dumps(record).encode(),
        }
    if layout == "shard":
        write_tar(tmp_path / "0.tar", members)
    else:
        for name, data in members.items():
            (tmp_path / name).write_bytes(data)
    assert sorted(hit.caption for hit in find(tmp_path, "x")) == ["0", "1"]


@pytest.mark.parametrize("kept", [0, 100, 1024, 2048, 2100, 4096])
def test_a_cut_shard_is_named(tmp_path, find, kept):
    write_shard(tmp_path / "cut.tar", range(5))
    os.truncate(tmp_path / "cut.tar", kept)
    with pytest.raises(UserError, match=r"cut\.tar is damaged"):
        find(tmp_path, "x")


def test_sidecar_captions(folder, find):
    (folder / "one.txt").write_bytes(b"\xef\xbb\xbfa mug,\r\nwhite\r\n")
    (folder / "sub dir" / "2, b.png.txt").write_text('the "café" bike', encoding="utf-8")
    (folder / "uncaptioned.png").write_bytes(picture(3))
    assert contents(find(folder, "x")) == PAIRS


TABLE = 'path,caption\none.PNG,"a mug, white"\n"sub dir/2, b.png","the ""café"" bike"\n'
TABLES = {
    "plain.csv": TABLE,
    "captions.txt": TABLE.replace("path", "image"),
    "windows.csv": "\ufeff" + TABLE.replace("\n", "\r\n").replace("dir/", "dir\\"),
    "titled.csv": "My pool,\n,\n" + TABLE.replace("path,caption", "File Name , Text") + ",\n\n",
    "semicolons.csv": 'caption;path\na mug, white;one.PNG\n"the ""café"" bike";sub dir/2, b.png',
    "headless.csv": TABLE.partition("\n")[2],
    "headless.tsv": 'one.PNG\ta mug, white\nsub dir/2, b.png\tthe "café" bike\n',
    "resaved.tsv": '"one.PNG"\t"a mug, white"\t\n"sub dir/2, b.png"\t"the ""café"" bike"\t\n',
    "fenced.csv": f"```csv\n{TABLE}```\n",
    "scored.csv": "path;text;punsafe\none.PNG;a mug, white;0,01\none.PNG;flagged;0,9\n"
    'sub dir/2, b.png;the "café" bike;',
    "uneven.jsonl": '{"path": "one.PNG", "text": NaN, "id": 1}\n\n'
    '{"path": "one.PNG", "text": "a mug, white", "id": "b", "punsafe": NaN}\n'
    '{"path": "one.PNG", "text": "flagged \\ud83d", "nsfw": true}\n'
    '{"path": "sub dir/2, b.png", "text": "the \\"café\\" bike"}',
    "metadata.jsonl": "\n".join(
        json.dumps({"file_name": name, "text": text})
        for name, text in zip(("one.PNG", "sub dir/2, b.png"), PAIRS, strict=True)
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_caption_table_as_people_save_it(folder, find, name):
    (folder / name).write_bytes(TABLES[name].encode())
    assert contents(find(folder, "x")) == contents(find(folder / name, "x")) == PAIRS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.csv", TABLE.encode("utf-16"), "not UTF-8"),
        ("t.csv", b"a,b\n1,2\n", "not a caption table"),
        ("t.csv", b"path,caption\n", "No row"),
        ("t.csv", TABLE.replace('white"', "white").encode(), "cannot be read .line 3"),
        ("t.csv", b"path,caption\na.png,a mug, white\n", "line 2: more cells"),
        ("t.csv", b"path,width\na.png,3\nb.png,4\n", "name one of them `caption`"),
        ("t.jsonl", b'{"path": "a.png", "text": "a"}\n{"path": "b.png",', "Line 2 of"),
        ("t.jsonl", b'{"path": "a.png", "text": ["a", "b"]}', "cannot be read"),
        ("t.parquet", b"PAR1 and no more", "cannot be read"),
        ("t.png", b"", "no captions"),
    ],
)
def test_a_bad_table_is_named(tmp_path, find, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        find(tmp_path, "x")


def test_a_table_in_a_folder_that_the_locale_cannot_spell(folder, find):
    (folder / "t.csv").write_text(TABLE, encoding="utf-8")
    with pytest.raises(UserError, match="use a UTF-8 locale"):
        find(folder.rename(folder.with_name(os.fsdecode(b"caf\xe9"))), "x")


@given(st.lists(st.text("aé\"',;\t|\n", min_size=1), min_size=1), st.sampled_from(",;\t|"))
def test_any_caption_stays_with_its_url(tmp_path_factory, captions, delimiter):
    path, urls = tmp_path_factory.mktemp("table") / "t.csv", list(map(url_of, range(len(captions))))
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = zip(["caption", *captions], ["url", *urls], strict=True)
        csv.writer(file, delimiter=delimiter).writerows(rows)
    (batch,) = read_table(open_pool(str(path)).parts[0].files[0])
    assert (batch["caption"].to_pylist(), batch["image"].to_pylist()) == (captions, urls)


URLS, TEXTS = [url_of(n) for n in range(5)], ["bike", "flagged", None, "mug &amp; cup", "unsure"]
PUBLISHED = {
    "laion": {"URL": URLS, "TEXT": TEXTS, "NSFW": ["UNLIKELY", "NSFW", None, None, "UNSURE"]},
    "scored": {"url": URLS, "text": TEXTS, "nsfw": [0.01, 0.93, 0.0, None, 1.0]},
    "re-laion": {"url": URLS, "caption": TEXTS, "punsafe": [0.0, 0.99, 0.0, None, 0.11]},
    "coyo": {"url": URLS, "text": TEXTS, "nsfw_score_opennsfw2": [0.0, 0.4, 0.0, 0.1, 0.2]},
}


@pytest.mark.parametrize("columns", PUBLISHED.values(), ids=PUBLISHED)
def test_published_parquet_leaves_out_unsafe_rows(tmp_path, find, columns):
    write_parquet(tmp_path / "part-0.snappy.parquet", **columns)
    assert contents(find(tmp_path, "x")) == {"bike": URLS[0], "mug & cup": URLS[3]}
    assert len(find(tmp_path, "x", max_unsafe=1.0)) == 4


@pytest.mark.parametrize("line", ["{text}\t{url}\n", "{url}\t{text}\n"], ids=["cc3m", "cc12m"])
@pytest.mark.parametrize("headed", [False, True])
def test_conceptual_captions_quotes_are_text(tmp_path, find, line, headed):
    pairs = {'"an open quote': URLS[0], '"a" bike 26"': URLS[1], "x" * 60_000: URLS[2], "": URLS[3]}
    text = headed * line.format(text="caption", url="url")
    text += "".join(line.format(text=text, url=url) for text, url in pairs.items())
    (tmp_path / "cc.tsv.gz").write_bytes(gzip.compress(text.encode()))
    expected = {'"an open quote': URLS[0], '"a" bike 26"': URLS[1], "x" * 1000: URLS[2]}
    assert contents(find(tmp_path / "cc.tsv.gz", "x")) == expected


def test_hdf5_metadata(tmp_path, find):
    with h5py.File(tmp_path / "metadata.hdf5", "w") as file:
        file["dataset/url"] = np.array(URLS[:2], h5py.string_dtype())
        file["dataset/caption"] = np.array(["café", "mug"], h5py.string_dtype())
    assert contents(find(tmp_path, "x")) == {"café": URLS[0], "mug": URLS[1]}


def test_a_row_among_urls_never_names_a_local_file(tmp_path, find):
    (tmp_path / "private.png").write_bytes(picture(0))
    write_parquet(
        tmp_path / "t.parquet", url=[str(tmp_path / "private.png"), URLS[0]], text=["a", "b"]
    )
    assert [hit.file for hit in find(tmp_path, "x")] == [None, None]


def test_a_remote_table_names_only_files_beside_it(tmp_path, find, upload):
    paths = ["a.png", "../a.png", str(tmp_path / "a.png"), f"x::file://{tmp_path}/a.png"]
    write_parquet(tmp_path / "t.parquet", path=paths, caption=list("abcd"))
    assert [(hit.caption, hit.file) for hit in find(upload(tmp_path), "x")] == [("a", None)]


def test_remote_shards_give_their_images_by_range(tmp_path, find, upload, configure, fresh_home):
    write_shard(tmp_path / "pool" / "0.tar", range(4))
    remote, local = find(upload(tmp_path / "pool"), "x"), find(tmp_path / "pool", "x")
    assert [hit.id for hit in remote] == [hit.id for hit in local]
    files = fetch(remote, configure()).files
    for hit in local:
        got, sent = (np.asarray(decode(file.read()), float) for file in (files[hit.id], hit.file))
        assert np.abs(got - sent).mean() < 5


def test_shards_on_a_web_server_with_a_login(tmp_path, find, configure, monkeypatch):
    @web.middleware
    async def require_login(request, handler):
        if request.headers.get("Authorization") != "Bearer hunter2":
            raise web.HTTPUnauthorized
        return await handler(request)

    monkeypatch.setitem(
        fsspec.config.conf, "http", {"headers": {"Authorization": "Bearer hunter2"}}
    )
    for number in range(2):
        write_shard(tmp_path / f"{number}.tar", [2 * number, 2 * number + 1])
    app = web.Application(middlewares=[require_login])
    app.router.add_static("/pool", tmp_path)
    server = test_utils.TestServer(app, host="127.0.0.1")
    sync(get_loop(), server.start_server)
    try:
        pool = f"http://127.0.0.1:{server.port}/pool/{{0..1}}.tar"
        hits, before = find(pool, CAPTIONS[3]), pool_fingerprint(pool, configure())
        assert (hits[0].origin, len(fetch(hits, configure()).files)) == ("1.tar/00003.png", 4)
        os.utime(tmp_path / "1.tar", (0, 1000))
        assert pool_fingerprint(pool, configure()) != before
    finally:
        sync(get_loop(), server.close)


def test_a_remote_pool_is_fingerprinted_without_reading(tmp_path, upload, configure, monkeypatch):
    write_shard(tmp_path / "0.tar", range(2))
    pool, system = upload(tmp_path), fsspec.filesystem("memory")
    with monkeypatch.context() as patch:
        patch.delattr(type(system), "_open")
        before = pool_fingerprint(pool, configure())
        assert pool_fingerprint(pool, configure()) == before
    system.pipe(f"{pool}/0.tar", system.cat(f"{pool}/0.tar"))
    assert pool_fingerprint(pool, configure()) != before


def test_the_fingerprint_follows_the_images_of_a_table(folder, configure):
    (folder / "t.csv").write_text(TABLE, encoding="utf-8")
    before = pool_fingerprint(str(folder / "t.csv"), configure())
    (folder / "one.PNG").write_bytes(picture(9))
    assert pool_fingerprint(str(folder / "t.csv"), configure()) != before


def test_ranges_and_globs_choose_parts(tmp_path):
    for number in range(3):
        write_shard(tmp_path / f"{number:02}.tar", [number])
    for pattern in ("{00..01}.tar", "0[01].tar"):
        assert [p.name for p in open_pool(f"{tmp_path}/{pattern}").parts] == ["00.tar", "01.tar"]
    with pytest.raises(UserError, match=r"03\.tar does not exist"):
        open_pool(f"{tmp_path}/{{00..03}}.tar")


def test_a_pipe_is_a_name_and_not_a_command(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        open_pool(f"pipe:touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "pool", ["memory://me:hunter2@x/0.tar", "https://hunter2@x/0.tar", "https://x/0.tar?s=hunter2"]
)
def test_a_pool_with_credentials_is_refused_without_repeating_them(pool):
    with pytest.raises(UserError, match="a login or a query") as refusal:
        locate(pool)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("pool", ["hf://datasets/a/b@main/x", "sftp://me@x:22/a", "s3://b/c:d@e"])
def test_a_user_or_a_revision_is_no_credential(pool):
    assert locate(pool) == pool


def test_the_origin_of_a_link_has_no_credentials(tmp_path, find):
    url = "https://me:hunter2@images.example/a@2x.jpg?token=t&id=3&X-Amz-Signature=s"
    write_parquet(tmp_path / "t.parquet", url=[url], text=["a"])
    (hit,) = find(tmp_path, "x")
    assert (hit.url, hit.origin) == (url, "https://images.example/a@2x.jpg?id=3")
