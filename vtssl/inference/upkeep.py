"""Takes deleted and changed images out of an index. For that, the index notes what each source had."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from vtssl.data.images.decoding import StoredImage
from vtssl.data.sources.scratch import is_scratch
from vtssl.formats.files import atomic
from vtssl.inference.gallery import Gallery, GalleryImage
from vtssl.inference.keys import image_keys
from vtssl.storage.features import FeatureStore

# The place of each image, by its key. One that is known by its content has none.
Listed = dict[bytes, StoredImage | None]


def drop_stale(store: FeatureStore, gallery: Gallery, keys: list[bytes]) -> None:
    """An image goes once its file is gone or changed, or once no source that had it lists it any more."""
    if not (gallery.reading and any(keys)):
        return
    own, digest = store.folder / "sources" / _digest(gallery.reading.encode()), _digest(b"".join(keys))
    with suppress(OSError), own.open() as opened:
        if opened.readline().startswith(digest):
            return
    with suppress(OSError), FileLock(store.folder / "sources.lock"):
        now: Listed = {key: _place(image) for key, image in zip(keys, gallery.images, strict=True) if key}
        missing = {_place(image) for key, image in zip(keys, gallery.images, strict=True) if not key}
        before = _read(own)[1]
        now |= {key: place for key, place in before.items() if place and place in missing and _is_away(place)}
        stale, wanted, changed = set(before), set(now), {}
        for file in set(own.parent.glob("[!.]*")) - {own}:
            source, listed = _read(file)
            passed_on = listed.keys() & now.keys()
            kept = _unchanged({key: place for key, place in listed.items() if key not in passed_on})
            if "://" in source or os.path.lexists(source):
                kept |= {key: listed[key] for key in passed_on}
            elif not _may_be_unmounted(source):
                kept = {key: place for key, place in kept.items() if place}
            stale.update(listed)
            wanted.update(kept)
            if len(kept) < len(listed):
                changed[file] = "-", source, kept
        store.drop(stale - wanted)
        source = gallery.source if "://" in gallery.source else os.path.realpath(gallery.source)
        for file, content in (changed | {own: (digest, source, now)}).items():
            _write(file, *content)


def _unchanged(listed: Listed) -> Listed:
    places = {key: place for key, place in listed.items() if place}
    away = set(filter(_may_be_unmounted, {place.container for place in places.values()}))
    found = dict(zip(places, image_keys(list(places.values())), strict=True))
    return {key: place for key, place in listed.items() if not place or found[key] == key or place.container in away}


def _is_away(place: StoredImage) -> bool:
    return _may_be_unmounted(os.path.join(place.container, place.name))  # noqa: PTH118


def _may_be_unmounted(name: str) -> bool:
    """A disk that is not mounted leaves an empty folder, or takes the folders above its files with it."""
    folder = path if (path := Path(name)).exists() else path.parent
    return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))


def _place(image: GalleryImage) -> StoredImage | None:
    if not isinstance(image, StoredImage) or is_scratch(image.container):
        return None
    return image._replace(container=os.path.abspath(image.container))  # noqa: PTH100, as pathlib is far slower.


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(file: Path) -> tuple[str, Listed]:
    with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):  # Its images then stay.
        source, listed = json.loads(file.read_bytes().partition(b"\n")[2])
        return source, {bytes.fromhex(key): place and StoredImage(*place) for key, place in listed.items()}
    return "", {}


def _write(file: Path, digest: str, source: str, listed: Listed) -> None:
    if not listed:
        file.unlink()
        return
    with atomic(file) as partial:
        partial.write_text(f"{digest}\n{json.dumps([source, {key.hex(): place for key, place in listed.items()}])}")
