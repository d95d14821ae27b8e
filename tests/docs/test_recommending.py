"""The examples of recommending.md."""

import pytest
import yaml

from hetero_mmoe.data import description
from tests.docs.pages import blocks, commands, executed, run_small, write_files_of
from tests.logs import read_csv
from tests.runs import ROOT

SIMULATOR = ROOT / "hetero_mmoe/datasets/descriptions/simulator.yaml"


@pytest.mark.slow
def test_the_commands_and_the_python(here):
    run_small(["simulate", "--output=example"])
    write_files_of("recommending")
    for arguments in commands("recommending"):
        run_small(arguments)
    assert list(read_csv(here / "top.csv")) == ["user", "rank", "item", "score"]
    assert list(read_csv(here / "similar.csv")) == ["item", "rank", "similar_item", "score"]
    assert (here / "runs/next_mean/metrics.json").exists()

    from_events, restricted = blocks("recommending", "python")
    names = executed(from_events)
    assert len(names["top"]) == 10
    assert len(executed(restricted, **names)["top"]) == 0  # the example log has none of those stores


def test_the_descriptions(here):
    fuller, beside_impressions = blocks("recommending", "yaml")
    (here / "fuller.yaml").write_text(fuller)
    assert description.load(here / "fuller.yaml").next_item

    simulator = yaml.safe_load(SIMULATOR.read_text())
    (here / "both.yaml").write_text(yaml.safe_dump(simulator | yaml.safe_load(beside_impressions)))
    assert description.load(here / "both.yaml").next_item_beside
