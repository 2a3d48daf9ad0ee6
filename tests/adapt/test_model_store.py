import json
import shutil
import subprocess
import sys

import pytest
import timm
import torch

from domainbridge.adapt.classifier import linear_head
from domainbridge.adapt.model_store import (
    load_classifier,
    model_fingerprint,
    save_classifier,
)
from domainbridge.adapt.starts import blank_student, zero_shot
from domainbridge.core.classes import UNKNOWN
from domainbridge.core.errors import UserError
from domainbridge.core.scan import scan_images
from domainbridge.core.settings import resolve_settings

LABELS = ("red", "green", "deep_blue")
EXACT = {"precision": "float32"}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory, paint):
    return scan_images(paint(tmp_path_factory.mktemp("images"), per_class=6)).pictures


def crops_of(classifier, pictures):
    return [classifier.backbone.preprocess.read(picture.read()) for picture in pictures]


def trained(settings):
    """A student whose tail has moved, and whose head has gained an output."""
    torch.manual_seed(0)
    student = blank_student(LABELS, settings)
    assert not student.head.weight.any()
    for parameter in student.backbone.tail_parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    head = linear_head(torch.randn(4, student.head.in_features), torch.randn(4))
    student.head = head.to(student.backbone.compute.device)
    student.labels = (*LABELS, UNKNOWN)
    return student


@pytest.mark.parametrize("depth", [0, 1, "all"])
def test_a_student_loads_again_here_and_in_plain_timm(tiny, tmp_path, pictures, depth, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    student = trained(resolve_settings(tiny, EXACT, {"student.depth": depth}))
    save_classifier(student, tmp_path)
    loaded = load_classifier(tmp_path, resolve_settings(EXACT, {"device": tiny["device"]}))
    pixels = student.backbone.normalise(crops_of(student, pictures))
    plain = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval().to(pixels.device)
    assert loaded.labels == tuple(plain.pretrained_cfg["label_names"]) == (*LABELS, UNKNOWN)
    assert loaded.backbone.preprocess == student.backbone.preprocess
    torch.testing.assert_close(loaded(pixels), student(pixels), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(plain(pixels), student(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("depth", [0, 2, "all"])
def test_streamed_embeddings_equal_stored_ones_bit_for_bit(tiny, tmp_path, pictures, depth):
    settings = resolve_settings(tiny, {"student.depth": depth})
    save_classifier(trained(settings), tmp_path)
    loaded = load_classifier(tmp_path, settings)
    streamed = loaded.backbone.embed(crops_of(loaded, pictures[::-1])).flip(0)
    assert torch.equal(streamed, loaded.embeddings(pictures))


def test_training_cuts_at_the_students_depth(tiny, tmp_path):
    save_classifier(blank_student(LABELS, resolve_settings(tiny)), tmp_path)
    for depth, cut in [(0, 0), (2, 2), ("all", None), (99, 0)]:
        settings = resolve_settings(tiny, {"student.depth": depth})
        assert load_classifier(tmp_path, settings, training=True).backbone.depth == cut


def test_zero_shot_and_merged_clips_load_without_the_callers_settings(tiny, tmp_path, pictures):
    start = zero_shot(LABELS, [[label] for label in LABELS], resolve_settings(tiny))
    assert start.head.weight.norm(dim=1).tolist() == pytest.approx([100] * 3, rel=1e-4)
    shutil.copytree(tiny["clip.model"].removeprefix("local-dir:"), tmp_path / "merged")
    for name in ("start", "merged"):
        save_classifier(start, tmp_path / name)
        moved = (tmp_path / name).rename(tmp_path / f"moved #{name}?")
        settings = resolve_settings({"device": tiny["device"], "finetune.depth": 1})
        loaded = load_classifier(moved, settings)
        embeddings = loaded.backbone.embed(crops_of(loaded, pictures))
        assert loaded.decide(embeddings) == start.decide(start.embeddings(pictures))
    (moved / "open_clip_model.safetensors").unlink()
    with pytest.raises(UserError, match="holds no weights"):
        load_classifier(moved, resolve_settings(tiny))


def test_the_fingerprint_follows_content_and_needs_no_torch(tiny, tmp_path):
    student = trained(resolve_settings(tiny))
    for name in "ab":
        save_classifier(student, tmp_path / name)
    student.head.bias.data += 1
    save_classifier(student, tmp_path / "c")
    a, b, c = (model_fingerprint(tmp_path / name) for name in "abc")
    assert a == b != c
    code = "import sys, domainbridge.adapt.model_store; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_damaged_and_newer_folders_are_refused(tiny, tmp_path):
    settings = resolve_settings(tiny)
    save_classifier(blank_student(LABELS, settings), tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"model\.safetensors is missing or damaged"):
        load_classifier(tmp_path, settings)
    (tmp_path / "classifier.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="newer domainbridge"):
        load_classifier(tmp_path, settings)
