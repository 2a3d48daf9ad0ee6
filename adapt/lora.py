"""LoRA on W_q and W_v of both of CLIP's towers, and the export of the merged weights."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import Tensor

from ..core.clip import Clip
from ..core.clip_blocks import PROJECTIONS
from ..core.clip_weights import CONFIG_FILE, WEIGHTS_FILE
from ..core.storage import write_json


def add_lora(clip: Clip, rank: int, seed: int) -> Any:
    """Put adapters into the blocks of `clip`'s tails, in place. Returns the peft model."""
    tails = {
        block
        for blocks in (clip.image_blocks, clip.text_blocks)
        for block in blocks[-(clip.depth or 0) :]
    }
    names = [name for name, module in clip.model.named_modules() if module in tails]
    # A pattern, since peft reads a listed name as a suffix, which would confuse the two towers.
    targets = rf"({'|'.join(names)})\.attn\.[qv]_proj"
    adapted = get_peft_model(
        clip.model, LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)
    )
    random = torch.Generator().manual_seed(seed)
    for name, parameter in lora_parameters(clip).items():
        if "lora_A" in name:  # peft's own start, but not from the generator that all threads share
            bound = parameter.shape[1] ** -0.5
            parameter.data.copy_(
                torch.empty(parameter.shape).uniform_(-bound, bound, generator=random)
            )
    return adapted


def lora_parameters(clip: Clip) -> dict[str, Tensor]:
    return {name: value for name, value in clip.model.named_parameters() if "lora_" in name}


@torch.no_grad()
def export_clip(clip: Clip, adapted: Any, folder: Path) -> None:
    """Write what open_clip loads as `local-dir:`, and the peft adapter in `adapter/`.

    The adapters are merged into the published weights, not the rounded copy that training used.
    """
    state = {name: _smallest(tensor) for name, tensor in clip.weights.tensors()}
    for name, layer in clip.model.named_modules():
        if isinstance(layer, LoraLayer):
            attention, projection = name.rsplit(".", 1)
            fused = state[f"{attention}.in_proj_weight"].to(torch.float32, copy=True)
            delta: Tensor = layer.get_delta_weight("default")  # pyright: ignore
            fused.chunk(3)[PROJECTIONS.index(projection)].add_(delta.cpu())
            state[f"{attention}.in_proj_weight"] = fused
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, folder / WEIGHTS_FILE)
    config = {"model_cfg": clip.weights.model_cfg, "preprocess_cfg": clip.weights.preprocess_cfg}
    write_json(folder / CONFIG_FILE, config)
    adapted.save_pretrained(folder / "adapter")
    (folder / "adapter" / "README.md").unlink(missing_ok=True)  # peft's blank model card


def _smallest(tensor: Tensor) -> Tensor:
    """In float16 if that loses nothing, as with most of OpenAI's weights."""
    return tensor.half() if tensor.half().to(tensor.dtype).equal(tensor) else tensor
