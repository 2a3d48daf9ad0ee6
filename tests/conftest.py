"""Fixtures for every test: a private home, tiny models with random weights, and small images."""

import json
import os

import numpy as np
import pytest
from hypothesis import settings as hypothesis_settings
from PIL import Image

hypothesis_settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None)
hypothesis_settings.load_profile("quick")

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "deep_blue": (40, 40, 200)}
TINY_CLIP = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "layers": 3, "width": 64, "head_width": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 3},
}


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    os.environ["DOMAINBRIDGE_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ.pop("PREFECT_API_URL", None)


@pytest.fixture
def fresh_home(tmp_path, monkeypatch):
    """A home with nothing cached."""
    monkeypatch.setenv("DOMAINBRIDGE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Settings, as dotted keys, that swap every pretrained model for a tiny random one."""
    import open_clip
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    clip, student = tmp_path_factory.mktemp("tiny-clip"), tmp_path_factory.mktemp("tiny-student")
    model = open_clip.CLIP(**TINY_CLIP, init_logit_scale=np.log(100))
    save_file(model.state_dict(), clip / "open_clip_model.safetensors")
    (clip / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY_CLIP}))
    network = timm.create_model("test_resnet", zero_init_last=False)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "test_input_size": (3, 32, 32)}
    timm.models._hub.save_for_hf(network, student, safe_serialization=True)
    return {
        "clip.model": f"local-dir:{clip}",
        "student.arch": f"local-dir:{student}",
        "refine.backbone": f"local-dir:{student}",
        "device": "cpu",
    }


@pytest.fixture(scope="session")
def paint():
    """`paint(folder, per_class, seed)` writes tinted textures to `folder/<colour>/`."""

    def paint(folder, per_class=12, seed=0):
        random = np.random.default_rng(seed)
        for name, colour in COLOURS.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            for number in range(per_class):
                pixels = random.normal(colour, 45, (4, 5, 3)).clip(0, 255).astype(np.uint8)
                image = Image.fromarray(pixels).resize((50, 40), Image.Resampling.BICUBIC)
                image.save(folder / name / f"{name}-{seed}-{number}.png")
        return folder

    return paint
