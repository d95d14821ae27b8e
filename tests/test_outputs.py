"""No command replaces a file that is not its own output."""

import contextlib
import json
import shutil

import pandas as pd
import pytest

from hetero_mmoe.cli.main import main
from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import outputs
from tests.logs import describe, shown
from tests.runs import contents, refusal


@pytest.mark.parametrize(
    ("pattern", "found"),
    [("*.csv", ["a.csv"]), ("**/*.csv", ["a.csv", "b/a.csv"]), ("b/*", ["b/a.csv"]), ("b", ["b/a.csv"])],
)
def test_an_output_is_refused_only_where_the_input_would_find_it(tmp_path, pattern, found):
    for name in ("a.csv", "b/a.csv", "a.json"):
        with pytest.raises(InputError, match="or join") if name in found else contextlib.nullcontext():
            outputs.check_not_input(tmp_path / name, str(tmp_path / pattern))


@pytest.mark.parametrize("name", ["p.csv", "p.csv.gz", "p.parquet"])
def test_a_table_is_replaced_only_if_it_has_exactly_the_same_columns(tmp_path, name):
    for columns in (["p_a", "p_b"], ["p_a"], ["p_a", "notes", "p_b"], ["p_a", "p_b", ""], ["id", "x"]):
        frame = pd.DataFrame([[0.5] * len(columns)] * 3, columns=columns)
        (frame.to_parquet if name == "p.parquet" else frame.to_csv)(tmp_path / name, index=False)
        with contextlib.nullcontext() if columns == ["p_a", "p_b"] else pytest.raises(InputError, match="be lost"):
            outputs.check_table(tmp_path / name, ["p_a", "p_b"])


@pytest.mark.parametrize("text", ["Called Ann\np\n0.5\n", "p\n0.5,call back\n", "p\n0.5\nTODO call Bob\n"])
def test_a_note_anywhere_in_a_table_keeps_it(tmp_path, text):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match="be lost"):
        outputs.check_table(tmp_path / "p.csv", ["p"], numbers=["p"])


def test_commands_keep_the_users_files(trained, example, tmp_path, capsys):
    shutil.copy(example.parent / "stores.csv", tmp_path)
    (tmp_path / "mine.json").write_text(json.dumps({"format_version": 1, "selected": []}))
    (tmp_path / "serve.md").write_text("my notes")
    before, ads = contents(tmp_path), f"--input={example.parent}/impressions.csv"
    for arguments in (
        ["predict", f"--workdir={trained}", ads, f"--output={tmp_path}/stores.csv"],
        ["select", ads, "--target=clicked", f"--output={tmp_path}/mine.json"],
        ["bench", "serve", f"--output={tmp_path}/mine.json"],
        ["bench", "serve", f"--output={tmp_path}"],
    ):
        assert "would be lost" in refusal(arguments, capsys)
    assert contents(tmp_path) == before


def test_select_replaces_its_own_output(example, tmp_path):
    for k in (1, 2):
        ads = f"--input={example.parent}/impressions.csv"
        main(["select", ads, "--target=clicked", f"--k={k}", f"--output={tmp_path}/s.json"])
        assert len(json.loads((tmp_path / "s.json").read_text())["selected"]) == k


def test_a_refused_prepare_leaves_nothing_in_the_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HETERO_MMOE_CACHE", str(tmp_path / "cache"))
    assert "row 1" in refusal(["prepare", f"--data={describe(tmp_path, {'shown': shown(click=['x'] * 20)})}"], capsys)
    assert not list((tmp_path / "cache").iterdir())
