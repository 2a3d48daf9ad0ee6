"""Find an open_clip model's configuration and weights, without loading it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import open_clip
import torch
from open_clip import factory
from open_clip.transform import PreprocessCfg, merge_preprocess_dict
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from safetensors import safe_open
from torch import Tensor

from .errors import UserError
from .images import Preprocess
from .storage import read_json

CONFIG_FILE = "open_clip_config.json"
WEIGHTS_FILE = "open_clip_model.safetensors"


@dataclass(frozen=True)
class ClipWeights:
    """What `open_clip_config.json` holds for a model, and its checkpoint on this machine.

    `origin` is what `find_weights` takes to find them again, from any working directory.
    """

    model_cfg: dict[str, Any]
    preprocess_cfg: dict[str, Any]
    checkpoint: Path
    origin: tuple[str, str]

    @property
    def preprocess(self) -> Preprocess:
        size, given = self.model_cfg["vision_cfg"].get("image_size", 224), self.preprocess_cfg
        squash, mean, std = given["resize_mode"] == "squash", given["mean"], given["std"]
        return Preprocess(size, size, squash, given["interpolation"], tuple(mean), tuple(std))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The published weights by open_clip's names, with one in memory at a time if possible."""
        model = empty_clip(self.model_cfg)
        shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
        if self.checkpoint.suffix == ".safetensors":
            with safe_open(self.checkpoint, "pt", backend="pread") as file:
                if {name: file.get_slice(name).get_shape() for name in file.keys()} == shapes:  # noqa: SIM118
                    yield from ((name, file.get_tensor(name)) for name in shapes)
                    return
        # open_clip converts other layouts as it loads them.
        open_clip.load_checkpoint(model.to_empty(device="cpu"), str(self.checkpoint))
        yield from model.state_dict().items()


def find_weights(model: str, pretrained: str) -> ClipWeights:
    """Resolve a built-in name with a tag or file, `hf-hub:REPO` or `local-dir:FOLDER`."""
    schema, place = factory.parse_model_name(model)
    try:
        if schema == "local-dir":
            config = read_json(Path(place) / CONFIG_FILE)
            empty_clip(config["model_cfg"])
            model = f"local-dir:{Path(place).absolute()}"
            checkpoint = factory._find_checkpoint_in_dir(Path(place))
        elif schema == "hf-hub":
            config = factory._get_hf_config(place)
            empty_clip(config["model_cfg"])
            checkpoint = factory.download_pretrained_from_hf(place)
        else:
            if Path(pretrained).is_file():
                pretrained = str(Path(pretrained).absolute())
            config, checkpoint = _find_built_in(place.replace("/", "-"), pretrained)
    except (OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"Could not get the weights of {model} ({cause}): check the name and the network."
        ) from error
    if not checkpoint:
        raise UserError(f"{model} holds no weights: put {WEIGHTS_FILE} there.")
    preprocess = merge_preprocess_dict(asdict(PreprocessCfg()), config.get("preprocess_cfg", {}))
    preprocess["size"] = config["model_cfg"]["vision_cfg"].get("image_size", 224)
    return ClipWeights(config["model_cfg"], preprocess, Path(checkpoint), (model, pretrained))


def empty_clip(model_cfg: dict[str, Any]) -> Any:
    """The model with no weights. It is refused if its towers are not ones that we can cut."""
    options = [*model_cfg.get("vision_cfg", {}), *model_cfg.get("text_cfg", {})]
    if not any(option.startswith(("timm_", "hf_", "tokenizer_")) for option in options):
        with suppress(TypeError, ValueError), torch.device("meta"):
            if _is_plain_vit(model := open_clip.CLIP(**model_cfg)):
                return model
    raise UserError(
        "clip.model must be a CLIP with open_clip's own ViT, causal text tower and tokenizer, "
        "such as ViT-B-32, ViT-B-16 or ViT-L-14."
    )


def _find_built_in(model: str, pretrained: str) -> tuple[dict[str, Any], str]:
    model_cfg = open_clip.get_model_config(model)
    if model_cfg is None:
        raise UserError(f"open_clip has no model {model!r}: see open_clip.list_models().")
    empty_clip(model_cfg)
    if Path(pretrained).is_file():
        return {"model_cfg": model_cfg}, pretrained
    tag = open_clip.get_pretrained_cfg(model, pretrained)
    if not tag:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(model))
        raise UserError(
            f"{model} has no weights {pretrained!r}: set clip.pretrained to one of {tags}."
        )
    # The weights decide the activation: with the wrong one, embeddings are silently wrong.
    model_cfg["quick_gelu"] = tag.get("quick_gelu", False)
    return {"model_cfg": model_cfg, "preprocess_cfg": tag}, open_clip.download_pretrained(tag)


def _is_plain_vit(model: Any) -> bool:
    visual = model.visual
    return (
        isinstance(visual, VisionTransformer)
        and visual.attn_pool is None
        and visual.pool_type == "tok"
        and model.text_pool_type == "argmax"
        and model.attn_mask is not None
        and isinstance(model.text_projection, Tensor)
        and isinstance(visual.transformer.resblocks[0], ResidualAttentionBlock)
        and isinstance(model.transformer.resblocks[0], ResidualAttentionBlock)
    )
