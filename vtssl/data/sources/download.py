"""Fetching and unpacking archives, in steps that can each be interrupted and taken up again."""

import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple, cast

import requests

from vtssl.console import Bar, log, track
from vtssl.errors import Error, InputError, first_line
from vtssl.formats.files import atomic, checksum

_MEGABYTE = 2**20


class Archive(NamedTuple):
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch_and_unpack(archive: Archive, out: Path) -> None:
    """Downloads an archive and unpacks it into `out`. Files that are already there stay as they are."""
    listing = out / ".unpacked" / f"{archive.name}.txt"
    if listing.exists() and all((out / name).exists() for name in listing.read_text("utf-8").splitlines()):
        log.info(f"{archive.name} is already unpacked.")
        return
    staging = out / ".unpacked" / "partial"
    with _opened(_fetch(archive, out / "archives"), staging) as (names, extract):
        for name in track(names, f"Unpacking {archive.name}", len(names)):
            if not (out / name).exists():
                unpacked = extract(name)
                target = out / unpacked.relative_to(staging)
                target.parent.mkdir(parents=True, exist_ok=True)
                unpacked.replace(target)
    shutil.rmtree(staging, ignore_errors=True)
    with atomic(listing) as partial:
        partial.write_text("\n".join(names), encoding="utf-8")


@contextmanager
def _opened(file: Path, staging: Path) -> Iterator[tuple[list[str], Callable[[str], Path]]]:
    """Yields the names of an archive's files, and a function that unpacks one. No name can leave `staging`."""
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zipped:
            names = [member.filename for member in zipped.infolist() if not member.is_dir()]
            yield names, lambda name: Path(zipped.extract(name, staging))
        return
    with tarfile.open(file) as tar:

        def extract(name: str) -> Path:
            # Not tar.extract, whose filter Debian 12's Python lacks. As zipfile does, this drops what leads outside.
            target = staging.joinpath(*(part for part in PurePosixPath(name).parts if part.strip("/.")))
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as unpacked:
                shutil.copyfileobj(cast(IO[bytes], tar.extractfile(name)), unpacked)
            return target

        yield [member.name for member in tar if member.isfile()], extract


def _fetch(archive: Archive, folder: Path) -> Path:
    """The archive in `folder`, which is downloaded unless it is there."""
    file, part = folder / archive.name, folder / f"{archive.name}.part"
    if file.exists():
        if checksum(file) != archive.sha256:
            raise InputError(f"{file} is not the official archive: its checksum differs. Move or delete it.")
        return file
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _continue_download(archive, part)
    except requests.RequestException as error:
        raise InputError(
            f"Could not download {archive.url} ({first_line(error)}). Repeat the command to go on from here, "
            f"name another server with --mirror, or put the file in {folder} yourself."
        ) from None
    if checksum(part) != archive.sha256:
        part.unlink()
        raise Error(f"{archive.url} did not match its checksum and was deleted. Repeat the command.")
    return part.replace(file)


def _continue_download(archive: Archive, part: Path) -> None:
    have = part.stat().st_size if part.exists() else 0
    if have >= archive.size:
        return
    with requests.get(archive.url, headers={"Range": f"bytes={have}-"}, stream=True, timeout=60) as response:
        response.raise_for_status()
        have = have if response.status_code == requests.codes.partial_content else 0
        title, total = f"Downloading {archive.name} (MB)", -(-archive.size // _MEGABYTE)
        with part.open("ab" if have else "wb") as file, Bar(title, total, done=have // _MEGABYTE) as bar:
            for block in response.iter_content(_MEGABYTE):
                file.write(block)
                bar.advance()
