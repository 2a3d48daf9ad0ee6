"""CLIP's transformer blocks, rearranged so that LoRA reaches q and v and no work is wasted."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class SplitAttention(nn.Module):
    """open_clip's attention with its fused q, k, v weight as three Linears that peft can target."""

    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.heads: int = fused.num_heads
        pairs = zip(fused.in_proj_weight.chunk(3), fused.in_proj_bias.chunk(3), strict=True)
        self.q_proj, self.k_proj, self.v_proj = (_linear(weight, bias) for weight, bias in pairs)
        self.out_proj: nn.Linear = fused.out_proj

    def forward(
        self, queries: Tensor, context: Tensor, causal: bool, mask: Tensor | None
    ) -> Tensor:
        q, k, v = (
            tokens.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for tokens in (self.q_proj(queries), self.k_proj(context), self.v_proj(context))
        )
        if q.requires_grad and q.is_cpu and mask is None and not causal:
            # On a CPU, the fused kernel's bfloat16 gradient takes four times as long as this one's.
            mixed = (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.detach()), nn.Parameter(bias.detach())
    return layer


def run_block(block: Any, x: Tensor, causal: bool = False, read: Tensor | None = None) -> Tensor:
    """One residual block over tokens [B, L, W].

    With positions `read` [B], only that token of each sequence is computed, as [B, 1, W]: it is
    all that a tower needs from its last block.
    """
    context = queries = block.ln_1(x)
    mask = None
    if read is not None:
        at = read.view(-1, 1, 1).expand(-1, 1, x.shape[2])
        if causal:
            mask = torch.arange(x.shape[1], device=x.device) <= read.view(-1, 1, 1, 1)
        x, queries = x.gather(1, at), context.gather(1, at)
    x = x + block.ls_1(block.attn(queries, context, causal and read is None, mask))
    return x + block.ls_2(block.mlp(block.ln_2(x)))
