"""What `evaluate` returns, as JSON and as text. Accuracies are in percent."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ..core.classes import some_of

ROWS_SHOWN = 10


@dataclass(frozen=True)
class OpenSet:
    """The mean accuracy of the model's own classes, and the share of foreign images it rejects."""

    known_accuracy: float
    unknown_accuracy: float
    harmonic_mean: float
    foreign_labels: list[str]

    def lines(self) -> Iterator[str]:
        yield (
            f"Open set: {self.known_accuracy:.1f}% on known classes, {self.unknown_accuracy:.1f}% "
            f"on unknown images, harmonic mean {self.harmonic_mean:.1f}%."
        )
        yield f"Counted as unknown: {some_of(self.foreign_labels)}."


@dataclass(frozen=True)
class Comparison:
    """Two models on the same `images`. `interval` holds the true `difference` 95% of the time."""

    images: int
    accuracy: float
    old_accuracy: float
    fixed: int
    broken: int
    difference: float
    interval: tuple[float, float]

    def lines(self) -> Iterator[str]:
        low, high = self.interval
        verdict = "better" if low > 0 else "worse" if high < 0 else "not shown to differ"
        yield (
            f"Against the old predictions, on {self.images:,} images: {self.accuracy:.1f}% now, "
            f"{self.old_accuracy:.1f}% before; {self.fixed:,} fixed, {self.broken:,} broken."
        )
        yield (
            f"Difference: {self.difference:+.1f} points (95% interval {low:+.1f} to {high:+.1f}): "
            f"{verdict}."
        )


@dataclass(frozen=True)
class Evaluation:
    """Scores over the `images` that have both a label and a prediction.

    `stray_labels` are not among the model's classes, or else its answers: often typing mistakes.
    """

    images: int
    accuracy: float
    mean_class_accuracy: float
    per_class: dict[str, float]
    confusions: list[dict[str, Any]]
    stray_labels: list[str]
    matched_by_name: int
    unmatched_labels: list[str]
    unmatched_predictions: list[str]
    open_set: OpenSet | None = None
    against: Comparison | None = None
    source_accuracy: float | None = None
    harmonic_mean: float | None = None

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    def render(self) -> str:
        """Plain text, with no markup."""
        return "\n".join([*self._totals(), *self._unmatched(), *self._mistakes()])

    def _totals(self) -> Iterator[str]:
        yield f"Accuracy: {self.accuracy:.1f}% of {self.images:,} images."
        yield f"Mean class accuracy: {self.mean_class_accuracy:.1f}%."
        for part in filter(None, (self.open_set, self.against)):
            yield from part.lines()
        if self.source_accuracy is not None:
            yield f"Source domain: {self.source_accuracy:.1f}%."
            yield f"Harmonic mean of the two domains: {self.harmonic_mean:.1f}%."

    def _unmatched(self) -> Iterator[str]:
        if names := self.stray_labels:
            yield f"Labels that the model never gives, so check their spelling: {some_of(names)}."
        if self.matched_by_name:
            yield (
                f"Matched by file name alone: {self.matched_by_name:,}. Their folders differ, so "
                "check that they are the same images."
            )
        if names := self.unmatched_labels:
            yield f"Labelled images with no prediction: {len(names):,} ({some_of(names)})."
        if names := self.unmatched_predictions:
            yield f"Predictions with no label: {len(names):,} ({some_of(names)})."

    def _mistakes(self) -> Iterator[str]:
        if not self.confusions:
            return
        yield "\nWeakest classes:"
        imperfect = (label for label, accuracy in self.per_class.items() if accuracy < 100)
        for label in sorted(imperfect, key=self.per_class.__getitem__)[:ROWS_SHOWN]:
            yield f"  {self.per_class[label]:5.1f}%  {label}"
        yield "\nCommonest confusions:"
        for one in self.confusions[:ROWS_SHOWN]:
            yield f"  {one['count']:6,}  {one['label']} taken for {one['predicted']}"
