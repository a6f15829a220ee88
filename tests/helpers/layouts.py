"""One made-up data set with splits, written in every layout that vtssl reads."""

import json
import random

from manifests import as_csv, as_parquet, as_tar, dump, json_lines, png

from vtssl.data.sources.split_names import split_of
from vtssl.settings.sections import Data
from vtssl.workflows.prepare import pack_shards

SPELLINGS = {
    "train": ["train", "Training", "TRAIN", "train_set", "train2017"],
    "val": ["val", "Validation", "valid", "dev"],
    "test": ["test", "Testing", "test_images", "eval"],
}
CLASSES = ["red", "train station", "blue"]


def invented(seed):
    """Rows in a random order, whose splits have one of their spellings each."""
    rng = random.Random(seed)
    splits = [split for split in SPELLINGS for _ in range(rng.randint(6, 9))]
    spelt = {split: rng.choice(names) for split, names in SPELLINGS.items()}
    rows = [
        {"image": f"{n}.png", "caption": f"picture {n}, café", "label": CLASSES[n % 3], "split": spelt[split]}
        for n, split in enumerate(splits)
    ]
    return rng.sample(rows, len(rows))


def content(row):
    return png(int(row["image"].rpartition("/")[2].removesuffix(".png")))


def placed(folder, rows, pattern="i/{image}", without=()):
    """Writes the images, and returns the rows with their paths."""
    for row in rows:
        (path := folder / pattern.format(**row)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content(row))
    return [{k: v for k, v in (row | {"image": pattern.format(**row)}).items() if k not in without} for row in rows]


def by_split(rows):
    return {name: [row for row in rows if row["split"] == name] for name in sorted({row["split"] for row in rows})}


def members(rows, *fields):
    for row in rows:
        key = row["image"].removesuffix(".png")
        yield from {f"{key}.png": content(row), f"{key}.cls": row["label"]}.items()
        yield f"{key}.json", json.dumps({field: row[field] for field in ("caption", *fields)})


def metadata_above(folder, rows):
    return json_lines(folder / "metadata.jsonl", placed(folder, rows, "{split}/{image}", ["split"])).parent


def metadata_below(folder, rows):
    for name, own in by_split(rows).items():
        as_csv(folder / "data" / name / "metadata.csv", placed(folder / "data" / name, own, "{image}", ["split"]))
    return folder


def class_folders(pattern):
    def write(folder, rows):
        placed(folder, rows, pattern)
        return folder

    return write


def sidecars(folder, rows):
    for row in placed(folder, rows, "{split}/{image}"):
        (folder / row["image"]).with_suffix(".txt").write_text(row["caption"], encoding="utf-8")
    return folder


def hub_parquet(pattern):
    def write(folder, rows):
        for name, own in by_split(rows).items():
            for n in range(2):
                images = [
                    {
                        "image": {"bytes": content(r), "path": None},
                        "text": r["caption"],
                        "label": CLASSES.index(r["label"]),
                    }
                    for r in own[n::2]
                ]
                as_parquet(folder / pattern.format(name, n), images, CLASSES)
        (folder / "README.md").write_text("A data set")
        return folder

    return write


def named_tars(folder, rows):
    for name, own in by_split(rows).items():
        as_tar(folder / f"pictures-{name}-0.tar", members(own))
    return folder


def karpathy(folder, rows):
    images = [{"filename": r["image"], "split": r["split"], "sentences": [{"raw": r["caption"]}]} for r in rows]
    return dump(folder / "karpathy.json", {"images": images})


def a_file_each(write):
    def each(folder, rows):
        own = by_split(placed(folder, rows))
        return {split_of(name): str(write(folder / name, own[name])) for name in own}

    return each


def coco(path, rows):
    images = [{"id": n, "file_name": row["image"]} for n, row in enumerate(rows)]
    captions = [{"image_id": n, "caption": row["caption"]} for n, row in enumerate(rows)]
    return dump(path.with_suffix(".json"), {"images": images, "annotations": captions})


