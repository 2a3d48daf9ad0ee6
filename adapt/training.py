"""What every training loop shares: seeded epochs, optimiser steps, curves and checkpoints."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..core.compute import Compute
from ..core.errors import UserError
from ..core.progress import track
from ..core.storage import CHECKPOINT, replacing

MAX_CHECKPOINTS = 100
"""Only a folder of a few batches has more epochs than this, and they take moments."""
Schedule = Callable[[float], float]
"""The share of the peak learning rate to use, given progress from 0 to 1."""


def warm_cosine(progress: float) -> float:
    return min(1.0, 0.1 + 9 * progress) * (1 + math.cos(math.pi * progress)) / 2


def inverse_decay(progress: float) -> float:
    """The schedule of ProDe's code."""
    return (1 + 10 * progress) ** -0.75


def shuffled_batches(rows: Tensor, count: int, random: np.random.Generator) -> Sequence[Tensor]:
    """`rows` in a random order as `count` batches of near-equal size, so that none is a stub."""
    return rows[random.permutation(len(rows))].tensor_split(count)


class Trainer:
    """Steps `optimizer`. After a crash, it resumes from `folder` as the unbroken run would go on.

    `state` names every tensor that training changes in place.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        schedule: Schedule,
        state: Mapping[str, Tensor],
        compute: Compute,
        folder: Path | None,
    ) -> None:
        self.optimizer, self.schedule, self.state = optimizer, schedule, state
        self.scaler = torch.GradScaler(compute.device.type, enabled=compute.dtype == torch.float16)
        self.curves: dict[str, list[float]] = {}
        self._peaks = [group["lr"] for group in optimizer.param_groups]
        self._checkpoint = folder and folder / CHECKPOINT
        self._terms: dict[str, list[float]] = defaultdict(list)
        self._epoch, self._epochs = 0, 1

    def epochs(self, count: int, seed: int, name: str) -> Iterator[tuple[int, np.random.Generator]]:
        """Yield each epoch still to do with its own random numbers, and checkpoint after it."""
        self._epochs, done = count, self._resume()
        for epoch in track(range(done, count), name, count - done):
            self._epoch, random = epoch, np.random.default_rng([seed, epoch])
            torch.manual_seed(int(random.integers(2**62)))  # For dropout in a user's network.
            yield epoch, random
            for term, values in self._terms.items():
                self.curves.setdefault(term, []).append(float(np.mean(values)))
            self._terms.clear()
            if (epoch + 1) % math.ceil(count / MAX_CHECKPOINTS) == 0:
                self._save(epoch + 1)

    def step(self, loss: Tensor, terms: Mapping[str, Tensor], epoch_share: float) -> None:
        """Descend `loss`, `epoch_share` of the way through an epoch. `terms` go to the curves."""
        if not loss.isfinite():
            raise UserError(
                f"The loss became {loss.item()} in epoch {self._epoch + 1}, so nothing was "
                "published: lower the stage's learning_rate, or set precision=float32."
            )
        rate = self.schedule((self._epoch + epoch_share) / self._epochs)
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * rate
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for term, value in terms.items():
            self._terms[term].append(value.item())

    def _save(self, done: int) -> None:
        if self._checkpoint:
            saved = {"done": done, "state": dict(self.state), "curves": self.curves}
            saved |= {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
            with replacing(self._checkpoint) as temporary, temporary.open("wb") as file:
                torch.save(saved, file)

    @torch.no_grad()
    def _resume(self) -> int:
        if not self._checkpoint or not self._checkpoint.exists():
            return 0
        saved = torch.load(self._checkpoint, map_location="cpu", weights_only=True)
        for name, tensor in self.state.items():
            tensor.copy_(saved["state"][name])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.scaler.load_state_dict(saved["scaler"])
        self.curves = saved["curves"]
        return saved["done"]
