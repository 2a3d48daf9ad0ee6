"""Score predictions against labels, alone or beside another model's."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from statistics import NormalDist, fmean, harmonic_mean
from typing import Any

from ..core.classes import UNKNOWN, Classes, match_key, some_of
from ..core.errors import UserError
from ..core.labelled import read_labelled
from ..core.lists import escaped
from ..core.storage import read_json
from .evaluate_results import Comparison, Evaluation, OpenSet
from .predictions import is_of_a_run, read_answers


def evaluate(
    predictions: Path,
    labelled: Path,
    against: Path | None = None,
    classes: Classes | None = None,
    source: tuple[Path, Path] | None = None,
) -> Evaluation:
    """Score `predictions`, a file or a run's folder. All accuracies are in percent.

    If the model answers `unknown`, that is right for images of none of its classes: `classes`, or
    the run's, or else the labels that it ever gives. `source` is the same model's predictions and
    the labels on its source domain, for the harmonic mean of the two accuracies.
    """
    if (predictions / "run.json").is_file():
        predictions /= "predictions.csv"
    said = read_answers(predictions)
    known = {*said.values(), *(classes.labels if classes else _classes_beside(predictions))}
    truth = {file.name: label for file, label in read_labelled(labelled, known)}
    links = _match(truth, said, labelled, predictions)
    answers = {name: said[path] for name, path in links.items()}
    foreign = _foreign_labels({truth[name] for name in answers}, known)
    truth = {name: UNKNOWN if label in foreign else label for name, label in truth.items()}
    scores = _score([(truth[name], answer) for name, answer in answers.items()])
    result = Evaluation(
        **scores,
        open_set=_open_set(scores["per_class"], foreign),
        stray_labels=sorted(_outside(scores["per_class"], known)),
        matched_by_name=sum(_by_name_alone(*pair) for pair in links.items()),
        unmatched_labels=[name for name in truth if name not in links],
        unmatched_predictions=sorted(said.keys() - links.values()),
    )
    if against is not None:
        old = read_answers(against)
        earlier = {name: old[path] for name, path in _match(truth, old, labelled, against).items()}
        result = replace(result, against=_compare(truth, answers, earlier))
    if source is not None:
        kept = evaluate(*source, classes=classes).accuracy
        both = harmonic_mean([kept, result.accuracy])
        result = replace(result, source_accuracy=kept, harmonic_mean=both)
    return result


def join(left: Iterable[str], right: Iterable[str]) -> dict[str, str]:
    """Pair paths that are equal, or else end alike in a way that no other path on either side does.

    The shortest such ending is the file's name.
    """
    sides = [{path: _parts(path) for path in paths} for paths in (left, right)]
    longest = max((len(parts) for side in sides for parts in side.values()), default=0)
    links: dict[str, str] = {}
    for length in range(longest, 0, -1):
        ours, theirs = (_unique_endings(side, length) for side in sides)
        taken = set(links.values())
        for ending, path in ours.items():
            if ending in theirs and path not in links and theirs[ending] not in taken:
                links[path] = theirs[ending]
    return {path: links[path] for path in sides[0] if path in links}


def paired_interval(fixed: int, broken: int, images: int) -> tuple[float, float]:
    """The 95% interval of a gain in accuracy on the same images, in points.

    This is the Wald interval after one image is added to each kind of disagreement, which keeps it
    honest on a small sheet.
    """
    up, down = (fixed + 1) / (images + 2), (broken + 1) / (images + 2)
    reach = NormalDist().inv_cdf(0.975) * math.sqrt((up + down - (up - down) ** 2) / (images + 2))
    return 100 * max(-1, up - down - reach), 100 * min(1, up - down + reach)


def _classes_beside(predictions: Path) -> list[str]:
    record = predictions.with_name("run.json")
    return read_json(record).get("classes", []) if is_of_a_run(predictions) else []


def _match(
    truth: dict[str, str], said: dict[str, str], labelled: Path, predictions: Path
) -> dict[str, str]:
    links = join(truth, said)
    if not links:
        raise UserError(
            f"No image in {labelled} ({next(iter(truth))}, ...) is in {predictions} "
            f"({next(iter(said))}, ...), by path or by unique file name: check both."
        )
    labels, given = sorted(set(truth.values())), sorted(set(said.values()))
    unrelated = len(labels) > 1 and {*map(match_key, labels)}.isdisjoint(map(match_key, given))
    if unrelated and any(said[path] != UNKNOWN for path in links.values()):
        raise UserError(
            f"{labelled} has the labels {some_of(labels)}, and {predictions} has "
            f"{some_of(given)}: use the same class names in both."
        )
    return links


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(unicodedata.normalize("NFC", escaped(path)).replace("\\", "/")).parts


def _by_name_alone(first: str, second: str) -> bool:
    return _parts(first)[-2:] != _parts(second)[-2:]


def _unique_endings(paths: dict[str, tuple[str, ...]], length: int) -> dict[tuple[str, ...], str]:
    uses = Counter(parts[-length:] for parts in paths.values())
    return {parts[-length:]: path for path, parts in paths.items() if uses[parts[-length:]] == 1}


def _foreign_labels(labels: set[str], known: set[str]) -> set[str]:
    """The labels for which `unknown` is the right answer."""
    if UNKNOWN not in map(match_key, known):
        return set()
    return {label for label in labels if match_key(label) == UNKNOWN} or _outside(labels, known)


def _outside(labels: Iterable[str], known: set[str]) -> set[str]:
    keys = set(map(match_key, known))
    return {label for label in labels if match_key(label) not in keys}


def _is_right(label: str, answer: str) -> bool:
    return match_key(label) == match_key(answer)


def _score(pairs: Sequence[tuple[str, str]]) -> dict[str, Any]:
    images = Counter(label for label, _ in pairs)
    right = Counter(label for label, answer in pairs if _is_right(label, answer))
    wrong = Counter(pair for pair in pairs if not _is_right(*pair))
    per_class = {label: 100 * right[label] / images[label] for label in sorted(images)}
    return {
        "images": len(pairs),
        "accuracy": 100 * right.total() / len(pairs),
        "mean_class_accuracy": fmean(per_class.values()),
        "per_class": per_class,
        "confusions": [
            {"label": label, "predicted": answer, "count": count}
            for (label, answer), count in wrong.most_common()
        ],
    }


def _open_set(per_class: dict[str, float], foreign: set[str]) -> OpenSet | None:
    others = [accuracy for label, accuracy in per_class.items() if label != UNKNOWN]
    if not foreign or not others:
        return None
    pair = fmean(others), per_class[UNKNOWN]
    return OpenSet(*pair, harmonic_mean(pair), sorted(foreign))


def _compare(truth: dict[str, str], new: dict[str, str], old: dict[str, str]) -> Comparison:
    shared = [name for name in new if name in old]
    if not shared:
        raise UserError("The two predictions files share no labelled image: predict the same ones.")
    seen = Counter((_is_right(truth[n], new[n]), _is_right(truth[n], old[n])) for n in shared)
    both, fixed, broken = seen[True, True], seen[True, False], seen[False, True]
    images = len(shared)
    return Comparison(
        images=images,
        accuracy=100 * (both + fixed) / images,
        old_accuracy=100 * (both + broken) / images,
        fixed=fixed,
        broken=broken,
        difference=100 * (fixed - broken) / images,
        interval=paired_interval(fixed, broken, images),
    )
