"""The experiments that `make tables` runs."""

import re
import subprocess

from hetero_mmoe import config_file
from hetero_mmoe.studies.experiment import parse
from tests.runs import ROOT

_COMMANDS = subprocess.run(["make", "--dry-run", "tables"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
SHIPPED = [":".join(found) for found in re.findall(r"experiments/(\w+)\.py:(\w+)", _COMMANDS)]


def shipped(name, size):
    return parse(config_file.read(f"{ROOT}/experiments/{name}.py:{size}"), {})
