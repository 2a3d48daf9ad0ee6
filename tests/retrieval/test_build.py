"""The whole stage on a real index, with a tiny random CLIP that knows no names."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import webdataset
from PIL import Image

from domainbridge.core.classes import Classes
from domainbridge.core.clip import load_clip
from domainbridge.core.errors import UserError
from domainbridge.core.features import Features
from domainbridge.core.images import decode
from domainbridge.core.job import Job
from domainbridge.core.scan import scan_files, scan_images
from domainbridge.core.settings import resolve_settings
from domainbridge.index.build import build_index
from domainbridge.retrieval import candidates, filters, shards, summary
from domainbridge.retrieval.build import build_auxiliary
from domainbridge.retrieval.download import Fetched
from domainbridge.retrieval.shards import read_auxiliary
from tests.index.making import picture, write_parquet
from tests.retrieval.servers import serving

CLASSES = Classes.parse(["../red: red", "a/b: green", "deep_blue"])
SWITCHES = ("style", "concept", "relevance", "gmm")
NO_FILTERS = {f"retrieval.{step}_filter": False for step in SWITCHES}


@pytest.fixture(scope="module")
def world(tmp_path_factory, tiny, paint):
    """A target, and a pool with 12 images under each class's phrase; one is a target file."""
    folder = tmp_path_factory.mktemp("world")
    target, pool = paint(folder / "target", 4), paint(folder / "pool", 12, seed=1)
    shutil.copy(target / "red/red-0-0.png", pool / "red/red-1-0.png")
    for image in pool.glob("*/*.png"):
        image.with_suffix(".txt").write_text(image.parent.name.replace("_", " "))
    index = build_index(str(pool), resolve_settings(tiny))
    return SimpleNamespace(target=scan_images(target), pool=pool, index=index)


@pytest.fixture
def build(world, tiny, tmp_path):
    def build(settings=None, own=(), classes=CLASSES, out=tmp_path):
        chosen = resolve_settings(tiny, NO_FILTERS, {"retrieval.k": 12}, settings or {})
        out.mkdir(exist_ok=True)
        build_auxiliary(Job(world.target, classes, chosen, filters=own), world.index, out)
        return json.loads((out / "summary.json").read_text())

    return build


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*[gnr]")}


def test_shards_hold_the_pools_own_bytes_under_the_right_class(build, world, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SAMPLES_PER_SHARD", 20)
    build()
    sets = read_auxiliary(tmp_path / "auxiliary", CLASSES)
    assert [one.alpha for one in sets] == [0.1, 0.4, 0.7]
    for label, colour in enumerate(["red", "green", "deep_blue"]):
        wanted = {p.read_bytes() for p in (world.pool / colour).glob("*.png")}
        wanted -= {picture.read() for picture in world.target.pictures}
        pairs = zip(sets[0].pictures, sets[0].labels, strict=True)
        assert {picture.read() for picture, at in pairs if at == label} == wanted
    tars = sorted(map(str, (tmp_path / "auxiliary/alpha-0.1").glob("*.tar")))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False).decode("pil"))
    assert (len(tars), [sample["cls"] for sample in samples]) == (2, sets[0].labels)
    first = samples[0]
    assert (first["png"].size, first["txt"], first["json"]["class"]) == ((50, 40), "red", "../red")
    assert (world.pool / first["json"]["origin"]).read_bytes() == sets[0].pictures[0].read()
    assert first["json"]["scores"]["t2t"] == pytest.approx(1, abs=0.01)


def test_a_rerun_over_leftovers_gives_the_same_bytes(build, tmp_path):
    settings = {"retrieval.style_filter": True}
    build(settings, out=tmp_path / "clean")
    build({"retrieval.alphas": [0.1, 0.9]}, out=tmp_path / "again")
    build(settings, out=tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "clean")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "clean"]


@pytest.mark.parametrize("step", SWITCHES)
def test_each_switch_turns_on_its_own_filter_alone(build, step, monkeypatch):
    monkeypatch.setattr(filters, "MIN_TEXTNESS", -2)
    monkeypatch.setattr("domainbridge.retrieval.relevance.NAME_MARGIN", 2)
    made = build({f"retrieval.{step}_filter": True, "retrieval.gamma": 1})
    counts = made["funnel"]["a/b"]
    left, at = {"style": 8}.get(step, 0), made["steps"].index(step)
    assert list(counts["0.1"].values()) == [12] * at + [left] * (6 - at)
    assert counts["0.7"]["kept"] == (12 if step == "gmm" else left)
    assert list(made["galleries"][1]["rejected"]) == [step]


def test_the_limit_keeps_the_best_by_style(build, tmp_path):
    def scores(limit):
        build({"retrieval.style_filter": True, "retrieval.per_class": limit})
        tar = str(tmp_path / "auxiliary/alpha-0.7/00000.tar")
        samples = webdataset.WebDataset(tar, shardshuffle=False).decode()
        return [sample["json"]["scores"]["style"] for sample in samples if sample["cls"] == 1]

    assert scores(3) == sorted(scores(100), reverse=True)[:3]


def test_synonyms_share_one_list_of_hits(build):
    made = build({"retrieval.k": 24}, classes=Classes.parse(["warm: red | green", "deep_blue"]))
    assert made["funnel"]["warm"]["0.1"]["t2t"] == 23  # Less the target's own file.


def test_k_grows_with_the_pool_up_to_ten_times_the_limit(world, monkeypatch):
    def k(rows):
        monkeypatch.setattr(candidates, "read_manifest", lambda _: SimpleNamespace(rows=rows))
        return candidates.choose_k(Job(world.target, CLASSES, resolve_settings({})), world.index)

    assert [k(30), k(1500), k(400_000_000)] == [16, 100, 1000]


