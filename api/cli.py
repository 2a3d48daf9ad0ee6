"""The command line: each command parses its arguments and calls the function of its name."""

import atexit
import gc
import io
import json
import signal
import sys
import textwrap
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .. import api
from ..core.settings import parse_assignments
from .operating import CONFIG_FILE
from .terminal import as_text, follows_interrupt, one_line, showing_work

app = typer.Typer(
    help="Turn a folder of unlabelled images and a list of class names into a classifier.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
)

Images = Annotated[
    list[Path], Argument(metavar="IMAGES...", help="Folders, list files or webdataset shards.")
]
Labelled = Annotated[Path, Argument(help="A folder per class, or a list of paths and labels.")]
RunFolder = Annotated[Path, Argument(metavar="DIR", help="A run's output folder.")]
POOL = "Shards, a captioned folder, or a table of URLs and captions; a path or an fsspec URL."
Pool = Annotated[str, Argument(help=POOL)]
Classes = Annotated[str | None, Option(help="A file with a name per line, or names with commas.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. By default, the best one.")]
Seed = Annotated[int | None, Option(help="Seeds every random choice.")]
Recipe = Annotated[str | None, Option(help="fast (the default) or paper.")]
Arch = Annotated[str | None, Option(help="The timm name of the student, or of a bare checkpoint.")]
Set = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="See `domainbridge settings`.")
]
ConfigFile = Annotated[Path, Option(help="The file of domains and schedules.")]


def main(arguments: Sequence[str] | None = None) -> None:
    atexit.register(gc.freeze)  # Collecting torch's objects on the way out takes a second.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that it cannot show is no error.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="domainbridge")
    except Exception as error:
        if follows_interrupt(error):
            sys.exit(128 + signal.SIGINT)
        if (line := one_line(error)) is None:
            raise
        print("error:", line, file=sys.stderr)
        sys.exit(1)


