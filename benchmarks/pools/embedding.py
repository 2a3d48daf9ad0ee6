"""Caption embedding against open_clip's padded `encode_text`, which is clip-retrieval's way.

The padded way costs the same for every caption, so it is timed on the first `--padded` of them.
"""

import random
from functools import partial

import open_clip
import torch

from domainbridge.core.clip import load_clip
from domainbridge.core.settings import resolve_settings
from domainbridge.index.encoder import Encoder

from .material import arguments, real_captions, save, timed


@torch.no_grad()
def padded(model: torch.nn.Module, captions: list[str]) -> torch.Tensor:
    batches = open_clip.tokenize(captions).split(64)
    return torch.cat([model.encode_text(tokens, normalize=True) for tokens in batches])


def main() -> None:
    given = arguments(__doc__, captions=4096, padded=512)
    captions = random.Random(0).sample(real_captions(given.data), given.captions)
    model = open_clip.create_model("ViT-B-32-quickgelu", "openai").eval()
    padded(model, captions[:8])
    expected, seconds = timed(partial(padded, model, captions[: given.padded]))
    baseline = given.padded / seconds
    figures = {"captions": given.captions, "padded, captions/s": round(baseline, 1)}
    for precision in ("float32", "auto"):
        settings = resolve_settings({"precision": precision, "device": "cpu"})
        clip = load_clip(settings)
        embed = partial(Encoder.of_run(settings).embed, settings=settings, clip=clip)
        embed(captions[:8])
        vectors, seconds = timed(partial(embed, captions))
        cosines = (torch.from_numpy(vectors[: given.padded]) * expected).sum(1)
        figures[f"precision={precision}"] = {
            "type": str(clip.compute.dtype),
            "captions/s": round(given.captions / seconds, 1),
            "ratio": round(given.captions / seconds / baseline, 2),
            "lowest cosine with padded": round(cosines.min().item(), 6),
        }
    save("embedding", figures, given)


if __name__ == "__main__":
    main()
