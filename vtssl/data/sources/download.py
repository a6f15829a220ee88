"""Fetching and unpacking archives, in steps that can each be interrupted and taken up again."""

import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pooch
import requests

from vtssl.console import Bar, log, track
from vtssl.errors import Error, InputError, first_line
from vtssl.files import atomic

_MEGABYTE = 2**20


class Archive(NamedTuple):
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch_and_unpack(archive: Archive, out: Path) -> None:
    """Files that are already in `out` stay as they are."""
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
    """The names of its files, and what unpacks one. A name such as ../x cannot leave `staging`."""
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zipped:
            names = [member.filename for member in zipped.infolist() if not member.is_dir()]
            yield names, lambda name: Path(zipped.extract(name, staging))
        return
    with tarfile.open(file) as tar:

        def extract(name: str) -> Path:
            tar.extract(name, staging, filter="data")
            return staging / name

        yield [member.name for member in tar if member.isfile()], extract


def _fetch(archive: Archive, folder: Path) -> Path:
    part = folder / f"{archive.name}.part"

    def download(url: str, output: str, _pooch: Any) -> None:
        _continue_download(archive, part)
        part.replace(output)

    pooch.get_logger().setLevel("WARNING")
    try:
        return Path(pooch.retrieve(archive.url, archive.sha256, archive.name, folder, downloader=download))
    except requests.RequestException as error:
        raise InputError(
            f"Could not download {archive.url} ({first_line(error)}). Repeat the command to go on from here, "
            f"name another server with --mirror, or put the file in {folder} yourself."
        ) from None
    except ValueError:
        raise Error(f"{archive.url} did not match its checksum and was deleted. Repeat the command.") from None


def _continue_download(archive: Archive, part: Path) -> None:
    """pooch's own downloader would start 19 GB over after every interruption."""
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
