"""The speed baseline: ProDe's training step with plain timm and open_clip, caching nothing.

As in the authors' setup, a step runs ResNet-50 forward and backward, CLIP's image tower twice, and
its text tower at 77 tokens forward, backward and forward again. Prints the median step's seconds.
Decoding and the source logits are not timed.
"""

import time
from pathlib import Path
from statistics import median

import open_clip
import timm
import torch
import typer

from domainbridge.adapt.losses import denoise, mutual_information, prode_terms

from .harness import classes_of

BATCH, CONTEXT = 64, slice(1, 5)


def main(domain: Path, steps: int) -> None:
    names = [phrases[0] for phrases in classes_of(domain).phrases]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    clip = (
        open_clip.create_model("ViT-B-32-quickgelu", "openai", device=device)
        .eval()
        .requires_grad_(False)
    )
    student = timm.create_model("resnet50.tv_in1k", True, num_classes=len(names)).to(device)
    tokens = open_clip.tokenize([f"a photo of a {name}." for name in names]).to(device)
    context = clip.token_embedding(tokens[0, CONTEXT]).clone().requires_grad_()

    def insert_context(_module: torch.nn.Module, _inputs: tuple, words: torch.Tensor) -> None:
        words[:, CONTEXT] = context

    clip.token_embedding.register_forward_hook(insert_context)
    prompt_optimizer = torch.optim.SGD([context], 1e-3)
    optimizer = torch.optim.SGD(student.parameters(), 1e-3, 0.9, weight_decay=1e-3, nesterov=True)
    images = torch.randn(BATCH, 3, 224, 224, device=device)
    source, prior = (
        torch.zeros(BATCH, len(names), device=device),
        torch.ones(len(names), device=device) / len(names),
    )

    def teacher() -> torch.Tensor:
        return 100 * clip.encode_image(images, True) @ clip.encode_text(tokens, True).T

    def step() -> float:
        started, logits = time.perf_counter(), student(images)
        prompt_optimizer.zero_grad()
        (-mutual_information(teacher().softmax(1), logits.detach().softmax(1))).backward()
        prompt_optimizer.step()
        with torch.no_grad():
            proxy = denoise(teacher(), source, logits, 1, 1)
        terms = prode_terms(logits, proxy, prior)
        loss = terms["agreement"] + terms["balance"] + 0.4 * terms["pseudo_label"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # Waits for a GPU.
        return time.perf_counter() - started

    print(round(median(step() for _ in range(steps)), 3))


if __name__ == "__main__":
    typer.run(main)
