"""Class vectors that gradients can reach, through LoRA or through a learnt prompt."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..core.clip import Clip

CLASSES_PER_PASS = 128


class TextClassifier(nn.Module):
    """`start` [C, D] plus however far the text tower has moved each class's prompt since.

    So `start` can be any class vectors, such as a prompt ensemble, for the price of one prompt.
    With `learn_context`, the words before the class name are a parameter (ProDe's prompt context);
    otherwise the tower's trunk runs only once.
    """

    def __init__(
        self,
        clip: Clip,
        phrases: Sequence[Sequence[str]],
        prompt: str,
        start: Tensor,
        learn_context: bool,
    ) -> None:
        super().__init__()
        self._clip = [clip]  # Listed: not a submodule.
        self.tokens = clip.tokenize([prompt.replace("{}", group[0]) for group in phrases])
        words = len(clip.tokenizer.encode(prompt.partition("{}")[0]))
        words = min(words, int(self.tokens.argmax(1).min()) - 1) if learn_context else 0
        initial = clip.model.token_embedding(self.tokens[0, 1 : 1 + words]).detach()
        self.context = nn.Parameter(initial.clone(), requires_grad=words > 0)
        with torch.no_grad(), clip.compute.autocast():
            self.hidden = None if words else clip.text_trunk(self.tokens)
        with torch.no_grad():
            self.offset = start.to(initial.device) - self._embed(torch.arange(len(start)))

    def forward(self, classes: Tensor | None = None) -> Tensor:
        """The vectors [K, D] of `classes` [K], or of all of them."""
        classes = torch.arange(len(self.tokens)) if classes is None else classes
        return self.offset[classes] + self._embed(classes)

    def _embed(self, classes: Tensor) -> Tensor:
        passes = classes.split(CLASSES_PER_PASS)
        if len(passes) == 1:
            return self._embed_rows(passes[0])
        # Recomputing each pass for its gradient keeps memory flat in the number of classes.
        parts = [checkpoint(self._embed_rows, rows, use_reentrant=False) for rows in passes]
        return torch.cat(parts)  # pyright: ignore[reportArgumentType]

    def _embed_rows(self, rows: Tensor) -> Tensor:
        clip, tokens = self._clip[0], self.tokens[rows]
        with clip.compute.autocast():
            hidden = (
                clip.text_trunk(tokens, self.context) if self.hidden is None else self.hidden[rows]
            )
            return clip.text_tail(hidden, tokens)
