import ast
import importlib
import re

from tests.runs import ROOT

PACKAGE = ROOT / "hetero_mmoe"
FLOORS = [  # each may import those before it
    "__init__ activity errors schema limits files checksums cores hashing clusters registry imports config config_file",
    "metrics leaks tasks batch page compiling spark_session",
    "tables outputs table_writer",
    "data",
    "datasets",
    "text",
    "selection",
    "campaign",
    "model",
    "devices",
    "migrations workdir saved_model",
    "inference serving service",
    "training",
    "evaluation",
    "studies",
    "benchmarks",
    "cli",
]
NEVER = {
    "tables": {"jax", "flax", "compiling"},
    "data": {"jax", "flax", "compiling"},
    "selection": {"jax", "flax", "compiling"},
    "campaign": {"jax", "flax", "compiling"},
    "workdir": {"selection"},
    "inference": {"selection", "campaign"},
    "model": {"tables", "data", "datasets", "selection", "files", "ml_collections"},
}


def imports(path):
    """Other packages, and the parts of this one."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}".removeprefix("hetero_mmoe.").split(".")[0] for alias in node.names)


def test_imports_run_one_way():
    order = " ".join(FLOORS).split()
    for path in PACKAGE.rglob("*.py"):
        part, found = path.relative_to(PACKAGE).with_suffix("").parts[0], set(imports(path))
        forbidden = {*order[order.index(part) + 1 :], *NEVER.get(part, ())} | ({"absl"} if part != "cli" else set())
        assert not found & forbidden, path


def test_the_manual_lists_exactly_the_public_names():
    rows = re.findall(r"^\| `(hetero_mmoe[\w.]*)` \| (.*?) \|", (ROOT / "docs/python.md").read_text(), re.M)
    listed = {module: sorted(re.findall(r"`(\w+)`", names)) for module, names in rows}
    files = [path for path in PACKAGE.rglob("*.py") if "\n__all__ = " in path.read_text()]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in files]
    assert listed == {name: sorted(importlib.import_module(name).__all__) for name in modules}
