from hetero_mmoe import config_file
from hetero_mmoe.config import resolve
from tests.docs.pages import blocks


def test_a_config_file(here):
    (here / "shared.yaml").write_text("seed: 1")
    (here / "c.py").write_text(blocks("configuration", "python")[0])
    assert resolve(config_file.read("c.py")).model.blocks == 2
