"""Choose the model to use, without labels, and predict every image with it."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..core.job import Job
from ..core.storage import write_json
from .classifier import Classifier
from .heads import absent_classes
from .labels import Labels, read_labels
from .model_store import load_classifier, save_classifier, zero_shot
from .predictions import Prediction, write_predictions

NAMES = {"student": "the student", "clip": "the adapted CLIP", "start": "the starting model"}
PRIOR_IMAGES = 10
"""A held-out score is drawn towards the model's starting point as if by this many images."""
MIN_GAIN = 0.01
"""An adapted model must beat the start by this much, plus one image's worth."""


@dataclass(frozen=True)
class Candidate:
    """A model's logits for `job.sample`: finally, on held-out images, and before it was adapted."""

    final: Tensor
    held_out: Tensor
    origin: Tensor | None


def recommend(
    job: Job, labels: Path, finetuned: Path | None, distilled: Path | None, out: Path
) -> None:
    """Write `predictions.csv`, and `start/` if no adapted model beats what the run began with."""
    target = read_labels(labels)
    stages = {name: stage for name, stage in (("student", distilled), ("clip", finetuned)) if stage}
    starts = [None, *job.source_models]
    start_logits = [_logits(job, folder) for folder in starts]
    source = target.best_source(job)
    origins = {"clip": start_logits[0], "student": source and start_logits[starts.index(source)]}
    best = max(range(len(starts)), key=lambda at: _start_merit(job, start_logits[at], target, at))
    candidates = {
        "start": Candidate(
            start_logits[best], start_logits[best][target.held_out], start_logits[best]
        )
    }
    for name, stage in stages.items():
        held_out = load_file(stage / "held_out.safetensors")["logits"]
        candidates[name] = Candidate(_logits(job, stage / name), held_out, origins[name])
    scores = score_candidates(candidates, target)
    if job.settings.refine.enabled:
        chosen, reason = choose(scores, len(target.firsts))
    else:
        chosen = next(iter(stages), "start")
        reason = (
            "Without refinement there is nothing to compare by, so this is the last model trained."
        )
    model = _load(job, starts[best] if chosen == "start" else stages[chosen] / chosen)
    if chosen == "start":
        _keep_start(model, starts[best], out / "start")
    write_predictions(out / "predictions.csv", _predict(job, model))
    summary = {
        "recommended": chosen,
        "reason": reason,
        "candidates": scores,
        "notes": _notes(job, target),
    }
    write_json(out / "summary.json", summary)


def score_candidates(candidates: Mapping[str, Candidate], target: Labels) -> dict[str, float]:
    """Mean agreement with the consensus on this folder's images and, as estimated, on new ones.

    The consensus is the refined labels, which are the neighbours' vote, with the ensemble of the
    candidates as a tie-breaker. For new images of classes that the folder lacks, a model is taken
    to be as good as it started; a student with no source model has never seen those.
    """
    votes = torch.stack([one.held_out.softmax(1) for one in candidates.values()]).mean(0)
    labels, shares = target.beliefs.argmax(1), target.shares
    consensus = (target.beliefs[target.held_out] + votes).argmax(1)
    weights = shares[target.held_out]
    absent = absent_classes(labels[target.firsts], target.beliefs.shape[1]).float().mean().item()
    scores = {}
    for name, one in candidates.items():
        origin = 0.0 if one.origin is None else _agreement(one.origin, target)
        hits = (weights * (one.held_out.argmax(1) == consensus)).sum().item()
        unseen = (hits + PRIOR_IMAGES * origin) / (weights.sum().item() + PRIOR_IMAGES)
        new = origin if name == "start" else (1 - absent) * unseen + absent * origin
        scores[name] = (_agreement(one.final, target) + new) / 2
    return scores


def choose(scores: Mapping[str, float], images: int) -> tuple[str, str]:
    """The best candidate, and the reason in a sentence."""
    margin = MIN_GAIN + 1 / images
    chosen = max(scores, key=lambda name: scores[name] + margin * (name == "start"))
    figures = ", ".join(f"{NAMES[name]} {score:.2f}" for name, score in scores.items())
    verdict = "No adapted model agrees clearly better" if chosen == "start" else "It agrees best"
    return chosen, (
        f"{verdict} with the consensus of the models and of neighbouring images, counting images "
        f"held out from training ({figures}; these are agreements, not accuracy)."
    )


def _start_merit(job: Job, logits: Tensor, target: Labels, place: int) -> float:
    """Without refinement the labels are CLIP's own, so the user's model comes first."""
    return _agreement(logits, target) if job.settings.refine.enabled else float(place == 1)


def _agreement(logits: Tensor, target: Labels) -> float:
    hits = logits.argmax(1) == target.beliefs.argmax(1)
    return ((hits * target.shares).sum() / target.shares.sum()).item()


def _load(job: Job, folder: Path | None) -> Classifier:
    return load_classifier(folder, job.settings) if folder else zero_shot(job.classes, job.settings)


def _logits(job: Job, folder: Path | None) -> Tensor:
    model = _load(job, folder)
    return model.logits(model.embeddings(job.sample))


def _keep_start(model: Classifier, source: Path | None, folder: Path) -> None:
    if source:
        shutil.copytree(source, folder, dirs_exist_ok=True)
    else:
        save_classifier(model, folder)


def _predict(job: Job, model: Classifier) -> list[Prediction]:
    pictures = job.target.pictures
    decisions = model.decide(model.embeddings(pictures))
    return [
        Prediction(p.file.name, *decision) for p, decision in zip(pictures, decisions, strict=True)
    ]


def _notes(job: Job, target: Labels) -> list[str]:
    labels = target.beliefs.argmax(1)[target.firsts]
    absent = int(absent_classes(labels, len(job.classes)).sum())
    notes = []
    if absent:
        notes.append(
            f"{absent} of the {len(job.classes)} classes seem to be absent or rare in this folder."
        )
    if len(job.sample) < len(job.target.distinct):
        notes.append(
            f"The models learnt from {len(job.sample):,} of the {len(job.target.distinct):,} images (max_images)."
        )
    return notes
