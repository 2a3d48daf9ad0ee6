"""A build does only what is new, equals one from scratch, and survives crashes and company."""

import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from domainbridge.core.errors import UserError
from domainbridge.index import parts, pools, store
from domainbridge.index.build import build_index, drop_index
from domainbridge.index.search import search_index
from domainbridge.index.spread import spreading
from tests.index.making import CAPTIONS, picture, url_of, write_parquet, write_shard

QUERY = "a query"


def captions_among(texts):
    return sorted(text for text in texts if text in CAPTIONS)


@pytest.fixture
def pool(tmp_path):
    for number in range(3):
        write_shard(tmp_path / "pool" / f"{number}.tar", range(10 * number, 10 * number + 10))
    return tmp_path / "pool"


def test_only_new_and_changed_shards_are_embedded(pool, find, embedded):
    find(pool, QUERY)
    embedded.clear()
    (pool / "0.tar").unlink()
    (pool / "1.tar").touch()
    write_shard(pool / "2.tar", range(40, 45))
    write_shard(pool / "3.tar", range(45, 50))
    updated = find(pool, QUERY)
    assert captions_among(embedded) == sorted(CAPTIONS[40:50])
    drop_index(str(pool))
    assert updated == find(pool, QUERY)
    assert len(captions_among(embedded)) == 10 + len(updated) == 30


def test_a_new_captioned_image_costs_one_part(tmp_path, find, embedded, monkeypatch):
    monkeypatch.setattr(pools, "FILES_PER_PART", 4)
    for number in [*range(1, 60), 0]:
        if number == 0:
            find(tmp_path, QUERY)
            embedded.clear()
        (tmp_path / f"{number:02}.png").write_bytes(picture(number))
        (tmp_path / f"{number:02}.txt").write_text(CAPTIONS[number])
    assert len(find(tmp_path, QUERY)) == 60
    assert CAPTIONS[0] in embedded and len(embedded) < 15


def test_an_up_to_date_index_needs_neither_torch_nor_faiss(pool, configure):
    index = build_index(str(pool), configure())
    script = (
        "import pickle, sys; from domainbridge.index import build, pools;"
        "given = pickle.load(sys.stdin.buffer); pools.pool_fingerprint(*given);"
        "print(build.build_index(*given), {'torch', 'faiss'} & sys.modules.keys())"
    )
    given = pickle.dumps((str(pool), configure()))
    printed = subprocess.check_output([sys.executable, "-c", script], input=given)
    assert printed.decode().strip() == f"{index} set()"


def test_an_earlier_index_stays_whole_while_the_pool_grows(pool, configure, clip):
    settings = configure()
    earlier = build_index(str(pool), settings)
    write_shard(pool / "3.tar", range(30, 40))
    later = build_index(str(pool), settings)
    counts = [len(search_index(i, [QUERY], 99, settings, clip)[0]) for i in (earlier, later)]
    assert counts == [30, 40]
    write_shard(pool / "3.tar", range(50, 60))
    with pytest.raises(UserError, match=r"3\.tar has changed"):
        search_index(later, [QUERY], 1, settings, clip)


def test_a_moved_home_embeds_nothing_again(pool, find, embedded, fresh_home, monkeypatch):
    before = find(pool, QUERY)
    embedded.clear()
    monkeypatch.setenv("DOMAINBRIDGE_HOME", str(fresh_home.rename(fresh_home.with_name("moved"))))
    assert (find(pool, QUERY), embedded) == (before, [QUERY])


def test_builds_at_once_share_the_work(pool, configure, embedded):
    with ThreadPoolExecutor(2) as threads:
        builds = [threads.submit(build_index, str(pool), configure()) for _ in range(2)]
    assert builds[0].result() == builds[1].result()
    assert captions_among(embedded) == sorted(CAPTIONS[:30])


def test_parts_can_be_built_elsewhere(pool, configure, embedded):
    def elsewhere(function, pieces):
        with ThreadPoolExecutor(6) as threads:  # Each twice at once, as after a lost worker.
            function, pieces = pickle.loads(pickle.dumps((function, pieces)))
            list(threads.map(function, 2 * pieces[::-1]))
        assert captions_among(embedded) == sorted(CAPTIONS[:30])
        embedded.clear()
        return []

    with spreading(elsewhere):
        build_index(str(pool), configure())
    assert embedded == []


KILLED_IN_THE_THIRD_BLOCK = """
import os, pickle, signal, sys
import numpy as np
from domainbridge.index import build, encoder, parts
pool, settings, vectors = pickle.load(sys.stdin.buffer)
def embed(self, texts, settings):
    if list(vectors)[21] in texts:
        os.kill(os.getpid(), signal.SIGKILL)
    return np.stack([vectors[text] for text in texts])
encoder.Encoder.embed, parts.BLOCK_ROWS = embed, 10
build.build_index(pool, settings)
"""


def test_a_killed_build_resumes_within_a_part(
    tmp_path, configure, embed, embedded, find, monkeypatch
):
    write_parquet(tmp_path / "t.parquet", url=list(map(url_of, range(35))), text=CAPTIONS[:35])
    texts = ["", *CAPTIONS[:35]]
    given = pickle.dumps((str(tmp_path), configure(), dict(zip(texts, embed(texts), strict=True))))
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_THIRD_BLOCK], input=given)
    assert killed.returncode == -signal.SIGKILL
    with next(store.Store.of(str(tmp_path)).folder.glob("*.npy.partial")).open("ab") as file:
        file.write(b"half a row")
    embedded.clear()
    monkeypatch.setattr(parts, "BLOCK_ROWS", 10)
    hits = find(tmp_path, QUERY)
    assert captions_among(embedded) == sorted(CAPTIONS[20:35])
    expected = dict(zip(texts[1:], embed(texts[1:]) @ embed([QUERY])[0], strict=True))
    assert {hit.caption: hit.score for hit in hits} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("pattern", ["*.npy", "*.arrow", "*.npy.json", "*/manifest.json"])
def test_a_damaged_file_is_made_again(pool, find, pattern):
    before = find(pool, QUERY)
    path = next(store.Store.of(str(pool)).folder.glob(pattern))
    path.write_bytes(bytes(path.stat().st_size))
    assert find(pool, QUERY) == before


def test_what_old_indexes_needed_is_deleted(pool, configure):
    folder, long_ago = store.Store.of(str(pool)).folder, time.time() - 2 * store.GRACE_SECONDS
    for first in (100, 110, 120, 130):
        write_shard(pool / "0.tar", range(first, first + 10))
        build_index(str(pool), configure())
        for path in folder.rglob("*"):
            os.utime(path, (long_ago + first, long_ago + first))
    assert len(list(folder.glob("*/manifest.json"))) == 2
    assert len(list(folder.glob("*.npy"))) == 2 + 2
