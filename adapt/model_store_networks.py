"""The part of a model folder that holds a network other than CLIP."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from ..core.compute import Compute
from ..core.errors import UserError
from ..core.images import Preprocess
from ..core.network import Network, create_timm, probe_pixels, timm_preprocess
from ..core.settings import Settings
from ..core.storage import replacing, write_json
from .architectures import Blueprint, behead, build, private_copy, take_apart, timm_config
from .classifier import Classifier

log = logging.getLogger(__name__)

WEIGHTS_FILE = "model.safetensors"


def pretrained_body(arch: str, outputs: int) -> tuple[nn.Module, Preprocess, int]:
    """A pretrained timm model without its head, its preprocessing, and its embeddings' width."""
    network = create_timm(arch, num_classes=outputs)
    preprocess = timm_preprocess(network)
    body: Any = take_apart(network, "timm", timm_config(network), preprocess.size)[0]
    if not body.blueprint.head:  # Two heads, as in distilled DeiT: only timm can remove them.
        network = create_timm(arch, num_classes=0).eval()
        body = behead(network, Blueprint("timm", timm_config(network)))
    return body, preprocess, body.requires_grad_(False)(probe_pixels(preprocess.size)).shape[1]


def cut_for_training(body: nn.Module, preprocess: Preprocess, settings: Settings) -> Network:
    """Cut at `student.depth` or, where there are no such blocks, before the last Linear."""
    depth, compute = settings.student.depth, Compute.choose(settings)
    try:
        return Network(body, preprocess, compute, None if depth == "all" else depth)
    except UserError as error:
        log.warning("%s Only its last Linear is trained now.", error)
        return Network(body, preprocess, compute, 0)


def save_network(classifier: Classifier, folder: Path) -> dict[str, Any]:
    """Write the weights, a timm model's in timm's own layout. Returns what builds it again."""
    body: Any = classifier.backbone.module
    blueprint: Blueprint = body.blueprint
    state = body.state_dict()
    if blueprint.kind == "timm" and blueprint.head:
        config = _config_for_timm(blueprint, classifier)
        write_json(folder / "config.json", config)
        weight, bias = classifier.head.weight, classifier.head.bias
        shape = (*weight.shape, 1, 1) if blueprint.convolutional else weight.shape
        state |= {f"{blueprint.head}.weight": weight.view(shape), f"{blueprint.head}.bias": bias}
    write_tensors(state, folder / WEIGHTS_FILE)
    return asdict(blueprint)


def load_network(
    folder: Path,
    record: dict[str, Any],
    settings: Settings,
    training: bool,
    module: nn.Module | None,
) -> Network:
    blueprint = Blueprint(*(record[key] for key in ("kind", "config", "head", "convolutional")))
    if module is not None and blueprint.kind == "custom":
        network = private_copy(module)
    else:
        network = build(blueprint.kind, blueprint.config)
    state = read_tensors(folder / WEIGHTS_FILE)
    try:
        body = behead(network, blueprint)
        body.load_state_dict({key: state[key] for key in body.state_dict()})
    except (AttributeError, KeyError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"The weights in {folder} do not fit its network ({cause}).") from error
    given = record["preprocess"]
    preprocess = Preprocess(**given | {"mean": tuple(given["mean"]), "std": tuple(given["std"])})
    if training:
        return cut_for_training(body, preprocess, settings)
    # With every layer trained there is no cached trunk to find, and a frozen network runs faster.
    return Network(body, preprocess, Compute.choose(settings), record["depth"] or 0)


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    separate = {name: one.detach().cpu().contiguous().clone() for name, one in tensors.items()}
    with replacing(path) as temporary:
        temporary.write_bytes(save(separate, metadata={"format": "pt"}))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path} is missing or damaged ({error}): restore it or make it again."
        ) from error


def _config_for_timm(blueprint: Blueprint, classifier: Classifier) -> dict[str, Any]:
    preprocess, labels = classifier.backbone.preprocess, classifier.labels
    published = blueprint.config["pretrained_cfg"].items()
    inputs = {key: value for key, value in published if not key.startswith("test_")} | {
        "num_classes": len(labels),
        "input_size": (3, preprocess.size, preprocess.size),
        "crop_pct": preprocess.size / preprocess.resize,
        "crop_mode": "squash" if preprocess.squash else "center",
        "interpolation": preprocess.interpolation,
        "mean": preprocess.mean,
        "std": preprocess.std,
    }
    return blueprint.config | {
        "num_classes": len(labels),
        "label_names": labels,
        "pretrained_cfg": inputs,
    }
