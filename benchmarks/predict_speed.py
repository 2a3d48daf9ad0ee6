"""Time `predict` against a batched PyTorch loop, on the same model and files.

python -m benchmarks.predict_speed IMAGES

The small images are drawn from IMAGES. The photos are some of them enlarged to 4000 × 3000 pixels,
with grain so that they cost as much to decode as a camera's. Each time includes loading the model.
"""

import platform
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import timm
import torch
import typer
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from domainbridge.adapt.importing import import_source_model
from domainbridge.adapt.predict import predict
from domainbridge.adapt.predictions import read_predictions
from domainbridge.core.classes import Classes
from domainbridge.core.compute import Compute
from domainbridge.core.images import decode
from domainbridge.core.settings import Settings
from domainbridge.core.sources import ImageFile, list_images
from domainbridge.core.storage import write_json

from .measuring import RESULTS

PHOTO_SIZE = (4000, 3000)


@torch.inference_mode()
def plain_loop(model: Path, images: Path) -> list[int]:
    """What a PyTorch user would write: timm's transform, and a loader with a worker per core."""
    network = timm.create_model(f"local-dir:{model}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    batches = DataLoader(ImageFolder(images, transform), 16, num_workers=torch.get_num_threads())
    return [label for pixels, _ in batches for label in network(pixels).argmax(1).tolist()]


def ours(model: Path, images: Path, settings: Settings) -> list[int]:
    predict(model, images, out := images.with_suffix(".csv"), settings)
    return [int(row.label) for row in read_predictions(out)]


def write_images(files: Sequence[ImageFile], folder: Path, as_photos: bool) -> Path:
    (folder / "all").mkdir(parents=True)
    grain = np.random.default_rng(0).integers(-8, 9, (*PHOTO_SIZE[::-1], 1), dtype=np.int16)
    for number, file in enumerate(files):
        path = folder / "all" / f"{number:06}.jpg"
        if as_photos:
            pixels = np.asarray(decode(file.read()).resize(PHOTO_SIZE)) + grain
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
        else:
            path.write_bytes(file.read())
    return folder


def measure(model: Path, images: Path, repeats: int) -> dict[str, Any]:
    """The median seconds of each way, run in turns, and how often its labels equal the loop's."""
    ways: dict[str, Callable[[], list[int]]] = {"loop": partial(plain_loop, model, images)}
    for precision in ("float32", "auto"):
        ways[precision] = partial(ours, model, images, Settings(device="cpu", precision=precision))
    seconds, labels = {name: [] for name in ways}, {}
    for _ in range(repeats):
        for name, way in ways.items():
            start = time.perf_counter()
            labels[name] = way()
            seconds[name].append(time.perf_counter() - start)
    sizes = [file.path.stat().st_size for file in list_images(images)]
    return {"images": len(sizes), "mean_kb": round(fmean(sizes) / 1000)} | {
        name: {
            "seconds": round(median(times), 2),
            "speed_up": round(median(seconds["loop"]) / median(times), 2),
            "same_labels": round(float(np.equal(labels[name], labels["loop"]).mean()), 3),
        }
        for name, times in seconds.items()
    }


def main(
    folder: Path,
    arch: str = Settings().student.arch,
    small: int = 256,
    photos: int = 96,
    repeats: int = 3,
) -> None:
    """Time so many small images and photos, made from those in FOLDER."""
    files = list(list_images(folder))
    random.Random(0).shuffle(files)
    network: Any = timm.create_model(arch, pretrained=True)
    classes = Classes.from_labels([str(number) for number in range(network.num_classes)])
    model, _ = import_source_model(network, classes, Settings())
    results: dict[str, Any] = {
        "arch": arch,
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
        "auto_precision": str(Compute.choose(Settings(device="cpu")).dtype),
        "repeats": repeats,
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, count in (("small", small), ("photos", photos)):
            images = write_images(files[:count], Path(scratch) / name, name == "photos")
            results[name] = measure(model, images, repeats)
    write_json(RESULTS / "predict-speed.json", results)
    print(results)


if __name__ == "__main__":
    typer.run(main)
