"""What a run came to: its record for `run.json`, and how it differs from the current version."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..adapt.predictions import Prediction, read_predictions
from ..core.storage import key_of
from .changes import Changes, compare
from .files import Manifest, content_key, intact, part_of
from .output import FORMAT, Version
from .run import Run
from .stages import STAGES, Stage, comes_after


@dataclass(frozen=True)
class Outcome:
    """What a run tells its caller.

    `record` is the output folder's `run.json`. `computed` names the stages that did work, and
    `published` is false when the folder already held this result.
    """

    out: str
    record: dict[str, Any]
    computed: tuple[str, ...]
    changes: Changes
    published: bool

    def render(self) -> str:
        record, skipped = self.record, self.record["skipped"]
        lines = [*record["notes"], *self.changes.sentences()]
        if skipped:
            lines.append(f"Unreadable files skipped: {len(skipped):,}. run.json lists them all.")
            lines += [f"  {name}: {reason}" for name, reason in list(skipped.items())[:5]]
        if record["stale"]:
            lines.append(f"Left from an earlier run, and now stale: {', '.join(record['stale'])}.")
        if record["recommended"] and "predictions.csv" not in record["stale"]:
            lines.append(f"Recommended model: {record['recommended']}. {record['reason']}")
        state = "Published" if self.published else "Up to date:"
        lines.append(f"{state} version {record['version']} in {self.out}.")
        return "\n".join([*lines, f"Report: {self.out}/report.html"])


class Result:
    """A run's stages, and those of the current version that it stopped short of."""

    def __init__(self, run: Run) -> None:
        self.run, self.before = run, run.output.current()
        self.fresh = dict(run.made)
        self.carried: dict[str, dict[str, Any]] = {}
        for stage in STAGES.values():
            if self.before and comes_after(stage.step, run.request.until):
                self._carry(stage, self.before)

    def summary(self, stage: str) -> dict[str, Any]:
        """A stage's summary, or nothing if it is skipped, stale or yet to run."""
        return self._summaries.get(stage, {})

    @cached_property
    def predictions(self) -> list[Prediction]:
        made = self.fresh.get("recommend")
        return read_predictions(made.folder / "predictions.csv") if made else []

    @cached_property
    def sources(self) -> dict[Path, Manifest]:
        """The files to publish, by the folder that they are in."""
        sources = {made.folder: _outputs(made.files, name) for name, made in self.run.made.items()}
        if self.before:
            parts = [_outputs(self.before.files, name) for name in self.carried]
            sources[self.before.folder] = {k: v for part in parts for k, v in part.items()}
        return sources

    @cached_property
    def files(self) -> Manifest:
        return {name: facts for part in self.sources.values() for name, facts in part.items()}

    @cached_property
    def identity(self) -> str:
        """Equal for two results that differ only in when they were made."""
        keys = {name: stage.get("key") for name, stage in self.record["stages"].items()}
        told = [self.record[key] for key in ("images", "settings", "inputs", "skipped", "stale")]
        return key_of(content_key(self.files), keys, told)

    @cached_property
    def census(self) -> dict[str, Any]:
        """What the next run is compared with."""
        retrieval, labels = self.summary("build-aux"), self.summary("label")
        before = self.before.state["census"] if self.before else {}
        return {
            "images": [picture.digest for picture in self.run.job.target.distinct],
            "pool_files": self.run.request.pool_files,
            "auxiliary": retrieval.get("kept"),
            "target_mean": retrieval.get("target_mean") or labels.get("target_mean"),
            "prior": labels.get("prior") or before.get("prior"),
            "labels": self.labels_by_digest(self.predictions) or before.get("labels", {}),
        }

    @cached_property
    def changes(self) -> Changes:
        return compare(self.before and self.before.state["census"], self.census)

    def labels_by_digest(self, predictions: list[Prediction]) -> dict[str, str]:
        labels = {row.path: row.label for row in predictions}
        return {p.digest: labels[p.file.name] for p in self.run.job.sample if p.file.name in labels}

    @cached_property
    def record(self) -> dict[str, Any]:
        run, request, target = self.run, self.run.request, self.run.job.target
        chosen = self.before.record if self.before and "recommend" in self.carried else {}
        chosen = self.summary("recommend") or chosen
        stale = [name for name, stage in self.carried.items() if stage["state"] == "stale"]
        places = request.images if isinstance(request.images, tuple) else [request.images]
        return {
            "format": FORMAT,
            "domainbridge": version("domainbridge"),
            "domain": request.name,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
            "images": list(map(str, places)),
            "image_count": len(target.pictures),
            "classes": list(run.job.classes.labels),
            "pool": request.pool,
            **{key: chosen.get(key) for key in ("recommended", "reason", "candidates")},
            "stale": [
                one for name in stale for one in STAGES[name].outputs if part_of(self.files, one)
            ],
            "notes": self._notes(),
            "changes": self.changes.as_json(),
            "skipped": target.skipped,
            "stages": self._stages(),
            "inputs": {
                "images": target.fingerprint,
                "names": run.names_key,
                "pool": request.pool_key,
                "source_models": run.source_keys,
            },
            "settings": run.settings.model_dump(mode="json"),
        }

    @cached_property
    def _summaries(self) -> dict[str, dict[str, Any]]:
        return {name: made.summary for name, made in self.fresh.items()}

    def _carry(self, stage: Stage, before: Version) -> None:
        """Keep a later stage's output, as stale unless this run would have made the same."""
        was = before.record["stages"].get(stage.name)
        if was is None or not intact(before.folder, _outputs(before.files, stage.name)):
            return
        if "key" in was:
            key = self.run.key(stage.name, self.fresh)
            found = self.run.output.store.find(stage.name, key) if key == was["key"] else None
            self.fresh |= {stage.name: found} if found else {}
            was = was | {"state": "reused" if found else "stale"}
        self.carried[stage.name] = was

    def _stages(self) -> dict[str, dict[str, Any]]:
        seconds = self.run.index_seconds
        stages: dict[str, dict[str, Any]] = {
            "index": {"state": "skipped"}
            if seconds is None
            else {"state": "updated", "seconds": seconds}
        }
        for name, stage in STAGES.items():
            if made := self.run.made.get(name):
                state = "reused" if made.reused else "computed"
                stages[name] = {"state": state, "seconds": made.seconds, "key": made.key}
            elif name in self.carried:
                stages[name] = self.carried[name]
            elif not comes_after(stage.step, self.run.request.until):
                stages[name] = {"state": "skipped"}
        return stages

    def _notes(self) -> list[str]:
        request, notes = self.run.request, []
        if not request.retrieves:
            cause = "No pool was given" if request.pool is None else "retrieval.enabled is off"
            notes.append(f"{cause}, so index and build-aux were skipped.")
        off = [name for name in ("finetune", "distill") if not self.run.enabled(name)]
        notes += [f"{name}.enabled is off, so {name} was skipped." for name in off]
        notes += [note for summary in self._summaries.values() for note in summary.get("notes", [])]
        return list(dict.fromkeys(notes))


def _outputs(files: Manifest, stage: str) -> Manifest:
    return {k: v for entry in STAGES[stage].outputs for k, v in part_of(files, entry).items()}
