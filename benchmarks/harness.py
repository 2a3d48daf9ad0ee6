"""Run the product's stages on a case and score the models, remembering finished cases.

The stages are called directly, without Prefect, so that hundreds of runs share one process and one
feature cache. A case's labels reach only `evaluate`, and the drawing of its images.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import typer

from domainbridge.adapt.classifier import Classifier
from domainbridge.adapt.distill import distill
from domainbridge.adapt.evaluate import evaluate
from domainbridge.adapt.finetune import finetune
from domainbridge.adapt.labels import label_target
from domainbridge.adapt.model_store import (
    is_model_folder,
    load_classifier,
    model_fingerprint,
)
from domainbridge.adapt.predictions import Prediction, write_predictions
from domainbridge.adapt.recommend import recommend
from domainbridge.adapt.source import train_source
from domainbridge.adapt.starts import zero_shot
from domainbridge.core.classes import Classes
from domainbridge.core.job import Job
from domainbridge.core.scan import Picture, Scan, scan_images
from domainbridge.core.settings import parse_assignments, resolve_settings
from domainbridge.core.storage import home, key_of, read_json, write_json
from domainbridge.flows.stages import STAGES, code_key
from domainbridge.flows.store import Made, StageStore
from domainbridge.index.build import build_index
from domainbridge.retrieval.build import build_auxiliary

from .measuring import RESULTS

Figures = dict[str, Any]
Pool = Annotated[str | None, typer.Option(help="A pool of captioned images.")]
Set = Annotated[list[str] | None, typer.Option("--set", help="KEY=VALUE, for every run.")]


@dataclass(frozen=True)
class Case:
    """Adapt to `seen`, by default all of `domain`.

    Models are `scored` on those images, and on each of `also`: images and their labelled folder.
    """

    domain: Path
    seen: Sequence[Picture] | None = None
    also: Mapping[str, tuple[Sequence[Picture], Path]] = field(default_factory=dict)
    sources: Sequence[Path] = ()
    pool: str | None = None
    classes: Classes | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    scored: bool = True


@cache
def pictures_of(domain: Path) -> tuple[Picture, ...]:
    return scan_images(domain).pictures


def classes_of(domain: Path) -> Classes:
    return Classes.from_labels(sorted(path.name for path in domain.iterdir() if path.is_dir()))


def domains_in(data: Path) -> list[Path]:
    return sorted(path for path in data.iterdir() if path.is_dir())


class Bench:
    """A named table of results in `benchmarks/results`, under shared `--set` values."""

    def __init__(self, name: str, settings: Mapping[str, Any], results: Path = RESULTS) -> None:
        self.path, self.settings = results / f"{name}.json", settings
        self.rows: dict[str, Figures] = read_json(self.path) if self.path.exists() else {}
        self.work = home() / "benchmarks" / name
        self.store = StageStore(self.work / "stages")

    def measure(self, row: str, case: Case) -> Figures:
        """The figures of a case, which runs unless `row` was measured with this code and inputs."""
        if not self.has(row, key := self.key(case)):
            self.record(row, key, self.run(case))
        return self.rows[row]

    def key(self, case: Case) -> str:
        settings = resolve_settings(self.settings, case.settings)
        images = [picture.digest for picture in case.seen or pictures_of(case.domain)]
        sources = list(map(model_fingerprint, case.sources))
        recipes = [stage.recipe_key(settings) for stage in STAGES.values()]
        return key_of(recipes, images, sources, case.pool, list(case.also))[:12]

    def has(self, row: str, key: str) -> bool:
        return self.rows.get(row, {}).get("key") == key

    def record(self, row: str, key: str, figures: Figures) -> None:
        self.rows[row] = figures | {"key": key}
        write_json(self.path, self.rows)
        print(time.strftime("%X"), row, figures, flush=True)

    def source_model(self, labelled: Path, seed: int = 0) -> Path:
        """A `fast` source model, trained once. `summary.json` names its validation images."""
        settings = resolve_settings(self.settings, {"recipe": "fast", "seed": seed})
        read = settings.model_dump(mode="json", include={"student", "source", "distill", "seed"})
        folder = (
            home()
            / "benchmarks"
            / "sources"
            / key_of(str(labelled.resolve()), read, code_key("adapt"))
        )
        if not (folder / "summary.json").exists():
            write_json(folder / "summary.json", train_source(labelled, settings, folder))
        return folder

    def source_split(self, labelled: Path, seed: int = 0) -> list[Picture]:
        """The images that `source_model` was not trained on."""
        names = set(read_json(self.source_model(labelled, seed) / "summary.json")["validation"])
        return [picture for picture in pictures_of(labelled) if picture.file.name in names]

    def run(self, case: Case) -> Figures:
        settings = resolve_settings(self.settings, case.settings)
        seen = tuple(case.seen or pictures_of(case.domain))
        classes = case.classes or classes_of(case.domain)
        job = Job(Scan(seen, {}), classes, settings, tuple(case.sources))
        made = self._run_stages(job, case.pool)
        folders = {f"source {number}": path for number, path in enumerate(case.sources, start=1)}
        folders |= {
            name: stage.folder / name
            for stage in made.values()
            for name in ("clip", "student", "start")
            if is_model_folder(stage.folder / name)
        }
        models = {name: load_classifier(path, settings) for name, path in folders.items()}
        models["zero-shot"] = zero_shot(classes.labels, classes.phrases, settings)
        score = partial(self._score, models, made["recommend"].summary["recommended"])
        figures = (
            score(seen, case.domain, classes if settings.open_set else None) if case.scored else {}
        )
        figures |= {name: score(*images) for name, images in case.also.items()}
        self.store.prune([path.name for path in self.store.folder.glob("build-aux/*")])
        return figures

    def _run_stages(self, job: Job, pool: str | None) -> dict[str, Made]:
        made: dict[str, Made] = {}
        settings, inputs = job.settings, [job.target.fingerprint, job.classes.phrases]

        def make(stage: str, work: Callable[[Path], None]) -> Path:
            key = key_of(inputs, STAGES[stage].recipe_key(settings))
            inputs.append(key)
            made[stage] = self.store.find(stage, key) or self.store.make(stage, key, work)
            return made[stage].folder

        auxiliary = tuned = distilled = None
        if pool:
            index = build_index(pool, settings)
            inputs.append(pool)
            auxiliary = make("build-aux", partial(build_auxiliary, job, index)) / "auxiliary"
        inputs.append(list(map(str, job.source_models)))
        labels = make("label", partial(label_target, job))
        if settings.finetune.enabled:
            tuned = make("finetune", partial(finetune, job, labels, auxiliary))
        if settings.distill.enabled:
            distilled = make("distill", partial(distill, job, labels, tuned, auxiliary))
        make("recommend", partial(recommend, job, labels, tuned, distilled))
        return made

    def _score(
        self,
        models: Mapping[str, Classifier],
        chosen: str,
        pictures: Sequence[Picture],
        labelled: Path,
        open_set: Classes | None = None,
    ) -> Figures:
        """Each model's accuracy; the chosen one's also on the half that it is surest of."""
        rows = {
            name: predictions(pictures, model.decide(model.embeddings(pictures)))
            for name, model in models.items()
        }
        rows["recommended"] = rows.pop("start", None) or rows[chosen]
        ranked = sorted(rows["recommended"], key=lambda row: -row.confidence)
        rows["confident half"] = ranked[: (len(ranked) + 1) // 2]
        return {"chosen": chosen} | {
            name: self.score(one, labelled, open_set) for name, one in rows.items()
        }

    def score(
        self, rows: Sequence[Prediction], labelled: Path, open_set: Classes | None = None
    ) -> float:
        """Accuracy; or, with the known classes of an `open_set`, its harmonic mean."""
        write_predictions(self.work / "scored.csv", rows)
        found = evaluate(self.work / "scored.csv", labelled, classes=open_set)
        if open_set:
            return round(found.open_set.harmonic_mean, 2) if found.open_set else 0.0
        return round(found.accuracy, 2)


def open_bench(name: str, values: Sequence[str] | None) -> Bench:
    return Bench(name, parse_assignments(values or []))


def predictions(
    pictures: Sequence[Picture], decisions: Sequence[tuple[str, float]]
) -> list[Prediction]:
    return [Prediction(p.file.name, *one) for p, one in zip(pictures, decisions, strict=True)]


def averaged(rows: Sequence[Figures]) -> Figures:
    """The mean of each number that all `rows` have."""
    names = [name for name in rows[0] if all(isinstance(row.get(name), float) for row in rows)]
    return {name: round(mean(row[name] for row in rows), 2) for name in names}
