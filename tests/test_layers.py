"""The import order that docs/architecture.md describes."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["api", "flows", "adapt", "retrieval", "index", "core"]


def imported(source):
    """The top-level names that a file imports, with relative imports resolved."""
    package = source.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield [*base, *(node.module or node.names[0].name).split(".")][0]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_only_down_and_only_flows_import_prefect(layer):
    forbidden = {"domainbridge", *LAYERS[: LAYERS.index(layer)]}
    forbidden |= set() if layer == "flows" else {"prefect", "prefect_ray"}
    sources = list((ROOT / layer).rglob("*.py"))
    assert sources
    assert [(s.name, name) for s in sources for name in imported(s) if name in forbidden] == []