def test_a_researchers_filter_sees_images_and_decides(build):
    def green_only(found, label, alpha):
        return [one.image().resize((1, 1)).getpixel((0, 0))[1] > 128 for one in found]

    made = build(own=(green_only,))
    assert [len(ids) for ids in made["kept"].values()] == [0, 12, 0]
    assert made["steps"][-2:] == ["custom", "kept"]
    assert "../red, deep_blue" in made["notes"][-1]
    with pytest.raises(UserError, match="gave 1 answers for 11 candidates"):
        build(own=(lambda *_: [True],))


def test_keeping_nothing_is_said_and_reads_back_as_no_sets(build, tmp_path):
    made = build({"retrieval.concept_filter": True, "retrieval.gamma": 1})
    assert "No auxiliary image was kept" in made["notes"][-1]
    assert read_auxiliary(tmp_path / "auxiliary", CLASSES) == []


def test_thumbnails_are_bounded_and_all_named(build, tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "GALLERIES", 2)
    monkeypatch.setattr(summary, "THUMBNAIL_SIDE", 20)
    galleries = build()["galleries"]
    lists = [shown for one in galleries for shown in (one["target"], *one["kept"].values())]
    assert (len(galleries), max(map(len, lists))) == (2, 4)
    named = {tmp_path / thumbnail["file"] for shown in lists for thumbnail in shown}
    assert named == set((tmp_path / "thumbnails").iterdir())
    assert {Image.open(path).size for path in named} == {(20, 16)}


def test_a_damaged_shard_or_other_classes_are_refused(build, tmp_path):
    build()
    with pytest.raises(UserError, match="other classes"):
        read_auxiliary(tmp_path / "auxiliary", Classes.from_labels(["x", "y", "z"]))
    (tmp_path / "auxiliary/alpha-0.4/00000.tar").unlink()
    with pytest.raises(UserError, match="missing or damaged"):
        read_auxiliary(tmp_path / "auxiliary", CLASSES)


def test_a_table_of_links_becomes_shards_through_img2dataset(world, tiny, tmp_path, fresh_home):
    """Picture 1 comes twice for one class, and once more for another."""
    links = {"image/1": "red", "image/1 again": "red", "image/2": "red", "status/404": "red"}
    links |= {"image/1 too": "green", "image/3 ?token=hunter2": "green", "html/": "green"}
    links |= {"robots/noai": "green"}
    with serving() as server:
        urls = [f"{server.url}/{link}" for link in links]
        write_parquet(tmp_path / "t.parquet", url=urls, caption=list(links.values()))
        chosen = {"download.allow_hosts": [server.host], "index.embed_rows": 0}
        settings = resolve_settings(tiny, NO_FILTERS, chosen)
        job = Job(world.target, CLASSES, settings)
        for out in (tmp_path / "first", tmp_path / "second"):
            out.mkdir()
            build_auxiliary(job, build_index(str(tmp_path / "t.parquet"), settings), out)
            assert len(server.requests) == len(links)
    made = json.loads((out / "summary.json").read_text())
    assert made["download_failures"] == {"not an image": 1, "not found": 1, "opted out": 1}
    assert "share a word" in made["notes"][0]
    one = read_auxiliary(out / "auxiliary", CLASSES)[0]
    served = np.stack([np.asarray(decode(picture(seed)), float) for seed in range(4)])
    seeds = [abs(served - decode(p.read())).mean((1, 2, 3)).argmin() for p in one.pictures]
    assert sorted(zip(one.labels, seeds, strict=True)) == [(0, 1), (0, 2), (1, 1), (1, 3)]
    assert contents(out) == contents(tmp_path / "first")
    assert not any(b"hunter2" in data for data in contents(out).values())


@pytest.fixture
def web(tiny, monkeypatch):
    """The pool as links, with embeddings if `published`; `broken` maps ids to what comes."""
    web = SimpleNamespace(published=True, broken={}, requests=[], files={})
    features, search = Features(load_clip(resolve_settings(tiny))), candidates.search_index

    def link(hit):
        web.files[hit.id] = hit.file
        embedding = features.embeddings(scan_files([hit.file]).pictures)[0].numpy()
        return replace(hit, file=None, url=hit.id, embedding=embedding if web.published else None)

    def fetch(hits, settings):
        web.requests.append(hits)
        files = {hit.id: file for hit in hits if (file := (web.files | web.broken)[hit.id])}
        return Fetched(files, {"dead": len(hits) - len(files)})

    monkeypatch.setattr(
        candidates, "search_index", lambda *given: [list(map(link, r)) for r in search(*given)]
    )
    monkeypatch.setattr(candidates, "fetch", fetch)
    return web


FEW = {"retrieval.k": 8, "retrieval.per_class": 2, "retrieval.style_filter": True}


def test_published_embeddings_give_the_same_sets_from_fewer_downloads(build, web):
    settings = FEW | {"retrieval.alphas": [0.1]}
    web.published = False
    plain = build(settings)
    web.published = True
    assert build(settings)["kept"] == plain["kept"]
    assert [len(request) for request in web.requests] == [3 * 12, 3 * 3]


def test_spares_stand_in_for_dead_links_and_replaced_images(build, web, monkeypatch):
    monkeypatch.setattr(candidates, "SAME_PICTURE", 0.999)
    before = build(FEW)["kept"]
    dead, swapped = before["a/b"][0], before["deep_blue"][0]
    web.broken = {dead: None, swapped: web.files[dead]}
    made = build(FEW)
    assert made["download_failures"] == {"dead": 1, "replaced": 1}
    assert {dead, swapped}.isdisjoint(made["kept"]["a/b"] + made["kept"]["deep_blue"])
    assert [made["funnel"][label]["0.1"]["kept"] for label in ("a/b", "deep_blue")] == [2, 2]
