"""A run's findings as HTML sections. `report.html` joins them, and each is a Prefect artifact."""

import heapq
import math
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from ..core.sources import ImageFile
from .charts import bar_chart, line_chart, printable, strip
from .result import Result

THIN = 5
"""A class with fewer auxiliary images than this is flagged."""
ROWS_SHOWN = 40
"""Longer tables are folded after this many rows."""
MAX_SKIPPED = 200
LEAST_CONFIDENT = 18
STEP_NAMES = {"t2t": "T2T", "gmm": "GMM"}


@dataclass(frozen=True)
class Section:
    """`html` is one line: within an HTML block with no blank line, markdown has no meaning."""

    key: str
    title: str
    html: Markup


def build_sections(result: Result) -> list[Section]:
    retrieval = result.summary("build-aux")
    wanted = [
        ("summary", "Summary", {"record": result.record, "changes": result.changes}),
        ("gallery", "Retrieved images", retrieval),
        ("predictions", "Predictions", _predictions(result)),
        ("rejected", "What each filter rejected", retrieval),
        ("funnel", "Retrieval funnel", retrieval and _funnel(retrieval)),
        ("curves", "Training curves", _curves(result)),
        ("run", "Stages and files", {"record": result.record, "limit": MAX_SKIPPED}),
    ]

    def picture(thumbnails: list[dict[str, str]]) -> str:
        folder = result.fresh["build-aux"].folder
        return strip([ImageFile(one["file"], folder / one["file"]) for one in thumbnails])

    return [
        Section(key, title, _render(f"{key}.html", picture=picture, **context))
        for key, title, context in wanted
        if context
    ]


def render_page(record: dict[str, Any], sections: list[Section]) -> str:
    return _templates().get_template("report.html").render(record=record, sections=sections)


def _funnel(retrieval: dict[str, Any]) -> dict[str, Any]:
    """Classes with the fewest images come first."""
    rows = [
        {"label": label, "total": len(retrieval["kept"][label]), "by_alpha": by_alpha}
        for label, by_alpha in retrieval["funnel"].items()
    ]
    rows.sort(key=lambda row: row["total"])
    return retrieval | {"rows": rows, "thin": THIN}


def _curves(result: Result) -> dict[str, Any]:
    charts = [
        line_chart(f"{stage}: {name}", values)
        for stage in ("finetune", "distill")
        for name, values in result.summary(stage).get("curves", {}).items()
        if values and all(map(math.isfinite, values))
    ]
    return {"charts": charts} if charts else {}


def _predictions(result: Result) -> dict[str, Any]:
    if not result.predictions:
        return {}
    job = result.run.job
    counts = Counter(dict.fromkeys(job.classes.labels, 0))
    counts.update(row.label for row in result.predictions)
    ranked = counts.most_common()
    parts = filter(None, (ranked[:ROWS_SHOWN], ranked[ROWS_SHOWN:]))
    pictures = {picture.file.name: picture for picture in job.target.pictures}
    doubtful = heapq.nsmallest(LEAST_CONFIDENT, result.predictions, key=lambda row: row.confidence)
    return {
        "histograms": [bar_chart(part, ranked[0][1]) for part in parts],
        "classes": len(ranked),
        "doubtful": [
            (row, strip([pictures[row.path]])) for row in doubtful if row.path in pictures
        ],
    }


def _render(template: str, **context: Any) -> Markup:
    html = _templates().get_template(template).render(context)
    return Markup(f"<div>{' '.join(html.split())}</div>")


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    environment.filters["step"] = lambda step: STEP_NAMES.get(step, step)
    environment.globals["rows_shown"] = ROWS_SHOWN
    return environment
