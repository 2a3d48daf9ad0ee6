"""Device and precision, decided in one place."""

from dataclasses import dataclass

import torch
from torch import nn

from .errors import UserError
from .settings import Settings


@dataclass(frozen=True)
class Compute:
    """Where matrix products run, and in which type. Trained weights are always float32."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, settings: Settings) -> "Compute":
        device = _find_device(settings.device)
        mixed = settings.precision == "auto"
        return cls(device, _fastest_dtype(device) if mixed else torch.float32)

    @property
    def batch_size(self) -> int:
        """Images per forward pass of a frozen model."""
        return 16 if self.device.type == "cpu" else 128

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def place_frozen(self, module: nn.Module) -> None:
        """Move `module` here, holding its matrices in the compute type to save casts and memory."""
        for layer in module.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.to(self.dtype)
        module.to(self.device).requires_grad_(False).eval()


def _find_device(name: str) -> torch.device:
    present = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    present += ["cuda"] * bool(present) + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name != "auto" and name not in present:
        raise UserError(f"There is no device {name!r} here: choose from {', '.join(present)}.")
    return torch.device(present[0] if name == "auto" else name)


def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32
