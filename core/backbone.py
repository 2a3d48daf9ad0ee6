"""An image encoder as a frozen trunk, whose output can be cached, and a trainable tail."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from .compute import Compute
from .images import Preprocess


class Backbone(nn.Module, ABC):
    """`tail(trunk(pixels))` is the embedding.

    `depth` counts the blocks in the tail. At 0 the trunk gives the embedding itself; at None the
    trunk is empty and every layer is in the tail.
    """

    preprocess: Preprocess
    compute: Compute
    depth: int | None

    @abstractmethod
    def trunk(self, pixels: Tensor) -> Tensor:
        """Normalised pixels [B, 3, H, W] to the activations at the cut."""

    @abstractmethod
    def tail(self, hidden: Tensor) -> Tensor:
        """Activations at the cut to embeddings [B, D]."""

    @abstractmethod
    def trunk_key(self) -> str:
        """Equal for two backbones only if their trunks compute the same."""

    @abstractmethod
    def tail_key(self) -> str:
        """Equal for two backbones only if their tails compute the same, as they stand now."""

    def forward(self, pixels: Tensor) -> Tensor:
        return self.tail(self.trunk(pixels))

    def normalise(self, crops: Sequence[np.ndarray]) -> Tensor:
        """`Preprocess.crop`'s outputs as one batch on the device."""
        batch = torch.from_numpy(np.stack(crops)).to(self.compute.device).permute(0, 3, 1, 2)
        mean, std = (
            255 * torch.tensor(values, device=batch.device).view(3, 1, 1)
            for values in (self.preprocess.mean, self.preprocess.std)
        )
        return batch.float().sub_(mean).div_(std)

    def run_trunk(self, crops: Sequence[np.ndarray]) -> Tensor:
        """The trunk's output as it is cached: float16, on the CPU."""
        return self._run_frozen(self.trunk, self.normalise(crops))

    def run_tail(self, hidden: Tensor) -> Tensor:
        """Embeddings as they are cached: float16, on the CPU."""
        return self._run_frozen(self.tail, hidden.to(self.compute.device).float())

    def embed(self, crops: Sequence[np.ndarray]) -> Tensor:
        """Embeddings equal to the feature store's, without storing anything."""
        return self.run_tail(self.run_trunk(crops)).float()

    @torch.no_grad()
    def _run_frozen(self, part: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        # Kernels round differently at different batch sizes. Padding every batch to one size
        # makes an image's features independent of the images that came with it.
        size, outputs = self.compute.batch_size, []
        for batch in inputs.split(size):
            padded = batch[torch.arange(size).clamp(max=len(batch) - 1)]
            with self.compute.autocast():
                outputs.append(part(padded)[: len(batch)].half().cpu())
        return torch.cat(outputs)


def weights_key(tensors: Iterable[Tensor]) -> str:
    """A digest of the tensors' values, shapes and types."""
    state = xxhash.xxh3_128()
    for tensor in tensors:
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        state.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()
