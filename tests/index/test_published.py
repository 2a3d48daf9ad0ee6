"""Embeddings and indexes that a pool comes with are used, and refused if they do not line up."""

import faiss
import h5py
import numpy as np
import pytest

from domainbridge.core.errors import UserError
from domainbridge.core.settings import resolve_settings
from domainbridge.index.build import build_index
from domainbridge.index.encoder import Encoder
from domainbridge.index.search import search_index
from tests.index.making import CAPTIONS, url_of, write_numbered, write_parquet

PARTS, ROWS = 12, 40
LEXICOGRAPHIC = sorted(range(PARTS), key=str)


def rows_of(part):
    return range(ROWS * part, ROWS * (part + 1))


def write_pool(folder, embed, roles):
    for part in range(PARTS):
        flags = ["NSFW"] + ["UNLIKELY"] * (ROWS - 1)
        write_numbered(folder, part, rows_of(part), embed, roles, NSFW=flags)
    return folder


def write_prebuilt(path, embed, order=LEXICOGRAPHIC, kind="IVF4,SQ8"):
    vectors = embed([CAPTIONS[n] for part in order for n in rows_of(part)])
    index = faiss.index_factory(vectors.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
    index.train(vectors)
    index.add(vectors)
    faiss.write_index(index, str(path))


@pytest.fixture
def laion(tmp_path, embed):
    return write_pool(tmp_path, embed, ("text_emb", "img_emb"))


@pytest.mark.parametrize("remote", [False, True])
def test_published_embeddings_are_used(laion, find, embed, embedded, upload, remote):
    expected = -embed([CAPTIONS[425]])[0]
    embedded.clear()
    hits = find(upload(laion) if remote else laion, CAPTIONS[425])
    assert (hits[0].url, len(hits)) == (url_of(425), PARTS * (ROWS - 1))
    assert hits[0].embedding == pytest.approx(expected, abs=1e-3)
    assert len(embedded) == 1 + 8 * PARTS


def test_big_remote_embeddings_are_streamed_and_not_kept(laion, find, upload, fresh_home):
    hits = find(upload(laion), CAPTIONS[425], k=3, exact_rows=0)
    assert (hits[0].url, hits[0].score) == (url_of(425), pytest.approx(1, abs=0.05))
    assert not list(fresh_home.rglob("*.npy"))


def test_queries_use_the_encoder_of_the_index(laion, tiny):
    settings = resolve_settings({"index.model": tiny["clip.model"], "device": "cpu"})
    hits = search_index(
        build_index(str(laion), settings), [CAPTIONS[5]], 1, settings, clip=object()
    )
    assert (hits[0][0].url, hits[0][0].embedding) == (url_of(5), None)


def test_the_default_encoder_goes_by_width():
    settings = resolve_settings({"clip.model": "ViT-B-16"})
    names = [str(Encoder.choose(settings, width)) for width in (512, 768, None)]
    assert names == ["ViT-B-32 openai", "ViT-L-14 openai", "ViT-B-16 openai"]


@pytest.mark.parametrize("name", ["text_emb/text_emb_3.npy", "metadata/metadata_3.parquet"])
def test_a_missing_file_is_an_error(laion, find, name):
    (laion / name).unlink()
    with pytest.raises(UserError, match=f"lacks {name.partition('.')[0]}"):
        find(laion, "x")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda vectors: vectors[:-1], "39 rows but"),
        (lambda vectors: np.roll(vectors, 1, axis=1), "one model that made all parts"),
        (lambda vectors: vectors[:, :16], "one model that made all parts"),
        (lambda vectors: vectors[::-1], "one model that made all parts"),
    ],
    ids=["short", "other model", "other width", "other order"],
)
def test_embeddings_that_do_not_fit_are_an_error(laion, find, change, message):
    path = laion / "text_emb" / "text_emb_7.npy"
    np.save(path, change(np.load(path)))
    with pytest.raises(UserError, match=f"text_emb_7.*{message}"):
        find(laion, "x")


def test_image_embeddings_of_an_unknown_model_are_not_used(tmp_path, find, embed):
    write_numbered(tmp_path, 0, range(5), embed, ("img_emb",))
    assert [hit.embedding is None for hit in find(tmp_path, "x")] == [True] * 5


def test_image_embeddings_of_another_width_are_an_error(laion, find):
    path = laion / "img_emb" / "img_emb_7.npy"
    np.save(path, np.load(path)[:, :16])
    with pytest.raises(UserError, match=r"img_emb_7\.npy is not from the model"):
        find(laion, "x")


def test_datacomp_features(tmp_path, find, embed):
    vectors = embed(CAPTIONS[:20]).astype(np.float16)
    write_parquet(tmp_path / "0a.parquet", url=list(map(url_of, range(20))), text=CAPTIONS[:20])
    np.savez_compressed(
        tmp_path / "0a.npz", b32_txt=3 * vectors, b32_img=-vectors, l14_txt=vectors[::-1]
    )
    best = find(tmp_path, CAPTIONS[11])[0]
    assert (best.url, best.score) == (url_of(11), pytest.approx(1, abs=1e-3))
    assert best.embedding == pytest.approx(-vectors[11], abs=1e-3)
    write_parquet(tmp_path / "0b.parquet", url=[url_of(0)], text=["more"])
    with pytest.raises(UserError, match=r"lacks 0b\.npz"):
        find(tmp_path, "x")


@pytest.mark.parametrize(
    ("name", "kind", "remote"),
    [
        ("text.index", "IVF4,SQ8", False),
        ("text.index", "Flat", True),
        ("image.index", "HNSW8", False),
    ],
)
def test_a_prebuilt_index_counts_parts_in_lexicographic_order(
    tmp_path, find, embed, upload, name, kind, remote
):
    write_prebuilt(write_pool(tmp_path, embed, ()) / name, embed, kind=kind)
    pool = upload(tmp_path) if remote else tmp_path
    assert [find(pool, CAPTIONS[n], k=5)[0].url for n in (85, 425)] == [url_of(85), url_of(425)]
    assert url_of(80) not in [hit.url for hit in find(pool, CAPTIONS[80], k=5)]


def test_a_prebuilt_index_with_hdf5_metadata(tmp_path, find, embed):
    write_prebuilt(tmp_path / "text.index", embed, order=[0, 1])
    with h5py.File(tmp_path / "metadata.hdf5", "w") as file:
        file["dataset/url"] = np.array(list(map(url_of, range(80))), h5py.string_dtype())
        file["dataset/caption"] = np.array(CAPTIONS[:80], h5py.string_dtype())
    assert find(tmp_path, CAPTIONS[66], k=1)[0].url == url_of(66)


@pytest.mark.parametrize(
    ("order", "message"), [(range(PARTS), "lexicographic order"), (range(11), "440 rows but")]
)
def test_a_prebuilt_index_of_other_rows_is_an_error(tmp_path, find, embed, order, message):
    write_prebuilt(write_pool(tmp_path, embed, ()) / "text.index", embed, order)
    with pytest.raises(UserError, match=message):
        find(tmp_path, "x")
