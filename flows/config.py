"""`domainbridge.toml`: the pool, and the domains to keep current."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal
from zoneinfo import available_timezones

from pydantic import AfterValidator, Field, PositiveInt, StringConstraints, ValidationError

from ..core.classes import Classes, read_classes
from ..core.errors import UserError
from ..core.settings import Settings, flatten, resolve_settings
from ..core.settings.base import Section
from ..core.sources import one_or_several
from ..core.text import read_text
from .request import Request, pool_address

ALL = "all"
BACKSLASHES = "between double quotes, write a path with / and not with a backslash."


def _known_zone(name: str) -> str:
    if name not in available_timezones():
        raise ValueError("use a name such as Europe/Berlin")
    return name


TimeZone = Annotated[str, AfterValidator(_known_zone)]


class Pool(Section):
    source: str = Field(min_length=1)


class Domain(Section):
    images: str | list[str]
    out: str
    classes: str | list[str] | None = None
    source_models: list[str] = Field(default_factory=list)
    schedule: str | None = None
    scheduled_flow: Literal["adapt", "build-aux"] = "adapt"
    timezone: TimeZone | None = None
    settings: dict[str, Any] = Field(default_factory=dict)


class Contents(Section):
    pool: Pool | None = None
    domains: dict[Annotated[str, StringConstraints(pattern=r"^\w[\w-]*$")], Domain] = Field(
        default_factory=dict
    )
    timezone: TimeZone = "UTC"
    jobs: PositiveInt = 1
    settings: dict[str, Any] = Field(default_factory=dict)


class Config:
    """A checked file. The domains' own files are not read until a run asks for them."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))  # noqa: PTH100 (a link's folder is the one meant)
        self.contents = _parse(self.path)
        self.domains = self.contents.domains
        pool = self.contents.pool
        self.pool = pool_address(self._slashed(pool.source), self.path.parent) if pool else None
        self._check()

    def names(self, domain: str) -> list[str]:
        if domain != ALL and domain not in self.domains:
            raise UserError(
                f"{self.path} has no domain {domain!r}: add it, or deploy the file again."
            )
        return list(self.domains) if domain == ALL else [domain]

    def settings(self, name: str, overrides: Mapping[str, Any]) -> Settings:
        layers = (self.contents.settings, self.domains[name].settings)
        written = [{key: self._anchor(key, value) for key, value in flatten(one)} for one in layers]
        return resolve_settings(*written, overrides)

    def request(self, name: str, overrides: Mapping[str, Any], **options: Any) -> Request:
        domain = self.domains[name]
        return Request(
            name,
            one_or_several(self.images(name)),
            self.locate(domain.out),
            self._classes(domain),
            self.settings(name, overrides),
            self.pool,
            tuple(map(self._path_or_name, domain.source_models)),
            **options,
        )

    def images(self, name: str) -> list[Path]:
        given = self.domains[name].images
        return list(map(self.locate, [given] if isinstance(given, str) else given))

    def locate(self, path: str) -> Path:
        return (self.path.parent / Path(self._slashed(path)).expanduser()).resolve()

    def _slashed(self, path: str) -> str:
        """Backslashes separate folders, whichever system the file was written on."""
        if re.search(r"[\x00-\x1f]", path):
            raise UserError(f"{self.path}: {path!r} holds a control character: {BACKSLASHES}")
        return path.replace("\\", "/")

    def _check(self) -> None:
        if ALL in self.domains:
            raise UserError(f"{self.path}: a domain cannot be called {ALL}, which means every one.")
        writers: dict[Path, str] = {}
        for name, domain in self.domains.items():
            if (other := writers.setdefault(self.locate(domain.out), name)) != name:
                raise UserError(
                    f"{self.path}: {other} and {name} share an `out`: give each its own."
                )
            if domain.scheduled_flow == "build-aux" and not self.pool:
                raise UserError(f"{self.path}: {name} schedules build-aux: add a [pool] for it.")
            self.images(name)
            try:
                self.settings(name, {})
            except UserError as error:
                raise UserError(f"{self.path}, domain {name}: {error}") from None

    def _classes(self, domain: Domain) -> Classes | None:
        given = domain.classes
        if isinstance(given, str) and ("," not in given or self._path_or_name(given) != given):
            return read_classes(self.locate(given))
        return None if given is None else read_classes(given)

    def _path_or_name(self, given: str) -> str:
        return str(self.locate(given)) if os.path.exists(self.locate(given)) else given  # noqa: PTH110

    def _anchor(self, key: str, value: Any) -> Any:
        """Paths within settings start from the file too."""
        if isinstance(value, str) and value.startswith("local-dir:"):
            return f"local-dir:{self.locate(value.removeprefix('local-dir:'))}"
        if isinstance(value, str) and key.endswith(".pretrained") and self.locate(value).is_file():
            return str(self.locate(value))
        return value


def _parse(path: Path) -> Contents:
    if not path.is_file():
        raise UserError(f"There is no config file {path}: write one, or name it with --config.")
    text = read_text(path, "config file")
    try:
        return Contents.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}{_culprit(text, error)}") from None
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling says more.
        problem = min(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        cause = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise UserError(f"{path}: {'.'.join(map(str, problem['loc']))}: {cause}.") from None


def _culprit(text: str, error: tomllib.TOMLDecodeError) -> str:
    """What the error points at, if an editor does not show it for what it is."""
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else ""
    if place and not (letter := line[int(place[2]) - 1 :][:1]).isascii():
        return f": replace the {unicodedata.name(letter, 'character').lower()} there."
    return f": {BACKSLASHES}" if "\\" in line else "."
