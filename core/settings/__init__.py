"""Every setting, defined once for `--set`, the TOML file, Python and the Prefect UI's form."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from ..errors import UserError
from .base import Section
from .learning import DistillSettings, FinetuneSettings, RefineSettings, SourceSettings
from .models import ClipSettings, StudentSettings
from .operation import PublishSettings
from .pool import DownloadSettings, IndexSettings
from .retrieval import RetrievalSettings


class Settings(Section):
    """A run's settings. Build them with `resolve_settings`, which applies the recipe."""

    recipe: Literal["fast", "paper"] = "fast"
    """The set of values to start from."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds every random choice."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N`, `mps`, or `auto` for the best one present."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` is mixed precision on CUDA and on CPUs with bfloat16 instructions."""
    open_set: bool = False
    """Label images of none of the classes `unknown`."""
    max_images: PositiveInt = 10_000
    """Past this many target images, learn from a sample; all of them are still predicted."""
    cache_gb: PositiveFloat = 20.0
    """After a run, the least recently used cached features beyond this size are deleted."""

    clip: ClipSettings = ClipSettings()
    student: StudentSettings = StudentSettings()
    index: IndexSettings = IndexSettings()
    download: DownloadSettings = DownloadSettings()
    retrieval: RetrievalSettings = RetrievalSettings()
    refine: RefineSettings = RefineSettings()
    finetune: FinetuneSettings = FinetuneSettings()
    distill: DistillSettings = DistillSettings()
    source: SourceSettings = SourceSettings()
    publish: PublishSettings = PublishSettings()


RECIPES: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": {
        "student.depth": "all",
        "refine.enabled": False,
        "refine.holdout": 0,
        "finetune.depth": "all",
        "finetune.learning_rate": 2e-4,
        "finetune.token_share": 1.0,
        "finetune.fit_head": False,
        "finetune.augment": True,
        "distill.min_steps": 0,
        "distill.learning_rate": 1e-3,
        "distill.centre": False,
        "distill.student_weight": 1.0,
        "distill.source_weight": 1.0,
        "distill.source_logits": "pairs",
        "distill.prompt": "batch",
        "distill.augment": True,
        "source.epochs": 100,
        "source.learning_rate": 1e-2,
    },
}


def resolve_settings(*layers: Mapping[str, Any]) -> Settings:
    """The recipe's values under each of `layers` in turn. Keys may be dotted or nested."""
    chosen = {key: value for layer in layers for key, value in flatten(layer)}
    known = dict(flatten(Settings().model_dump()))
    nested: dict[str, Any] = {}
    for key, value in (RECIPES.get(str(chosen.get("recipe")), {}) | chosen).items():
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            fix = f"did you mean {close[0]}?" if close else "`domainbridge settings` lists them."
            raise UserError(f"Unknown setting {key!r}: {fix}")
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Settings.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        raise UserError(
            f"Setting {key} cannot be {problem['input']!r}: {problem['msg']}."
        ) from None


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Read `KEY=VALUE` strings. A value is TOML where it parses as TOML, and otherwise text."""
    values = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UserError(f"--set {assignment} has no value: write KEY=VALUE.")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested tables as dotted keys."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
