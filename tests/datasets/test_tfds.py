import sys

import numpy as np
import pytest

from hetero_mmoe import datasets
from hetero_mmoe.config import SimulatorConfig
from hetero_mmoe.datasets import simulated
from hetero_mmoe.datasets.tfds_builder import FoodDelivery


def test_the_builders_tables_prepare_like_the_simulators_files_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setattr(FoodDelivery, "SETTINGS", config := SimulatorConfig(users=40, stores=30, days=10))
    path = simulated.write(config, tmp_path / "log", "parquet")
    from_files, text = datasets.load(str(path)), path.read_text()
    for table in ("impressions", "events", "stores", "users"):
        text = text.replace(f"{table}.parquet", f'"tfds:food_delivery/{table}"')
    path.write_text(text)
    from_tfds = datasets.load(str(path))
    assert from_tfds.path != from_files.path
    assert from_tfds.manifest["summary"] == from_files.manifest["summary"]
    for column in ("f0", "f3", "truth0"):  # TFDS shuffles the rows
        assert np.sort(from_tfds.impressions[column]) == pytest.approx(np.sort(from_files.impressions[column]))
    assert "tensorflow" not in sys.modules
