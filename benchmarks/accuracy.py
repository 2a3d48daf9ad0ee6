"""Accuracy of the default recipe. Each domain is a folder with a sub-folder per class.

python -m benchmarks.accuracy transfer DATA/office31 --pool DATA/pool --seeds 0,1,2
"""

from itertools import permutations
from pathlib import Path
from typing import Annotated

import typer

from .harness import Case, Pool, Set, averaged, domains_in, open_bench

app = typer.Typer(add_completion=False)

ABLATIONS = {
    "no style filter": {"retrieval.style_filter": False},
    "no concept filter": {"retrieval.concept_filter": False},
    "no GMM filter": {"retrieval.gmm_filter": False},
    "no relevance filter": {"retrieval.relevance_filter": False},
    "cross-entropy for GCE": {"finetune.gce_q": 0},
    "no LoRA or fitted head": {"finetune.enabled": False},
    "no graph": {"refine.spread": 1e-6},
    "no refinement at all": {"refine.enabled": False},
    "no DINOv2": {"refine.backbone": "none"},
}
DISTILL_ABLATIONS = {
    "default": {},
    "no denoising": {"distill.student_weight": 0, "distill.source_weight": 0},
    "no prompt learning": {"distill.prompt": "off"},
    "KL for mutual information": {"distill.agreement": "kl"},
}
AUXILIARY_ALONE = {"finetune.target_weight": 0, "distill.enabled": False}


@app.command()
def transfer(
    data: Path, pool: Pool = None, seeds: str = "0", name: str = "transfer", values: Set = None
) -> None:
    """Every domain of DATA from a source model of every other, also scored back on the source."""
    bench, rows = open_bench(name, values), []
    for seed in map(int, seeds.split(",")):
        for target, source in permutations(domains_in(data), 2):
            back = {"source split": (bench.source_split(source, seed), source)}
            case = Case(
                target,
                also=back,
                sources=[bench.source_model(source, seed)],
                pool=pool,
                settings={"seed": seed},
            )
            rows.append(bench.measure(f"{source.name} > {target.name}, seed {seed}", case))
    print("mean", averaged(rows))


@app.command()
def alone(
    domains: list[Path],
    pool: Pool = None,
    parts: Annotated[bool, typer.Option(help="Also without the pool, and by it alone.")] = True,
    name: str = "alone",
    values: Set = None,
) -> None:
    """Each of DOMAINS with no source model."""
    bench = open_bench(name, values)
    for domain in domains:
        bench.measure(domain.name, Case(domain, pool=pool))
        if pool and parts:
            bench.measure(f"{domain.name}, no pool", Case(domain))
            bench.measure(
                f"{domain.name}, auxiliary alone", Case(domain, pool=pool, settings=AUXILIARY_ALONE)
            )


@app.command()
def ablations(
    domain: Path, pool: Pool = None, source: Path | None = None, values: Set = None
) -> None:
    """DOMAIN with one part switched off at a time."""
    bench = open_bench("ablations", values)
    sources = [bench.source_model(source)] if source else []
    task = f"{source.name} > {domain.name}" if source else domain.name
    for change, settings in (DISTILL_ABLATIONS | ABLATIONS).items():
        bench.measure(
            f"{task}, {change}", Case(domain, sources=sources, pool=pool, settings=settings)
        )
    bench.measure(f"{task}, no pool", Case(domain, sources=sources))


@app.command()
def paper(source: Path, domain: Path, values: Set = None) -> None:
    """ProDe as published, from a `fast` source model. It resumes from its last epoch."""
    bench = open_bench("paper", values)
    settings = {"recipe": "paper", "finetune.enabled": False}
    case = Case(domain, sources=[bench.source_model(source)], settings=settings)
    bench.measure(f"{source.name} > {domain.name}", case)


if __name__ == "__main__":
    app()
