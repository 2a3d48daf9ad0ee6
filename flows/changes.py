"""What has changed since the version that is published."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Changes:
    """Counts of images by content, so a replaced file is one added and one dropped.

    `auxiliary` holds the images added and dropped for each class that has any. `drift` is the
    angle in degrees between the old and the new mean CLIP embedding of the target, and `mix_shift`
    the share of the estimated class mix that moved. Either is None if it is not known.
    """

    first: bool = False
    added: int = 0
    dropped: int = 0
    auxiliary: dict[str, tuple[int, int]] = field(default_factory=dict)
    drift: float | None = None
    mix_shift: float | None = None

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def sentences(self) -> list[str]:
        if self.first:
            return []
        if not (self.added or self.dropped or self.auxiliary):
            return ["No target or auxiliary image has changed."]
        said = [f"Target images: {self.added:,} added, {self.dropped:,} dropped."]
        if self.drift:
            said.append(f"The target has drifted by {self.drift:.2f}° in CLIP's space.")
        if self.mix_shift:
            said.append(f"The estimated class mix has shifted by {self.mix_shift:.1%}.")
        if self.auxiliary:
            added, dropped = map(sum, zip(*self.auxiliary.values(), strict=True))
            most = [f"{name} +{a} −{d}" for name, (a, d) in list(self.auxiliary.items())[:5]]
            more = ", …" * (len(self.auxiliary) > len(most))
            said.append(
                f"Auxiliary images: {added:,} added, {dropped:,} dropped ({', '.join(most)}{more})."
            )
        return said


def compare(old: dict[str, Any] | None, new: dict[str, Any]) -> Changes:
    """The difference between two results' censuses."""
    if old is None:
        return Changes(first=True)
    was, now = old["auxiliary"] or {}, new["auxiliary"] or {}
    moved = {label: _turnover(was.get(label, []), now.get(label, [])) for label in now | was}
    ranked = sorted(moved.items(), key=lambda item: -sum(item[1]))
    return Changes(
        False,
        *_turnover(old["images"], new["images"]),
        auxiliary={label: counts for label, counts in ranked if any(counts)},
        drift=_angle(old["target_mean"], new["target_mean"]),
        mix_shift=_total_variation(old["prior"], new["prior"]),
    )


def _turnover(old: list[str], new: list[str]) -> tuple[int, int]:
    return len({*new} - {*old}), len({*old} - {*new})


def _angle(old: list[float] | None, new: list[float] | None) -> float | None:
    """From the chord between two unit vectors, which is exact for small angles."""
    if not old or not new or len(old) != len(new):
        return None
    return round(math.degrees(2 * math.asin(min(math.dist(old, new) / 2, 1))), 2)


def _total_variation(old: dict[str, float] | None, new: dict[str, float] | None) -> float | None:
    if not old or not new:
        return None
    return round(sum(abs(old.get(label, 0) - new.get(label, 0)) for label in old | new) / 2, 3)
