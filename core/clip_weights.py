"""Find an open_clip model's configuration and weights, without building it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import open_clip
from open_clip import factory
from open_clip.transform import PreprocessCfg, merge_preprocess_dict

from .errors import UserError
from .images import Preprocess
from .storage import read_json

CONFIG_FILE = "open_clip_config.json"
WEIGHTS_FILE = "open_clip_model.safetensors"


@dataclass(frozen=True)
class ClipWeights:
    """What `open_clip_config.json` holds for a model, and its checkpoint on this machine."""

    model_cfg: dict[str, Any]
    preprocess_cfg: dict[str, Any]
    checkpoint: Path

    @property
    def preprocess(self) -> Preprocess:
        size, given = self.model_cfg["vision_cfg"].get("image_size", 224), self.preprocess_cfg
        squash, mean, std = given["resize_mode"] == "squash", given["mean"], given["std"]
        return Preprocess(size, size, squash, given["interpolation"], tuple(mean), tuple(std))


def find_weights(model: str, pretrained: str) -> ClipWeights:
    """Resolve a built-in name with a tag or file, `hf-hub:REPO` or `local-dir:FOLDER`."""
    schema, place = factory.parse_model_name(model)
    try:
        if schema == "local-dir":
            config = read_json(Path(place) / CONFIG_FILE)
            checkpoint = factory._find_checkpoint_in_dir(Path(place))
        elif schema == "hf-hub":
            config = factory._get_hf_config(place)
            checkpoint = factory.download_pretrained_from_hf(place)
        else:
            config, checkpoint = _find_built_in(place.replace("/", "-"), pretrained)
    except (OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"Could not get the weights of {model} ({cause}): check the name and the network.") from error  # fmt: skip
    if not checkpoint:
        raise UserError(f"{model} holds no weights: put {WEIGHTS_FILE} there.")
    preprocess = merge_preprocess_dict(asdict(PreprocessCfg()), config.get("preprocess_cfg", {}))
    preprocess["size"] = config["model_cfg"]["vision_cfg"].get("image_size", 224)
    return ClipWeights(config["model_cfg"], preprocess, Path(checkpoint))


def _find_built_in(model: str, pretrained: str) -> tuple[dict[str, Any], str]:
    model_cfg = open_clip.get_model_config(model)
    if model_cfg is None:
        raise UserError(f"open_clip has no model {model!r}: see open_clip.list_models().")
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
