import fcntl
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hetero_mmoe.errors import InputError
from hetero_mmoe.storage import files
from tests.runs import ROOT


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


def test_the_lock_is_one_that_nfs_shares_and_leaves_nothing_behind(tmp_path, monkeypatch):
    locked_files = []
    usual = fcntl.flock

    def flock(descriptor, operation):
        is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        locked_files.append(stat.S_ISREG(os.fstat(descriptor).st_mode) and is_writable)
        usual(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    with files.locked(tmp_path, wait=False):
        assert locked_files == [True]
    assert not list(tmp_path.iterdir())


def test_writers_that_wait_take_turns_though_each_removes_the_locks_file(tmp_path):
    def add_one(_):
        with files.locked(tmp_path, wait=True):
            count = len((tmp_path / "count").read_text())
            (tmp_path / "count").write_text("x" * (count + 1))

    (tmp_path / "count").touch()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add_one, range(300)))
    assert len((tmp_path / "count").read_text()) == 300


def test_a_read_only_folder_can_be_entered(tmp_path):
    script = "import os, pathlib; from hetero_mmoe.storage import files; os.chdir(os.environ['FOLDER'])\n"
    script += "if os.getuid() == 0: os.setuid(65534)\n"  # root writes anywhere
    script += "with files.locked(pathlib.Path(), wait=False): print(os.listdir())"
    tmp_path.chmod(0o555)
    environment = os.environ | {"FOLDER": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    assert printed == "[]\n"
