"""The DAG. A task imports its stage, and with it torch, only when it has work to do."""

import gc
from functools import partial
from pathlib import Path

import prefect
from prefect.cache_policies import NO_CACHE

from ..core.settings import Settings
from .artifacts import show_sections, showing_progress
from .guards import check_auxiliary, check_inputs
from .publish import publish_result, tidy
from .report import build_sections
from .result import Outcome, Result
from .run import Run

# Prefect would key a cache by paths. The stage store keys by what is in them.
task = partial(prefect.task, cache_policy=NO_CACHE, persist_result=False)


def run_dag(run: Run) -> Outcome:
    """index → build-aux → finetune → distill, as far as the run goes. Call it within a flow."""
    with run.output.locked(), showing_progress(run.request.name):
        gc.freeze()  # The collection after each stage then skips what the imports made.
        try:
            check_inputs(run)
            return publish(run, _stages(run))
        finally:
            gc.unfreeze()
            tidy(run)


def _stages(run: Run) -> list[Path | None]:
    auxiliary = finetuned = distilled = predictions = None
    if run.request.pool and run.wants("build-aux"):
        with run.timing_index():
            index = build_index(run.request.pool, run.settings, run.request.redo == "index")
        auxiliary = build_auxiliary(run, index)
    if run.wants("label"):
        labels = label_target(run)
        if run.wants("finetune"):
            finetuned = finetune(run, labels, auxiliary)
        if run.wants("distill"):
            distilled = distill(run, labels, finetuned, auxiliary)
        if run.wants("recommend"):
            predictions = recommend(run, labels, finetuned, distilled)
    return [auxiliary, finetuned, distilled, predictions]


@task(name="index")
def build_index(pool: str, settings: Settings, redo: bool) -> Path:
    from ..index import build

    if redo:
        build.drop_index(pool)
    return build.build_index(pool, settings)


@task(name="build-aux")
def build_auxiliary(run: Run, index: Path) -> Path:
    def work(out: Path) -> None:
        from ..retrieval.build import build_auxiliary

        build_auxiliary(run.job, index, out)

    folder = run.stage("build-aux", work)
    check_auxiliary(run)
    return folder / "auxiliary"


@task(name="label")
def label_target(run: Run) -> Path:
    def work(out: Path) -> None:
        from ..adapt.labels import label_target

        label_target(run.job, out)

    return run.stage("label", work)


@task(name="finetune")
def finetune(run: Run, labels: Path, auxiliary: Path | None) -> Path:
    def work(out: Path) -> None:
        from ..adapt.finetune import finetune

        finetune(run.job, labels, auxiliary, out)

    return run.stage("finetune", work)


@task(name="distill")
def distill(run: Run, labels: Path, finetuned: Path | None, auxiliary: Path | None) -> Path:
    def work(out: Path) -> None:
        from ..adapt.distill import distill

        distill(run.job, labels, finetuned, auxiliary, out)

    return run.stage("distill", work)


@task(name="recommend")
def recommend(run: Run, labels: Path, finetuned: Path | None, distilled: Path | None) -> Path:
    def work(out: Path) -> None:
        from ..adapt.recommend import recommend

        recommend(run.job, labels, finetuned, distilled, out)

    return run.stage("recommend", work)


@task(name="publish")
def publish(run: Run, outputs: list[Path | None]) -> Outcome:
    """`outputs` give the graph its last edges. A result that is refused still gets artifacts."""
    result = Result(run)
    sections = build_sections(result)
    show_sections(run.request.name, sections)
    return publish_result(result, sections)
