"""Caption embedding against open_clip's padded `encode_text`, which is clip-retrieval's way.

The padded way costs the same for every caption, so it is timed on the first `--padded` of them.
"""

import random
from functools import partial
from pathlib import Path

import open_clip
import torch
import typer

from domainbridge.core.clip import load_clip
from domainbridge.core.settings import resolve_settings
from domainbridge.index.encoder import Encoder

from .material import real_captions, save, timed


@torch.no_grad()
def embed_padded(model: torch.nn.Module, captions: list[str]) -> torch.Tensor:
    batches = open_clip.tokenize(captions).split(64)
    return torch.cat([model.encode_text(tokens, normalize=True) for tokens in batches])


def main(data: Path, count: int = 4096, padded: int = 512) -> None:
    """Embed a sample of DATA's captions both ways."""
    captions = random.Random(0).sample(real_captions(data), count)
    model = open_clip.create_model("ViT-B-32-quickgelu", "openai").eval()
    embed_padded(model, captions[:8])
    expected, seconds = timed(partial(embed_padded, model, captions[:padded]))
    baseline = padded / seconds
    figures = {"captions": count, "padded, captions/s": round(baseline, 1)}
    for precision in ("float32", "auto"):
        settings = resolve_settings({"precision": precision, "device": "cpu"})
        clip = load_clip(settings)
        embed = partial(Encoder.of_run(settings).embed, settings=settings, clip=clip)
        embed(captions[:8])
        vectors, seconds = timed(partial(embed, captions))
        cosines = (torch.from_numpy(vectors[:padded]) * expected).sum(1)
        figures[f"precision={precision}"] = {
            "type": str(clip.compute.dtype),
            "captions/s": round(count / seconds, 1),
            "ratio": round(count / seconds / baseline, 2),
            "lowest cosine with padded": round(cosines.min().item(), 6),
        }
    save("embedding", figures)


if __name__ == "__main__":
    typer.run(main)
