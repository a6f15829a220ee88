"""Outputs that appear whole, and what killed commands leave behind."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from vtssl.errors import InputError
from vtssl.formats.files import atomic, new_folder, write_json

WRITING = """
import pathlib, sys
from vtssl.formats import files
with getattr(files, sys.argv[1])(pathlib.Path(sys.argv[2])) as partial:
    (partial / "half" if partial.is_dir() else partial).touch()
    print(flush=True)
    input()
"""


@contextmanager
def being_written(how, path):
    """Another process is writing `path`, and is killed after the block."""
    command = [sys.executable, "-c", WRITING, how, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def fill(path):
    with new_folder(path) as partial:
        (partial / "a").touch()
        (partial / "b").mkdir()


@pytest.mark.parametrize("there", [[], ["lost+found"]])
def test_an_empty_folder_is_filled_and_not_replaced(there, tmp_path, monkeypatch):
    """That is what a mount point needs too."""
    for name in there:
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ZeroDivisionError), new_folder(Path()) as partial:
        (partial / "a").write_text(str(1 / 0))
    assert names(Path()) == there
    fill(Path())
    assert names(Path()) == ["a", "b", *there]


def test_what_is_put_in_the_empty_folder_meanwhile_stays(tmp_path):
    with pytest.raises(InputError, match="meanwhile"), new_folder(tmp_path) as partial:
        (partial / "a").write_text("ours")
        (tmp_path / "a").write_text("theirs")
    assert (names(tmp_path), (tmp_path / "a").read_text()) == (["a"], "theirs")


@pytest.mark.parametrize("how", ["atomic", "new_folder"])
def test_a_partial_is_removed_once_its_process_has_ended(how, tmp_path):
    with being_written(how, tmp_path / "other"):
        fill(tmp_path / "out")
        assert len(names(tmp_path)) == 2
    write_json(tmp_path / "a.json", 1)
    assert names(tmp_path) == ["a.json", "out"]


def test_a_killed_command_does_not_keep_an_empty_folder_from_being_used(tmp_path):
    with being_written("new_folder", tmp_path), pytest.raises(InputError, match="not an empty folder"):
        fill(tmp_path)
    fill(tmp_path)
    assert names(tmp_path) == ["a", "b"]


def test_the_lock_decides_where_a_process_number_is_used_again(tmp_path):
    with being_written("new_folder", tmp_path / "out") as process:
        (left,) = tmp_path.iterdir()
    left.rename(tmp_path / left.name.replace(str(process.pid), str(os.getpid())))
    with atomic(tmp_path / "a") as partial:
        partial.touch()
        fill(tmp_path / "out")
    assert names(tmp_path) == ["a", "out"]


def test_a_partial_with_no_lock_goes_by_its_process_and_its_name(tmp_path):
    kept = [".notes.999999999.partial", f".out.{os.getpid()}.partial"]
    for name in [*kept, ".out.999999999.partial"]:
        (tmp_path / name).mkdir()
    (tmp_path / ".out.999999998.partial").touch()
    fill(tmp_path / "out")
    assert names(tmp_path) == [*kept, "out"]


WITHOUT_FLOCK = """
import errno, fcntl, pathlib, sys
def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
from vtssl.formats.files import locked
with locked(pathlib.Path(sys.argv[1]), "It is busy."):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_a_lock_on_a_disk_without_flock_holds_and_does_not_outlast_a_kill(tmp_path):
    command, marker = [sys.executable, "-c", WITHOUT_FLOCK, tmp_path], tmp_path / ".lock"

    def another():
        return subprocess.run(command, input="", capture_output=True, text=True)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "held\n"
        assert "It is busy." in another().stderr
        holder.kill()
    process, _host, *rest = marker.read_text().splitlines(keepends=True)
    assert another().stdout == "held\n"
    marker.write_text("".join([process, "elsewhere\n", *rest]))
    assert f"on another host, delete {marker}." in another().stderr
