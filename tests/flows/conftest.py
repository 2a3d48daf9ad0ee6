"""A small project on disk, and stand-in stages for the tests of what surrounds the stages."""

import itertools
import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from domainbridge import api
from domainbridge.adapt.predictions import Prediction, write_predictions

CLASSES = ["red", "green", "deep_blue"]


@pytest.fixture(scope="session")
def lay_out(paint):
    """`lay_out(folder)` writes `images/`, and a `pool/` of images with captions."""

    def lay_out(folder):
        paint(folder / "images", per_class=8)
        random = np.random.default_rng(0)
        for name, number in itertools.product(CLASSES, range(10)):
            image = folder / "pool" / name / f"{number}.png"
            image.parent.mkdir(parents=True, exist_ok=True)
            # Bold patterns, so that even the tiny CLIP does not take them for copies.
            pixels = random.integers(0, 2, (4, 4, 3), dtype=np.uint8) * 255
            Image.fromarray(pixels).resize((40, 40), Image.Resampling.NEAREST).save(image)
            image.with_suffix(".txt").write_text(f"{name} {number}")
        return folder

    return lay_out


@pytest.fixture(scope="session")
def quick(tiny):
    """Tiny models and short training. Random weights would fail the filters that need meaning."""
    unfiltered = {"retrieval.relevance_filter": False, "retrieval.concept_filter": False}
    return tiny | unfiltered | {"finetune.epochs": 1, "distill.epochs": 2, "distill.min_steps": 0}


@pytest.fixture
def project(tmp_path, lay_out):
    return lay_out(tmp_path)


class StandIns:
    """Instant stages whose outputs show the seed. `calls` lists those that ran."""

    def __init__(self, project):
        self.project, self.out = project, project / "out"
        self.calls, self.fail_in, self.label, self.retrieved = [], None, "red", 10
        self.classes, self.galleries = CLASSES, []

    def run(self, until="distill", settings=None, **options):
        self.calls.clear()
        options = {"pool": self.project / "pool", "out": self.out} | options
        return api.run(self.project / "images", CLASSES, until=until, settings=settings, **options)

    def build_auxiliary(self, job, index, out):
        kept = {label: [] for label in self.classes}
        kept[self.classes[0]] = [str(number) for number in range(self.retrieved)]
        (out / "thumbnails").mkdir(exist_ok=True)
        Image.new("RGB", (96, 96), "red").save(out / "thumbnails/a.jpg")
        funnel = {label: {"0.1": {"t2t": 20, "kept": len(ids)}} for label, ids in kept.items()}
        summary = {"alphas": ["0.1"], "steps": ["t2t", "kept"], "funnel": funnel, "kept": kept}
        summary |= {"images": self.retrieved, "candidates": 20, "download_failures": {}}
        summary["galleries"] = self.galleries
        self._write("build-aux", out, "auxiliary/alpha-0.1/0.tar", kept, **summary)

    def label_target(self, job, out):
        self._write("label", out, "labels.json", job.settings.seed, notes=["A note."])

    def finetune(self, job, labels, auxiliary, out):
        self._write("finetune", out, "clip/weights.safetensors", job.settings.seed)

    def distill(self, job, labels, finetuned, auxiliary, out):
        self.resumed = (out / "student").exists()
        curves = {"loss": [2.0, 1.0]}
        self._write("distill", out, "student/weights.safetensors", job.settings.seed, curves=curves)

    def recommend(self, job, labels, finetuned, distilled, out):
        rows = (Prediction(picture.file.name, self.label, 0.5) for picture in job.target.pictures)
        write_predictions(out / "predictions.csv", rows)
        self._write("recommend", out, "scratch", 0, recommended="student", reason="It agrees best.")

    def _write(self, stage, out, name, content, **summary):
        self.calls.append(stage)
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(json.dumps(content))
        if stage == self.fail_in:
            raise RuntimeError(f"{stage} broke")
        (out / "summary.json").write_text(json.dumps(summary))


@pytest.fixture
def stages(project, monkeypatch):
    stand_ins = StandIns(project)
    modules = {
        "retrieval.build": "build_auxiliary",
        "adapt.labels": "label_target",
        "adapt.finetune": "finetune",
        "adapt.distill": "distill",
        "adapt.recommend": "recommend",
    }
    for module, function in modules.items():
        stand_in = SimpleNamespace(**{function: getattr(stand_ins, function)})
        monkeypatch.setitem(sys.modules, f"domainbridge.{module}", stand_in)
    monkeypatch.setattr("domainbridge.flows.run.Run.check_models", lambda _: None)
    monkeypatch.setattr("domainbridge.index.build.build_index", lambda *_: project)
    return stand_ins
