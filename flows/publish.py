"""Turn a result into the output folder's next version."""

from ..core.storage import write_json
from .caches import prune_caches
from .files import clone, describe, intact
from .guards import check_result
from .output import Version
from .report import Section, render_page
from .result import Outcome, Result
from .run import Run


def publish_result(result: Result, sections: list[Section]) -> Outcome:
    """A result that is already there makes no new version, but outputs that are missing return."""
    run, version = result.run, result.before
    if (
        version
        and version.state["identity"] == result.identity
        and intact(version.folder, version.files)
    ):
        run.output.install(version)
    else:
        check_result(result)
        version = _new_version(result, sections)
    computed = tuple(name for name, made in run.made.items() if not made.reused)
    published = version != result.before
    return Outcome(str(run.request.out), version.record, computed, result.changes, published)


def tidy(run: Run) -> None:
    """Bound what is kept, whether or not the run succeeded."""
    run.output.prune(run.settings.publish.keep)
    prune_caches(run.settings)


def _new_version(result: Result, sections: list[Section]) -> Version:
    draft, number = result.run.output.draft()
    for folder, files in result.sources.items():
        clone(folder, files, draft)
    record = result.record | {"version": number}
    write_json(draft / "run.json", record)
    (draft / "report.html").write_text(render_page(record, sections), encoding="utf-8")
    files = result.files | {name: describe(draft / name) for name in ("run.json", "report.html")}
    state = {"identity": result.identity, "files": files, "census": result.census}
    return result.run.output.publish(draft, number, state)
