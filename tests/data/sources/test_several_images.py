"""A cell that lists several images."""

import json
from functools import partial

import pytest
from manifests import as_csv, as_parquet, captions_of, dump, json_lines, png, splits

from vtssl.data.sources.splits import Splits
from vtssl.registry import Needs
from vtssl.settings.sections import Data

NAMES = ["a.png", "b c.PNG", "Smith, John.png"]
LISTINGS = [*(mark.join for mark in (",", ", ", ";", " ; ", "|", " | ", "\n", ",\n", " ")), str, json.dumps]
LISTINGS += [lambda names: f"[{', '.join(names)}]", lambda names: "; ".join([*names, ""])]
WRITERS = {"csv": as_csv, "tsv": partial(as_csv, delimiter="\t"), "jsonl": json_lines, "json": dump}


@pytest.fixture
def folder(tmp_path):
    for n, name in enumerate([*NAMES, "z.png"]):
        (tmp_path / name).write_bytes(png(n))
    return tmp_path


def read(path, **settings):
    return [(image.name, captions, labels) for image, captions, labels in splits(path, **settings).train]


def rows(cell, last="z.png"):
    return [
        {"caption": "a mug", "images": cell, "label": "mugs"},
        {"caption": "a rug", "images": last, "label": "rugs"},
    ]


EXPECTED = [*((name, ["a mug"], ["mugs"]) for name in NAMES), ("z.png", ["a rug"], ["rugs"])]


@pytest.mark.parametrize("start", ["", "/srv/", "https://shop.example/w_30,h_20/"])
@pytest.mark.parametrize("kind", WRITERS)
def test_each_image_gets_the_rows_caption_and_label(kind, start, folder):
    for listing in LISTINGS:
        path = WRITERS[kind](folder / f"m.{kind}", rows(listing([start + name for name in NAMES])))
        assert read(path, images=str(folder)) == EXPECTED, listing(NAMES)


def test_a_cell_may_be_a_list_of_names_or_of_images(folder):
    assert read(json_lines(folder / "m.jsonl", rows([*NAMES, None, ""]))) == EXPECTED
    assert read(as_parquet(folder / "m.parquet", rows(NAMES, ["z.png"]))) == EXPECTED
    *held, last = ({"path": name, "bytes": (folder / name).read_bytes()} for name in [*NAMES, "z.png"])
    assert read(as_parquet(folder / "m.parquet", rows(held, [last]))) == EXPECTED
    in_python = Splits(Data(val_share=0), datasets={"dataset": rows([folder / name for name in NAMES])[:1]}).train
    assert list(in_python.names) == [str(folder / name) for name in NAMES]


@pytest.mark.parametrize("name", ["a.png, z.png", "a.png copy.png", "a|z.png", "[a.png]", "[new] a [2].png"])
def test_a_file_whose_name_looks_like_a_list_is_one_image(name, folder):
    (folder / name).write_bytes(png(9))
    assert list(captions_of(as_csv(folder / "m.csv", rows(name)))) == [name, "z.png"]


@pytest.mark.parametrize("first", ["/srv/gone.png", "/srv/a.heic", "/srv/7100", "/srv/gone.png?v=2"])
def test_an_image_that_is_not_found_is_not_dropped(first, folder):
    path = as_csv(folder / "m.csv", rows(f"{first}, /srv/a.png"))
    assert [image.exists() for image, _, _ in splits(path, images=str(folder)).train] == [False, True, True]


def test_names_that_are_joined_in_an_unknown_way_are_not_taken_for_the_last(folder):
    path = as_csv(folder / "m.csv", rows("/srv/a.png+/srv/z.png"))
    assert [image.exists() for image, _, _ in splits(path, images=str(folder)).train] == [False, True]


def test_each_image_is_in_the_split_of_its_own_folder(tmp_path):
    path = as_csv(tmp_path / "m.csv", rows("train/a.png|val/b.png", "train/c.png"))
    found = {split: list(listing.records().names) for split, listing in splits(path).listings().items()}
    assert found == {"train": ["train/a.png", "train/c.png"], "val": ["val/b.png"]}


@pytest.mark.parametrize("cell", [NAMES, "|".join(NAMES)])
def test_a_text_is_not_repeated_where_images_are_not_needed(cell, folder):
    data = Data(train=str(json_lines(folder / "m.jsonl", rows(cell))), val_share=0)
    assert list(Splits(data, Needs(texts=True)).train.captions) == ["a mug", "a rug"]
