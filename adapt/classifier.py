"""What every model here is: a backbone, a Linear head and a label for each output."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..core.backbone import Backbone
from ..core.features import Features
from ..core.scan import Picture


class Classifier(nn.Module):
    """The head is always float32. For CLIP, its rows are the class vectors times the scale."""

    def __init__(self, backbone: Backbone, head: nn.Linear, labels: Sequence[str]) -> None:
        super().__init__()
        self.backbone, self.labels = backbone, tuple(labels)
        self.head = head.to(backbone.compute.device)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.backbone(pixels).float())

    def embeddings(self, pictures: Sequence[Picture]) -> Tensor:
        return Features(self.backbone).embeddings(pictures)

    @torch.no_grad()
    def logits(self, embeddings: Tensor) -> Tensor:
        """Logits [N, C] on the CPU. Summing in float64 keeps them independent of the batch."""
        weight, bias = (tensor.cpu().double() for tensor in (self.head.weight, self.head.bias))
        return torch.cat(
            [(rows.double() @ weight.T + bias).float() for rows in embeddings.split(4096)]
        )

    def decide(self, embeddings: Tensor) -> list[tuple[str, float]]:
        """Each image's label, with the probability that the model gives it."""
        names = list(dict.fromkeys(self.labels))
        places = {name: place for place, name in enumerate(names)}
        columns = torch.tensor([places[label] for label in self.labels])
        outputs = self.logits(embeddings).softmax(1)
        best = outputs.new_zeros(len(outputs), len(names)).index_add_(1, columns, outputs).max(1)
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return [(names[place], min(confidence, 1.0)) for place, confidence in pairs]


def linear_head(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A head with a copy of `weight` [C, D] and `bias` [C]."""
    head = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    head.weight = nn.Parameter(weight.detach().float().clone())
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    head.bias = nn.Parameter(bias.detach().float().clone())
    return head
