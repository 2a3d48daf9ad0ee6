"""Exact, compressed and shortlisted search, each against a plain one."""

import gc
import shutil

import faiss
import numpy as np
import pytest

from domainbridge.core.errors import UserError
from domainbridge.index import compressed, search, shortlist
from domainbridge.index.build import build_index
from domainbridge.index.manifest import read_manifest
from domainbridge.index.quantiser import NEARNESS, Quantiser
from domainbridge.index.store import Store
from domainbridge.index.vectors import Vectors, unit
from tests.index.making import CAPTIONS, url_of, write_numbered, write_parquet


def plain_search(embed, numbers, text, k):
    scores = embed([CAPTIONS[n] for n in numbers]) @ embed([text])[0]
    return {url_of(numbers[at]): scores[at] for at in np.argsort(-scores)[:k]}


def scores_of(hits):
    return {hit.url: hit.score for hit in hits}


def write_table(path, captions):
    write_parquet(path, url=list(map(url_of, range(len(captions)))), caption=captions)


@pytest.mark.parametrize("exact_rows", [1000, 0], ids=["exact", "compressed"])
def test_each_query_gets_the_plain_result(
    tmp_path, configure, clip, embed, exact_rows, monkeypatch
):
    monkeypatch.setattr(search, "RERANK_SPARE", 0)
    monkeypatch.setattr(search, "BLOCK_ROWS", 7)
    for part in range(3):
        write_numbered(tmp_path, part, range(200 * part, 200 * part + 200), embed)
    settings, texts = configure(exact_rows=exact_rows), ["mug", "a wild horse", CAPTIONS[599]]
    found = search.search_index(build_index(str(tmp_path), settings), texts, 10, settings, clip)
    for text, hits in zip(texts, found, strict=True):
        expected = plain_search(embed, range(600), text, 10)
        assert scores_of(hits) == pytest.approx(expected, abs=1e-3)
        assert [hit.score for hit in hits] == sorted(scores_of(hits).values(), reverse=True)


def test_a_query_without_hits_keeps_its_place(tmp_path, configure, clip):
    write_table(tmp_path / "t.parquet", ["mug", "bike"])
    settings, texts = configure(embed_rows=0), ["zebra", "bike", "yak", "mug", "emu"]
    found = search.search_index(build_index(str(tmp_path), settings), texts, 5, settings, clip)
    assert [[hit.caption for hit in hits] for hits in found] == [[], ["bike"], [], ["mug"], []]
    assert gc.isenabled()


def test_equal_captions_come_in_the_pools_order(tmp_path, find):
    write_table(tmp_path / "t.parquet", ["mug", "bike"] * 20)
    assert [hit.url for hit in find(tmp_path, "bike", k=20)] == list(map(url_of, range(1, 40, 2)))


