import json
import sys

import pytest

from tests.runs import refusal, run

TABLE = " zip ;price;same;bought\n" + "".join(
    f"{i % 3};{i % 7},5;1;{'ja' if i % 3 == 1 else 'nein'}\n" for i in range(60)
)


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "t.csv").write_text(TABLE)
    return ["select", f"--input={tmp_path}/t.csv", "--target=bought", f"--output={tmp_path}/s.json"]


def test_select_writes_the_picks_and_the_skipped_columns_without_jax(arguments, tmp_path):
    said = run([*arguments, "--k=1", "--categorical=zip"], prelude="import sys; sys.modules['jax'] = None")
    found = json.loads((tmp_path / "s.json").read_text())
    assert [(pick["feature"], list(pick)) for pick in found["selected"]] == [
        ("zip", ["feature", "relevance", "redundancy", "score"])
    ]
    assert found["skipped"] == [{"feature": "same", "reason": "It is constant."}]
    assert "leakage" in said


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--target=bougth", "Did you mean 'bought'"),
        ("--target=same", "one class only"),
        ("--method=FCZ", "Did you mean"),
        ("--categorical=zap", "Did you mean 'zip'"),
        ("--master=local", "needs --engine=spark"),
        ("--output=FOLDER/t.csv", "would overwrite"),
        ("--output=FOLDER/dataset.yaml", "Name a .json file"),
        ("--engine=spark", "pip install 'hetero-mmoe[spark]'"),
    ],
)
def test_a_mistake_leaves_nothing(arguments, tmp_path, capsys, monkeypatch, flag, message):
    monkeypatch.setitem(sys.modules, "pyspark.sql", None)
    assert message in refusal([*arguments, flag.replace("FOLDER", str(tmp_path))], capsys)
    assert [path.read_text() for path in tmp_path.iterdir()] == [TABLE]


def test_missing_java_gives_the_install_command(arguments, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("pyspark.sql").SparkSession, "getActiveSession", lambda: None)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    assert "apt install openjdk-17" in refusal([*arguments, "--engine=spark"], capsys)


def test_a_name_that_the_terminal_cannot_show_is_escaped(arguments, tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text(TABLE.replace("price", "pr\u00e9is"), encoding="utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert r"pr\xe9is" in run(arguments)