def tokens(path, rows):
    path.with_suffix(".token").write_text("".join(f"{r['image']}#0\t{r['caption']}\n" for r in rows), encoding="utf-8")
    return path.with_suffix(".token")


def packed(folder, rows):
    pack_shards(Data(train=str(as_csv(folder / "m.csv", placed(folder, rows)))), folder / "shards", 4)
    return folder / "shards"


def absolute_paths(folder, rows):
    rows = placed(folder / "dev", rows, "x-ray/{split}/{image}", ["split"])
    return as_csv(folder / "train_test.csv", [row | {"image": folder / "dev" / row["image"]} for row in rows])


def column_in_shards(folder, rows):
    as_parquet(folder / "test-00000-of-00001.parquet", placed(folder, rows))
    return folder


def validation_rows_in_a_folder(folder, rows):
    for name in ("train", "test"):
        own = [row for row in rows if (split_of(row["split"]) == "test") == (name == "test")]
        as_csv(folder / name / "metadata.csv", placed(folder / name, own))
    (folder / "val").mkdir()
    return folder


def folders_in_a_tar(folder, rows):
    return as_tar(folder / "all.tar", members([row | {"image": f"{row['split']}/{row['image']}"} for row in rows]))


def prefixed_folders(folder, rows):
    placed(
        folder, [row | {"split": split_of(row["split"])} for row in rows], "cars_{split}/cars_{split}/{label}/{image}"
    )
    return folder


def uneven_depths(folder, rows):
    for name, own in by_split(rows).items():
        placed(folder, own, ("" if split_of(name) == "test" else "Plants/Plants/") + "{split}/{label}/{image}")
    return folder


# Each writer, with what its format has no place for.
FORMATS = {
    "csv": (lambda folder, rows: as_csv(folder / "m.csv", placed(folder, rows)), None),
    "tsv": (lambda folder, rows: as_csv(folder / "m.tsv", placed(folder, rows), delimiter="\t"), None),
    "json": (lambda folder, rows: dump(folder / "m.json", placed(folder, rows)), None),
    "jsonl": (lambda folder, rows: json_lines(folder / "m.jsonl", placed(folder, rows)), None),
    "parquet": (lambda folder, rows: as_parquet(folder / "m.parquet", placed(folder, rows)), None),
    "csv above": (lambda f, rows: as_csv(f / "m.csv", placed(f, rows, "images/{split}/{image}", ["split"])), None),
    "absolute paths": (absolute_paths, None),
    "a column in shards": (column_in_shards, None),
    "validation rows in a folder": (validation_rows_in_a_folder, None),
    "folders in a tar": (folders_in_a_tar, None),
    "prefixed folders": (prefixed_folders, "caption"),
    "uneven depths": (uneven_depths, "caption"),
    "metadata above": (metadata_above, None),
    "metadata below": (metadata_below, None),
    "hub parquet": (hub_parquet("data/{}-{:05}-of-00002.parquet"), None),
    "converted parquet": (hub_parquet("default/{}/{:04}.parquet"), None),
    "named tars": (named_tars, None),
    "tar pattern": (lambda folder, rows: named_tars(folder, rows) / "*.tar", None),
    "one tar": (lambda folder, rows: as_tar(folder / "all.tar", members(rows, "split")), None),
    "packed": (packed, None),
    "splits of classes": (class_folders("{split}/{label}/{image}"), "caption"),
    "classes of splits": (class_folders("archive/{label}/{split}/{image}"), "caption"),
    "doubled folders": (class_folders("{split}/{split}/{label}/{image}"), "caption"),
    "sidecars": (sidecars, "label"),
    "karpathy": (lambda folder, rows: karpathy(folder, placed(folder, rows)), "label"),
    "coco": (a_file_each(coco), "label"),
    "tokens": (a_file_each(tokens), "label"),
}


def written(kind, folder, rows):
    source = FORMATS[kind][0](folder, rows)
    return source if isinstance(source, dict) else {"train": str(source)}
