"""Which edits of a user's files count as a change of a class."""

import itertools
import linecache
import runpy
import sys
import types

import pytest

from hetero_mmoe import class_checksums, imports

FILES = {
    "mine.py": '''
"""Ideas."""
import functools
import sizes
from math import floor as rounded, pi
from shapes import *
from hetero_mmoe.model import Expert, register_expert

SCALE = 2
UNUSED = 3
x = 4
STEPS = {}
STEPS["first"] = 1

def step(function):
    STEPS[function.__name__] = function
    return function

@step
def last(x):
    return x + 5

class Base(Expert):
    offset: int = 6

@register_expert("wide")
class Wide(Base):
    """One layer."""

    def __call__(self, x):
        return helper(x) + rounded(sizes.UNITS) + len(STEPS) + SIDES

def helper(x):
    return SCALE * x

def unrelated():
    return 7
''',
    "sizes.py": "from deeper import BASE\nUNITS = BASE + 8\nOTHER = 9",
    "deeper.py": "BASE = 10",
    "shapes.py": "SIDES = 11\nCORNERS = 12",
}
NEW_CLASS = """
@register_expert("new")
class New(Base):
    def __call__(self, x):
        STEPS.clear()
        return helper(x)

def helper"""


@pytest.fixture
def checksum(tmp_path):
    numbers = itertools.count()

    def of_edited_files(old="", new="", files=FILES):
        assert any(old in source for source in files.values())
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        for name, source in files.items():
            (folder / name).write_text(source.replace(old, new))
        return imports.load(str(folder / "mine.py"))["expert", "wide"].code

    return of_edited_files


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "# why\n\n\nSCALE = (2)  # so"),
        ("One layer.", "One wide layer."),
        ("def helper(x):", 'def helper(x):\n    """Scales."""'),
        ("\ndef helper", NEW_CLASS),
        ("import functools", "import functools, os"),
        ("rounded, pi", "rounded"),
        ("UNUSED = 3", "UNUSED = 0"),
        ("x = 4", "x = 0"),
        ("return 7", "return 0"),
        ("OTHER = 9", "OTHER = 0"),
        ("CORNERS = 12", "CORNERS = 0"),
        ("def unrelated", "print(SCALE, Wide)\ndef unrelated"),
    ],
)
def test_what_the_class_does_not_use_changes_nothing(checksum, old, new):
    assert checksum(old, new) == checksum()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("helper(x) +", "helper(x) -"),
        ("SCALE * x", "SCALE + x"),
        ("SCALE = 2", "SCALE = 2.0"),
        ("UNUSED = 3", "SCALE += 1"),
        ("UNUSED = 3", "if pi:\n    SCALE = 0"),
        ("UNUSED = 3", "sizes.UNITS = 0"),
        ("UNUSED = 3", "def reset():\n    global SCALE\n    SCALE = 0\nreset()"),
        ("floor as", "ceil as"),
        ("offset: int = 6", "offset: int = 0"),
        ('["first"] = 1', '["first"] = 0'),
        ("def unrelated", "STEPS.update(more=1)\ndef unrelated"),
        ("x + 5", "x + 0"),
        ("BASE + 8", "BASE + 0"),
        ("BASE = 10", "BASE = 0"),
        ("SIDES = 11", "SIDES = 0"),
    ],
)
def test_what_it_uses_does(checksum, old, new):
    assert checksum(old, new) != checksum()


def test_a_class_inside_a_function_counts_what_it_takes_from_there(checksum):
    source = """
from hetero_mmoe.model import Expert, register_expert

def make(scale):
    offset = 1
    seeds = 2

    @register_expert("wide")
    class Wide(Expert):
        def __call__(self, x):
            return x + offset

make(3)
"""
    files = {"mine.py": source}
    assert checksum("seeds = 2", "seeds = 5", files) == checksum(files=files)
    assert checksum("offset = 1", "offset = 5", files) != checksum(files=files)
    files = {"mine.py": source.replace("x + offset", "x * scale")}
    assert checksum("make(3)", "make(4)", files) != checksum(files=files)


def test_the_checksum_stays_what_runs_have_stored(checksum):
    assert checksum() == "72d8d19405ed3119"


CELLS = [
    "import flax.linen as nn\nfrom hetero_mmoe.model import Expert\nSCALE = 2\nOTHER = 1",
    "def activate(x):\n    return nn.gelu(x) * SCALE",
    "class Wide(Expert):\n    units: int = 16\n\n    @nn.compact\n    def __call__(self, fields):\n"
    "        return activate(nn.Dense(self.units)(fields.sum(axis=1)))  # one layer",
]


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("one layer", "a layer", False),
        ("OTHER = 1", "OTHER = 3", False),
        ("sum(", "mean(", True),
        ("gelu", "relu", True),
        ("SCALE = 2", "SCALE = 3", True),
        ("= 16", "= 8", True),
    ],
)
def test_an_edit_in_a_notebook_is_noticed(old, new, changes, monkeypatch):
    def run_cells(cells):
        notebook = types.ModuleType("notebook")
        monkeypatch.setitem(sys.modules, "notebook", notebook)
        for number, cell in enumerate(cells):
            name = f"<cell {number} {hash(cell)}>"
            monkeypatch.setitem(linecache.cache, name, (len(cell), None, f"{cell}\n".splitlines(True), name))
            exec(compile(cell, name, "exec"), vars(notebook))
        return class_checksums.checksum(notebook.Wide)

    assert (run_cells(CELLS) != run_cells([cell.replace(old, new) for cell in CELLS])) == changes


SCRIPT = """
from hetero_mmoe.class_checksums import checksum
from hetero_mmoe.model import Expert, Mlp

checksums = []

def note(cls):
    checksums.append(checksum(cls))
    return cls

def make(scale):
    @note
    class Made(Expert):
        def __call__(self, fields):
            return scale * fields

@note
class Mine(Expert):
    def __call__(self, fields):
        return fields

@note
class Mine(Expert):
    def __call__(self, fields):
        return -fields

@note
class Bare(Mlp):
    hidden: tuple = (4,)

@note
class Bare(Mlp):
    hidden: tuple = (8,)

make(1)
make(2)
"""


def test_classes_of_one_name_in_a_script_differ_and_its_workers_agree(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    in_script = runpy.run_path(str(script), run_name="__main__")["checksums"]
    assert len(set(in_script)) == 6
    assert runpy.run_path(str(script), run_name="__mp_main__")["checksums"] == in_script
