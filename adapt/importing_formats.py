"""Read each kind of source model that users have into a `Classifier`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..core.classes import UNKNOWN, Classes, match_key
from ..core.compute import Compute
from ..core.errors import UserError
from ..core.images import Preprocess
from ..core.network import Network, create_timm, timm_preprocess
from ..core.settings import Settings
from ..core.storage import read_json
from .architectures import Source, build, lend, private_copy, take_apart, timm_config
from .classifier import Classifier, linear_head
from .importing import SHOT_FILES
from .importing_checkpoints import read_checkpoint, read_shot, with_settings
from .importing_classes import match_outputs
from .model_store import is_model_folder, load_classifier, read_record


def read_source(given: Path | nn.Module, classes: Classes | None, settings: Settings) -> Classifier:
    """The model, with one output for each of `classes` in turn."""
    if isinstance(given, Path) and is_model_folder(given):
        model, names = _read_own(given, classes, settings)
    else:
        source = _read_foreign(given, settings)
        body, head = take_apart(source.network, source.kind, source.config, source.preprocess.size)
        on_cpu = Compute(torch.device("cpu"), torch.float32)
        model = Classifier(Network(body, source.preprocess, on_cpu, None), head, ())
        names = source.names if len(source.names or ()) == head.out_features else None
    outputs = match_outputs(names, model.head.out_features, classes)
    return _select(model, list(outputs.values()), list(outputs))


def _select(model: Classifier, outputs: list[int], labels: list[str]) -> Classifier:
    head = linear_head(model.head.weight[outputs], model.head.bias[outputs])
    return Classifier(model.backbone, head, labels)


def _read_own(
    folder: Path, classes: Classes | None, settings: Settings
) -> tuple[Classifier, list[str]]:
    """One of our folders, without the outputs that an open-set run added."""
    if read_record(folder)["kind"] == "clip":
        raise UserError(
            f"{folder} is a CLIP, which teaches and cannot be a source model: "
            f"use --set clip.model=local-dir:{folder}."
        )
    model = load_classifier(folder, settings)
    if classes is None and model.labels.count(UNKNOWN) == 1:
        raise UserError(
            f"The output {UNKNOWN!r} of {folder} may be a class or an open-set run's: "
            "name the classes with --classes."
        )
    is_class = classes is not None and UNKNOWN in map(match_key, classes.labels)
    kept = [at for at, label in enumerate(model.labels) if is_class or label != UNKNOWN]
    names = [model.labels[at] for at in kept]
    return _select(model, kept, names), names


def _read_foreign(given: Path | nn.Module, settings: Settings) -> Source:
    if isinstance(given, nn.Module):
        return _read_module(private_copy(given), settings)
    if given.is_file():
        return read_checkpoint(given, settings.student)
    if (given / SHOT_FILES[0]).exists():
        return read_shot([given / name for name in SHOT_FILES], settings.student)
    config = read_json(given / "config.json")
    if "model_type" in config:
        from .importing_transformers import read_transformers

        return read_transformers(given, config, settings.student)
    if "architecture" not in config:
        raise UserError(
            f"{given / 'config.json'} describes neither a timm nor a transformers model."
        )
    return _from_timm(create_timm(f"local-dir:{given}"))


def _from_timm(network: Any) -> Source:
    if not network.num_classes:
        raise UserError("This timm model has no classifier: name it as student.arch instead.")
    names = network.pretrained_cfg.get("label_names")
    names = names if isinstance(names, list) else None
    return Source(network, "timm", timm_config(network), timm_preprocess(network), names)


def _read_module(network: Any, settings: Settings) -> Source:
    """A library's unaltered model is stored as such, so that it loads without the caller."""
    library = type(network).__module__.partition(".")[0]
    if library == "transformers":
        from .importing_transformers import from_transformers

        return from_transformers(network, settings.student)
    is_timm = library == "timm" and hasattr(network, "pretrained_cfg")
    own = timm_preprocess(network) if is_timm else Preprocess(resize=256, interpolation="bilinear")
    preprocess = with_settings(own, settings.student)
    if is_timm and _layout(build("timm", timm_config(network))) == _layout(network):
        return _from_timm(network)._replace(preprocess=preprocess)
    return Source(network, "custom", lend(network, preprocess.size), preprocess)


def _layout(network: nn.Module) -> list[str]:
    """The layers, apart from those that matter only in training."""
    leaves = (layer for layer in network.modules() if not list(layer.children()))
    return [repr(layer) for layer in leaves if not repr(layer).startswith(("Drop", "Identity"))]
