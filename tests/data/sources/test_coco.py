import json
import shutil

import pytest
from support import edit_json

import vtssl
from vtssl.data.images.decoding import decode
from vtssl.data.scenes import COLOURS, SHAPES
from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data


def contents(root, **settings):
    splits = Splits(Data(root=str(root), **settings), labels=True)
    return [
        [(image.name, captions, sorted(labels)) for image, captions, labels in split]
        for split in (splits.train, splits.val)
    ]


def test_scenes_read_back_as_they_were_recorded(scenes):
    recorded = json.loads((scenes / "annotations/scenes_train2017.json").read_text())["scenes"]
    train = Splits(Data(root=str(scenes)), labels=True).train
    assert train.classes == list(SHAPES)
    for scene, (image, captions, labels) in zip(recorded, train, strict=True):
        assert sorted(labels) == sorted(item["shape"] for item in scene["objects"])
        for item in scene["objects"]:
            names = [f"{item['colour']} {word}" for word in SHAPES[item["shape"]]]
            assert all(any(name in caption for name in names) for caption in captions)
            if item["shape"] != "ring":
                assert decode(image).getpixel((item["x"], item["y"])) == COLOURS[item["colour"]]


def test_2014_is_read_alone_and_by_choice(scenes, own_scenes):
    for path in list(own_scenes.glob("*2017")) + list(own_scenes.glob("annotations/*2017.json")):
        path.rename(path.with_name(path.name.replace("2017", "2014")))
    assert contents(own_scenes) == contents(scenes)
    shutil.copytree(scenes, own_scenes, dirs_exist_ok=True)
    assert Splits(Data(root=str(own_scenes))).train.source.endswith("train2017.json")
    assert Splits(Data(root=str(own_scenes), year=2014)).train.source.endswith("train2014.json")


@pytest.mark.parametrize(
    "change",
    [
        lambda entry: entry.pop("id"),
        lambda entry: entry.update(id=7),
        lambda entry: entry.update(image_id=str(entry["image_id"])),
    ],
    ids=["no ids", "repeated ids", "ids as strings"],
)
def test_annotations_as_tools_write_them_give_the_same_records(scenes, own_scenes, change):
    for path in own_scenes.glob("annotations/[ci]*.json"):
        edit_json(path, lambda content: [change(entry) for entry in content["annotations"]])
        edit_json(path, lambda content: content.setdefault("categories", []).reverse())
        path.write_text(path.read_text(), encoding="utf-8-sig")
    assert contents(own_scenes) == contents(scenes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.pop("annotations"), "an entry has no 'annotations'"),
        (lambda content: content["annotations"][3].pop("caption"), "an entry has no 'caption'"),
        (lambda content: content["annotations"][3].update(image_id=999), "image_id 999 has annotations"),
        (lambda content: content["images"][1].update(id=0), "two images have the id 0"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(own_scenes, change, message):
    edit_json(own_scenes / "annotations/captions_train2017.json", change)
    with pytest.raises(vtssl.Error, match=f"captions_train2017.json.*{message}"):
        contents(own_scenes)


def test_classes_are_matched_across_splits_by_name(scenes, own_scenes):
    def renumber(content):
        for category in content["categories"]:
            category["id"] = 100 - category["id"]
        for annotation in content["annotations"]:
            annotation["category_id"] = 100 - annotation["category_id"]

    edit_json(own_scenes / "annotations/instances_val2017.json", renumber)
    before, after = (Splits(Data(root=str(root)), labels=True).val for root in (scenes, own_scenes))
    assert after.classes == before.classes[::-1]
    assert (after.label_matrix(list(SHAPES)) == before.label_matrix(list(SHAPES))).all()


@pytest.mark.real_data
def test_coco_mini_has_its_published_counts(real_data):
    splits = Splits(Data(root=str(real_data / "coco-mini")), labels=True)
    train, val = splits.train, splits.val
    assert (len(train), len(val), len(val.captions), len(train.classes)) == (1000, 300, 1501, 80)
    assert train.classes[0] == "person"
    assert train.label_counts().min() >= 1
