"""ProDe's other settings: partial-set, open-set, multi-source, multi-target and test-time.

python -m benchmarks.settings partial-set DATA/office31 --shared back_pack,bike,...
"""

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path
from typing import Annotated

import typer
from numpy.random import default_rng

from domainbridge.adapt.consensus import Evidence
from domainbridge.adapt.model_store import load_classifier
from domainbridge.adapt.online import StreamAdapter
from domainbridge.adapt.starts import zero_shot
from domainbridge.core.classes import read_classes
from domainbridge.core.features import Features
from domainbridge.core.scan import Picture
from domainbridge.core.settings import resolve_settings

from .draws import class_of, shuffled, write_list
from .harness import (
    Case,
    Pool,
    Set,
    averaged,
    classes_of,
    domains_in,
    open_bench,
    pictures_of,
    predictions,
)

app = typer.Typer(add_completion=False)
Shared = Annotated[str, typer.Option(help="The shared classes, separated by commas.")]


class CachedStream(StreamAdapter):
    """Takes scanned pictures, whose cached embeddings are the ones that it would compute."""

    def _embed(self, batch: Sequence[Picture]) -> Evidence:
        return {name: Features(view).embeddings(batch) for name, view in self._views.items()}


def _tasks(data: Path) -> list[tuple[str, Path, Path]]:
    pairs = permutations(domains_in(data), 2)
    return [(f"{source.name} > {target.name}", source, target) for target, source in pairs]


@app.command()
def partial_set(data: Path, shared: Shared, pool: Pool = None, values: Set = None) -> None:
    """All the names, but images of the shared classes only."""
    bench, rows = open_bench("partial-set", values), []
    for task, source, target in _tasks(data):
        seen = [p for p in pictures_of(target) if class_of(p) in shared.split(",")]
        rows.append(
            bench.measure(task, Case(target, seen, sources=[bench.source_model(source)], pool=pool))
        )
    print("mean", averaged(rows))


@app.command()
def open_set(data: Path, shared: Shared, pool: Pool = None, values: Set = None) -> None:
    """The shared names, and all the images.  Figures are harmonic means."""
    bench, rows, classes = (
        open_bench("open-set", values),
        [],
        read_classes(sorted(shared.split(","))),
    )
    for task, source, target in _tasks(data):
        known = [p for p in pictures_of(source) if class_of(p) in classes.labels]
        model = bench.source_model(
            write_list(bench.work / f"{source.name}.txt", known, list(map(class_of, known)))
        )
        case = Case(
            target, sources=[model], pool=pool, classes=classes, settings={"open_set": True}
        )
        rows.append(bench.measure(task, case))
    print("mean", averaged(rows))


@app.command()
def multi_source(data: Path, pool: Pool = None, values: Set = None) -> None:
    """Each domain from the source models of all the others."""
    bench, domains = open_bench("multi-source", values), domains_in(data)
    for target in domains:
        sources = [bench.source_model(source) for source in domains if source != target]
        bench.measure(target.name, Case(target, sources=sources, pool=pool))


@app.command()
def multi_target(data: Path, pool: Pool = None, values: Set = None) -> None:
    """One model for all the other domains, from each source model."""
    bench, domains = open_bench("multi-target", values), domains_in(data)
    for source in domains:
        targets = {
            target.name: (pictures_of(target), target) for target in domains if target != source
        }
        seen = [picture for pictures, _ in targets.values() for picture in pictures]
        case = Case(source, seen, targets, [bench.source_model(source)], pool, scored=False)
        bench.measure(source.name, case)


@app.command()
def test_time(data: Path, values: Set = None) -> None:
    """One pass over the shuffled target in batches of 64."""
    bench = open_bench("test-time", values)
    for task, source, target in _tasks(data):
        settings, model = resolve_settings(bench.settings), bench.source_model(source)
        if not bench.has(task, key := bench.key(Case(target, sources=[model]))):
            stream = shuffled(pictures_of(target), default_rng(0))
            adapter = CachedStream(classes_of(target), settings, [model])
            batches = [stream[start : start + 64] for start in range(0, len(stream), 64)]
            decided = [one for batch in batches for one in adapter.predict(batch)]
            rows = {"stream": predictions(stream, decided)}
            for name, start in (
                ("source 1", load_classifier(model, settings)),
                ("zero-shot", zero_shot(adapter.classes.labels, adapter.classes.phrases, settings)),
            ):
                rows[name] = predictions(stream, start.decide(start.embeddings(stream)))
            bench.record(task, key, {name: bench.score(one, target) for name, one in rows.items()})
    print("mean", averaged(list(bench.rows.values())))


if __name__ == "__main__":
    app()
