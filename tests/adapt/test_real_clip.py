"""The learning stages under the real CLIP, on the demo's icons."""

import shutil

import pytest

from domainbridge.adapt.evaluate import evaluate
from domainbridge.adapt.finetune import finetune
from domainbridge.adapt.labels import label_target
from domainbridge.adapt.predict import predict
from domainbridge.adapt.recommend import recommend
from domainbridge.api.demo_data import write_demo
from domainbridge.core.classes import Classes
from domainbridge.core.job import Job
from domainbridge.core.scan import scan_images
from domainbridge.core.settings import resolve_settings
from domainbridge.core.storage import read_json

PRESENT = ("bell", "cloud", "heart", "lightbulb", "lock", "printer")


@pytest.fixture(scope="module")
def icons(tmp_path_factory):
    folder = tmp_path_factory.mktemp("icons")
    demo = write_demo(folder)
    for name in PRESENT:
        shutil.copytree(demo.images / name, folder / "target" / name)
    return folder / "target"


def adapt(images, names, tiny, out, **values):
    chosen = {"student.arch": tiny["student.arch"], "refine.backbone": "none", **values}
    job = Job(scan_images(images), Classes.from_labels(names), resolve_settings(chosen))
    label_target(job, out)
    finetune(job, out, None, out)
    recommend(job, out, out, None, out)
    return job


def test_adapting_beats_zero_shot(icons, tiny, tmp_path):
    job = adapt(icons, PRESENT, tiny, tmp_path)
    predict("zero-shot", icons, tmp_path / "before.csv", job.settings, job.classes)
    comparison = evaluate(tmp_path / "predictions.csv", icons, tmp_path / "before.csv").against
    assert read_json(tmp_path / "summary.json")["recommended"] == "clip"
    assert comparison.difference > 3


def test_an_open_set_model_says_unknown_also_when_loaded_again(icons, tiny, tmp_path):
    job = adapt(icons, PRESENT[:3], tiny, tmp_path, open_set=True)
    predict(tmp_path / "clip", icons, tmp_path / "again.csv", job.settings)
    assert (tmp_path / "again.csv").read_bytes() == (tmp_path / "predictions.csv").read_bytes()
    assert evaluate(tmp_path / "again.csv", icons, classes=job.classes).open_set.harmonic_mean > 60
