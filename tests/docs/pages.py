"""Reads the manual's examples, and runs them at the size of the other tests."""

import re
import shlex
from pathlib import Path

from hetero_mmoe.cli import settings
from hetero_mmoe.cli.main import COMMANDS, _parse, main
from tests.runs import ROOT, TINY, tiny

PAGES = {path.stem: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]}
SMALLER = {"simulate": {"simulator.users": 150, "simulator.stores": 400, "simulator.days": 20}, "train": TINY}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").replace("$id &", "0").replace(" &\n", "\n").splitlines()
    return [shlex.split(line.partition("run.py ")[2], comments=True) for line in lines if "run.py " in line]


def run_small(arguments):
    smaller = SMALLER.get(arguments[0], {})
    if arguments[0] == "train":
        values, _ = _parse(COMMANDS["train"], arguments)
        smaller = tiny(values.data, **settings.overrides(values))
    main([*arguments, *(f"--config.{key}={value}" for key, value in smaller.items())])


def executed(code, **names):
    exec(code, names)
    return names


def write_files_of(page):
    for name, content in re.findall(r"^cat > (\S+) <<'END'\n(.*?)^END", PAGES[page].read_text(), re.S | re.M):
        Path(name).write_text(content)
