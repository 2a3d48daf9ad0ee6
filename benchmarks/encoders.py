"""How near the default encoders come to this machine's arithmetic limit, from files to features.

python -m benchmarks.encoders DATA/office31/webcam

The limit is the rate of one large matrix product, in the same precision. An encoder's work is its
matrix products and convolutions; its time also covers reading, decoding and storing.
"""

import os
import tempfile
import time
import timeit
from pathlib import Path

import torch
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from domainbridge.adapt.starts import blank_student, graph_backbone
from domainbridge.core.backbone import Backbone
from domainbridge.core.clip import load_clip
from domainbridge.core.compute import Compute
from domainbridge.core.features import Features
from domainbridge.core.scan import scan_images
from domainbridge.core.settings import parse_assignments, resolve_settings
from domainbridge.core.storage import write_json

from .harness import Set
from .measuring import RESULTS

SIDE = 2048


def arithmetic_limit(compute: Compute) -> float:
    """Operations a second, at the best of ten tries."""
    matrix = torch.randn(SIDE, SIDE).to(compute.device, compute.dtype)
    seconds = timeit.repeat(lambda: (matrix @ matrix)[0, 0].item(), number=1, repeat=10)
    return 2 * SIDE**3 / min(seconds)


@torch.no_grad()
def operations(backbone: Backbone) -> int:
    """For one image. The counter cannot see into fused attention."""
    pixels = torch.zeros(1, 3, *[backbone.preprocess.size] * 2, device=backbone.compute.device)
    counter = FlopCounterMode(display=False)
    with counter, sdpa_kernel(SDPBackend.MATH), backbone.compute.autocast():
        backbone(pixels)
    return counter.get_total_flops()


def main(folder: Path, images: int = 400, values: Set = None) -> None:
    """Embed images of FOLDER with each encoder, with nothing cached."""
    settings = resolve_settings(parse_assignments(values or []))
    compute = Compute.choose(settings)
    encoders = {
        "CLIP": load_clip(settings),
        "student": blank_student(["a", "b"], settings).backbone,
        "graph": graph_backbone(settings),
    }
    limit, figures = arithmetic_limit(compute), {}
    with tempfile.TemporaryDirectory() as os.environ["DOMAINBRIDGE_HOME"]:
        pictures = scan_images(folder).distinct[:images]
        for name, backbone in encoders.items():
            features, started = Features(backbone), time.perf_counter()
            features.embeddings(pictures)
            rate, work = len(pictures) / (time.perf_counter() - started), operations(backbone)
            figures[name] = {
                "images a second": round(rate, 1),
                "GFLOP an image": round(work / 1e9, 1),
                "share of the limit": round(rate * work / limit, 2),
            }
    figures["limit, GFLOP a second"] = round(limit / 1e9)
    write_json(RESULTS / f"encoders-{str(compute.dtype).removeprefix('torch.')}.json", figures)
    print(figures)


if __name__ == "__main__":
    typer.run(main)
