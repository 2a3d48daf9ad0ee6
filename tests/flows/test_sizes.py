"""Whole runs at awkward sizes, and with names that could be taken for formulas or paths."""

import csv
import gc
import json
import tarfile

import pytest

from domainbridge import api
from domainbridge.core import decoded

COLOURS = ["red", "green", "deep_blue"]
NAMES = ["=1+1", "../x", "a/b"]


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def some_images(tmp_path, paint):
    def some_images(count):
        files = sorted(paint(tmp_path / "images", -(-count // 3)).glob("*/*"))
        for spare in files[count:]:
            spare.unlink()
        return tmp_path / "images"

    return some_images


@pytest.mark.parametrize(("count", "classes"), [(1, 3), (5, 1000)])
def test_fewer_images_than_classes(some_images, tmp_path, quick, count, classes):
    names = [f"kind {number}" for number in range(classes)]
    outcome = api.run(some_images(count), names, out=tmp_path / "out", settings=quick)
    said = rows(tmp_path / "out/predictions.csv")
    assert outcome.record["classes"] == names and len(said) == count
    assert all(row["label"] in names and 0 < float(row["confidence"]) <= 1 for row in said)


def test_a_batch_plus_one_with_batch_norm_in_training(some_images, tmp_path, quick):
    """17 is one more than a frozen model's batch, and batches of two leave a lone image."""
    images, source, out = some_images(17), tmp_path / "source", tmp_path / "out"
    settings = quick | {"recipe": "paper", "source.epochs": 1, "source.validation": 0}
    settings |= {"finetune.batch_size": 16, "distill.batch_size": 2, "distill.epochs": 1}
    assert api.train_source(images, source, settings)["images"] == 17
    api.run(images, source_models=[source], out=out, settings=settings)
    api.predict(out, images, tmp_path / "again.csv", settings=settings)
    said = rows(out / "predictions.csv")
    assert len(said) == 17 and rows(tmp_path / "again.csv") == said


def test_odd_names_and_captions_stay_text(project, quick):
    (project / "images/red/red-0-0.png").rename(project / "images/=1+1.png")
    for colour, name in zip(COLOURS, NAMES, strict=True):
        for caption in project.glob(f"pool/{colour}/*.txt"):
            caption.write_text(f"{name} {caption.stem}")
    (project / "pool/red/0.txt").write_text("")
    (project / "pool/red/1.txt").write_text("=1+1 " * 12_000)
    out, before = project / "deep/out", set(project.rglob("*"))
    api.run(project / "images", NAMES, pool=project / "pool", out=out, settings=quick)
    sheet = api.sample(out)
    assert {new for new in project.rglob("*") if not new.is_relative_to(out)} == {
        *before,
        out.parent,
    }

    records = []
    for shard in out.glob("auxiliary/*/*.tar"):
        with tarfile.open(shard) as archive:
            assert not any("/" in name for name in archive.getnames())
            described = (name for name in archive.getnames() if name.endswith(".json"))
            records += [json.load(archive.extractfile(name)) for name in described]
    assert {record["class"] for record in records} == set(NAMES)
    assert all(record["caption"] for record in records)
    found = api.search(project / "pool", "=1+1", k=99, settings=quick)
    assert len(found) == 29 and 990 < max(len(hit.caption) for hit in found) <= 1000

    said, blank = rows(out / "predictions.csv"), rows(sheet)
    assert not any(cell.startswith("=") for row in said + blank for cell in row.values())
    answer = next(row["label"] for row in said if row["path"] == "'=1+1.png")
    sheet.write_bytes(sheet.read_bytes().replace(b",,'=1", f",{answer},'=1".encode()))
    scores = api.evaluate(out / "predictions.csv", sheet)
    assert scores.per_class == {answer.removeprefix("'"): 100}


def test_no_copy_of_a_large_image_outlives_the_run(project, quick, monkeypatch):
    def unnamed_files():
        gc.collect()
        return sum(type(one) is decoded.Decoded for one in gc.get_objects())

    monkeypatch.setattr(decoded, "LARGE_FILE", 0)
    monkeypatch.setattr("domainbridge.retrieval.duplicates.SUSPECT_COSINE", -1)
    before = unnamed_files()
    api.run(
        project / "images",
        list(COLOURS),
        pool=project / "pool",
        out=project / "out",
        settings=quick,
    )
    assert unnamed_files() <= before
