import argparse
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from domainbridge.adapt import architectures
from domainbridge.adapt.importing import import_source_model
from domainbridge.adapt.importing_classes import match_outputs
from domainbridge.adapt.model_store import load_classifier, save_classifier
from domainbridge.adapt.starts import blank_student
from domainbridge.core.classes import UNKNOWN, Classes
from domainbridge.core.errors import UserError
from domainbridge.core.images import Preprocess
from domainbridge.core.settings import resolve_settings

CLASSES = Classes.from_labels(["red", "green", "deep_blue"])
PIXELS = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SMALL = {"device": "cpu", "precision": "float32", "student.size": 32}


class Homemade(nn.Module):
    """With the habits of such code: `view`, weight normalisation and a closing softmax."""

    def __init__(self):
        super().__init__()
        self.out = nn.utils.weight_norm(nn.Linear(4 * 6 * 6, 3))
        self.conv = nn.Conv2d(3, 4, 5, stride=5)

    def forward(self, x):
        return self.out(self.conv(x).relu().view(len(x), -1)).log_softmax(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check(given, logits, tmp_path, values=None):
    """The imported model computes `logits`, and a student made from it saves and loads again."""
    settings = resolve_settings(SMALL, {"student.depth": 1}, values or {})
    folder, _ = import_source_model(given, CLASSES, settings)
    student = load_classifier(folder, settings, training=True)
    assert student.labels == CLASSES.labels
    torch.testing.assert_close(
        student(PIXELS).log_softmax(1), logits.log_softmax(1), atol=1e-4, rtol=1e-4
    )
    for parameter in (*student.backbone.tail_parameters(), *student.head.parameters()):
        parameter.data += 0.01 * torch.randn_like(parameter)
    save_classifier(student, tmp_path / "student")
    again = load_classifier(tmp_path / "student", resolve_settings(SMALL))
    torch.testing.assert_close(again(PIXELS), student(PIXELS))
    return student


@pytest.mark.parametrize("form", ["plain", "trainer", "safetensors"])
def test_a_timm_checkpoint(tmp_path, form, caplog):
    network = timm.create_model("test_resnet", num_classes=3).eval()
    state, path = network.state_dict(), tmp_path / f"best.{form}"
    if form == "trainer":
        state = {f"module.{key}": tensor for key, tensor in state.items()}
        state = {"state_dict": state, "args": argparse.Namespace(lr=1), "best": np.float64(0.9)}
    (save_file if form == "safetensors" else torch.save)(state, path)
    values = {"student.arch": "test_resnet", "student.mean": [0, 0.5, 1], "student.resize": 40}
    with caplog.at_level("INFO"):
        backbone = check(path, network(PIXELS), tmp_path, values).backbone
    assert (backbone.preprocess.mean, backbone.preprocess.resize) == ((0, 0.5, 1), 40)
    assert "size 32, resize 40" in caplog.text and backbone.depth == 1
    with pytest.raises(UserError, match=r"is not a test_vit classifier .*--arch"):
        import_source_model(path, CLASSES, resolve_settings({"student.arch": "test_vit"}))


@pytest.mark.parametrize("arch", ["shufflenet_v2_x0_5", "squeezenet1_1"])
def test_a_torchvision_checkpoint_with_names_in_another_order(tmp_path, arch):
    network = torchvision.models.get_model(arch, num_classes=3).eval()
    numbers = {"Red": 2, "green": 1, "deep blue": 0}
    torch.save({"model": network.state_dict(), "class_to_idx": numbers}, tmp_path / "a.pth")
    check(tmp_path / "a.pth", network(PIXELS).flip(1), tmp_path, {"student.arch": arch})


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_shots_three_files(tmp_path):
    features = torchvision.models.resnet18()
    features.fc = nn.Identity()
    bottleneck = nn.ModuleDict({"bottleneck": nn.Linear(512, 8), "bn": nn.BatchNorm1d(8)})
    head = nn.ModuleDict({"fc": nn.utils.weight_norm(nn.Linear(8, 3))})
    head.fc.weight_g.data *= 3
    whole = nn.Sequential(features, *bottleneck.values(), head.fc)
    whole(PIXELS)  # Moves the batch norms' statistics.
    for letter, part in zip("FBC", (features, bottleneck, head), strict=True):
        torch.save(part.state_dict(), tmp_path / f"source_{letter}.pt")
    assert check(tmp_path, whole.eval()(PIXELS), tmp_path / "out").backbone.preprocess.squash
    (tmp_path / "source_B.pt").unlink()
    with pytest.raises(UserError, match=r"lacks source_B\.pt"):
        import_source_model(tmp_path / "source_F.pt", CLASSES, resolve_settings())


@pytest.mark.parametrize(
    ("processor", "options", "expected"),
    [
        ("ViTImageProcessor", {"size": 32}, (32, True, "bilinear")),
        ("ConvNextImageProcessor", {"size": 32, "crop_pct": 0.8}, (40, False, "bicubic")),
    ],
)
def test_a_transformers_folder_keeps_its_processor(tmp_path, processor, options, expected):
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=32,
        id2label={0: "deep blue", 1: "green", 2: "red"},
    )
    network = transformers.ViTForImageClassification(config).eval()
    network.save_pretrained(tmp_path / "hf")
    options |= {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    processor = getattr(transformers, processor)(**options, resample=2 if expected[1] else 3)
    processor.save_pretrained(tmp_path / "hf")
    backbone = check(tmp_path / "hf", network(PIXELS).logits.flip(1), tmp_path).backbone
    assert backbone.preprocess == Preprocess(32, *expected, (0.1, 0.2, 0.3), (0.4, 0.5, 0.6))
    image = Image.effect_mandelbrot((9, 6), (-2, -1, 1, 1), 9).resize((90, 60)).convert("RGB")
    theirs = processor(images=image, return_tensors="pt")["pixel_values"]
    assert (backbone.normalise([backbone.preprocess.crop(image)]) - theirs).abs().mean() < 0.01
    network.vit.save_pretrained(tmp_path / "headless")
    with pytest.raises(UserError, match="not a trained classifier"):
        import_source_model(tmp_path / "headless", CLASSES, resolve_settings())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_callers_module_is_left_alone_and_needed_again_in_a_new_process(tmp_path, monkeypatch):
    network = Homemade()
    student = check(network, network(PIXELS), tmp_path)
    assert network.training and student.head.in_features == 144
    monkeypatch.setattr(architectures, "_lent", {})
    settings = resolve_settings(SMALL)
    with pytest.raises(UserError, match="your own Homemade"):
        load_classifier(tmp_path / "student", settings)
    again = load_classifier(tmp_path / "student", settings, module=Homemade())
    torch.testing.assert_close(again(PIXELS), student(PIXELS))


@pytest.mark.parametrize(("altered", "kind"), [(False, "timm"), (True, "custom")])
def test_a_timm_module_needs_its_caller_only_if_altered(tmp_path, altered, kind):
    network = timm.create_model("test_resnet", num_classes=3, drop_path_rate=0.1).eval()
    if altered:
        network.fc = nn.Sequential(nn.Linear(network.num_features, 5), nn.ReLU(), nn.Linear(5, 3))
    check(network, network(PIXELS), tmp_path)
    assert json.loads((tmp_path / "student" / "classifier.json").read_text())["kind"] == kind


def test_our_own_folder_is_reordered_and_then_found_without_torch(tiny, tmp_path):
    settings = resolve_settings(tiny, SMALL)
    model = blank_student(["deep_blue", "green", "red", UNKNOWN, UNKNOWN], settings)
    nn.init.normal_(model.head.weight)
    save_classifier(model, tmp_path / "source")
    check(tmp_path / "source", model(PIXELS)[:, [2, 1, 0]], tmp_path)
    _, classes = import_source_model(tmp_path / "source", None, resolve_settings())
    assert classes.labels == ("deep_blue", "green", "red")
    code = (
        "import sys; from domainbridge.adapt.importing import Settings, import_source_model\n"
        "import_source_model(sys.argv[1], None, Settings()); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "source"], check=True)


def test_a_damaged_import_is_made_again(tiny):
    source = tiny["student.arch"]
    classes = Classes.from_labels([f"class {number}" for number in range(1000)])
    folder, _ = import_source_model(source, classes, resolve_settings())
    whole = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(whole[:-4] + b"flip")
    assert import_source_model(source, classes, resolve_settings())[0] == folder
    assert (folder / "model.safetensors").read_bytes() == whole


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {"weight": torch.ones(1)}, "extra": Marker()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="never run"):
        import_source_model(tmp_path / "a.pt", CLASSES, resolve_settings())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("names", "outputs", "classes", "message"),
    [
        (None, 3, None, "does not name its 3 classes"),
        (None, 4, CLASSES, "4 outputs, and 3 classes were named .'red', 'green'"),
        (["red", "green", "teal"], 3, CLASSES, "model: 'teal'; only in yours: 'deep_blue'"),
        (["red", "green"], 2, CLASSES, "2 classes are not the 3"),
    ],
)
def test_a_class_mismatch_shows_both_sides(names, outputs, classes, message):
    with pytest.raises(UserError, match=message):
        match_outputs(names, outputs, classes)


def test_numbered_outputs_go_by_their_numbers_and_shared_names_stay_apart():
    assert match_outputs(["0", "2", "1"], 3, CLASSES) == {"red": 0, "green": 2, "deep_blue": 1}
    assert list(match_outputs(["crane", "a", "Crane"], 3, None)) == ["crane (0)", "a", "Crane (2)"]
