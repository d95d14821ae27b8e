"""A URL is no path. It is refused by that name, with nothing made and nothing contacted."""

import socket
from pathlib import Path

import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.selection import select
from hetero_mmoe.storage import files
from tests.runs import refusal

COMMANDS = [
    "train --workdir=URL",
    "train --workdir=w --data=URL.yaml",
    "train --workdir=w --data=d.yaml --data_dir=URL",
    "train --workdir=w --data=d.yaml --init_from=URL",
    "train --workdir=w --config=URL.py",
    "prepare --data=d.yaml",
    "evaluate --workdir=URL",
    "predict --workdir=w --input=URL.csv --output=p.csv",
    "predict --workdir=w --input=t.csv --output=URL.csv",
    "recommend --workdir=w --output=p.csv --events=t.csv --events=URL.csv",
    "export --workdir=w --output=URL",
    "embed --input=URL.csv --column=a --output=v.csv",
    "simulate --output=URL",
    "ablate --workdir=URL",
    "select --input=URL.csv --target=y --output=s.json",
    "select --input=t.csv --target=y --output=URL.json --engine=spark",
    "campaign --pipeline=p.yaml --workdir=w",
    "campaign --workdir=w --score=URL.csv --output=lists",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A connection was tried."))
    monkeypatch.chdir(tmp_path)
    Path("d.yaml").write_text("impressions: s3://bucket/key.csv\nfeatures: {a: id}\ntasks: {click: {label: y}}\n")
    Path("p.yaml").write_text("table: s3://bucket/key.csv\ntargets: {churn: {label: y}}\n")
    yield
    assert sorted(path.name for path in tmp_path.iterdir()) == ["d.yaml", "p.yaml"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_names_the_cause(command, capsys):
    said = refusal(command.replace("URL", "s3://bucket/key").split(), capsys)
    assert "s3://bucket/key" in said and "is a URL" in said


@pytest.mark.parametrize("path", ["gs://b/t.csv", Path("abfss://b/t.csv"), "dbfs:/t.csv", "file:///t.csv"])
def test_python_does_too(path):
    with pytest.raises(InputError, match="is a URL"):
        select(path, "y")
    with pytest.raises(InputError, match="is a URL"):
        files.write_text(Path(path), "")


def test_secrets_in_a_url_are_not_shown():
    with pytest.raises(InputError, match=r"^https://host\.invalid/t\.csv is a URL"):
        files.expand_path("https://anna:secret@host.invalid/t.csv?signature=secret")


@pytest.mark.parametrize(
    "path", ["experiment.py:/data", "tfds:movielens/100k", "at=12:00/t.csv", "a/s3://b", "t:1.csv"]
)
def test_other_colons_are_no_url(path):
    assert files.expand_path(path) == Path(path)
