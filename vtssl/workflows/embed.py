"""`vtssl embed`. Vectors go to disk as they come, so they need not fit in memory."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from vtssl.console import log, track
from vtssl.data.sources.readers.text import read_lines
from vtssl.errors import InputError
from vtssl.formats.files import partial_in, sync, writing
from vtssl.formats.vector_files import Block, Layout, VectorFormat, format_of
from vtssl.inference.extraction import Extracted, extract_texts, in_order
from vtssl.inference.gallery import Gallery, open_gallery
from vtssl.inference.index import image_embeddings, image_features
from vtssl.seeds import stable_hash
from vtssl.settings.sections import Source
from vtssl.threads import batched
from vtssl.workflows.loading import load_on

_ROWS_AT_ONCE, _MOST_COLUMNS = 1024, 1000


def embed_images(run: str, images: str, data: Source, out: Path, projected: bool, device: str) -> None:
    """Writes the vectors of the images of any source, with the other columns of a manifest."""
    kind, gallery = format_of(out), open_gallery(images, data, "--images")
    about = _about(images, projected)
    replaces, columns = _replaces(kind, out, about), _columns(gallery)
    model, is_read = load_on(run, device).embedder(), np.zeros(len(gallery.images), bool)
    model.encoder("image")  # It refuses a model that has no such tower.
    # With no text tower, the index of searches holds features at unit length, which the head has not seen.
    is_indexed = projected and "text" in model.sides
    vectors = image_embeddings(model, gallery, None) if is_indexed else image_features(model, gallery)

    def blocks(spool: IO[bytes]) -> Iterator[Block]:
        width = _spool(vectors, spool, is_read)
        for rows in batched(range(len(is_read)), _ROWS_AT_ONCE):
            spool.seek(rows[0] * 4 * width)
            own = [row for row in rows if is_read[row]]
            z = np.frombuffer(spool.read(len(rows) * 4 * width), "<f4")
            z = z.reshape(-1, width)[np.array(own) - rows[0]] if own else np.empty((0, width), np.float32)
            z = model.project(z, "image") if own and projected and not is_indexed else z
            unreadable = [str(gallery.name(row)) for row in rows if not is_read[row]]
            yield Block([str(gallery.name(row)) for row in own], z, [*map(gallery.fields, own)], unreadable)

    about |= {"model": model.identity(), "image_side": model.image_identity()}
    out.parent.mkdir(parents=True, exist_ok=True)
    with writing(out), tempfile.TemporaryFile(dir=out.parent) as spool:
        _write(kind, blocks(spool), Layout(columns, about), out, replaces, f"{images} holds no image that can be read.")


def embed_texts(run: str, texts: Path, encoding: str, out: Path, projected: bool, device: str) -> None:
    """Writes the vector of each line of `texts` that is not empty."""
    kind, about = format_of(out), _about(str(texts), projected)
    replaces = _replaces(kind, out, about)
    model, lines = load_on(run, device).embedder(), filter(None, map(str.strip, read_lines(texts, encoding)))

    def blocks() -> Iterator[Block]:
        for batch in batched(track(lines, "Encoding texts", None), _ROWS_AT_ONCE):
            z = in_order(extract_texts(model.encoder("text"), batch), len(batch))
            yield Block(batch, model.project(z, "text") if projected else z, [{}] * len(batch), [])

    _write(kind, blocks(), Layout({}, about | {"model": model.identity()}), out, replaces, f"{texts} holds no text.")


def _about(source: str, projected: bool) -> dict[str, str]:
    """Only a hash of the whole path, since the file gets passed on."""
    whole = source.partition("?")[0] if "://" in source else str(Path(source).resolve())
    return {"source": f"{ascii(Path(whole).name)[1:-1]} {stable_hash(whole):x}", "projected": str(projected).lower()}


def _replaces(kind: VectorFormat, out: Path, about: dict[str, str]) -> bool:
    if out.exists() and not kind.is_earlier(out, about):
        raise InputError(f"{out} exists. Delete it, or choose another --out.")
    return out.exists()


def _columns(gallery: Gallery) -> dict[str, bool]:
    columns: dict[str, bool] = {}
    for row in range(len(gallery.images)):
        for name, cell in gallery.fields(row).items():
            columns[name] = columns.get(name, False) or isinstance(cell, list)
    if len(columns) > _MOST_COLUMNS:
        raise InputError(f"{gallery.source} has {len(columns):,} columns, and embed keeps at most {_MOST_COLUMNS:,}.")
    return columns


def _spool(blocks: Iterable[Extracted], file: IO[bytes], is_read: np.ndarray) -> int:
    """Puts vectors that come in any order at the places of their rows, and returns their width."""
    width = 1
    for rows, z in blocks:
        is_read[rows], width = True, z.shape[1]
        for row, vector in zip(rows.tolist(), z.astype("<f4"), strict=True):
            file.seek(row * vector.nbytes)
            file.write(vector)
    return width


def _write(kind: VectorFormat, blocks: Iterable[Block], layout: Layout, out: Path, replaces: bool, empty: str) -> None:
    count = width = unreadable = 0

    def counted() -> Iterator[Block]:
        nonlocal count, width, unreadable
        for block in blocks:
            count, unreadable = count + len(block.ids), unreadable + len(block.unreadable)
            width = block.z.shape[1] if block.ids else width
            yield block
        if not count:
            raise InputError(empty)

    with writing(out), partial_in(out.parent, out.name) as unfinished:
        kind.write(counted(), layout, unfinished)
        sync(unfinished)
        out.touch(exist_ok=replaces)  # Of two commands that got this far with a new file, only one may go on.
        unfinished.replace(out)
    left_out = f" {unreadable:,} unreadable files are left out." * bool(unreadable)
    log.info(f"Wrote {count:,} rows of {width} features to {out}.{left_out}")
    if layout.about["projected"] == "false":
        log.info("They are the tower's own. To compare images with texts, as a vector database does, pass --projected.")
    log.info(f"Next, in Python: {kind.reading.format(str(out))}")
