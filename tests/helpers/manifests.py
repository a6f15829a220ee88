"""Writes images and their captions in each format. A writer takes a folder and {image name: captions}."""

import csv
import io
import json
import tarfile

import numpy as np
import openpyxl
import pyarrow.parquet
from PIL import Image

from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data


def png(number):
    pixels = np.random.default_rng(number).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def as_csv(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return path


def as_workbook(path, rows, **sheets):
    """Each further sheet has the rows that are given under its name."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, own in ({"Sheet": rows} | sheets if rows else sheets).items():
        sheet = book.create_sheet(name)
        for cells in [own[0].keys(), *(row.values() for row in own)]:
            sheet.append(list(cells))
    book.save(path)
    return path


def as_parquet(path, rows, classes=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    features = {"info": {"features": {"label": {"names": classes, "_type": "ClassLabel"}}}}
    about = {"huggingface": json.dumps(features)} if classes else None
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=about), path)
    return path


def as_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            entry, data = tarfile.TarInfo(name), data if isinstance(data, bytes) else data.encode()
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
    return path


def pairs(images):
    return [{"image": name, "caption": caption} for name, captions in images.items() for caption in captions]


def dump(path, content):
    path.write_text(json.dumps(content))
    return path


def table(path, images, header=("image", "caption"), **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *(pair.values() for pair in pairs(images))])
    return path


def json_lines(path, entries):
    path.write_text("".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries), encoding="utf-8")
    return path


def coco(folder, images):
    listed = [{"id": number, "file_name": name} for number, name in enumerate(images)]
    captions = [{"image_id": n, "caption": caption} for n, own in enumerate(images.values()) for caption in own]
    return dump(folder / "coco.json", {"images": listed, "annotations": captions})


def karpathy(folder, images):
    listed = [
        {"filename": name, "split": "train", "sentences": [{"raw": c} for c in own]} for name, own in images.items()
    ]
    return dump(folder / "dataset.json", {"images": listed})


def parquet(folder, images):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(pairs(images)), folder / "pairs.parquet")
    return folder / "pairs.parquet"


def parquet_with_images(folder, images):
    rows = [
        {"image": {"path": name, "bytes": (folder / name).read_bytes()}, "text": own} for name, own in images.items()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "whole.parquet")
    return folder / "whole.parquet"


def image_folder(folder, images):
    return json_lines(
        folder / "metadata.jsonl", ({"file_name": name, "text": own} for name, own in images.items())
    ).parent


def flickr(folder, images):
    lines = (f"{name}#{number}\t{caption}\n" for name, own in images.items() for number, caption in enumerate(own))
    (folder / "token.txt").write_text("".join(lines), encoding="utf-8")
    return folder / "token.txt"


def sidecars(folder, images):
    for name, captions in images.items():
        (folder / name).with_suffix(".txt").write_text("\n".join(captions), encoding="utf-8")
    return folder


WRITERS = {
    "coco": coco,
    "karpathy": karpathy,
    "csv": lambda folder, images: table(folder / "pairs.csv", images),
    "tsv": lambda folder, images: table(folder / "pairs.tsv", images, ("filepath", "title"), delimiter="\t"),
    "json": lambda folder, images: dump(folder / "pairs.json", pairs(images)),
    "json by image": lambda folder, images: dump(folder / "pairs.json", images),
    "jsonl": lambda folder, images: json_lines(folder / "pairs.jsonl", pairs(images)),
    "parquet": parquet,
    "parquet with images": parquet_with_images,
    "image folder": image_folder,
    "flickr": flickr,
    "sidecars": sidecars,
}
ONE_LINE_A_CAPTION = ("flickr", "sidecars")


def splits(source, **settings):
    return Splits(Data(train=str(source), **{"val_share": 0} | settings), labels=True)


def captions_of(source, **settings):
    return {image.name: captions for image, captions, _ in splits(source, **settings).train}
