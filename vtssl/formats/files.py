"""Files that appear whole or not at all, and JSON files that carry a format version."""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from vtssl.errors import Error, InputError, first_line, is_write_failure

FORMAT_VERSION = 1
# Of run.json and model.json. Each version has added keys and files, and changed none that an earlier one has.
RUN_FORMAT = 3
# The output's name, the process, and a random part.
_NAME = re.compile(r"\.(.+)\.(\d{1,9})(-\w+)?\.partial", re.DOTALL)
# A process id and a host, and perhaps when the process started.
_HOLDER = re.compile(rb"\d+\n\S+\n(\S+\n)?")


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The lines of a log, up to one that a crash left unfinished."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:
            break
    return rows


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A path to write to, which becomes `path` only if the block ends well."""
    with partial_in(path.parent, path.name) as partial:
        yield partial
        sync(partial)
        partial.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, whose content goes to `path` only if the block ends well. Nothing is overwritten."""
    path = path.expanduser().resolve()
    # An empty folder is filled and not replaced: it may be a mount point, or where a shell stands.
    if is_there := path.exists():
        remove_leftovers(path.parent, path.name)
        remove_leftovers(path, path.name)
        if not path.is_dir() or _names_in(path):
            raise InputError(f"{path} is not an empty folder. Choose another --out.")
    with writing(path), partial_in(path if is_there else path.parent, path.name) as partial:
        partial.mkdir()
        yield partial
        if is_there:
            _move_up(partial, path)
        else:
            partial.replace(path)


def _names_in(folder: Path) -> set[str]:
    """A newly formatted disk counts as empty."""
    return {path.name for path in folder.iterdir()} - {"lost+found"}


def _move_up(partial: Path, folder: Path) -> None:
    if _names_in(folder) != {partial.relative_to(folder).parts[0]}:
        raise FileExistsError(errno.EEXIST, "It is not empty")
    with ExitStack() as undo:
        for file in sorted(partial.iterdir()):
            undo.callback(file.rename(folder / file.name).rename, file)
        undo.pop_all()


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Explains a full disk, or an output that another command has just made."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or not is_write_failure(error):
            raise
        if getattr(error, "errno", None) in (errno.EEXIST, errno.ENOTEMPTY) and out.exists():
            raise InputError(f"Another command has written {out} meanwhile. Choose another --out.") from None
        raise Error(f"{out} cannot be written ({first_line(error)}). Make room, or choose another --out.") from None


@contextmanager
def locked(folder: Path, busy: str, name: str = ".lock") -> Iterator[None]:
    """Holds a folder with the operating system's lock, which a killed process cannot leave behind.

    On a disk without flock, filelock writes the holder into the file, and takes over from a dead one of this host.
    """
    content = b""
    with suppress(OSError), (folder / name).open("rb") as file:
        content = file.read(1000)
    if content and not _HOLDER.fullmatch(content):
        raise not_ours(folder / name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # An earlier lock file can be opened where nothing can be made.
        lock = FileLock(folder / name, timeout=0).acquire()
    except Timeout:
        raise InputError(busy + f" If it was killed on another host, delete {folder / name}." * bool(content)) from None
    except OSError as error:
        raise InputError(f"{folder} cannot be written ({error.strerror}). Choose another --out.") from None
    with lock:
        yield


def not_ours(path: Path) -> InputError:
    return InputError(f"{path} was not written by vtssl, and would be overwritten. Move it, or choose another --out.")


def check_ours(path: Path, mark: str = '"format_version"') -> None:
    """Refuses to replace a file that lacks the `mark` which vtssl puts near the start of its own."""
    if path.exists() and not (path.is_file() and mark.encode() in path.read_bytes()[:4096]):
        raise not_ours(path)


def checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def sync(file: Path) -> None:
    """Flushes a file to the disk. Without this a power cut can leave a renamed file empty."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def write_json(path: Path, values: object) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(values, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_versioned(path: Path, values: Mapping[str, Any], version: int = FORMAT_VERSION) -> None:
    write_json(path, {"format_version": version, **values})


class NewerFormat(InputError):
    """A file from a later release. It is not damaged, so nothing may fall back from it or clear it away."""


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        return parse_versioned(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path} is missing or damaged ({error.strerror}). Restore it from a copy.") from None


def parse_versioned(content: bytes, path: object) -> dict[str, Any]:
    newest = RUN_FORMAT if Path(str(path)).name in ("run.json", "model.json") else FORMAT_VERSION
    try:
        values: dict[str, Any] = json.loads(content)
        newer = values["format_version"] > newest
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    if newer:
        raise NewerFormat(
            f"{path} has format {values['format_version']}, and this vtssl reads up to {newest}. Upgrade vtssl."
        )
    return values


@contextmanager
def partial_in(folder: Path, name: str) -> Iterator[Path]:
    """A hidden path on the disk of `folder`, which ends in `name`. What is still there after the block is deleted."""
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
