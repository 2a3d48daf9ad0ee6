"""Hugging Face image classifiers, with the preprocessing of their own image processor."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
from PIL import Image
from safetensors import SafetensorError
from transformers import AutoImageProcessor, AutoModelForImageClassification

from ..core.classes import some_of
from ..core.errors import UserError
from ..core.images import Preprocess
from ..core.settings.models import StudentSettings
from .architectures import Source, transformers_config
from .importing_checkpoints import with_settings


def read_transformers(folder: Path, config: dict[str, Any], student: StudentSettings) -> Source:
    """Load with transformers' own classes only: code in the folder is never run."""
    try:
        network, loaded = AutoModelForImageClassification.from_pretrained(
            folder,
            config=transformers_config(config),
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError, UnpicklingError, SafetensorError) as error:
        cause = str(error).splitlines()[0][:200]
        raise UserError(f"{folder} does not load as an image classifier ({cause}).") from error
    if missing := sorted(loaded["missing_keys"]):
        raise UserError(f"{folder} is not a trained classifier: it lacks {some_of(missing)}.")
    return from_transformers(network.float(), student)


def from_transformers(network: Any, student: StudentSettings) -> Source:
    config = network.config.to_dict()
    names = [str(name) for _, name in sorted(network.config.id2label.items())]
    config = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
    try:
        processor = AutoImageProcessor.from_pretrained(
            network.name_or_path, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        if (written := Path(network.name_or_path) / "preprocessor_config.json").exists():
            raise UserError(f"transformers cannot read {written}: mend or remove it.") from error
        size = config.get("image_size", 224)  # With no processor, it is a bare checkpoint.
        preprocess = with_settings(Preprocess(size, size, squash=True), student)
    else:
        preprocess = _preprocess_of(processor)
    return Source(network, "transformers", config | {"num_labels": len(names)}, preprocess, names)


def _preprocess_of(processor: Any) -> Preprocess:
    """Work the recipe out from what the processor does: each family spells its options its own way.

    Black and white give the normalisation. A ramp shows how much of each side is kept.
    """

    def run(pixels: np.ndarray) -> np.ndarray:
        batch = processor(images=Image.fromarray(pixels), return_tensors="pt")["pixel_values"]
        return batch[0].permute(1, 2, 0).double().numpy()

    rows, columns = np.mgrid[:1024, :2048]
    ramp = np.stack([columns // 8, rows // 4, 0 * rows], axis=2).astype(np.uint8)
    black, white = (run(np.full_like(ramp, level)).mean((0, 1)) for level in (0, 255))
    std = 1 / (white - black)
    seen = (run(ramp) - black) * std * 255
    size = len(seen)
    across = np.polyfit(np.arange(seen.shape[1]), seen[:, :, 0].mean(0), 1)[0]
    down = np.polyfit(np.arange(size), seen[:, :, 1].mean(1), 1)[0]
    if seen.shape[1] != size or min(across, down) < 0.01:
        raise UserError(
            f"{type(processor).__name__} does more than resize, crop a square and normalise: "
            "from Python, pass a module that does the rest itself."
        )
    return Preprocess(
        size=size,
        resize=max(size, round(256 / down)),
        squash=bool(across > 0.75 * down),
        interpolation="bilinear" if getattr(processor, "resample", 2) == 2 else "bicubic",
        mean=tuple((-black * std).round(5).tolist()),
        std=tuple(std.round(5).tolist()),
    )