def _show_version(asked: bool) -> None:
    if asked:
        print(version("domainbridge"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def _settings(assignments: list[str] | None, **options: Any) -> dict[str, Any]:
    """Options that were given, under their keys (`__` for a dot), and then `--set`."""
    given = {key.replace("__", "."): value for key, value in options.items() if value is not None}
    return given | parse_assignments(assignments or [])


def _say(*lines: object) -> None:
    for line in lines:
        print(as_text(line))


@app.command()
def demo(
    out: Annotated[Path, Option(help="Where the images and results go.")] = Path(
        "domainbridge-demo"
    ),
    device: Device = None,
    assignments: Set = None,
) -> None:
    """Run everything on sample images, and show accuracy before and after."""
    with showing_work():
        outcome = api.demo(out, _settings(assignments, device=device))
    _say(
        outcome.run.render(),
        f"Accuracy before (zero-shot CLIP): {outcome.before.as_json()['accuracy']:.1f}%",
        f"Accuracy after adapting:          {outcome.after.as_json()['accuracy']:.1f}%",
        f"The demo's images and pool are in {out / 'data'}. For your own images:",
        "  domainbridge run photos/ --classes cat,dog --out out",
    )


def _dag_command(function: Callable[..., Any]) -> Callable[..., None]:
    def command(
        images: Images,
        out: Annotated[Path, Option(metavar="DIR", help="Where the results go.")],
        classes: Classes = None,
        pool: Annotated[str | None, Option(help=POOL)] = None,
        source_model: Annotated[
            list[str] | None, Option(metavar="MODEL", help="An old classifier; may be repeated.")
        ] = None,
        arch: Arch = None,
        recipe: Recipe = None,
        open_set: Annotated[
            bool, Option("--open-set", help="Label foreign images `unknown`.")
        ] = False,
        allow_host: Annotated[
            list[str] | None, Option(metavar="HOST", help="An image server of your own.")
        ] = None,
        seed: Seed = None,
        device: Device = None,
        assignments: Set = None,
        redo: Annotated[
            str | None,
            Option(
                metavar="STAGE", help="Compute again from index, build-aux, finetune or distill on."
            ),
        ] = None,
    ) -> None:
        chosen = _settings(
            assignments,
            recipe=recipe,
            seed=seed,
            device=device,
            open_set=open_set or None,
            student__arch=arch,
            download__allow_hosts=allow_host,
        )
        options = {"pool": pool, "source_models": source_model or (), "redo": redo}
        with showing_work():
            outcome = function(images, classes, out=out, settings=chosen, **options)
        _say(outcome.render())

    return command


for _name, _function, _help in (
    ("run", api.run, "Adapt a classifier to IMAGES, and predict them."),
    ("build-aux", api.build_aux, "Run as far as the auxiliary shards."),
    ("finetune", api.finetune, "Run as far as the adapted CLIP."),
    ("distill", api.distill, "Run as far as the student, which is all of it."),
):
    app.command(_name, help=_help)(_dag_command(_function))


@app.command()
def predict(
    model: Annotated[str, Argument(help="A run's folder, a model, or zero-shot with --classes.")],
    images: Images,
    out: Annotated[Path, Option(metavar="FILE.csv", help="Where the predictions go.")],
    classes: Classes = None,
    arch: Arch = None,
    device: Device = None,
    assignments: Set = None,
) -> None:
    """Write a label and a confidence for each image."""
    chosen = _settings(assignments, device=device, student__arch=arch)
    with showing_work():
        predicted = api.predict(model, images, out, classes=classes, settings=chosen)
    _say(*(f"Skipped {name}: {reason}" for name, reason in predicted.skipped.items()))
    _say(f"Wrote {out}. Predicted: {predicted.count:,}; skipped: {len(predicted.skipped):,}.")


@app.command()
def evaluate(
    predictions: Annotated[Path, Argument(help="A predictions file, or a run's folder.")],
    labelled: Labelled,
    against: Annotated[
        Path | None, Option(metavar="OLD.csv", help="Predictions to compare with.")
    ] = None,
    source: Annotated[
        tuple[Path, Path] | None,
        Option(metavar="FILE.csv LABELLED", help="The source domain's, for the harmonic mean."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score predictions against labels."""
    evaluation = api.evaluate(predictions, labelled, against, source)
    _say(json.dumps(evaluation.as_json(), indent=2) if as_json else evaluation.render())


@app.command()
def sample(
    run: RunFolder,
    n: Annotated[int, Option("-n", min=1, help="How many images, at most.")] = 100,
    seed: Annotated[int, Option(min=0, help="Seeds the draw.")] = 0,
    out: Annotated[Path | None, Option(help="Where the sheet goes, if not in DIR.")] = None,
) -> None:
    """Write a random sheet of images to label, for evaluate."""
    with showing_work():
        sheet = api.sample(run, n, seed, out)
    _say(
        f"Open {sheet.with_suffix('.html')} to see the images, fill in the labels in {sheet}, and "
        "give that to `domainbridge evaluate`."
    )


@app.command()
def train_source(
    labelled: Labelled,
    out: Annotated[Path, Option(metavar="MODEL", help="The model folder to write.")],
    arch: Annotated[
        str | None, Option(metavar="TIMM_NAME", help="The model to start from.")
    ] = None,
    recipe: Recipe = None,
    seed: Seed = None,
    device: Device = None,
    assignments: Set = None,
) -> None:
    """Train a source model on labelled images."""
    chosen = _settings(assignments, recipe=recipe, seed=seed, device=device, student__arch=arch)
    with showing_work():
        summary = api.train_source(labelled, out, chosen)
    _say(*(f"Skipped {name}: {reason}" for name, reason in summary["skipped"].items()))
    if held := len(summary["validation"]):
        _say(f"Accuracy on {held:,} held-out images: {summary['validation_accuracy']:.1f}%")
    _say(f"Wrote a model of {len(summary['classes']):,} classes to {out}.")


@app.command()
def index(
    pool: Pool,
    redo: Annotated[bool, Option("--redo", help="Build it anew.")] = False,
    device: Device = None,
    assignments: Set = None,
) -> None:
    """Index a pool's captions, or bring its index up to date."""
    with showing_work():
        folder = api.index(pool, _settings(assignments, device=device), redo)
    _say(f"The index is up to date, in {folder}.")


@app.command()
def search(
    pool: Pool,
    text: Annotated[str, Argument(help="What to look for.")],
    k: Annotated[int, Option("-k", min=1, help="How many results.")] = 10,
    device: Device = None,
    assignments: Set = None,
) -> None:
    """List a pool's captions that are nearest to TEXT."""
    with showing_work():
        hits = api.search(pool, text, k, _settings(assignments, device=device))
    _say(
        *(f"{hit.score:.3f}  {' '.join(hit.caption.split())[:200]}  ({hit.origin})" for hit in hits)
    )


@app.command()
def export(
    model: Annotated[str, Argument(help="A run's folder or a model.")],
    onnx: Annotated[Path, Option(metavar="FILE", help="The file to write.")],
    classes: Classes = None,
    arch: Arch = None,
    assignments: Set = None,
) -> None:
    """Write a model as ONNX, with its classes and preprocessing."""
    with showing_work():
        api.export(
            model, onnx, classes=classes, settings=_settings(assignments, student__arch=arch)
        )
    _say(f"Wrote {onnx}.")


@app.command()
def serve(
    config: ConfigFile = Path(CONFIG_FILE),
    port: Annotated[int, Option(min=1, max=65535, help="The port of the server and UI.")] = 4200,
) -> None:
    """Start Prefect and its UI, and run the domains' deployments and schedules."""
    api.serve(config, port, lambda text: print(text, flush=True))


@app.command()
def deploy(
    work_pool: Annotated[str, Option(metavar="NAME", help="The work pool that is to run them.")],
    config: ConfigFile = Path(CONFIG_FILE),
) -> None:
    """Register the deployments on your own Prefect server."""
    with showing_work():
        names = api.deploy(work_pool, config)
    _say(f"Registered for the work pool {work_pool}:", *(f"  {name}" for name in names))


@app.command()
def rollback(run: RunFolder) -> None:
    """Put the previous version of a run's output back."""
    with showing_work():
        record = api.rollback(run)
    _say(f"{run} is back at version {record['version']}, of {record['finished']}.")


@app.command()
def settings(recipe: Recipe = None) -> None:
    """List every setting, with its default and what it does."""
    for key, default, description in api.settings(recipe or "fast"):
        _say(f"{key} = {json.dumps(default, ensure_ascii=False)}")
        _say(*textwrap.wrap(description, 96, initial_indent="    ", subsequent_indent="    "))
