"""CLIP's two towers, each cut into a frozen trunk and a tail of the last `depth` blocks."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor

from .backbone import Backbone, weights_key
from .clip_blocks import SplitAttention, run_block
from .clip_weights import ClipWeights, empty_clip, find_weights
from .compute import Compute
from .settings import Settings
from .shelf import Shelf
from .storage import key_of

MAX_TEXT_CHARACTERS = 1000
"""More than CLIP's context can hold; the rest of a text is not worth tokenising."""
TOKENS_PER_BATCH = 2048


class Clip(Backbone):
    """An open_clip ViT. As a `Backbone` it is the image tower; all embeddings have unit length."""

    def __init__(self, weights: ClipWeights, compute: Compute, depth: int | None) -> None:
        super().__init__()
        self.weights, self.compute, self.preprocess = weights, compute, weights.preprocess
        self.model: Any = _build(weights, compute)
        self.image_blocks = list(self.model.visual.transformer.resblocks)
        self.text_blocks = list(self.model.transformer.resblocks)
        self.depth = depth and min(depth, len(self.image_blocks), len(self.text_blocks))
        self.tokenizer = _tokenizer(self.model.context_length)
        self.scale: float = self.model.logit_scale.exp().item()
        self._cut = -(self.depth or 0)

    def trunk(self, pixels: Tensor) -> Tensor:
        if self.depth is None:
            return pixels
        x = self.model.visual._embeds(pixels).float()
        for block in self.image_blocks[: self._cut]:
            x = run_block(block, x)
        return x

    def tail(self, hidden: Tensor) -> Tensor:
        visual = self.model.visual
        x = visual._embeds(hidden).float() if self.depth is None else hidden
        class_token = torch.zeros(x.shape[0], dtype=torch.long, device=x.device)
        x = _read_token(self.image_blocks[self._cut :], x, class_token, causal=False)
        return _project(visual.ln_post(x), visual.proj)

    def trunk_key(self) -> str:
        visual = self.model.visual
        layers = [visual.conv1, visual.ln_pre, *self.image_blocks[: self._cut]]
        tensors = [visual.class_embedding, visual.positional_embedding]
        tensors += [tensor for layer in layers for tensor in layer.parameters()]
        return key_of(self.weights.model_cfg, self.depth, weights_key(tensors))

    def tail_key(self) -> str:
        layers = [*self.image_blocks[self._cut :], self.model.visual.ln_post]
        tensors = [tensor for layer in layers for tensor in layer.parameters()]
        return weights_key([*tensors, self.model.visual.proj])

    def tokenize(self, texts: Sequence[str]) -> Tensor:
        """Token ids [N, L], padded only to the longest text: the tower is causal."""
        tokens: Any = self.tokenizer([text[:MAX_TEXT_CHARACTERS] for text in texts])
        return tokens[:, : int(tokens.argmax(1).max()) + 1].to(self.compute.device)

    def text_trunk(self, tokens: Tensor, context: Tensor | None = None) -> Tensor:
        """Activations [N, L, W] at the cut. A `context` [M, W] replaces the first M words."""
        x = self.model.token_embedding(tokens)
        if context is not None:
            x = torch.cat([x[:, :1], context.expand(len(x), -1, -1), x[:, 1 + len(context) :]], 1)
        x = x + self.model.positional_embedding[: tokens.shape[1]]
        for block in self.text_blocks[: self._cut]:
            x = run_block(block, x, causal=True)
        return x

    def text_tail(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        x = _read_token(self.text_blocks[self._cut :], hidden, tokens.argmax(1), causal=True)
        return _project(self.model.ln_final(x), self.model.text_projection)

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """Float32 embeddings [N, D] on the CPU, computed in batches of equal length."""
        embeddings = torch.empty(len(texts), self.weights.model_cfg["embed_dim"])
        if not texts:
            return embeddings
        tokens = self.tokenize(texts)
        lengths = tokens.argmax(1).cpu() + 1
        for length in lengths.unique().tolist():
            for rows in (lengths == length).nonzero()[:, 0].split(TOKENS_PER_BATCH // length):
                batch = tokens[rows, :length]
                with self.compute.autocast():
                    embeddings[rows] = self.text_tail(self.text_trunk(batch), batch).cpu()
        return embeddings

    def class_vectors(self, phrases: Sequence[Sequence[str]], prompts: Sequence[str]) -> Tensor:
        """Per class, the mean direction [C, D] of its phrases set into each of `prompts`."""
        return F.normalize(self.prompt_vectors(phrases, prompts).mean(0), dim=1)

    def prompt_vectors(self, phrases: Sequence[Sequence[str]], prompts: Sequence[str]) -> Tensor:
        """Per prompt and class, the mean embedding [P, C, D] of its phrases. They are cached."""
        texts = [p.replace("{}", one) for p in prompts for group in phrases for one in group]
        tower = (value for name, value in self.model.named_parameters() if "visual." not in name)
        key = key_of(texts, self.weights.model_cfg, self.compute.device.type, weights_key(tower))
        shelf = Shelf("texts")
        if (stored := shelf.get(key)) is None:
            shelf.put(key, stored := self.embed_texts(texts).numpy())
        embeddings = torch.from_numpy(stored)
        groups = embeddings.view(len(prompts), -1, embeddings.shape[1]).split(
            [len(group) for group in phrases], dim=1
        )
        return torch.stack([group.mean(1) for group in groups], dim=1)


def load_clip(settings: Settings) -> Clip:
    """The run's CLIP, cut where fine-tuning will train it, so that every stage shares features."""
    weights = find_weights(settings.clip.model, settings.clip.pretrained)
    depth = settings.finetune.depth
    return Clip(weights, Compute.choose(settings), None if depth == "all" else depth)


@cache
def _tokenizer(context_length: int) -> open_clip.SimpleTokenizer:
    return open_clip.SimpleTokenizer(context_length=context_length)


def _read_token(blocks: Sequence[Any], x: Tensor, position: Tensor, causal: bool) -> Tensor:
    for block in blocks[:-1]:
        x = run_block(block, x, causal)
    return run_block(blocks[-1], x, causal, read=position)[:, 0]


def _project(x: Tensor, projection: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return F.normalize(x.float() @ projection, dim=-1)


def _build(weights: ClipWeights, compute: Compute) -> open_clip.CLIP:
    """Load the weights straight into their final type, skipping random initialisation."""
    model = empty_clip(weights.model_cfg)
    blocks = [*model.visual.transformer.resblocks, *model.transformer.resblocks]
    for block in blocks:
        block.attn.to(compute.dtype)
        block.mlp.to(compute.dtype)
    places = model.to_empty(device="cpu").state_dict()
    for name, tensor in weights.tensors():
        places[name].copy_(tensor)
    for block in blocks:
        block.attn = SplitAttention(block.attn)
    compute.place_frozen(model)
    return model
