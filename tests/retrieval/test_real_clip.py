"""What the filters make of real images under the real CLIP."""

import textwrap

import pytest
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_images

from domainbridge.api import demo_data
from domainbridge.core.classes import Classes
from domainbridge.core.clip import load_clip
from domainbridge.core.job import Job
from domainbridge.core.scan import scan_images
from domainbridge.core.settings import resolve_settings
from domainbridge.index.search import Hit
from domainbridge.retrieval import filters
from domainbridge.retrieval.candidates import embeddings_of, fetch_images
from domainbridge.retrieval.duplicates import duplicate_filter
from domainbridge.retrieval.queries import text_direction
from domainbridge.retrieval.relevance import relevance_filter

SETTINGS = resolve_settings({})
WEIGHTS = ("", "-bold", "-fill", "-light")
SLOGANS = (
    "bicycle",
    "Best bicycle deals",
    "KEEP CALM AND RIDE ON",
    "How to choose a bike for town",
)


@pytest.fixture(scope="module")
def clip():
    return load_clip(SETTINGS)


@pytest.fixture(scope="module")
def candidates(clip, tmp_path_factory):
    """`candidates(name, caption)`: the pictures of `name`, as hits under `caption`."""
    folder = tmp_path_factory.mktemp("real")
    icons = {icon.name: icon for icon in demo_data._icons("phosphor")}
    for name in ("bicycle", "umbrella", "camera", "bus", "arrow-up"):
        for number, weight in enumerate(WEIGHTS):
            (folder / f"{name}.{number}.png").write_bytes(icons[name + weight].png())
    for number, photo in enumerate(load_sample_images().images):
        Image.fromarray(photo).save(folder / f"photo.{number}.jpg")
        Image.fromarray(photo).reduce(2).save(folder / f"copy.{number}.jpg", quality=70)
    for number, slogan in enumerate(SLOGANS):
        paper, ink = [("white", "black"), ("navy", "yellow")][number % 2]
        page, text = Image.new("RGB", (224, 224), paper), textwrap.fill(slogan, 12)
        ImageDraw.Draw(page).text((112, 112), text, ink, ImageFont.load_default(30), "mm")
        page.save(folder / f"text.{number}.png")
    pictures = scan_images(folder).pictures
    target = tmp_path_factory.mktemp("target")
    Image.new("RGB", (8, 8)).save(target / "blank.png")
    job = Job(scan_images(target), Classes.from_labels(["a", "b"]), SETTINGS)

    def candidates(name, caption=None):
        files = [one.file for one in pictures if one.file.name.startswith(f"{name}.")]
        hits = [Hit(file.name, caption or name, 1.0, file.name, file) for file in files]
        return fetch_images(job, hits, clip).candidates(hits)

    return candidates


def test_the_gmm_filter_drops_images_of_text_and_keeps_icons_and_photos(clip, candidates):
    real = [one for name in ("bicycle", "umbrella", "camera", "photo") for one in candidates(name)]
    direction = text_direction(clip)
    kept = filters.gmm_filter(embeddings_of(real + candidates("text")), direction)
    assert kept.tolist() == [True] * len(real) + [False] * len(SLOGANS)
    assert filters.gmm_filter(embeddings_of(real), direction).all()


def test_rescaled_copies_go_but_other_drawings_of_one_thing_stay(candidates):
    photos, copies = candidates("photo"), candidates("copy")
    outline, filled = candidates("umbrella")[::2]
    assert outline.embedding @ filled.embedding > 0.93
    target = [photos[0], outline]
    kept = duplicate_filter(
        [photos[1], *copies, filled], [one.fetched for one in target], embeddings_of(target)
    )
    assert list(kept) == [photos[1], filled]


def kinds(relevant):
    return [sorted(name.split(".")[0] for name in ids) for ids in relevant]


def test_a_class_that_the_pool_lacks_gets_nothing_and_the_others_keep_theirs(clip, candidates):
    unrelated = candidates("arrow-up") + candidates("photo")
    rows = [candidates("bicycle") + unrelated, candidates("umbrella"), unrelated]
    relevant = relevance_filter(rows, Classes.from_labels(["bicycle", "umbrella", "tractor"]), clip)
    assert kinds(relevant) == [["bicycle"] * 4, ["umbrella"] * 4, []]


def test_a_look_alike_goes_by_its_caption_but_a_synonym_stays(clip, candidates, monkeypatch):
    monkeypatch.setattr("domainbridge.retrieval.relevance.NAME_MARGIN", -1)  # Captions alone.
    rows = [candidates("bus"), candidates("bicycle", "bike")]
    classes = Classes.from_labels(["truck", "bicycle"])
    assert kinds(relevance_filter(rows, classes, clip)) == [[], ["bicycle"] * 4]
    rows[0] = candidates("bus", "truck")
    assert "bus" in kinds(relevance_filter(rows, classes, clip))[0]


def test_a_pool_with_shuffled_captions_gives_nothing(clip, candidates):
    names = ["bicycle", "umbrella", "camera"]
    rows = [[candidates(name, caption)[at] for name in names] for at, caption in enumerate(names)]
    assert kinds(relevance_filter(rows, Classes.from_labels(names), clip)) == [[], [], []]
    aligned = [candidates(name)[:3] for name in names]
    assert all(relevance_filter(aligned, Classes.from_labels(names), clip))
