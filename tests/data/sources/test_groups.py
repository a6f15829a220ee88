"""The photographs of one product stay together, however the shop lists them."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch
from manifests import as_csv, as_parquet, as_workbook, json_lines, png, splits
from support import tiny

from vtssl.data.sources.splits import Splits
from vtssl.data.sources.trained_on import TrainedOn
from vtssl.errors import InputError
from vtssl.network.starting import starting_model
from vtssl.settings.sections import Data
from vtssl.tasks.base import task_of
from vtssl.workflows.prepare import pack_shards

PRODUCTS = {f"Mug, no. {n}": [f"{n}-{view}.png" for view in range(1 + n % 3)] for n in range(30)}
NAMES = [name for names in PRODUCTS.values() for name in names]
GROUPS = {frozenset(names) for names in PRODUCTS.values()}


@pytest.fixture
def folder(tmp_path):
    for n, name in enumerate([*NAMES, "chart.png"]):
        (tmp_path / name).write_bytes(png(n))
    return tmp_path


def shopify_rows():
    for n, (title, names) in enumerate(PRODUCTS.items()):
        blank = {"Handle": f"mug-{n}", "Title": "", "Type": "", "Variant SKU": "", "Image Src": ""}
        for view, name in enumerate(names):
            own = {"Image Src": f"https://cdn.example/s/files/{n}/{name}?v=17{n}"}
            yield blank | own | ({} if view else {"Title": title, "Type": "Photo", "Variant SKU": f"{n}-s"})
        yield blank | {"Variant SKU": f"{n}-l"}


def plain_rows(key="sku"):
    return [
        {key: n, "title": title, "image": name} for n, (title, names) in enumerate(PRODUCTS.items()) for name in names
    ]


def in_columns(*columns):
    return [{"title": t} | dict(zip(columns, [*names, None, None], strict=False)) for t, names in PRODUCTS.items()]


def without_repeats(rows):
    return [
        row | {"sku": "", "title": ""} if n and row["sku"] == rows[n - 1]["sku"] else row for n, row in enumerate(rows)
    ]


WAYS = {
    "Shopify": lambda f: as_csv(f / "m.csv", list(shopify_rows())),
    "Shopify, sorted": lambda f: as_csv(f / "m.csv", list(shopify_rows())[::-1]),
    "three columns": lambda f: as_workbook(f / "m.xlsx", in_columns("Image 1", "Image 2", "Image 3")),
    "further columns": lambda f: as_csv(
        f / "m.csv", in_columns("main_image_url", "other_image_url1", "other_image_url2")
    ),
    "one cell": lambda f: as_csv(f / "m.csv", [{"title": t, "images": "|".join(n)} for t, n in PRODUCTS.items()]),
    "an id": lambda f: as_csv(f / "m.csv", plain_rows()),
    "an id in Parquet": lambda f: as_parquet(f / "m.parquet", plain_rows("patient_id")),
    "bare rows": lambda f: as_csv(f / "m.csv", without_repeats(plain_rows())),
    "equal captions": lambda f: as_csv(f / "m.csv", plain_rows("number")),
    "JSON that leaves out": lambda f: json_lines(
        f / "m.jsonl", [{k: v for k, v in row.items() if v} for row in shopify_rows()]
    ),
}


def groups(records):
    found = defaultdict(set)
    for name, first in zip(records.names, records.first_in_group(), strict=True):
        found[first].add(name)
    return set(map(frozenset, found.values()))


@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_the_same_pairs_groups_and_held_out_share(way, folder):
    path = WAYS[way](folder)
    whole = splits(path, images=str(folder)).train
    assert {(r.image.name, *r.captions) for r in whole} == {(n, t) for t, names in PRODUCTS.items() for n in names}
    assert groups(whole) == GROUPS
    parted = splits(path, images=str(folder), val_share=0.3)
    assert groups(parted.train) | groups(parted.val) == GROUPS
    plain = splits(as_csv(folder / "plain.csv", plain_rows()), val_share=0.3)
    assert set(parted.val.names) == set(plain.val.names) and 15 <= len(parted.val) <= 18


def test_named_columns_and_no_groups(folder):
    path = as_csv(folder / "m.csv", in_columns("front", "back", "side, left"))
    assert len(splits(path, image_column="side, left").train) == 30  # 20 rows of it are missing their image.
    path = as_csv(folder / "m.csv", in_columns("front", "back", "side"))
    assert groups(splits(path, image_column="front, back,side").train) == GROUPS
    assert len(groups(splits(path, image_column="front,back,side", group_column=None).train)) == len(NAMES)
    with pytest.raises(InputError, match=r"no column bak.*Did you mean back"):
        _ = splits(path, image_column="front,bak").train
    path = as_csv(folder / "m.csv", [row | {"title": row["image"]} for row in plain_rows("Artikel")])
    assert groups(splits(path, group_column="artikel").train) == GROUPS
    with pytest.raises(InputError, match=r"no column series.*data.group_column"):
        _ = splits(path, group_column="series").train


def test_ids_of_several_kinds_all_hold_and_missing_ones_do_not(folder):
    ids = [("1", "a"), ("2", "a"), ("2.0", ""), ("a", "1"), ("nan", "N/A"), ("nan", "N/A")]
    rows = [{"image": n, "title": n, "sku": sku, "group": group} for n, (sku, group) in zip(NAMES, ids, strict=False)]
    assert splits(as_csv(folder / "m.csv", rows)).train.first_in_group().tolist() == [0, 0, 0, 3, 4, 5]


def test_a_size_chart_does_not_join_the_catalogue_but_sizes_join_their_photographs(folder):
    rows = [{"sku": t, "title": t, "images": "|".join([*names, "chart.png"])} for t, names in PRODUCTS.items()]
    found = groups(splits(as_csv(folder / "m.csv", rows)).train)
    assert {group - {"chart.png"} for group in found} == GROUPS
    rows = [{"sku": f"{t} {n}", "title": t, "images": "|".join(own)} for t, own in PRODUCTS.items() for n in range(12)]
    assert groups(splits(as_csv(folder / "m.csv", rows)).train) == GROUPS


def test_categories_are_not_groups(folder, caplog):
    rows = [{"image": name, "caption": name, "group": ["control", "treated"][n % 2]} for n, name in enumerate(NAMES)]
    path = as_csv(folder / "m.csv", rows)
    assert len(groups(splits(path).train)) == len(NAMES) and "--data.group_column group" in caplog.text
    assert len(groups(splits(path, group_column="group").train)) == 2
    rows = [{"image": name, "caption": "a mug" if n > 2 else "a rare rug"} for n, name in enumerate(NAMES)]
    assert len(groups(splits(as_csv(folder / "m.csv", rows)).train)) == len(NAMES)


@pytest.mark.parametrize(("key", "captions"), [("patient", ["old", ""]), ("sku", ["red", "blue", ""])])
def test_a_missing_caption_is_not_guessed(key, captions, folder):
    rows = [{key: "7", "image": name, "caption": caption} for name, caption in zip(NAMES, captions, strict=False)]
    assert list(splits(as_csv(folder / "m.csv", rows)).train[len(captions) - 1].captions) == []


def test_a_product_of_the_validation_set_leaves_training_or_else_the_scores(folder, caplog):
    rows = plain_rows()
    val = as_csv(folder / "val.csv", [row for row in rows if row["image"].endswith("-1.png") or row["sku"] % 3 == 0])
    train = as_csv(
        folder / "train.csv",
        [row for row in rows if row["image"].endswith("-2.png")]
        + [{"sku": "chart", "title": "A chart", "image": "chart.png"}],
    )
    assert list(splits(train, val=str(val)).train.names) == ["chart.png"] and "data.group_column" in caplog.text
    everything = splits(train, val=str(val), allow_overlap=True).train
    assert len(everything) == 11
    scored = Splits(Data(train=str(train), val=str(val)), trained_on=TrainedOn.of(everything)).scored("val")
    assert scored.left_out == 10 and all(int(name.split("-")[0]) % 3 != 2 for name in scored.records.names)


def test_a_small_validation_set_is_grouped_as_the_training_set_is(folder):
    rows = [{"image": name, "caption": name, "product": n // 24 if n < 48 else n - 48} for n, name in enumerate(NAMES)]
    found = splits(as_csv(folder / "train.csv", rows[48:]), val=str(as_csv(folder / "val.csv", rows[:48])))
    assert list(found.train.names) == NAMES[50:]


def test_a_new_photograph_of_a_product_that_was_trained_on_is_not_held_out(folder):
    before = splits(as_csv(folder / "m.csv", [r for r in plain_rows() if "-1." not in r["image"]]), val_share=0.4)
    trained = TrainedOn.of(before.train)
    seen = {name.split("-")[0] for name in before.train.names}
    now = Splits(Data(train=str(as_csv(folder / "m.csv", plain_rows())), val_share=0.3), trained_on=trained)
    assert now.val and not seen & {name.split("-")[0] for name in now.val.names}


def test_members_are_not_each_others_negatives(folder):
    path = as_csv(folder / "m.csv", [row | {"title": row["image"]} for row in plain_rows()])
    config, records = tiny(folder, folder / "run", {"data.train": str(path)}), splits(path).train
    task = task_of(config)
    collator, sampler = task.collator(starting_model(config, records.captions), True, {}), task.sampler(records, print)
    keys = collator.collate([collator.make(sampler.sample(row, 0)) for row in range(len(records))]).keys[:, 0]
    products = torch.tensor([int(name.split("-")[0]) for name in records.names])
    assert torch.equal(keys[:, None] == keys, products[:, None] == products)


def test_shards_keep_groups_and_columns(folder):
    path = as_csv(folder / "m.csv", [row | {"title": row["image"]} for row in plain_rows()])
    pack_shards(Data(train=str(path), val_share=0), folder / "shards", 16)
    records = splits(folder / "shards").train
    assert groups(records) == GROUPS and records.fields(1) == {"sku": "1", "title": "1-0.png"}


def test_check_data_counts_groups_and_finds_one_in_two_splits(folder, command):
    found = json.loads(
        command(
            "check-data", "--json", "--config", "demo", "--data.train", WAYS["Shopify"](folder), "--data.images", folder
        ).out
    )
    assert (found["images"], found["groups"], found["problems"]) == (60, 30, [])
    rows = [row | {"split": "val" if row["image"] == "2-1.png" else "train"} for row in plain_rows()]
    found = json.loads(
        command("check-data", "--json", "--config", "demo", "--data.train", as_csv(folder / "m.csv", rows)).out
    )
    assert [(p["kind"], p["image"], p["row"]) for p in found["problems"]] == [("in_both_splits", "2-1.png", "row 6")]


def test_columns_reach_search_and_embed(folder, aligned, command):
    path, model = WAYS["Shopify"](folder), aligned("clip")
    reading = ["--images", path, "--data.images", folder]
    hits = json.loads(command("search", model, *reading, "a mug", "--json", "--top", 99, "--html", "a.html").out)
    titles = {str(folder / name): title for title, names in PRODUCTS.items() for name in names}
    assert sorted(hit["fields"]["Title"] for hit in hits) == sorted(PRODUCTS)
    assert all(hit["fields"]["Title"] == titles[hit["image"]] for hit in hits)
    assert "Mug, no. 7" in (folder / "a.html").read_text()
    assert command("embed", model, *reading, "--out", "a.npz").code == 0
    with np.load("a.npz") as stored:
        assert dict(zip(stored["ids"], stored["fields/Title"], strict=True)) == titles
