"""Export a classifier to ONNX, with all that is needed to use it in the file's metadata."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from ..core.classes import Classes
from ..core.errors import UserError
from ..core.network import Network
from ..core.settings import Settings
from .classifier import Classifier
from .predict import open_model

FORMAT = 1


def export_onnx(
    model: str | Path | nn.Module,
    onnx: Path,
    settings: Settings,
    classes: Classes | None = None,
    module: nn.Module | None = None,
) -> None:
    """Write a float32 graph from normalised `pixels` [N, 3, S, S] to `probabilities` [N, C]."""
    if onnx.is_dir() or (onnx.exists() and onnx.suffix != ".onnx"):
        raise UserError(f"{onnx} exists and is not an ONNX file: choose another name.")
    portable = settings.model_copy(update={"device": "cpu", "precision": "float32"})
    classifier = open_model(model, portable, classes, module)
    graph, preprocess = _Deployed(classifier).eval(), classifier.backbone.preprocess
    program = torch.onnx.export(
        graph,
        (torch.zeros(2, 3, preprocess.size, preprocess.size),),
        input_names=["pixels"],
        output_names=["probabilities"],
        dynamic_shapes=({0: torch.export.Dim("images")},),
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, which name folders on this machine.
    about = {"format": FORMAT, "classes": graph.labels, "preprocessing": asdict(preprocess)}
    program.model.metadata_props.update({key: json.dumps(value) for key, value in about.items()})
    onnx.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=onnx.parent, prefix=".") as scratch:
        program.save(Path(scratch) / onnx.name)
        for file in Path(scratch).iterdir():  # Past 2 GB, the weights are a second file.
            file.replace(onnx.with_name(file.name))


class _Deployed(nn.Module):
    """The classifier uncut, with the outputs that share a label added together."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        backbone = classifier.backbone
        self.body = backbone.module if isinstance(backbone, Network) else backbone
        self.head = classifier.head
        self.labels = list(dict.fromkeys(classifier.labels))
        places = {label: place for place, label in enumerate(self.labels)}
        columns = torch.tensor([places[label] for label in classifier.labels])
        has_shared = len(self.labels) < len(columns)
        self.merge = nn.Buffer(nn.functional.one_hot(columns).float()) if has_shared else None

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.head(self.body(pixels)).softmax(1)
        return outputs if self.merge is None else outputs @ self.merge