def test_parts_come_and_go_without_a_rebuild(tmp_path, configure, embed, find, monkeypatch):
    monkeypatch.setattr(compressed, "SEGMENT_ROWS", 300)
    monkeypatch.setattr(search, "RERANK_SPARE", 0)
    settings = configure(exact_rows=0)
    for part in (1, 2, 3):
        write_numbered(tmp_path, part, range(150 * part, 150 * part + 150), embed)
    before = read_manifest(build_index(str(tmp_path), settings))
    write_numbered(tmp_path, 0, range(150), embed)
    for path in tmp_path.glob("*/*_3.*"):
        path.unlink()
    after = read_manifest(build_index(str(tmp_path), settings))
    assert (after.codec, after.segments[0]) == (before.codec, before.segments[0])
    assert [len(segment.parts) for segment in after.segments] == [2, 1]
    expected = plain_search(embed, range(450), "mug", 20)
    assert scores_of(find(tmp_path, "mug", 20, exact_rows=0)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("count", [25, 700])
def test_segments_that_share_a_heap_give_the_best_of_separate_searches(
    tmp_path, configure, embed, monkeypatch, count
):
    monkeypatch.setattr(compressed, "SEGMENT_ROWS", 200)
    for part in range(3):
        write_numbered(tmp_path, part, range(200 * part, 200 * part + 200), embed)
    index, queries = build_index(str(tmp_path), configure(exact_rows=0)), embed(CAPTIONS[::250])
    manifest = read_manifest(index)
    quantiser = Quantiser.load(index.parent / manifest.codec.file)
    plain = np.repeat((queries @ quantiser.mean)[:, None], 600, axis=1)
    for at, segment in enumerate(manifest.segments):
        alone = faiss.read_index(str(index.parent / segment.file))
        alone.nprobe = alone.nlist
        scores, ids = alone.search(quantiser.prepare(queries), 200)
        plain[np.arange(3)[:, None], 200 * at + ids] += scores
    found = compressed.search_segments(manifest, Store(index.parent), queries, count)
    for expected, scores, positions in zip(plain, *found, strict=True):
        real = positions != -1
        assert len(set(positions[real])) == min(count, 600)
        assert scores[real] == pytest.approx(expected[positions[real]], abs=1e-6)
        assert scores[real].min() == pytest.approx(np.sort(expected)[-count:][0], abs=1e-6)


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f8"])
def test_scattered_rows_equal_those_of_the_whole_array(tmp_path, dtype):
    array, rows = np.random.default_rng(0).normal(size=(900, 33)), np.array([0, 5, 5, 417, 899])
    np.save(tmp_path / "a.npy", array.astype(dtype))
    expected = array[rows] / np.linalg.norm(array[rows], axis=1, keepdims=True)
    assert Vectors(str(tmp_path / "a.npy")).take(rows) == pytest.approx(expected, abs=1e-3)


def test_another_encoder_gets_its_own_quantiser(tmp_path, configure, tiny):
    write_table(tmp_path / "pool" / "empty.parquet", [""])
    write_table(tmp_path / "pool" / "full.parquet", CAPTIONS[:50])
    other = shutil.copytree(tiny["clip.model"].removeprefix("local-dir:"), tmp_path / "other")
    first, second = (
        read_manifest(build_index(str(tmp_path / "pool"), configure(exact_rows=0, model=model)))
        for model in ("", f"local-dir:{other}")
    )
    assert first.codec != second.codec


def test_the_size_budget_decides_the_bytes_a_row():
    sizes = [compressed.choose_code_bytes(n * 10**6, 512, 16) + 8 for n in (1, 400, 401, 1000)]
    assert sizes == [72, 40, 32, 16]
    with pytest.raises(UserError, match="raise it above 32"):
        compressed.choose_code_bytes(2 * 10**9, 512, 16)


def test_the_last_byte_restores_the_score_of_a_near_query(configure):
    vectors = unit(np.random.default_rng(0).normal(1, 1, (2000, 64)))
    quantiser = Quantiser.train(vectors, 8, 300, configure())
    index = quantiser.empty_index()
    quantiser.add(index, vectors, np.arange(2000), configure())
    index.nprobe = 300
    queries = quantiser.mean + NEARNESS * (vectors[:50] - quantiser.mean)
    scores, ids = index.search(quantiser.prepare(queries), 2000)
    own = scores[ids == np.arange(50)[:, None]] + queries @ quantiser.mean
    assert own == pytest.approx((queries * vectors[:50]).sum(1), abs=2e-3)


def test_a_shortlist_embeds_only_captions_that_share_a_word_and_only_once(
    tmp_path, configure, find, embed, embedded
):
    sharing = ["Back-Pack!", "two backpacks", "a pack of cards"]
    write_table(tmp_path / "t.parquet", [*CAPTIONS, None, "backward", *sharing])
    hits = find(tmp_path, "a back pack", embed_rows=10)
    assert sorted(embedded) == sorted(["a back pack", *sharing])
    embedded.clear()
    assert find(tmp_path, "a back pack", embed_rows=10) == hits
    assert embedded == ["a back pack"]
    expected = dict(zip(sharing, embed(sharing) @ embed(["a back pack"])[0], strict=True))
    assert {hit.caption: hit.score for hit in hits} == pytest.approx(expected, abs=1e-3)
    assert (
        "share a word"
        in read_manifest(build_index(str(tmp_path), configure(embed_rows=10))).notes[0]
    )


def test_a_full_shortlist_prefers_rare_words_and_short_captions(tmp_path, find, monkeypatch):
    monkeypatch.setattr(shortlist, "MIN_SHORTLIST", 0)
    long = "a stapler among very many other things that lie about on top of an untidy table"
    write_table(tmp_path / "t.parquet", [*CAPTIONS, long, "staplers", "red stapler"])
    hits = find(tmp_path, "red stapler", k=2, embed_rows=0, shortlist=1)
    assert {hit.caption for hit in hits} == {"red stapler", "staplers"}


@pytest.mark.parametrize("text", ["zebra", "the", "?"])
def test_a_shortlist_may_be_empty(tmp_path, find, text):
    write_table(tmp_path / "t.parquet", CAPTIONS[:5])
    assert find(tmp_path, text, embed_rows=0) == []
