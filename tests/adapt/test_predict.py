import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

from domainbridge.adapt.classifier import linear_head
from domainbridge.adapt.export import export_onnx
from domainbridge.adapt.model_store import load_classifier, save_classifier
from domainbridge.adapt.predict import open_model, predict
from domainbridge.adapt.predictions import read_predictions
from domainbridge.adapt.starts import blank_student, zero_shot
from domainbridge.core.classes import UNKNOWN, Classes
from domainbridge.core.errors import UserError
from domainbridge.core.images import Preprocess
from domainbridge.core.scan import scan_images
from domainbridge.core.settings import resolve_settings

CLASSES = Classes.from_labels(["red", "green", "deep_blue"])


@pytest.fixture(scope="module")
def settings(tiny):
    return resolve_settings(tiny, {"student.depth": 1})


@pytest.fixture(scope="module")
def run(tmp_path_factory, settings, paint):
    """A run's folder, with a student that tells the colours apart and two `unknown` outputs."""
    run = tmp_path_factory.mktemp("run")
    student = blank_student(CLASSES.labels, settings)
    pictures = scan_images(paint(run / "images")).pictures
    names = [picture.file.name.split("/")[0] for picture in pictures]
    wanted = 5.0 * torch.tensor([[name == one for one in CLASSES.labels] for name in names])
    weight = (torch.linalg.pinv(student.embeddings(pictures), rtol=1e-2) @ wanted).T
    student.head = linear_head(torch.cat([weight, 0 * weight[:2]]))
    student.labels = (*CLASSES.labels, UNKNOWN, UNKNOWN)
    save_classifier(student, run / "student")
    save_classifier(zero_shot(CLASSES.labels, CLASSES.phrases, settings), run / "start")
    (run / "run.json").write_text(json.dumps({"recommended": "student"}))
    return run


@pytest.mark.parametrize("per_class", [1, 6, 30])
def test_unreadable_files_shift_no_row(run, settings, paint, tmp_path, fresh_home, per_class):
    images = paint(tmp_path / "images", per_class, seed=1)
    (images / "deep_blue" / "a.png").write_bytes(b"")
    (images / "green" / "page.jpg").write_text("<html></html>")
    (images / "red" / "gone.jpg").symlink_to("nowhere")
    outcome = predict(run, images, tmp_path / "out.csv", settings)
    assert not fresh_home.exists()
    assert outcome.count == 3 * per_class
    scan, model = scan_images(images), load_classifier(run / "student", settings)
    assert outcome.skipped == scan.skipped and len(scan.skipped) == 3
    decided = zip(scan.pictures, model.decide(model.embeddings(scan.pictures)), strict=True)
    rows = read_predictions(tmp_path / "out.csv")
    assert rows == [(one.file.name, label, round(sure, 4)) for one, (label, sure) in decided]
    assert np.mean([row.path.startswith(row.label) for row in rows]) > 0.9


def test_nothing_is_lost_to_a_failure_or_a_wrong_out(run, settings, tmp_path):
    out, mine = tmp_path / "out.csv", tmp_path / "labels.csv"
    predict(run, run / "images", out, settings)
    before = out.read_bytes()
    mine.write_text("path,label\na.jpg,red\n")
    (tmp_path / "bad.jpg").write_text("no")
    with pytest.raises(UserError, match="not a predictions file"):
        predict(run, run / "images", mine, settings)
    with pytest.raises(UserError, match="run's own"):
        predict(run, run / "images", run / "predictions.csv", settings)
    with pytest.raises(UserError, match=r"bad\.jpg: not an image"):
        predict(run, tmp_path, out, settings)
    assert out.read_bytes() == before and mine.read_text() == "path,label\na.jpg,red\n"
    assert len(list(tmp_path.iterdir())) == 3


def test_zero_shot_needs_classes_and_equals_its_saved_form(run, settings, tmp_path):
    with pytest.raises(UserError, match="--classes"):
        predict("zero-shot", run / "images", tmp_path / "a.csv", settings)
    predict("zero-shot", run / "images", tmp_path / "a.csv", settings, CLASSES)
    predict(run / "start", run / "images", tmp_path / "b.csv", settings)
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()


def test_given_classes_respell_a_models_own(run, settings):
    model = open_model(run, settings, Classes.from_labels(["Deep Blue", "RED", "green"]))
    assert model.labels == ("RED", "green", "Deep Blue", UNKNOWN, UNKNOWN)


def test_a_timm_student_predicts_without_the_slow_imports(run, tmp_path):
    code = (
        "import sys; from pathlib import Path\n"
        "from domainbridge.adapt.predict import Settings, predict\n"
        "assert 'torch' not in sys.modules\n"
        "predict(*map(Path, sys.argv[1:]), Settings())\n"
        "assert not {'prefect', 'open_clip', 'peft', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, run, run / "images", tmp_path / "a"], check=True)


@pytest.mark.parametrize("name", ["student", "start"])
def test_onnx_gives_the_same_answers_from_its_metadata_alone(run, tiny, tmp_path, name):
    settings = resolve_settings(tiny, {"precision": "float32"})
    export_onnx(run / name, tmp_path / "model.onnx", settings)
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    predict(run / name, run / "images", tmp_path / "out.csv", settings)
    rows = read_predictions(tmp_path / "out.csv")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    recipe = Preprocess(**about["preprocessing"])
    crops = np.stack([recipe.read((run / "images" / row.path).read_bytes()) for row in rows])
    pixels = ((crops / 255 - recipe.mean) / recipe.std).transpose(0, 3, 1, 2).astype(np.float32)
    [outputs] = session.run(["probabilities"], {"pixels": pixels})
    assert outputs.shape[1] == len(about["classes"]) == len(set(about["classes"]))
    assert [about["classes"][at] for at in outputs.argmax(1)] == [row.label for row in rows]
    np.testing.assert_allclose(outputs.max(1), [row.confidence for row in rows], atol=0.01)
