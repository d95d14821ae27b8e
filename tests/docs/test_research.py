from pathlib import Path

import pytest

from hetero_mmoe import config_file
from hetero_mmoe.studies import experiment
from hetero_mmoe.studies.logs import parse_logs
from tests.docs.pages import blocks, commands, executed, run_small, write_files_of


@pytest.mark.slow
def test_item_counts(here):
    write_files_of("recommending")
    for arguments in [commands("data")[0], commands("recommending")[0]]:
        run_small(arguments)
    names = executed(blocks("item_counts", "python")[0])
    assert "just opened" in names["top"]["item"].to_pylist()


def test_the_experiments(here):
    for name, code in zip(("idea.py", "tune.py", "paper.py"), blocks("experiments", "python"), strict=True):
        (here / name).write_text(code)
    assert len(experiment.parse(config_file.read("idea.py"), {}).variants) == 3
    assert len(experiment.parse(config_file.read("tune.py"), {}).variants["mine"].search) == 3
    _, logs = parse_logs(config_file.read("paper.py"), {}, {}, here, Path("data"), here)
    assert [str(log.data_dir) for log in logs] == ["data/frappe", "data/ml-1m"]
