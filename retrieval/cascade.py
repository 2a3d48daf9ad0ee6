"""Algorithm 1 for one class at one α, remembering what each step let through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice

import torch
from torch import Tensor

from ..core.errors import UserError
from ..core.job import Job
from . import filters
from .candidates import Candidate, embeddings_of
from .duplicates import duplicate_filter
from .queries import Queries

Filter = Callable[[Sequence[Candidate], str, float], Sequence[bool]]
"""A researcher's own filter: `keep(candidates, label, alpha)` gives one truth value for each.

It is called per class and α with what the built-in filters let through, best first, and before
the limit per class. A candidate has `caption`, `embedding`, `image()` and `hit.origin`.
"""


@dataclass
class Funnel:
    """The candidates of class `label` that are left after each step, best style score first."""

    label: int
    alpha: float
    left: dict[str, list[Candidate]] = field(default_factory=dict)

    @property
    def survivors(self) -> list[Candidate]:
        return next(reversed(self.left.values()))

    def apply(self, step: str, enabled: bool, keep: Callable[[Tensor], Tensor]) -> None:
        """Record the survivors whose embeddings pass `keep`, or all if the step is switched off."""
        left = self.survivors
        if enabled and left:
            left = list(compress(left, keep(embeddings_of(left)).tolist()))
        self.left[step] = left


def cascade(
    job: Job,
    queries: Queries,
    candidates: Sequence[Candidate],
    relevant: set[str] | None,
    label: int,
    alpha: float,
) -> Funnel:
    """Lines 2 to 7, which need only embeddings, keeping to the `relevant` ids unless None."""
    chosen, stylised = job.settings.retrieval, queries.stylised[alpha]
    funnel = Funnel(
        label, alpha, {"t2t": _ranked(candidates, stylised[label], chosen.style_filter)}
    )
    funnel.apply("style", chosen.style_filter, lambda x: filters.style_filter(x, stylised[label]))
    funnel.apply(
        "concept",
        chosen.concept_filter,
        lambda x: filters.concept_matching_filter(x, stylised, label, queries.scale, chosen.gamma),
    )
    funnel.left["relevance"] = [
        one for one in funnel.survivors if relevant is None or one.hit.id in relevant
    ]
    funnel.apply(
        "gmm",
        chosen.gmm_filter and alpha == min(chosen.alphas),
        lambda x: filters.gmm_filter(x, queries.text_direction),
    )
    return funnel


def finish(job: Job, queries: Queries, funnel: Funnel, fetched: list[Candidate]) -> None:
    """Add the steps that need the `fetched` survivors: own filters, duplicates and N_max."""
    for keep in job.filters:
        fetched = _apply_own(keep, fetched, job.classes.labels[funnel.label], funnel.alpha)
        funnel.left["custom"] = fetched
    distinct = duplicate_filter(fetched, job.sample, queries.target)
    funnel.left["kept"] = list(islice(distinct, job.settings.retrieval.per_class))


def _ranked(candidates: Sequence[Candidate], query: Tensor, by_style: bool) -> list[Candidate]:
    """Without the style filter the captions' order stands, or the limit would filter by style."""
    if not (by_style and candidates):
        return list(candidates)
    order = torch.argsort(embeddings_of(candidates) @ query, descending=True, stable=True)
    return [candidates[at] for at in order.tolist()]


def _apply_own(
    keep: Filter, candidates: list[Candidate], label: str, alpha: float
) -> list[Candidate]:
    mask = list(keep(tuple(candidates), label, alpha)) if candidates else []
    if len(mask) != len(candidates):
        raise UserError(
            f"The filter {getattr(keep, '__name__', keep)} gave {len(mask)} answers for "
            f"{len(candidates)} candidates: return one True or False for each."
        )
    return list(compress(candidates, mask))
