"""Take any network apart into a body and its last Linear, and build that body again from JSON."""

import copy
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import timm
import torch
from timm.models import filter_pretrained_cfg, get_model_args
from torch import Tensor, nn

from ..core.backbone import weights_key
from ..core.errors import UserError
from ..core.images import Preprocess
from ..core.network import Headless, probe_pixels
from ..core.storage import key_of
from .classifier import linear_head

Kind = Literal["timm", "shot", "torchvision", "transformers", "custom"]

_lent: dict[str, nn.Module] = {}
"""Callers' own networks. Their code cannot be stored, so stages in this process find it here."""


@dataclass(frozen=True)
class Blueprint:
    """What builds a network, and where its head was. A body carries one as `body.blueprint`.

    `head` is empty if the outputs do not come from one layer; the body then keeps every layer.
    """

    kind: Kind
    config: dict[str, Any]
    head: str = ""
    convolutional: bool = False


class Source(NamedTuple):
    """A whole trained network, what builds it, and its outputs' `names` if it has any."""

    network: nn.Module
    kind: Kind
    config: dict[str, Any]
    preprocess: Preprocess
    names: list[str] | None = None


def build(kind: Kind, config: dict[str, Any]) -> Any:
    """The whole network, with random weights."""
    if kind == "custom":
        if config["key"] not in _lent:
            raise UserError(
                f"This model is built on your own {config['name']}, whose code is not stored: "
                "from Python, pass one as `module`."
            )
        return private_copy(_lent[config["key"]])
    if kind == "torchvision":
        from torchvision.models import get_model

        return get_model(config["architecture"], num_classes=config["num_classes"])
    if kind == "transformers":
        from transformers import AutoModelForImageClassification as Auto

        return Auto.from_config(transformers_config(config), trust_remote_code=False).float()
    return _build_shot(config) if kind == "shot" else _build_timm(config)


def timm_config(network: Any) -> dict[str, Any]:
    """The `config.json` that builds a timm model again."""
    published = filter_pretrained_cfg(network.pretrained_cfg, remove_source=True)
    stale = ("label_names", "label_descriptions", "label_offset", "custom_load", "state_dict")
    kept = {key: value for key, value in published.items() if key not in stale}
    arguments = get_model_args(network)
    arguments.pop("num_classes", None)
    return {
        "architecture": kept.pop("architecture"),
        "num_classes": network.num_classes,
        "model_args": arguments,
        "pretrained_cfg": kept,
    }


def transformers_config(config: dict[str, Any]) -> Any:
    """A `config.json` as an object, without the options that can name code to fetch and run."""
    from transformers import AutoConfig

    unsafe = re.compile("^_|implementation|auto_map|quantization")
    return AutoConfig.for_model(**{k: v for k, v in config.items() if not unsafe.search(k)})


@torch.no_grad()
def lend(network: nn.Module, size: int) -> dict[str, Any]:
    """Keep a copy of a caller's network for `build`, under a key that an edit to it changes."""
    outputs = _scores(network, probe_pixels(size))
    key = key_of(repr(network), weights_key([outputs, *network.state_dict().values()]))
    _lent[key] = private_copy(network)
    return {"name": type(network).__name__, "key": key}


def private_copy(network: nn.Module) -> nn.Module:
    """A float32 copy on the CPU, ready for inference. The original is left as it was."""
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        network = network.module
    network = getattr(network, "_orig_mod", network)
    # `weight_norm` leaves computed tensors on its layer, which `deepcopy` refuses.
    held = (value for layer in network.modules() for value in vars(layer).values())
    computed = {id(one): one.detach().clone() for one in held if isinstance(one, Tensor)}
    return copy.deepcopy(network, computed).cpu().float().eval()


@torch.no_grad()
def take_apart(
    network: nn.Module, kind: Kind, config: dict[str, Any], size: int
) -> tuple[nn.Module, nn.Linear]:
    """The body and the head of `network`, which is consumed. `size` is the side of its input."""
    name, width = _find_head(network.eval(), probe_pixels(size))
    if not name:
        return behead(network, Blueprint(kind, config)), linear_head(torch.eye(width))
    layer: Any = network.get_submodule(name)
    blueprint = Blueprint(kind, config, name, isinstance(layer, nn.Conv2d))
    return behead(network, blueprint), linear_head(layer.weight.flatten(1), layer.bias)


def behead(network: nn.Module, blueprint: Blueprint) -> nn.Module:
    """`network` without its head, so that it gives embeddings."""
    if blueprint.kind in ("timm", "shot"):  # These stay unwrapped, to be cut between blocks.
        body: Any = network
        if blueprint.head:
            network.set_submodule(blueprint.head, nn.Identity())
    else:
        body = Headless(network, blueprint.head, note=key_of(blueprint.config))
    body.blueprint = blueprint
    return body


def _build_timm(config: dict[str, Any]) -> Any:
    return timm.create_model(
        config["architecture"],
        pretrained_cfg=config["pretrained_cfg"],
        num_classes=config["num_classes"],
        **config["model_args"],
    )


def _build_shot(config: dict[str, Any]) -> nn.Module:
    """SHOT's and ProDe's source model: a ResNet, a bottleneck with batch norm, and a Linear."""
    network: Any = timm.create_model(config["architecture"], num_classes=0)
    width = config["bottleneck"]
    network.fc = nn.Sequential(
        nn.Linear(network.num_features, width),
        nn.BatchNorm1d(width),
        nn.Linear(width, config["num_classes"]),
    )
    return network


def _find_head(network: nn.Module, probe: Tensor) -> tuple[str, int]:
    """The name of the layer whose outputs, or their softmax, the network returns; and how many."""
    names = {m: name for name, m in network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    calls: list[tuple[Any, int, Tensor]] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((layer, inputs[0].numel(), output.flatten(1).clone()))

    hooks = [layer.register_forward_hook(record) for layer in names]
    scores = _scores(network, probe)
    for hook in hooks:
        hook.remove()
    for layer, inputs, logits in reversed(calls):
        alone = inputs == layer.weight[0].numel() and logits.shape == scores.shape
        forms = (logits, logits.softmax(1), logits.log_softmax(1))
        if alone and any(torch.allclose(scores, form, atol=1e-6) for form in forms):
            return names[layer], scores.shape[1]
    return "", scores.shape[1]


def _scores(network: nn.Module, probe: Tensor) -> Tensor:
    try:
        output = network(probe)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"The model does not take RGB images of {probe.shape[-1]} pixels a side "
            f"({str(error).partition(chr(10))[0]}): set student.size."
        ) from error
    scores = getattr(output, "logits", output)
    if not isinstance(scores, Tensor) or scores.ndim != 2:
        raise UserError("A source model must return one tensor of class scores [images, classes].")
    return scores
