"""The pretrained networks that a run starts from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..core.compute import Compute
from ..core.network import Network, create_timm, timm_preprocess
from ..core.settings import Settings
from .classifier import Classifier
from .model_store import new_student

VIEW_SIDE = 224


def blank_student(labels: Sequence[str], settings: Settings) -> Classifier:
    """`student.arch` under a head of zeros. It sees the whole square: objects often fill it."""
    student = new_student(labels, settings)
    given = student.backbone.preprocess
    student.backbone.preprocess = replace(given, resize=given.size)
    return student


def graph_backbone(settings: Settings) -> Network:
    """`refine.backbone`, at no more than `VIEW_SIDE` pixels if it can take another size."""
    module: Any = create_timm(settings.refine.backbone, num_classes=0)
    preprocess = timm_preprocess(module)
    side = preprocess.size
    if side > VIEW_SIDE and hasattr(module, "set_input_size"):
        side = VIEW_SIDE
        module.set_input_size(img_size=(side, side))
    return Network(module, replace(preprocess, size=side, resize=side), Compute.choose(settings), 0)
