"""Settings that name the models."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat
from pydantic_core import PydanticCustomError

from .base import Section

Side = Annotated[int, Field(ge=8, le=2048)]


def _with_slot(prompt: str) -> str:
    if "{}" not in prompt:
        raise PydanticCustomError("prompt", "put {} where the class name goes")
    return prompt


class ClipSettings(Section):
    """The teacher."""

    model: str = "ViT-B-32-quickgelu"
    """An open_clip ViT: a built-in name, `hf-hub:REPO` or `local-dir:FOLDER`."""
    pretrained: str = "openai"
    """The open_clip tag or checkpoint file of a built-in name."""
    prompt: Annotated[str, AfterValidator(_with_slot)] = "a photo of a {}."
    """The text around each class name, which replaces `{}`."""


class StudentSettings(Section):
    """The classifier that is distilled."""

    arch: str = "resnet50.tv_in1k"
    """The timm model to start from when there is no source model; a bare checkpoint's network."""
    depth: NonNegativeInt | Literal["all"] = 0
    """How many of its last blocks are trained, besides the final Linear."""
    size: Side | None = None
    """A bare checkpoint's input side. This and the next five default to its architecture's."""
    resize: Side | None = None
    """The shorter side of a bare checkpoint's images before the centre is cropped."""
    squash: bool | None = None
    """Whether a bare checkpoint's images are resized to a square, whatever their shape."""
    interpolation: Literal["bilinear", "bicubic"] | None = None
    """How a bare checkpoint's images are resized."""
    mean: tuple[float, float, float] | None = None
    """What a bare checkpoint subtracts from red, green and blue, which run from 0 to 1."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """What a bare checkpoint then divides them by."""
