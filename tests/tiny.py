"""Tiny models with random weights, and small images, for tests and for benchmarks of growth."""

import json

import numpy as np
from PIL import Image

COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "deep_blue": (40, 40, 200)}
TINY_CLIP = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "layers": 3, "width": 64, "head_width": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 3},
}


def write_tiny_models(folder, device="cpu"):
    """Settings, as dotted keys, that swap every pretrained model for a tiny one in `folder`."""
    import open_clip
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    clip, student = folder / "tiny-clip", folder / "tiny-student"
    clip.mkdir(parents=True)
    model = open_clip.CLIP(**TINY_CLIP, init_logit_scale=np.log(100))
    save_file(model.state_dict(), clip / "open_clip_model.safetensors")
    (clip / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY_CLIP}))
    network = timm.create_model("test_resnet", zero_init_last=False)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "test_input_size": (3, 32, 32)}
    student.mkdir()
    timm.models._hub.save_for_hf(network, student, safe_serialization=True)
    return {
        "clip.model": f"local-dir:{clip}",
        "student.arch": f"local-dir:{student}",
        "refine.backbone": f"local-dir:{student}",
        "device": device,
    }


def paint(folder, per_class=12, seed=0, colours=COLOURS):
    """Write tinted textures to `folder/<colour>/`."""
    random = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            pixels = random.normal(colour, 45, (4, 5, 3)).clip(0, 255).astype(np.uint8)
            image = Image.fromarray(pixels).resize((50, 40), Image.Resampling.BICUBIC)
            image.save(folder / name / f"{name}-{seed}-{number}.png")
    return folder
