import hashlib
import random
import zipfile

import pytest
from support import serving

from vtssl.data.sources.download import Archive
from vtssl.workflows import prepare

MEGABYTE = 2**20


@pytest.fixture
def server(scenes, tmp_path, monkeypatch):
    """The official archives' names, holding the scenes."""
    archives = []
    coco = prepare.DATA_SETS["coco-2017"]
    for (url, _, _), folder in zip(coco["archives"], ("annotations", "val2017", "train2017"), strict=True):
        path = tmp_path / "server" / url
        path.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(path, "w") as packed:
            for file in (scenes / folder).iterdir():
                packed.write(file, f"{folder}/{file.name}")
            packed.writestr(f"{folder}/filler", random.Random(0).randbytes(3 * MEGABYTE))
        archives.append(Archive(url, path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest()))
    monkeypatch.setitem(coco, "archives", archives)
    with serving(tmp_path / "server") as running:
        yield running


@pytest.fixture
def download(command, server):
    return lambda: command("prepare", "coco", "--mirror", server.url)


def files(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.glob("[!.]*/*.*") if path.suffix != ".zip"}


def test_the_archives_unpack_to_the_official_layout_once(download, server, scenes, tmp_path):
    assert download().code == 0
    assert files(tmp_path / "data/coco") == files(scenes)
    for archive in (tmp_path / "data/coco/archives").iterdir():
        archive.unlink()
    assert download().code == 0
    assert len(server.requests) == 3


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on_from_where_it_stopped(download, server, scenes, tmp_path, ranges):
    server.cut["train2017.zip"], server.ranges = 2 * MEGABYTE, ranges
    broken = download()
    assert (broken.code, "Repeat the command" in broken.err) == (2, True)
    assert download().code == 0
    assert server.requests[3:] == [("train2017.zip", 2 * MEGABYTE if ranges else 0)]
    assert files(tmp_path / "data/coco") == files(scenes)


def test_an_archive_with_the_wrong_checksum_is_neither_kept_nor_unpacked(download, tmp_path):
    served = tmp_path / "server/zips/val2017.zip"
    served.write_bytes(served.read_bytes()[:-1] + b"x")
    done = download()
    assert (done.code, "val2017.zip did not match its checksum" in done.err) == (1, True)
    assert not list((tmp_path / "data/coco").rglob("val2017*"))


def test_missing_files_come_back_and_changed_ones_stay(download, tmp_path):
    download()
    lost, edited = sorted((tmp_path / "data/coco/val2017").iterdir())[:2]
    lost.unlink()
    edited.write_text("mine")
    assert download().code == 0
    assert (lost.exists(), edited.read_text()) == (True, "mine")
