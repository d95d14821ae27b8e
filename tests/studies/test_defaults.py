import json

import pytest

from experiments import defaults
from hetero_mmoe.cli.main import main
from tests.runs import ROOT, refusal


def results(auc, calibration, split="valid"):
    variant = {"name": "ALS", "runs": [{"tasks": {"click": {"auc": auc, "calibration": calibration}}}]}
    return {"split": split, "variants": [variant, variant]}


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        (results(0.86, 1.01), "passes"),
        (results(0.5, 1.01), "under the floor"),
        (results(0.86, 0.9), "miscalibrated"),
        (results(0.5, 0.9, "test"), ""),
    ],
)
def test_only_validation_rows_are_judged(found, verdict):
    assert [row[-1] for row in defaults.rows("users_by_items", found)] == [verdict]


@pytest.mark.parametrize(("hits", "verdict"), [(0.9, "passes"), (0.001, "under the floor")])
def test_a_next_item_is_judged_by_its_hit_rate_alone(hits, verdict):
    variant = {"name": "default", "runs": [{"tasks": {"next": {"hr@10": hits, "calibration": None}}}]}
    (row,) = defaults.rows("globo", {"split": "valid", "variants": [variant]})
    assert row[:7] == ["globo", "next", "hr@10", "", "", f"{hits:.4f}", ""]
    assert row[-1] == verdict


def test_a_missing_folder_is_named_before_anything_runs(tmp_path, capsys):
    with pytest.raises(SystemExit):
        defaults.main([f"--workdir={tmp_path}/w", f"--data_dir={tmp_path}", "--logs", "many_ids", "census"])
    assert "census needs a folder census_income_kdd" in capsys.readouterr().err
    assert not (tmp_path / "w").exists()


def test_the_als_yardstick_learns_who_likes_what(tmp_path):
    config = f"--config={ROOT}/experiments/defaults.py:quick"
    main(["ablate", config, f"--workdir={tmp_path}", "--variants=ALS", "--seeds=1"])
    found = json.loads((tmp_path / "results.json").read_text())
    assert found["split"] == "valid"
    assert found["variants"][0]["runs"][0]["tasks"]["click"]["auc"] > 0.82


def test_als_refuses_a_log_with_no_user(tmp_path, capsys):
    config = f"--config={ROOT}/experiments/defaults.py:quick"
    (tmp_path / "a.csv").write_text("x,y\n" + "1,0\n2,1\n1,1\n" * 50)
    (tmp_path / "a.yaml").write_text("{impressions: a.csv, features: {x: id}, tasks: {y: {label: y}}}")
    arguments = ["ablate", config, f"--workdir={tmp_path}/w", f"--data={tmp_path}/a.yaml"]
    assert "needs a description with `user` and `item`" in refusal(arguments, capsys)
