"""COCO's annotation files, and its official layout."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO

from vtssl.data.records import Record, Row
from vtssl.data.sources.listing import Listing, Request, SplitReaders
from vtssl.data.sources.readers.cells import texts
from vtssl.data.sources.readers.image_paths import ImageFolder
from vtssl.data.sources.readers.text import parse_json, read_text
from vtssl.errors import InputError

YEARS = (2017, 2014)

_IDS = ("id", "image_id", "category_id")
_USED_KEYS = (*_IDS, "images", "annotations", "categories", "file_name", "caption", "name")


def official_year(root: Path, data: Request) -> int | None:
    years = [data.year] if data.year else YEARS
    return next((year for year in years if any(root.glob(f"annotations/captions_*{year}.json"))), None)


def fits(root: Path, data: Request) -> bool:
    return official_year(root, data) is not None


def read_official(root: Path, data: Request) -> SplitReaders:
    """Reads a folder with annotations/, train2017/ and val2017/."""
    year = official_year(root, data)
    if year is None:
        raise InputError(
            f"data.root is {root}, which has no annotations/captions_train{data.year or YEARS[0]}.json. "
            f"Download COCO with `vtssl prepare coco --out {root}`, or name data of your own with --data.train."
        )
    files = {split: root / f"annotations/captions_{split}{year}.json" for split in ("train", "val")}
    return {split: partial(_read_split, file, year, data) for split, file in files.items() if file.exists()}


def read_file(content: dict[str, Any], captions: Path, data: Request) -> Listing:
    """Lists a captions file. Labels come from the instances file beside it, and only on request, as it is large."""
    instances = captions.with_name(captions.name.replace("captions", "instances", 1))
    folder = ImageFolder(captions, data, _official_folder(captions, data))

    def rows(objects: dict[str, set[str]]) -> Iterator[Row]:
        with _explained(captions):
            coco = _index(content, captions, with_categories=False)
            for key, image in coco.imgs.items():
                # Not loadAnns: where annotation ids repeat, it returns another image's.
                annotations, place = coco.imgToAnns[key], f"image id {key}"
                if not all("caption" in annotation for annotation in annotations):
                    raise InputError(f"{captions}, {place}: an entry has no 'caption'. Is this the captions file?")
                listed = texts([annotation["caption"] for annotation in annotations])
                yield Row(place, Record(folder.image(image["file_name"] or "", place), listed, objects.get(key, ())))

    def with_labels() -> Listing:
        classes, objects = _read_labels(instances, data)
        return Listing(str(captions), rows(objects), classes, multi_label=True)

    return Listing(
        str(captions), rows({}), with_labels=with_labels if instances != captions and instances.exists() else None
    )


def _read_split(captions: Path, year: int, data: Request) -> Listing:
    if data.needs.images and not (_official_folder(captions, data) or data.images):
        root = captions.parent.parent
        raise InputError(
            f"The images of {captions.name} are not in {root / captions.stem.removeprefix('captions_')}. "
            f"Download them: vtssl prepare coco --year {year} --out {root}"
        )
    return read_file(_parse(captions, data), captions, data)


def _official_folder(captions: Path, data: Request) -> Path | None:
    """The image folder that goes with a captions file, such as train2017/ for captions_train2017.json."""
    root, name = Path(data.images or captions.parent.parent), captions.stem.rpartition("_")[2]
    return next(
        (folder for folder in (root / name, root / "images" / name) if "_" in captions.stem and folder.is_dir()), None
    )


def _read_labels(path: Path, data: Request) -> tuple[list[str], dict[str, set[str]]]:
    with _explained(path):
        coco = _index(_parse(path, data), path, with_categories=True)
        names = {key: str(category["name"]) for key, category in coco.cats.items()}
        if unknown := coco.catToImgs.keys() - names.keys():
            raise InputError(f"{path}: the category_id {min(unknown)} is not among its categories.")
        labels = {key: {names[a["category_id"]] for a in objects} for key, objects in coco.imgToAnns.items()}
        return [names[key] for key in sorted(names, key=lambda key: (len(key), key))], labels


def _parse(path: Path, data: Request) -> dict[str, Any]:
    """Parses only the keys that are used. pycocotools would keep every polygon, and refuse a byte-order mark."""

    def keep_used(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: entry[key] for key in _USED_KEYS if key in entry}

    return parse_json(read_text(path, data.encoding), path, object_hook=keep_used)


def _index(dataset: dict[str, Any], path: Path, with_categories: bool) -> COCO:
    if not with_categories:
        dataset.pop("categories", None)
    for entry in (*dataset["images"], *dataset["annotations"], *dataset.get("categories", ())):
        for key in entry.keys() & _IDS:
            # Files mix 25, 25.0 and "25".
            entry[key] = str(entry[key]).removesuffix(".0")
    for number, annotation in enumerate(dataset["annotations"]):
        annotation["id"] = number
    coco = COCO()
    coco.dataset = dataset
    with redirect_stdout(io.StringIO()):
        coco.createIndex()
    for image in dataset["images"]:
        if coco.imgs[image["id"]]["file_name"] != image["file_name"]:
            raise InputError(f"{path}: two images have the id {image['id']}. Give each its own.")
    if unlisted := coco.imgToAnns.keys() - coco.imgs.keys():
        raise InputError(f"{path}: the image_id {min(unlisted)} has annotations, but is not among its images.")
    return coco


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path} is not in COCO's format: an entry has no {error}.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not in COCO's format: {error}.") from None
