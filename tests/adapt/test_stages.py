"""The learning stages together, on tiny models."""

from dataclasses import replace

import open_clip
import pytest
import torch
from safetensors.torch import load_file

from domainbridge.adapt import prompt, training
from domainbridge.adapt.distill import distill
from domainbridge.adapt.finetune import finetune
from domainbridge.adapt.labels import label_target, read_labels
from domainbridge.adapt.lora import add_lora, export_clip, lora_parameters
from domainbridge.adapt.model_store import HEAD_FILE, load_classifier
from domainbridge.adapt.predict import predict
from domainbridge.adapt.predictions import read_predictions
from domainbridge.adapt.recommend import recommend
from domainbridge.adapt.source import train_source
from domainbridge.core.classes import Classes
from domainbridge.core.clip import load_clip
from domainbridge.core.errors import UserError
from domainbridge.core.job import Job
from domainbridge.core.scan import scan_images
from domainbridge.core.settings import resolve_settings
from domainbridge.core.storage import read_json
from domainbridge.retrieval.shards import AuxiliarySet, write_auxiliary

CLASSES = Classes.from_labels(["deep_blue", "green", "red"])
QUICK = {"distill.epochs": 4, "distill.min_steps": 0, "distill.batch_size": 16}


@pytest.fixture(scope="module")
def data(tmp_path_factory, paint, tiny):
    folder = tmp_path_factory.mktemp("stages")
    paint(folder / "target", 11, seed=1)
    train_source(paint(folder / "labelled", seed=2), resolve_settings(tiny), folder / "source")
    for seed, alpha in ((3, 0.1), (4, 0.7)):
        pictures = list(scan_images(paint(folder / f"pool{seed}", 4, seed)).pictures)
        chosen = AuxiliarySet(alpha, pictures, [0] * 4 + [1] * 4 + [2] * 4)
        write_auxiliary(folder / "auxiliary", chosen, [{"caption": ""}] * 12, CLASSES)
    return folder


@pytest.fixture
def make_job(data, tiny):
    def make_job(values=(), source=True):
        settings = resolve_settings(tiny, QUICK, dict(values))
        return Job(scan_images(data / "target"), CLASSES, settings, (data / "source",) * source)

    return make_job


def run(job, out, auxiliary=None):
    labels, tuned, distilled, final = (out / name for name in ("l", "f", "d", "r"))
    for folder in (labels, tuned, distilled, final):
        folder.mkdir(parents=True, exist_ok=True)
    label_target(job, labels)
    finetune(job, labels, auxiliary, tuned)
    distill(job, labels, tuned, auxiliary, distilled)
    recommend(job, labels, tuned, distilled, final)
    chosen = read_json(final / "summary.json")["recommended"]
    return {"clip": tuned, "student": distilled, "start": final}[chosen] / chosen


def weights(out):
    files = [
        f"f/clip/{HEAD_FILE}",
        "f/clip/adapter/adapter_model.safetensors",
        "d/student/model.safetensors",
    ]
    return [load_file(out / name) for name in files]


def test_a_good_source_is_not_spoilt_by_a_clip_that_knows_nothing(make_job, data, tmp_path):
    job = make_job()
    model = run(job, tmp_path, data / "auxiliary")
    rows = read_predictions(tmp_path / "r/predictions.csv")
    assert sum(row.path.startswith(row.label) for row in rows) >= 32
    predict(model, data / "target", tmp_path / "again.csv", job.settings)
    assert read_predictions(tmp_path / "again.csv") == rows


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("depth", [0, 1])
def test_a_student_trained_on_a_gpu_gives_its_labels_on_a_cpu(
    make_job, data, tmp_path, monkeypatch, dtype, depth
):
    monkeypatch.setattr("domainbridge.core.compute._fastest_dtype", lambda _: dtype)
    job = make_job({"device": "cuda", "student.depth": depth})
    run(job, tmp_path, data / "auxiliary")
    labels = []
    for settings in (job.settings, resolve_settings({"device": "cpu", "precision": "float32"})):
        student = load_classifier(tmp_path / "d/student", settings)
        labels.append([label for label, _ in student.decide(student.embeddings(job.sample))])
    assert labels[0] == labels[1]
    assert sum(map(str.startswith, (one.file.name for one in job.sample), labels[0])) >= 32


@pytest.mark.parametrize(
    "values", [{}, {"student.depth": 1}, {"recipe": "paper"}], ids=["fast", "deep", "paper"]
)
@pytest.mark.parametrize("crash_at", [4, 13], ids=["in finetune", "in distill"])
def test_a_resumed_run_equals_an_unbroken_one(
    make_job, data, tmp_path, monkeypatch, values, crash_at
):
    job = make_job({"finetune.batch_size": 16, "finetune.epochs": 2} | values)
    run(job, tmp_path / "whole", data / "auxiliary")
    real, steps = training.Trainer.step, []

    def step(*arguments):
        steps.append(1)
        if len(steps) == crash_at:
            raise KeyboardInterrupt
        real(*arguments)

    monkeypatch.setattr(training.Trainer, "step", step)
    with pytest.raises(KeyboardInterrupt):
        run(job, tmp_path / "broken", data / "auxiliary")
    assert list((tmp_path / "broken").rglob(training.CHECKPOINT))
    run(job, tmp_path / "broken", data / "auxiliary")
    torch.testing.assert_close(
        weights(tmp_path / "broken"), weights(tmp_path / "whole"), atol=0, rtol=0
    )


