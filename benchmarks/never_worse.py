"""The recommended model against the better starting model, on folders that are not benchmarks.

python -m benchmarks.never_worse skews DATA/office31/webcam --source DATA/office31/amazon
"""

from dataclasses import replace
from pathlib import Path

import typer
from numpy.random import default_rng

from domainbridge.core.classes import Classes

from . import draws
from .harness import Bench, Case, Figures, Pool, Set, averaged, classes_of, open_bench, pictures_of

app = typer.Typer(add_completion=False)
DRAWS = 5


def report(name: str, rows: list[Figures]) -> None:
    mean = averaged(rows)
    chosen, start = mean["recommended"], max(mean["zero-shot"], mean.get("source 1", 0))
    print(f"{name}: {chosen:.1f} against {start:.1f} ({chosen - start:+.1f})")


def _task(bench: Bench, domain: Path, source: Path | None, pool: str | None) -> tuple[str, Case]:
    name = (f"{source.name} > " if source else "") + domain.name + (", pool" if pool else "")
    return name, Case(domain, sources=[bench.source_model(source)] if source else [], pool=pool)


@app.command()
def skews(domain: Path, source: Path | None = None, pool: Pool = None, values: Set = None) -> None:
    """Uneven and small folders; and all classes predicted after adapting to a third of them."""
    bench, pictures = open_bench("never-worse", values), pictures_of(domain)
    task, case = _task(bench, domain, source, pool)
    for skew, draw in draws.SKEWS.items():
        tested = {"then all": (pictures, domain)} if draw is draws.third_of_classes else {}
        cases = [
            replace(case, seen=draw(pictures, default_rng(seed)), also=tested)
            for seed in range(DRAWS)
        ]
        rows = [
            bench.measure(f"{task}, {skew}, draw {seed}", one) for seed, one in enumerate(cases)
        ]
        report(f"{task}, {skew}", rows)
        for name in tested:
            report(f"{task}, {skew}, {name}", [row[name] for row in rows])


@app.command()
def two_classes(domain: Path, values: Set = None) -> None:
    """Only two classes are named, and one has nine tenths of the images."""
    bench, rows = open_bench("never-worse", values), []
    for seed in range(DRAWS):
        large, small = draws.by_class(pictures_of(domain), default_rng(seed))[:2]
        classes = Classes.from_labels(sorted(map(draws.class_of, (large[0], small[0]))))
        case = Case(domain, large + small[: round(len(large) / 9)], classes=classes)
        rows.append(bench.measure(f"{domain.name}, two classes, draw {seed}", case))
    report(f"{domain.name}, two classes", rows)


@app.command()
def unseen(domain: Path, source: Path | None = None, pool: Pool = None, values: Set = None) -> None:
    """Adapt to 70% of DOMAIN, and predict the rest."""
    bench = open_bench("never-worse", values)
    task, case = _task(bench, domain, source, pool)
    pictures = draws.shuffled(pictures_of(domain), default_rng(0))
    cut = round(0.7 * len(pictures))
    case = replace(case, seen=pictures[:cut], also={"unseen": (pictures[cut:], domain)})
    report(f"{task}, unseen", [bench.measure(f"{task}, 70%", case)["unseen"]])


@app.command()
def copies(domain: Path, images: int = 100, values: Set = None) -> None:
    """Ten near-copies of each of a random draw of images."""
    bench, random = open_bench("never-worse", values), default_rng(0)
    chosen = draws.shuffled(pictures_of(domain), random)[:images]
    folder = draws.write_near_copies(chosen, bench.work / "copies" / domain.name, random)
    row = f"{domain.name}, near-copies"
    report(row, [bench.measure(row, Case(folder, classes=classes_of(domain)))])


@app.command()
def teachers(source: Path, domain: Path, pool: Path, values: Set = None) -> None:
    """A useless source model, class names that are codes, and a pool with shuffled captions."""
    bench, random = open_bench("never-worse", values), default_rng(0)
    labelled, classes = pictures_of(source), classes_of(domain)
    wrong = draws.shuffled(list(map(draws.class_of, labelled)), random)
    useless = bench.source_model(
        draws.write_list(bench.work / f"{source.name}.txt", labelled, wrong)
    )
    codes = tuple(
        (f"SKU-{number}",) for number in random.choice(90_000, len(classes), False) + 10_000
    )
    shuffled = draws.write_shuffled_pool(pool, bench.work / "shuffled-pool", random)
    cases = {
        "shuffled labels": Case(domain, sources=[useless], pool=str(pool)),
        "codes for names": Case(
            domain,
            sources=[bench.source_model(source)],
            pool=str(pool),
            classes=Classes(classes.labels, codes),
        ),
        "shuffled captions": Case(domain, pool=str(shuffled)),
    }
    for name, case in cases.items():
        report(name, [bench.measure(f"{domain.name}, {name}", case)])


if __name__ == "__main__":
    app()
