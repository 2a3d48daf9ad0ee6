"""The pretrained networks that a run starts from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..core.clip import load_clip
from ..core.compute import Compute
from ..core.network import Network, create_timm, timm_preprocess
from ..core.settings import Settings
from .classifier import Classifier, linear_head
from .model_store_networks import cut_for_training, pretrained_body

VIEW_SIDE = 224


def zero_shot(
    labels: Sequence[str], phrases: Sequence[Sequence[str]], settings: Settings
) -> Classifier:
    """CLIP as it comes, with each label's `phrases` set into `clip.prompt`."""
    clip = load_clip(settings)
    vectors = clip.class_vectors(phrases, [settings.clip.prompt])
    return Classifier(clip, linear_head(clip.scale * vectors), labels)


def blank_student(labels: Sequence[str], settings: Settings) -> Classifier:
    """`student.arch` under a head of zeros. It sees the whole square: objects often fill it."""
    body, usual, width = pretrained_body(settings.student.arch, len(labels))
    backbone = cut_for_training(body, replace(usual, resize=usual.size), settings)
    return Classifier(backbone, linear_head(torch.zeros(len(labels), width)), labels)


def graph_backbone(settings: Settings) -> Network:
    """`refine.backbone`, at no more than `VIEW_SIDE` pixels if it can take another size."""
    module: Any = create_timm(settings.refine.backbone, num_classes=0)
    preprocess = timm_preprocess(module)
    side = preprocess.size
    if side > VIEW_SIDE and hasattr(module, "set_input_size"):
        side = VIEW_SIDE
        module.set_input_size(img_size=(side, side))
    return Network(module, replace(preprocess, size=side, resize=side), Compute.choose(settings), 0)
