"""Choose the model to use, without labels, and predict every image with it."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from ..core.features import Features
from ..core.job import Job
from ..core.scan import Picture
from ..core.storage import write_json
from .classifier import Classifier
from .comparison import Candidate, Reference, choose, score_candidates
from .foreign import merge_foreign
from .labels import HELD_OUT_FILE, Labels, read_labels
from .model_store import load_classifier, save_classifier
from .predictions import Prediction, write_predictions
from .starts import zero_shot

CHUNK = 4096


def recommend(
    job: Job, labels: Path, finetuned: Path | None, distilled: Path | None, out: Path
) -> None:
    """Write `predictions.csv`, and `start/` if no adapted model beats what the run began with."""
    target = read_labels(labels)
    stages = {name: stage for name, stage in (("student", distilled), ("clip", finetuned)) if stage}
    if job.settings.refine.enabled:
        start, scores = _compare(job, target, stages)
        # The starting model cannot answer `unknown`.
        able = {name: scores[name] for name in stages} if len(target.foreign) and stages else scores
        chosen = choose(able, len(target.firsts))
        reason = _explain(chosen, "your source model" if start else "zero-shot CLIP")
    else:
        start, scores, chosen = target.best_source(job), {}, next(iter(stages), "start")
        reason = "Without refinement, models are not compared: this is the last one in line."
    model = _load(job, start if chosen == "start" else stages[chosen] / chosen)
    if chosen == "start" and start:
        shutil.copytree(start, out / "start", dirs_exist_ok=True)
    elif chosen == "start":
        save_classifier(model, out / "start")
    write_predictions(out / "predictions.csv", _predict(model, job.target.pictures))
    summary = {"recommended": chosen, "reason": reason, "candidates": scores}
    write_json(out / "summary.json", summary | {"notes": _notes(job, target)})


def _compare(
    job: Job, target: Labels, stages: Mapping[str, Path]
) -> tuple[Path | None, dict[str, float]]:
    """The better starting model (None for zero-shot CLIP), and every candidate's score."""
    classes, source = len(job.classes), target.best_source(job)
    beliefs = merge_foreign(target.beliefs.log(), classes).exp()
    reference = Reference(
        beliefs, target.shares, target.held_out, target.absent(job).sum().item() / classes
    )
    starts = {folder: _logits(job, folder) for folder in dict.fromkeys([source, None])}
    start = max(starts, key=lambda folder: reference.agreement(starts[folder]))
    origins = {"clip": starts[None], "student": starts[source] if source else None}
    if job.settings.student.depth != 0 and target.absent(job).any():
        origins["student"] = None  # Only a head is kept from erasing absent classes.
    candidates = {"start": Candidate(starts[start], starts[start][target.held_out], starts[start])}
    for name, stage in stages.items():
        held_out = merge_foreign(load_file(stage / HELD_OUT_FILE)["logits"], classes)
        candidates[name] = Candidate(_logits(job, stage / name), held_out, origins[name])
    return start, score_candidates(candidates, reference)


def _predict(model: Classifier, pictures: Sequence[Picture]) -> Iterator[Prediction]:
    features = Features(model.backbone, "Predicting")
    for start in range(0, len(pictures), CHUNK):
        chunk = pictures[start : start + CHUNK]
        decisions = model.decide(features.embeddings(chunk, keep_trunk=False))
        yield from (Prediction(p.file.name, *one) for p, one in zip(chunk, decisions, strict=True))


def _explain(chosen: str, start: str) -> str:
    if chosen == "start":
        return f"That is {start}, unchanged: on these images, no adapted model is clearly better."
    return "It agrees best with the refined labels, counting images held out from training."


def _load(job: Job, folder: Path | None) -> Classifier:
    if folder:
        return load_classifier(folder, job.settings)
    return zero_shot(job.classes.labels, job.classes.phrases, job.settings)


def _logits(job: Job, folder: Path | None) -> Tensor:
    model = _load(job, folder)
    return merge_foreign(model.logits(model.embeddings(job.sample)), len(job.classes))


def _notes(job: Job, target: Labels) -> list[str]:
    notes, used, given = [], len(job.sample), len(job.target.distinct)
    if absent := int(target.absent(job).sum()):
        notes.append(f"{absent} of the {len(job.classes)} classes seem rare or absent here.")
    if used < given:
        notes.append(f"The models learnt from {used:,} of the {given:,} images (max_images).")
    return notes
