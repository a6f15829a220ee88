"""`vtssl embed`. Features go to disk as they come, so they need not fit in memory."""

import json
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO
from urllib.parse import quote

import numpy as np

from vtssl.console import log, track
from vtssl.data.images.decoding import BadImage
from vtssl.data.sources.readers.text import read_lines
from vtssl.errors import InputError
from vtssl.formats.files import sync, writing
from vtssl.inference.embedder import Embedder
from vtssl.inference.extraction import extract, extract_texts, in_order
from vtssl.inference.gallery import open_gallery
from vtssl.network.loading import load
from vtssl.runtime.devices import choose_device
from vtssl.settings.sections import Source
from vtssl.threads import batched

_ROWS_AT_ONCE, _MOST_COLUMNS = 1024, 1000
# An array of texts may have this many characters, or else so many times as many as the texts themselves.
_ALWAYS_FITS, _MOST_PADDING = 2**22, 8

# Gives blocks of features, and adds what goes with them to the arrays of texts that it asks for by name.
Blocks = Callable[[Callable[[str], "_Texts"]], Iterable[np.ndarray]]


def embed_images(run: str, images: str, data: Source, out: Path, projected: bool, device: str) -> None:
    """Writes the features of the images of any source, with the other columns of a manifest."""
    gallery = open_gallery(images, data, "--images")
    model, rows = _model(run, out, device), range(len(gallery.images))
    columns = dict.fromkeys(name for row in rows for name in gallery.fields(row))
    if len(columns) > _MOST_COLUMNS:
        raise InputError(f"{images} has {len(columns):,} columns, and embed keeps at most {_MOST_COLUMNS:,}.")

    def blocks(texts: Callable[[str], _Texts]) -> Iterable[np.ndarray]:
        def note(row: int, error: BadImage) -> None:
            log.warning(str(error))
            texts("unreadable").extend([str(gallery.name(row))])

        for done, z in extract(model.encoder("image"), gallery.images, note, None, "Encoding images", len(rows)):
            texts("ids").extend([str(gallery.name(row)) for row in done])
            fields = list(map(gallery.fields, done))
            for name in columns:
                cells = (own.get(name, "") for own in fields)
                # Quoted, so that a column's name is never a path in the archive.
                array = "fields/" + re.sub(r"[%/\\\x00-\x1f]", lambda mark: quote(mark[0], safe=""), name)
                texts(array).extend([cell if isinstance(cell, str) else "; ".join(cell) for cell in cells])
            yield model.project(z, "image") if projected else z

    _write(blocks, out, f"{images} holds no image that can be read.")


def embed_texts(run: str, texts: Path, encoding: str, out: Path, projected: bool, device: str) -> None:
    """Writes the features of each line of `texts` that is not empty."""
    model, lines = _model(run, out, device), filter(None, map(str.strip, read_lines(texts, encoding)))

    def blocks(arrays: Callable[[str], _Texts]) -> Iterable[np.ndarray]:
        for batch in batched(track(lines, "Encoding texts", None), _ROWS_AT_ONCE):
            arrays("ids").extend(batch)
            z = in_order(extract_texts(model.encoder("text"), batch), len(batch))
            yield model.project(z, "text") if projected else z

    _write(blocks, out, f"{texts} holds no text.")


def _model(run: str, out: Path, device: str) -> Embedder:
    if out.exists():
        raise InputError(f"{out} exists. Delete it, or choose another --out.")
    return load(run, choose_device(device)).embedder()


def _write(blocks: Blocks, out: Path, if_empty: str) -> None:
    """Writes the .npz file. An array's header needs its shape, so the rows first go to temporary files."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with writing(out), tempfile.TemporaryDirectory(dir=out.parent, prefix=".vtssl-") as folder:
        arrays, features = dict[str, _Texts](), Path(folder, "z")

        def texts(name: str) -> _Texts:
            return arrays.get(name) or arrays.setdefault(name, _Texts(name, Path(folder, str(len(arrays)))))

        ids, unreadable = texts("ids"), texts("unreadable")
        for z in blocks(texts):
            with features.open("ab") as file:
                file.write(z.astype("<f4").tobytes())
        if not ids.count:
            raise InputError(if_empty)
        with zipfile.ZipFile(unfinished := Path(folder, "npz"), "w") as archive:
            with _array(archive, "features", "<f4", (ids.count, z.shape[1])) as member, features.open("rb") as rows:
                shutil.copyfileobj(rows, member)
            for array in arrays.values():
                array.copy_to(archive)
        sync(unfinished)
        out.touch(exist_ok=False)  # Of two commands that got this far, only one may go on.
        unfinished.replace(out)
    left_out = f" {unreadable.count:,} unreadable files are left out, and listed in its `unreadable`."
    log.info(f"Wrote {ids.count:,} rows of {z.shape[1]} features to {out}.{left_out if unreadable.count else ''}")
    log.info(f'Next, in Python: numpy.load({str(out)!r})["features"]')


class _Texts:
    """Texts on their way into an array of fixed width, the only kind that NumPy stores without a pickle."""

    def __init__(self, name: str, path: Path) -> None:
        self.count, self._width, self._letters, self._name, self._path = 0, 1, 0, name, path
        path.touch()

    def extend(self, texts: list[str]) -> None:
        self.count += len(texts)
        self._width, self._letters = max(self._width, *map(len, texts)), self._letters + sum(map(len, texts))
        with self._path.open("a") as file:
            file.writelines(f"{json.dumps(text)}\n" for text in texts)

    def copy_to(self, archive: zipfile.ZipFile) -> None:
        widest = max(_ALWAYS_FITS, _MOST_PADDING * self._letters) // max(1, self.count)
        if self._width > widest:
            log.warning(
                f"`{self._name}` holds only the first {widest:,} characters of each line, since NumPy would pad "
                f"all to the longest, of {self._width:,}. The features are not affected."
            )
        kind = f"<U{min(self._width, widest)}"
        with _array(archive, self._name, kind, (self.count,)) as member, self._path.open() as lines:
            for line in lines:
                member.write(np.array(json.loads(line), kind).tobytes())


def _array(archive: zipfile.ZipFile, name: str, kind: str, shape: tuple[int, ...]) -> IO[bytes]:
    entry = zipfile.ZipInfo(f"{name}.npy")
    # Text of fixed width is mostly padding.
    entry.compress_type = zipfile.ZIP_DEFLATED if "U" in kind else zipfile.ZIP_STORED
    member = archive.open(entry, "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": kind, "fortran_order": False, "shape": shape})
    return member
