"""Settings for label refinement, fine-tuning and distillation."""

from typing import Literal

from pydantic import PositiveInt

from .base import Section


class RefineSettings(Section):
    """Label refinement over a neighbour graph of the target images."""

    enabled: bool = True
    backbone: str = "vit_small_patch14_dinov2.lvd142m"


class FinetuneSettings(Section):
    """LoRA fine-tuning of CLIP (PDB)."""

    enabled: bool = True
    depth: PositiveInt | Literal["all"] = 2


class DistillSettings(Section):
    """Distillation with proxy denoising (ProDe)."""

    enabled: bool = True


class SourceSettings(Section):
    """Training a source model on labelled images."""
