import os

import pytest

from hetero_mmoe import files
from hetero_mmoe.errors import InputError


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(RuntimeError), files.atomic(tmp_path / "a") as partial:
        partial.write_text("new")
        raise RuntimeError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(InputError, match="device or a pipe"):
        files.write_text(tmp_path / "a", "new")
    assert (tmp_path / "a").is_fifo()


def test_a_second_writer_is_refused(tmp_path):
    with files.locked(tmp_path, wait=False), pytest.raises(InputError, match="Another run"):  # noqa: SIM117
        with files.locked(tmp_path, wait=False):
            pass


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 2}', "Upgrade"), ("{", "damaged"), ("[]", "damaged")]
)
def test_later_and_damaged_formats_are_refused(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        files.read_versioned(tmp_path / "a.json", 1)
