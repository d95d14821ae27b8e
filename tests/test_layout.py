import ast
import importlib
import re

from tests.runs import ROOT

PACKAGE = ROOT / "hetero_mmoe"
# Each part may import those before it. A module belongs to the longest name that it starts with.
FLOORS = {
    "core": """
        __init__ activity errors schema limits storage.files storage.checksums cores distinct hashing clusters
        class_checksums registry imports config config_file
        metrics leaks tasks batch text_tables page compiling flops spark_session
        tables storage.outputs storage.table_writer data datasets model baselines devices storage
        plugins scoring training evaluation
    """,
    "products": "text tabular selection campaign next_item warm_start serving service",
    "interfaces": "training.warm_start studies benchmarks api cli",
}
CORE, PRODUCTS, INTERFACES = (floor.split() for floor in FLOORS.values())
ORDER = CORE + PRODUCTS + INTERFACES
NEVER = {
    "tables": {"jax", "flax", "compiling"},
    "data": {"jax", "flax", "compiling"},
    "selection": {"jax", "flax", "compiling"},
    "tabular": {"jax", "flax", "compiling"},
    "campaign": {"jax", "flax", "compiling"},
    "serving": {"selection", "campaign"},
    "model": {"tables", "data", "datasets", "storage.files", "storage.outputs", "ml_collections"},
}


def find_part(module):
    """Returns the part of this package that a module belongs to, or the name of another package."""
    package, _, inner = module.partition(".")
    if package != "hetero_mmoe":
        return package
    parts = [part for part in ORDER if f"{inner}.".startswith(f"{part}.")]
    return max(parts, key=len, default="__init__")


def find_imported_parts(path):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (find_part(prefix + alias.name) for alias in node.names)


def list_imports():
    """Yields each file, its part, and a part or package that it imports."""
    for path in sorted(PACKAGE.rglob("*.py")):
        name = path.relative_to(ROOT)
        part = find_part(".".join(name.with_suffix("").parts))
        if path == PACKAGE / "__init__.py":  # it imports `fit` and `load` only when they are first used
            continue
        assert part != "__init__", f"{name} has no place in the layout"
        for imported in set(find_imported_parts(path)):
            yield str(name), part, imported


def test_the_core_imports_no_product():
    found = [(name, x) for name, part, x in list_imports() if part in CORE and x in PRODUCTS + INTERFACES]
    assert not found


def test_imports_run_one_way():
    found = []
    for name, part, imported in list_imports():
        is_later = imported in ORDER[ORDER.index(part) + 1 :]
        reads_flags = imported == "absl" and part != "cli"
        if is_later or reads_flags or imported in NEVER.get(part, ()):
            found.append((name, imported))
    assert not found


def test_the_manual_lists_exactly_the_public_names():
    rows = re.findall(r"^\| `(hetero_mmoe[\w.]*)` \| (.*?) \|", (ROOT / "docs/python.md").read_text(), re.M)
    listed = {module: sorted(re.findall(r"`(\w+)`", names)) for module, names in rows}
    files = [path for path in PACKAGE.rglob("*.py") if "\n__all__ = " in path.read_text()]
    modules = [".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in files]
    assert listed == {name: sorted(importlib.import_module(name).__all__) for name in modules}
