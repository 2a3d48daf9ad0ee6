"""The kinds of argument that the public functions share."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from ..core.classes import Classes, read_classes
from ..core.settings import Settings, resolve_settings
from ..core.sources import Images, one_or_several

PathArgument = str | PathLike[str]
ImagesArgument = PathArgument | Sequence[PathArgument]
"""A folder, a list file or a shard, or several of them."""
ClassesArgument = str | Path | Sequence[str] | None
"""A file with a name per line, names separated by commas, or a sequence of names."""
SettingsArgument = Mapping[str, Any] | Settings | None


class Setting(NamedTuple):
    key: str
    default: Any
    description: str


def settings(recipe: str = "fast") -> list[Setting]:
    """Every setting, with its default under `recipe`."""
    return list(_describe(resolve_settings({"recipe": recipe}), ""))


def as_path(given: PathArgument) -> Path:
    return Path(given).expanduser()


def as_images(given: ImagesArgument) -> Images:
    return one_or_several(map(as_path, [given] if isinstance(given, str | PathLike) else given))


def as_classes(given: ClassesArgument) -> Classes | None:
    return None if given is None else read_classes(given)


def as_settings(given: SettingsArgument) -> Settings:
    return given if isinstance(given, Settings) else resolve_settings(given or {})


def _describe(section: BaseModel, prefix: str) -> Iterator[Setting]:
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, BaseModel):
            yield from _describe(value, f"{prefix}{name}.")
        else:
            yield Setting(prefix + name, value, " ".join((field.description or "").split()))
