"""JSON and JSON Lines. A JSON file's shape says whether it is COCO's, Karpathy's or a plain list."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from vtssl.data.images.decoding import is_image_name
from vtssl.data.records import Record, Row
from vtssl.data.sources.listing import Listing, Request, SplitReaders
from vtssl.data.sources.readers import coco
from vtssl.data.sources.readers.cells import texts
from vtssl.data.sources.readers.column_names import preview
from vtssl.data.sources.readers.columns import Line
from vtssl.data.sources.readers.image_paths import ImageFolder
from vtssl.data.sources.readers.manifest import Manifest, entry_lines
from vtssl.data.sources.readers.text import check_lines, parse_json, read_lines, read_text
from vtssl.data.sources.split_names import SPLITS, split_of
from vtssl.errors import InputError

_SPLIT_KEY = re.compile(r'(?:split|set|partition)[\w -]{0,8}"\s*:', re.IGNORECASE)


def read(path: Path, data: Request) -> SplitReaders:
    text = read_text(path, data.encoding)
    try:
        content = parse_json(text, path)
    except InputError as error:
        # Hugging Face datasets and pandas write JSON Lines into files named .json.
        if isinstance(error.__cause__, json.JSONDecodeError) and error.__cause__.msg == "Extra data":
            return read_json_lines(path, data)
        raise
    if isinstance(content, dict):
        if "images" in content and "annotations" in content:
            return {"train": partial(coco.read_file, content, path, data)}
        if _is_karpathy(content):
            return _read_karpathy(content["images"], path, data)
        content = _entries(content, text, path)
    if not isinstance(content, list):
        raise InputError(f'{path} is no manifest. Expected a list such as [{{"image": "a.jpg", "caption": "a dog"}}].')

    def lines() -> Iterator[Line]:
        return entry_lines(((f"entry {number}", entry) for number, entry in enumerate(content, start=1)), path, data)

    has_key = bool(_SPLIT_KEY.search(text))
    return Manifest(path, lines, lambda: has_key).splits(data)


def read_json_lines(path: Path, data: Request) -> SplitReaders:
    check_lines(path)
    if next(read_lines(path, data.encoding), "").lstrip().startswith("["):
        raise InputError(f"{path} begins a JSON list, where JSON Lines has an object a line. Set data.format to json.")

    def lines() -> Iterator[Line]:
        numbered = enumerate(read_lines(path, data.encoding), start=1)
        entries = ((f"line {n}", parse_json(line, f"{path}, line {n}")) for n, line in numbered if line.strip())
        return entry_lines(entries, path, data)

    return Manifest(path, lines, lambda: any(map(_SPLIT_KEY.search, read_lines(path, data.encoding)))).splits(data)


def _entries(content: dict[str, Any], text: str, path: Path) -> list[Any]:
    """The entries of an object that maps images to captions, wraps one list of entries, or is itself the only entry."""
    if any(map(is_image_name, content)):
        # Again, as pairs, since a dictionary keeps only the last of an image's several entries.
        pairs = parse_json(text, path, object_pairs_hook=tuple)
        return [{"image": name, **(dict(v) if isinstance(v, tuple) else {"caption": v})} for name, v in pairs]
    lists = [key for key, value in content.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) > 1:
        raise InputError(f"{path} holds several lists: {preview(lists)}. Save each in a file of its own.")
    if not lists and content and all(isinstance(value, list | dict) for value in content.values()):
        raise InputError(f'{path} holds columns, not rows. With pandas, save it by to_json(orient="records").')
    return content[lists[0]] if lists else [content]


def _is_karpathy(content: dict[str, Any]) -> bool:
    images = content.get("images")
    return isinstance(images, list) and any(isinstance(image, dict) and "sentences" in image for image in images)


def _read_karpathy(images: list[Any], path: Path, data: Request) -> SplitReaders:
    """Karpathy's split files for COCO and Flickr. restval counts as train."""
    rows: dict[str, list[Row]] = {}
    for split, row in _rows(images, path, ImageFolder(path, data)):
        rows.setdefault(split, []).append(row)
    return {split: partial(Listing, f"{path} ({split})", rows[split]) for split in SPLITS if split in rows}


def _rows(images: list[Any], path: Path, folder: ImageFolder) -> Iterator[tuple[str, Row]]:
    for number, image in enumerate(images, start=1):
        place = f"image {number}"
        try:
            name = "/".join(filter(None, [image.get("filepath"), image["filename"]]))
            captions = texts([sentence["raw"] for sentence in image["sentences"]])
            split = image.get("split", "train").strip().lower()
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{path}, {place} needs a filename, and sentences that each have a raw text.") from None
        if not (known := split_of(split)):
            raise InputError(f"{path}, {place}: the split is {split!r}, but must be one of train, restval, val, test.")
        yield known, Row(place, Record(folder.image(name, place), captions))
