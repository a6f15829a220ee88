"""The hidden folders in which outputs are written until they are whole, and what killed commands leave of them."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock

# The output's name, the process, and a random part.
_NAME = re.compile(r"\.(.+)\.(\d{1,9})(-\w+)?\.partial", re.DOTALL)


@contextmanager
def partial_in(folder: Path, name: str) -> Iterator[Path]:
    """A free path on the disk of `folder`, which ends in `name`. What is still there after the block is deleted."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_leftovers(folder, name)
    own = Path(tempfile.mkdtemp(".partial", f".{name}.{os.getpid()}-", folder))
    try:
        with FileLock(own / "lock"):
            (own / "new").mkdir()
            yield own / "new" / name
    finally:
        shutil.rmtree(own, ignore_errors=True)


def remove_leftovers(folder: Path, name: str) -> None:
    """Deletes the partials in `folder` whose process has ended."""
    for path in folder.glob(".*.partial"):
        if match := _NAME.fullmatch(path.name):
            with suppress(OSError):  # Such as the Timeout of a lock that is held.
                # The lock tells on any machine and in any container, and `new` shows that it has been taken.
                if match[3] and (path / "new").is_dir():
                    FileLock(path / "lock", timeout=0).acquire().lock.release()
                    _delete(path)
                elif match[1] == name and not psutil.pid_exists(int(match[2])):
                    _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()
