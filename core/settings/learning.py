"""Settings for label refinement, fine-tuning and distillation."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from .base import Section


class RefineSettings(Section):
    """Label refinement over a neighbour graph of the target images."""

    enabled: bool = True
    """Refine the teachers' labels and estimate the class prior; or else take CLIP's as given."""
    backbone: str = "vit_small_patch14_dinov2.lvd142m"
    """An extra timm model whose features join the graph, or `none`."""
    neighbours: PositiveInt = 10
    """The most neighbours that an image has."""
    spread: float = Field(default=0.8, gt=0, lt=1)
    """How far an image's label follows its neighbours'."""
    holdout: float = Field(default=0.15, ge=0, le=0.5)
    """The share of images kept from training until the candidate models have been compared."""


class FinetuneSettings(Section):
    """LoRA fine-tuning of CLIP (PDB)."""

    enabled: bool = True
    """Fine-tune CLIP; otherwise the student learns from CLIP as it comes."""
    depth: PositiveInt | Literal["all"] = 2
    """How many of the last blocks of both towers get LoRA."""
    rank: PositiveInt = 8
    """LoRA's rank, and its `lora_alpha`."""
    epochs: PositiveInt = 3
    """Passes over the target images, shared out among the auxiliary sets in order of α."""
    batch_size: PositiveInt = 32
    """The most target images, and auxiliary images, in a step."""
    learning_rate: PositiveFloat = 2e-3
    """Adam's peak rate."""
    gce_q: float = Field(default=0.7, ge=0, le=1)
    """The exponent of the generalised cross-entropy on auxiliary images; 0 is the plain one."""
    target_weight: NonNegativeFloat = 1.0
    """The weight of the loss on target images; at 0, CLIP learns from auxiliary images alone."""
    token_share: float = Field(default=0.5, gt=0, le=1)
    """The share of an image's patches, drawn anew each time, that the tail sees in training."""
    fit_head: bool = True
    """After LoRA, fit the class vectors to the refined labels."""
    augment: bool = False
    """Crop and flip at random. Nothing can be cached then."""


class DistillSettings(Section):
    """Distillation with proxy denoising (ProDe)."""

    enabled: bool = True
    """Distil a student."""
    epochs: PositiveInt = 15
    """Passes over the target images."""
    min_steps: int = Field(default=500, ge=0)
    """A small folder gets more epochs, to reach this many steps."""
    batch_size: int = Field(default=64, ge=2)
    """Images in a step."""
    learning_rate: PositiveFloat = 0.3
    """SGD's starting rate for the head."""
    body_learning_rate: PositiveFloat = 1e-3
    """The starting rate of the blocks that `student.depth` trains."""
    centre: bool = True
    """Let the head learn only from how images differ, so that it leaves absent classes alone."""
    student_weight: NonNegativeFloat = 0.1
    """Eq. 5's ω on the student's logits."""
    source_weight: NonNegativeFloat = 0.02
    """Eq. 5's ω on the source model's logits. With both at 0 there is no denoising."""
    source_logits: Literal["plain", "pairs"] = "plain"
    """`pairs` takes them in training mode with batches of two, as the authors' code does."""
    label_weight: NonNegativeFloat = 4.0
    """The weight of the refined labels' logarithm in the teacher's logits."""
    agreement: Literal["mi", "kl"] = "mi"
    """What binds the student to the teacher: mutual information, or KL divergence."""
    alpha: NonNegativeFloat = 1.0
    """Eq. 6's weight of that term and of the balance term."""
    beta: NonNegativeFloat = 0.4
    """Eq. 6's weight of the pseudo-label term."""
    gamma: NonNegativeFloat = 1.0
    """Eq. 6's weight of the balance term."""
    prompt: Literal["epoch", "batch", "off"] = "epoch"
    """How often the teacher's prompt takes a learning step."""
    augment: bool = False
    """Crop and flip at random. Nothing can be cached then."""


class SourceSettings(Section):
    """Training a source model on labelled images."""

    epochs: PositiveInt = 20
    """Passes over the labelled images."""
    learning_rate: PositiveFloat = 0.02
    """SGD's starting rate for the head. The other settings of training are `distill`'s."""
    smoothing: float = Field(default=0.1, ge=0, lt=1)
    """Label smoothing."""
    validation: float = Field(default=0.1, ge=0, le=0.5)
    """The share of each class that is kept from training, to report accuracy on."""
