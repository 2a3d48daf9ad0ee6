"""Any image network as a `Backbone`: the student's body, or an extra view for the graph."""

import copy
from itertools import pairwise
from typing import Any

import timm
import torch
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from .backbone import Backbone, weights_key
from .compute import Compute
from .errors import UserError
from .images import Preprocess
from .storage import key_of


class Network(Backbone):
    """Wraps `module`, which maps pixels to embeddings and stays in float32.

    The trunk runs on a private copy that is tuned for inference. A tail of some blocks needs a
    timm model; `depth` 0 and None suit any module.
    """

    def __init__(
        self, module: nn.Module, preprocess: Preprocess, compute: Compute, depth: int | None
    ) -> None:
        super().__init__()
        self.preprocess, self.compute, self.depth = preprocess, compute, depth
        self.module: Any = module.eval().requires_grad_(False).to(compute.device)
        probe = probe_pixels(preprocess.size).to(compute.device)
        self._tail_names = _find_tail(self.module, probe, depth) if depth else []
        self._tail = [self.module.get_submodule(name) for name in self._tail_names]
        self._frozen = [] if depth is None else [self._frozen_copy()]  # Listed: not a submodule.

    def trunk(self, pixels: Tensor) -> Tensor:
        if self.depth is None:
            return pixels
        try:
            return self._frozen[0](pixels.to(self.compute.dtype))
        except _ReachedCut as reached:
            return reached.args[0]

    def tail(self, hidden: Tensor) -> Tensor:
        if self.depth is None:
            return self.module(hidden)
        for layer in self._tail:
            hidden = layer(hidden)
        return self.module.forward_head(hidden) if self.depth else hidden

    def tail_parameters(self) -> list[nn.Parameter]:
        layers = [self.module] if self.depth is None else self._tail
        return [parameter for layer in layers for parameter in layer.parameters()]

    def trunk_key(self) -> str:
        tail = tuple(f"{name}." for name in self._tail_names)
        state = {} if self.depth is None else self.module.state_dict()
        tensors = [tensor for name, tensor in state.items() if not name.startswith(tail)]
        return key_of(repr(self.module), self.depth, weights_key(tensors))

    def tail_key(self) -> str:
        return "" if self.depth == 0 else weights_key(self.module.state_dict().values())

    def _frozen_copy(self) -> nn.Module:
        frozen = copy.deepcopy(self.module)
        if isinstance(frozen, timm.models.ResNet):
            _fold_batch_norms(frozen)
        if self._tail_names:
            frozen.get_submodule(self._tail_names[0]).register_forward_pre_hook(_stop_at_cut)
        self.compute.place_frozen(frozen)
        if not isinstance(frozen, Headless):
            for conv in (layer for layer in frozen.modules() if isinstance(layer, nn.Conv2d)):
                conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
        return frozen


class Headless(nn.Module):
    """A network of unknown code, run only as far as its layer `head`, or whole if that is empty.

    It keeps the default memory layout, which `Tensor.view` in such code may rely on. `note` tells
    apart, in cache keys, networks whose layers are alike and whose code is not.
    """

    def __init__(self, network: nn.Module, head: str, note: str) -> None:
        super().__init__()
        self.network, self.note = network, note
        if head:
            network.set_submodule(head, nn.Identity())
            network.get_submodule(head).register_forward_pre_hook(_stop_at_cut)

    def forward(self, pixels: Tensor) -> Tensor:
        try:
            output = self.network(pixels.contiguous())
        except _ReachedCut as reached:
            output = reached.args[0]
        return getattr(output, "logits", output).flatten(1)

    def extra_repr(self) -> str:
        return self.note


def probe_pixels(side: int) -> Tensor:
    """One fixed image [1, 3, side, side], for watching what a network does."""
    return torch.linspace(-1, 1, 3 * side**2).view(1, 3, side, side)


def create_timm(name: str, pretrained: bool = True, **options: Any) -> nn.Module:
    """A timm model: a built-in name, `hf-hub:REPO` or `local-dir:FOLDER`."""
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(
            f"Could not load the timm model {name} ({cause}): check the name and the network."
        ) from error


def timm_preprocess(module: nn.Module) -> Preprocess:
    """The preprocessing that a timm model was published with."""
    config = resolve_model_data_config(module)
    size = config["input_size"][-1]
    return Preprocess(
        size=size,
        resize=max(size, int(size / config["crop_pct"])),
        squash=config["crop_mode"] == "squash",
        interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


class _ReachedCut(Exception):
    """Carries the activations out of a forward pass that has gone far enough."""


def _stop_at_cut(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    raise _ReachedCut(inputs[0])


def _fold_batch_norms(resnet: nn.Module) -> None:
    for parent in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


@torch.no_grad()
def _find_tail(module: Any, probe: Tensor, depth: int) -> list[str]:
    """The names of the last `depth` blocks, and of the layers between them and the head."""
    if hasattr(module, "forward_features") and hasattr(module, "forward_head"):
        calls, features = _trace_layers(module, probe)
        blocks = [at for at, (name, _) in enumerate(calls) if "." in name]
        if len(blocks) >= depth:
            tail = calls[blocks[-depth] :]
            replayed = nn.Sequential(*(module.get_submodule(name) for name, _ in tail))(tail[0][1])
            if replayed.shape == features.shape and torch.allclose(replayed, features, atol=1e-4):
                return [name for name, _ in tail]
    raise UserError(
        f"{type(module).__name__} cannot be cut before its last {depth} blocks: "
        "set student.depth to 0 or all."
    )


def _trace_layers(module: Any, probe: Tensor) -> tuple[list[tuple[str, Tensor]], Tensor]:
    """The top-level layers and the members of containers as they run, each with its input."""
    names = {}
    for name, child in module.named_children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            names |= {member: f"{name}.{key}" for key, member in child.named_children()}
        else:
            names[child] = name
    calls: list[tuple[str, Tensor]] = []

    def record(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        calls.append((names[layer], inputs[0].clone()))

    hooks = [layer.register_forward_pre_hook(record) for layer in names]
    features = module.forward_features(probe)
    for hook in hooks:
        hook.remove()
    return calls, features
