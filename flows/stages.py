"""The stages of the DAG, and what each one's output depends on."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, get_args

from ..core.settings import Settings, flatten
from ..core.storage import digest, key_of
from .files import files_under

Step = Literal["index", "build-aux", "finetune", "distill"]
STEPS: tuple[Step, ...] = get_args(Step)
"""The boxes of the diagram: where a run can stop, and what it can be told to redo."""

_NEVER_READ = ("recipe", "cache_gb", "publish", "source")
_POOL = ("index", "download", "retrieval")
_RETRIEVAL_CODE = ("core", "index", "retrieval")
_ALL_CODE = (*_RETRIEVAL_CODE, "adapt")


@dataclass(frozen=True)
class Stage:
    """A stored part of a step. It reads the outputs of all the stages before it.

    Settings are listed by what a stage `ignores`, so that a new one counts until it is listed.
    """

    name: str
    step: Step
    outputs: tuple[str, ...]
    code: tuple[str, ...]
    ignores: tuple[str, ...]

    def recipe_key(self, settings: Settings) -> str:
        """The settings that this stage reads and the source that it can import."""
        values = {
            key: [value, _local_stamps(key, value)]
            for key, value in flatten(settings.model_dump(mode="json"))
            # Every stage cuts CLIP at the depth where it will be trained.
            if key == "finetune.depth" or key.split(".")[0] not in (*_NEVER_READ, *self.ignores)
        }
        return key_of(values, [code_key(package) for package in self.code])


STAGES = {
    stage.name: stage
    for stage in (
        Stage(
            "build-aux",
            "build-aux",
            ("auxiliary",),
            _RETRIEVAL_CODE,
            ("student", "open_set", "finetune", "distill"),
        ),
        Stage("label", "finetune", (), _ALL_CODE, (*_POOL, "finetune", "distill")),
        Stage("finetune", "finetune", ("clip",), _ALL_CODE, (*_POOL, "distill")),
        Stage("distill", "distill", ("student",), _ALL_CODE, _POOL),
        Stage("recommend", "distill", ("predictions.csv", "start"), _ALL_CODE, _POOL),
    )
}


def comes_after(step: Step, other: Step) -> bool:
    return STEPS.index(step) > STEPS.index(other)


@cache
def code_key(package: str) -> str:
    """A package's source. Defaults in `core/settings` are left out: their values are keyed."""
    sources = sorted((Path(__file__).parents[1] / package).glob("*.py"))
    return key_of([digest(source.read_bytes()) for source in sources])


def _local_stamps(key: str, value: object) -> list[tuple[str, int, int]]:
    """Weights that a setting names by path can be replaced under the same name."""
    text = str(value)
    is_file = key.endswith(".pretrained") and os.path.isfile(text)  # noqa: PTH113
    if not (is_file or text.startswith("local-dir:")):
        return []
    files = filter(Path.exists, files_under(Path(text.removeprefix("local-dir:")).resolve()))
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
