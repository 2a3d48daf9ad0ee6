"""Reasons not to replace the published version.

A guarded run stops at the first. Someone at the keyboard is warned instead, and can roll back.
"""

import logging
import tempfile
from pathlib import Path

from ..adapt.predictions import read_predictions
from ..core.errors import UserError
from .output import Version
from .result import Result
from .run import Run

log = logging.getLogger(__name__)

MIN_SHARED = 0.2
"""With fewer of the images in both versions than this, the published model is run on the new."""


class Refused(UserError):
    """A result that looks broken, and was not published."""


def check_inputs(run: Run) -> None:
    """A half-synced folder is caught before any work is done on it."""
    if before := run.output.current():
        census = before.state["census"]
        _check_size(run, "target images", len(census["images"]), len(run.job.target.distinct))
        _check_size(run, "files in the pool", census["pool_files"], run.request.pool_files)


def check_auxiliary(run: Run) -> None:
    """A refused set is forgotten: after an outage, the same inputs give a better one."""
    before, made = run.output.current(), run.made["build-aux"]
    was = before.state["census"]["auxiliary"] if before else None
    old, new = (sum(map(len, kept.values())) for kept in (was or {}, made.summary["kept"]))
    try:
        _check_size(run, "auxiliary images", old, new)
    except Refused:
        run.output.store.forget("build-aux", made.key)
        raise


def check_result(result: Result) -> None:
    run, before = result.run, result.before
    if run.output.was_rolled_back(result.identity):
        _object(run, "This result is one that was rolled back")
    if before and "recommend" in run.made:
        share = _disagreement(result, before)
        if share > run.settings.publish.max_disagreement:
            _object(
                run, f"The new model disagrees with the published one on {share:.0%} of the images"
            )


def _disagreement(result: Result, before: Version) -> float:
    run, old, new = result.run, before.state["census"]["labels"], result.census["labels"]
    if old and run.request.guarded and len(old.keys() & new.keys()) < MIN_SHARED * len(new):
        from ..adapt.predict import predict

        with tempfile.TemporaryDirectory() as folder:
            table = Path(folder) / "predictions.csv"
            predict(
                before.folder / before.record["recommended"],
                run.request.images,
                table,
                run.settings,
            )
            old = result.labels_by_digest(read_predictions(table))
    shared = old.keys() & new.keys()
    return sum(old[digest] != new[digest] for digest in shared) / max(len(shared), 1)


def _check_size(run: Run, what: str, old: int | None, new: int | None) -> None:
    if old and new is not None and new < (1 - run.settings.publish.max_shrink) * old:
        _object(run, f"The number of {what} has fallen from {old:,} to {new:,}")


def _object(run: Run, reason: str) -> None:
    if run.request.guarded:
        raise Refused(f"{reason}, so nothing was published: if that is right, run with force=true.")
    log.warning("%s. `domainbridge rollback` restores the earlier version.", reason)
