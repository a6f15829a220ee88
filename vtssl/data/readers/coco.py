"""COCO's annotation files, and its official layout."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from pycocotools.coco import COCO

from vtssl.data.images import StoredImage
from vtssl.data.records import Record, Records
from vtssl.errors import InputError

YEARS = (2017, 2014)

_USED_KEYS = (
    "images",
    "annotations",
    "categories",
    "id",
    "image_id",
    "category_id",
    "file_name",
    "caption",
    "name",
)


def read_official(root: Path, year: int | None, split: str, labels: bool) -> Records | None:
    """One split of a folder with annotations/, train2017/ and val2017/; None if it has no such split."""
    years = [year] if year else YEARS
    found = next((y for y in years if any(root.glob(f"annotations/captions_*{y}.json"))), None)
    if found is None:
        raise InputError(
            f"data.root is {root}, which has no annotations/captions_train{years[0]}.json. "
            f"Point --data.root at COCO, or download it: vtssl prepare coco --out {root}"
        )
    name = f"{split}{found}"
    captions, instances = (root / "annotations" / f"{kind}_{name}.json" for kind in ("captions", "instances"))
    if not captions.exists():
        return None
    images = next((folder for folder in (root / name, root / "images" / name) if folder.is_dir()), None)
    if images is None:
        raise InputError(
            f"The images of {captions.name} are not in {root / name}. "
            f"Download them: vtssl prepare coco --year {found} --out {root}"
        )
    return read(captions, images, instances if labels and instances.exists() else None)


def read(captions: Path, images: Path, instances: Path | None) -> Records:
    classes, labels = _read_labels(instances) if instances else ([], {})
    with _explained(captions):
        coco = _index(captions, with_categories=False)
        records = (
            Record(
                StoredImage(image["file_name"].replace("\\", "/"), str(images)),
                # Not loadAnns: where annotation ids repeat, it returns another image's.
                [annotation["caption"] or "" for annotation in coco.imgToAnns[image_id]],
                labels.get(image_id, ()),
            )
            for image_id, image in coco.imgs.items()
        )
        return Records(str(captions), records, classes, multi_label=True)


def _read_labels(path: Path) -> tuple[list[str], dict[str, set[str]]]:
    with _explained(path):
        coco = _index(path, with_categories=True)
        names = {key: category["name"] for key, category in coco.cats.items()}
        if unknown := coco.catToImgs.keys() - names.keys():
            raise InputError(f"{path}: the category_id {min(unknown)} is not among its categories.")
        labels = {key: {names[a["category_id"]] for a in objects} for key, objects in coco.imgToAnns.items()}
        return [names[key] for key in sorted(names, key=lambda key: (len(key), key))], labels


def _index(path: Path, with_categories: bool) -> COCO:
    """pycocotools' index, of a file that we parse: it would keep every polygon and refuse a byte-order mark."""
    dataset = json.loads(path.read_bytes(), object_hook=_keep_used)
    if not with_categories:
        dataset.pop("categories", None)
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


def _keep_used(entry: dict[str, Any]) -> dict[str, Any]:
    kept = {key: entry[key] for key in _USED_KEYS if key in entry}
    for key in ("id", "image_id", "category_id"):
        if key in kept:
            # Files mix 25, 25.0 and "25".
            value = kept[key]
            kept[key] = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return kept


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path} is not in COCO's format: an entry has no {error}.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not in COCO's format: {error}.") from None