def test_auxiliary_images_alone_teach_clip_their_classes(make_job, data, tmp_path):
    values = {"finetune.target_weight": 0, "finetune.epochs": 30, "finetune.learning_rate": 0.02}
    job = make_job(values | {"finetune.gce_q": 0}, source=False)
    label_target(job, tmp_path)
    finetune(job, tmp_path, data / "auxiliary", tmp_path)
    model = load_classifier(tmp_path / "clip", job.settings)
    decided = zip(job.sample, model.decide(model.embeddings(job.sample)), strict=True)
    assert sum(picture.file.name.startswith(label) for picture, (label, _) in decided) >= 30


def test_among_many_classes_a_step_embeds_only_those_in_play_and_still_teaches(
    make_job, data, tmp_path, monkeypatch
):
    values = {"finetune.target_weight": 0, "finetune.epochs": 30, "finetune.learning_rate": 0.02}
    job = make_job(values | {"finetune.gce_q": 0, "refine.enabled": False}, source=False)
    many = Classes.from_labels([*(f"kind {number}" for number in range(297)), *CLASSES.labels])
    job, asked, real = replace(job, classes=many), [], prompt.TextClassifier.forward

    def forward(self, classes=None):
        asked.append(classes)
        return real(self, classes)

    monkeypatch.setattr(prompt.TextClassifier, "forward", forward)
    labels = [297] * 4 + [298] * 4 + [299] * 4
    chosen = AuxiliarySet(0.1, list(scan_images(data / "pool3").pictures), labels)
    write_auxiliary(tmp_path / "auxiliary", chosen, [{"caption": ""}] * 12, many)
    label_target(job, tmp_path)
    finetune(job, tmp_path, tmp_path / "auxiliary", tmp_path)
    assert all(len(step) == 128 and step[-3:].tolist() == [297, 298, 299] for step in asked[:30])
    model = load_classifier(tmp_path / "clip", job.settings)
    picked = model.logits(model.embeddings(chosen.pictures))[:, 297:].argmax(1) + 297
    assert picked.tolist() == labels


@pytest.mark.parametrize("images", [1, 2, 17])
def test_any_number_of_images_works_without_a_source(make_job, tmp_path, images):
    job = make_job(source=False)
    run(replace(job, target=replace(job.target, pictures=job.target.pictures[:images])), tmp_path)
    assert len(read_predictions(tmp_path / "r/predictions.csv")) == images


def test_past_max_images_a_sample_is_learnt_and_all_are_predicted(make_job, tmp_path):
    run(make_job({"max_images": 20}), tmp_path)
    assert len(read_labels(tmp_path / "l").beliefs) == 20
    assert len(read_predictions(tmp_path / "r/predictions.csv")) == 33


def test_a_loss_that_turns_nan_stops_the_run(make_job, tmp_path):
    job = replace(make_job(), loss=lambda logits, proxy: logits.sum() * torch.nan)
    with pytest.raises(UserError, match="became nan in epoch 1"):
        run(job, tmp_path)
    assert not (tmp_path / "d/student").exists()


@pytest.mark.parametrize(("depth", "blocks"), [(2, 2), ("all", 3)])
def test_the_export_gives_the_adapters_embeddings_in_plain_open_clip(tiny, tmp_path, depth, blocks):
    clip = load_clip(resolve_settings(tiny, {"precision": "float32", "finetune.depth": depth}))
    pixels, texts = torch.randn(2, 3, 32, 32), ["a cat", "a dog on a bike"]

    def ours():
        return clip(pixels.to(clip.compute.device)).cpu(), clip.embed_texts(texts)

    before = ours()
    adapted = add_lora(clip, rank=8, seed=0)
    parameters = lora_parameters(clip).values()
    assert sum(one.numel() for one in parameters) == blocks * 2 * 2 * 8 * (64 + 32)
    for parameter in parameters:
        parameter.data.normal_(std=0.1)
    export_clip(clip, adapted, tmp_path)
    plain = open_clip.create_model(f"local-dir:{tmp_path}").eval()
    theirs = plain.encode_image(pixels, True), plain.encode_text(open_clip.tokenize(texts), True)
    torch.testing.assert_close(ours(), theirs, atol=1e-5, rtol=0)
    assert all((old - new).abs().max() > 1e-3 for old, new in zip(before, theirs, strict=True))


def test_a_prompt_starts_as_its_words_and_has_one_gradient_however_classes_are_split(
    tiny, monkeypatch
):
    clip = load_clip(resolve_settings(tiny, {"precision": "float32"}))
    start = clip.class_vectors(CLASSES.phrases, ["a photo of a {}."])
    text = prompt.TextClassifier(clip, CLASSES.phrases, "a photo of a {}.", start, True)
    assert text.context.shape == (4, 32)
    assert text.offset.abs().max() < 1e-5
    whole = torch.autograd.grad(text()[:, 0].sum(), text.context)
    monkeypatch.setattr(prompt, "CLASSES_PER_PASS", 2)
    torch.testing.assert_close(torch.autograd.grad(text()[:, 0].sum(), text.context), whole)
