"""The DAG, whole or as far as one stage."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import UserError
from ..core.storage import read_json, write_json
from .arguments import (
    ClassesArgument,
    ImagesArgument,
    PathArgument,
    SettingsArgument,
    as_classes,
    as_images,
    as_path,
    as_settings,
)
from .models import evaluate, predict

if TYPE_CHECKING:
    from ..adapt.evaluate import Evaluation
    from ..flows.result import Outcome
    from ..flows.stages import Step
    from .demo_data import Demo


def run(
    images: ImagesArgument,
    classes: ClassesArgument = None,
    *,
    out: PathArgument,
    pool: PathArgument | None = None,
    source_models: Sequence[Any] = (),
    settings: SettingsArgument = None,
    redo: Step | None = None,
    filters: Sequence[Callable[..., Any]] = (),
    loss: Callable[..., Any] | None = None,
    until: Step = "distill",
) -> Outcome:
    """Adapt a classifier to `images` and publish it in `out`, reusing whatever is done already.

    Args:
        images: A folder, a list file or webdataset shards; or several, for one model of all.
        classes: May be left out when a source model records its classes.
        out: Files there that no run wrote are never destroyed.
        pool: A path or fsspec URL. Without one, `index` and `build-aux` are skipped.
        source_models: Model folders, checkpoints, hub names or `torch.nn.Module`s.
        settings: Keys and values as for `--set`.
        redo: Compute this stage and those after it again, even if they are up to date.
        filters: Your own retrieval filters. Retrieval is then always computed.
        loss: Your own training loss. Distillation is then always computed.
        until: The stage to stop after.
    """
    from ..flows.once import run_request
    from ..flows.request import Request, pool_address

    folder = as_path(out).resolve()
    # A Sequential is iterable too, so only a list or a tuple is taken for several models.
    several = source_models if isinstance(source_models, list | tuple) else [source_models]
    request = Request(
        name=folder.name,
        images=as_images(images),
        out=folder,
        classes=as_classes(classes),
        settings=as_settings(settings),
        pool=None if pool is None else pool_address(pool),
        source_models=tuple(several),
        until=until,
        redo=redo,
        filters=tuple(filters),
        loss=loss,
    )
    return run_request(request)


def build_aux(images: ImagesArgument, classes: ClassesArgument = None, **options: Any) -> Outcome:
    """`run`, as far as the auxiliary shards."""
    return run(images, classes, until="build-aux", **options)


def finetune(images: ImagesArgument, classes: ClassesArgument = None, **options: Any) -> Outcome:
    """`run`, as far as the adapted CLIP."""
    return run(images, classes, until="finetune", **options)


def distill(images: ImagesArgument, classes: ClassesArgument = None, **options: Any) -> Outcome:
    """`run`, as far as the student and the predictions, which is all of it."""
    return run(images, classes, until="distill", **options)


@dataclass(frozen=True)
class DemoOutcome:
    """The run, and the scores of zero-shot CLIP `before` it and of its predictions `after`."""

    run: Outcome
    before: Evaluation
    after: Evaluation


def demo(out: PathArgument = "domainbridge-demo", settings: SettingsArgument = None) -> DemoOutcome:
    """Run the whole DAG on images that come with the installation, and score it."""
    folder, settings = as_path(out).resolve(), as_settings(settings)
    data = _write_demo(folder)
    outcome = run(data.images, data.classes, out=folder, pool=data.pool, settings=settings)
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch) / "zero-shot.csv"
        predict("zero-shot", data.images, table, classes=data.classes, settings=settings)
        before = evaluate(table, data.images)
    return DemoOutcome(outcome, before, evaluate(folder / "predictions.csv", data.images))


def _write_demo(out: Path) -> Demo:
    """Write `out/data`, unless the demo would replace the user's own run, or their edits."""
    from ..flows.files import altered, manifest_of
    from ..flows.output import OutputFolder
    from .demo_data import write_demo

    data, mark = out / "data", out / "data" / ".demo.json"
    OutputFolder(out).check()
    if mark.exists():
        written = read_json(mark)
        obstacles = [data / name for name in altered(data, written) if name in written]
    else:
        obstacles = [path for path in (data, out / "run.json") if path.exists()]
    if obstacles:
        raise UserError(f"{obstacles[0]} is in the way: choose another output folder.")
    write_json(mark, {})
    demo = write_demo(data)
    write_json(mark, manifest_of(data))
    return demo
