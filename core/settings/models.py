"""Settings that name the models."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from .base import Section


class ClipSettings(Section):
    """The teacher."""

    model: str = "ViT-B-32-quickgelu"
    """An open_clip ViT: a built-in name, `hf-hub:REPO` or `local-dir:FOLDER`."""
    pretrained: str = "openai"
    """The open_clip tag or checkpoint file of a built-in name."""
    prompt: Annotated[str, Field(pattern=r"\{\}")] = "a photo of a {}."
    """The text around each class name, which replaces `{}`."""


class StudentSettings(Section):
    """The classifier that is distilled."""

    arch: str = "resnet50.tv_in1k"
    """The timm model to start from when there is no source model."""
    depth: NonNegativeInt | Literal["all"] = 0
    """How many of its last blocks are trained, besides the final Linear."""
