"""Bare weights: a timm or torchvision checkpoint, or the three files of SHOT and ProDe."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torchvision import models

from ..core.classes import some_of
from ..core.errors import UserError
from ..core.images import Preprocess
from ..core.network import create_timm, timm_preprocess
from ..core.settings.models import StudentSettings
from .architectures import Source, build, timm_config
from .model_store_networks import read_tensors

State = dict[str, Tensor]

STATE_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net")
PREFIXES = ("module.", "_orig_mod.", "model.")
RESNETS = {(2, False): 18, (6, False): 34, (6, True): 50, (23, True): 101, (36, True): 152}
"""A ResNet's depth, by the blocks in its third stage and whether they are bottlenecks."""
SHOT_PREPROCESS = Preprocess(size=224, resize=256, squash=True, interpolation="bilinear")
_MARK = 37
"""A number of outputs that no hidden layer has, so that the head shows among the weights."""
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]
"""What training scripts save beside the weights: their arguments and their best score."""


def read_checkpoint(path: Path, student: StudentSettings) -> Source:
    """The network `student.arch`, as timm or else as torchvision builds it, with these weights."""
    checkpoint = _load(path)
    state, expected = _state_of(checkpoint, path), {}
    for source in _candidates(student):
        expected = _weights(source.network.state_dict())
        heads = [key for key, tensor in expected.items() if tensor.shape[:1] == (_MARK,)]
        if heads and expected.keys() == _weights(state).keys():
            config = source.config | {"num_classes": len(state[heads[-1]])}
            network = _filled(build(source.kind, config), state, path)
            preprocess = with_settings(source.preprocess, student)
            return Source(network, source.kind, config, preprocess, _names_in(checkpoint))
    extra, lacking = _weights(state).keys() - expected.keys(), expected.keys() - state.keys()
    raise UserError(
        f"{path} is not a {student.arch} classifier (only in the file: {some_of(sorted(extra))}; "
        f"only in that network: {some_of(sorted(lacking))}): name its architecture with --arch."
    )


def read_shot(paths: Sequence[Path], student: StudentSettings) -> Source:
    """`source_F.pt`, `source_B.pt` and `source_C.pt` as one network."""
    features, bottleneck, classifier = (_state_of(_load(path), path) for path in paths)
    blocks = {key.split(".")[1] for key in features if key.startswith("layer3.")}
    try:
        weight = _shot_head(classifier)
        depth = RESNETS[len(blocks), "layer3.0.conv3.weight" in features]
        state = features | {"fc.2.weight": weight, "fc.2.bias": classifier["fc.bias"]}
    except KeyError:
        raise UserError(
            f"{paths[0].parent} is not a ResNet in SHOT's layout: from Python, pass the network."
        ) from None
    for key, tensor in bottleneck.items():
        state[key.replace("bottleneck.", "fc.0.").replace("bn.", "fc.1.")] = tensor
    outputs, width = weight.shape
    config = {"architecture": f"resnet{depth}", "bottleneck": width, "num_classes": outputs}
    network = _filled(build("shot", config), state, paths[0].parent)
    return Source(network, "shot", config, with_settings(SHOT_PREPROCESS, student))


def with_settings(usual: Preprocess, student: StudentSettings) -> Preprocess:
    """`usual` preprocessing, except where the settings say otherwise."""
    given = student.model_dump(exclude={"arch", "depth"}, exclude_none=True)
    size = given.get("size", usual.size)
    preprocess = replace(usual, **{"resize": round(usual.resize * size / usual.size)} | given)
    if preprocess.resize < size:
        raise UserError(f"student.resize is less than the input size, {size}: raise it.")
    return preprocess


def _shot_head(state: State) -> Tensor:
    """Weight normalisation gives each row the direction of v and the length g."""
    if "fc.weight" in state:
        return state["fc.weight"]
    is_old = "fc.weight_g" in state
    length = state["fc.weight_g" if is_old else "fc.parametrizations.weight.original0"]
    direction = state["fc.weight_v" if is_old else "fc.parametrizations.weight.original1"]
    return length * direction / direction.norm(dim=1, keepdim=True)


def _candidates(student: StudentSettings) -> Iterator[Source]:
    name, in_torchvision = student.arch, student.arch in models.list_models(models)
    if timm.is_model(name) or not in_torchvision:
        network: Any = create_timm(name, pretrained=False, num_classes=_MARK)
        config = timm_config(network)
        if student.size and "img_size" in config["model_args"]:
            config["model_args"]["img_size"] = student.size
        yield Source(network, "timm", config, timm_preprocess(network))
    if in_torchvision:
        weights: Any = models.get_model_weights(name)
        usual = next(iter(weights)).transforms()
        sides, resampling = (usual.crop_size[0], usual.resize_size[0]), usual.interpolation.value
        preprocess = Preprocess(*sides, False, resampling, tuple(usual.mean), tuple(usual.std))
        config = {"architecture": name, "num_classes": _MARK}
        yield Source(build("torchvision", config), "torchvision", config, preprocess)


def _load(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return read_tensors(path)
    try:
        with torch.serialization.safe_globals(_PLAIN_DATA):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Bytes that are no pickle can raise nearly anything.
        raise UserError(
            f"{path} is damaged or holds more than weights, and its code is never run: "
            "save it again with torch.save(model.state_dict(), FILE)."
        ) from error


def _state_of(checkpoint: Any, path: Path) -> State:
    if isinstance(checkpoint, Mapping):
        for key in STATE_KEYS:
            if isinstance(checkpoint.get(key), Mapping):
                return _state_of(checkpoint[key], path)
        state = {str(key): one for key, one in checkpoint.items() if isinstance(one, Tensor)}
        if state:
            return _without_prefixes(state)
    raise UserError(f"{path} holds no weights, at the top or under any of {', '.join(STATE_KEYS)}.")


def _without_prefixes(state: State) -> State:
    for prefix in PREFIXES:
        if all(key.startswith(prefix) for key in state):
            return _without_prefixes({key.removeprefix(prefix): one for key, one in state.items()})
    return state


def _weights(state: State) -> State:
    """`state` without batch norm's counters, which older checkpoints lack."""
    return {key: tensor for key, tensor in state.items() if "num_batches_tracked" not in key}


def _filled(network: nn.Module, state: State, path: Path) -> nn.Module:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise UserError(f"{path} does not fit its architecture ({cause}): check --arch.") from error
    return network


def _names_in(checkpoint: Mapping[str, Any]) -> list[str] | None:
    if isinstance(numbers := checkpoint.get("class_to_idx"), Mapping):
        return [str(name) for name in sorted(numbers, key=numbers.__getitem__)]
    names = checkpoint.get("classes", checkpoint.get("class_names"))
    return list(map(str, names)) if isinstance(names, list | tuple) else None
