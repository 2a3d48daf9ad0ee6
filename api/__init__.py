"""domainbridge from Python: one function for each command.

Settings are a mapping with the keys of `--set`, such as `{"seed": 1, "retrieval.k": 200}`. The
caller's mistakes raise `UserError`. Torch and Prefect are imported by the functions that need them.
"""

from ..core.errors import UserError
from .arguments import settings
from .models import evaluate, export, predict, sample, stream, train_source
from .operating import deploy, rollback, serve
from .pipeline import build_aux, demo, distill, finetune, run
from .pools import index, search

__all__ = [
    "UserError",
    "build_aux",
    "demo",
    "deploy",
    "distill",
    "evaluate",
    "export",
    "finetune",
    "index",
    "predict",
    "rollback",
    "run",
    "sample",
    "search",
    "serve",
    "settings",
    "stream",
    "train_source",
]
