"""Splits as people lay them out, and copies of an image."""

import json
import shutil
import unicodedata

import pytest
from layouts import CLASSES, FORMATS, SPELLINGS, content, invented, members, placed, written
from manifests import as_csv, as_tar, png
from PIL import Image
from support import SMALL, tiny

import vtssl
from vtssl.data.sources.split_names import split_of
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.settings.sections import Data
from vtssl.tasks.captions import CaptionCollator


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", FORMATS)
def test_one_data_set_gives_the_same_splits_in_every_format(kind, seed, tmp_path):
    rows, lacks = invented(seed), FORMATS[kind][1]
    splits = Splits(Data(**written(kind, tmp_path, rows)), labels=True)
    for split, names in SPELLINGS.items():
        found = [(image.read(), list(captions), list(labels)) for image, captions, labels in getattr(splits, split)]
        own = [row for row in rows if row["split"] in names]
        expected = [(content(row), *([row[part]] * (part != lacks) for part in ("caption", "label"))) for row in own]
        assert sorted(found) == sorted(expected)


@pytest.fixture
def seen(monkeypatch):
    """The bytes of each image that is put into a batch, for training or for validation."""
    images, make = set(), CaptionCollator.make
    monkeypatch.setattr(CaptionCollator, "make", lambda self, one: images.add(one.image.read()) or make(self, one))
    return images


@pytest.mark.parametrize("kind", [*FORMATS, "python"])
def test_no_test_image_reaches_a_step(kind, seen, tmp_path):
    rows = invented(9)
    if kind == "python":
        vtssl.pretrain(tiny(None, tmp_path, SMALL), dataset=[row | {"image": content(row)} for row in rows])
    else:
        data = {f"data.{split}": source for split, source in written(kind, tmp_path, rows).items()}
        vtssl.pretrain(tiny(None, tmp_path / "run", SMALL | data))
    assert seen == {content(row) for row in rows if row["split"] not in SPELLINGS["test"]}


def test_check_data_shows_the_splits_and_the_classes(command, tmp_path):
    rows = [row | {"split": split} for row, split in zip(invented(0), ["train"] * 9 + ["test"] * 4, strict=False)]
    flags = ["check-data", "--config", "demo", "--data.train", FORMATS["hub parquet"][0](tmp_path, rows)]
    found = json.loads(command(*flags, "--json").out)
    assert ({split: own["images"] for split, own in found["splits"].items()}, found["classes"]) == (
        {"train": 9, "test": 4},
        CLASSES,
    )
    assert "test: 4 images, 4 captions\n3 classes: 'red', 'train station', 'blue'" in command(*flags).out


@pytest.mark.parametrize(("value", "message"), [("", "row 3: the split is empty"), ("extra", "row 3: .* is 'extra'")])
def test_a_row_in_no_split_is_refused_unless_the_column_is_turned_off(value, message, tmp_path):
    rows = placed(tmp_path, invented(0))
    rows[1]["split"] = value
    source = str(as_csv(tmp_path / "m.csv", rows))
    with pytest.raises(InputError, match=f"{message}.*--data.split_column null"):
        _ = Splits(Data(train=source)).train
    assert len(Splits(Data(train=source, split_column=None, val_share=0)).train) == len(rows)


def test_a_column_of_another_name_must_be_named_and_one_of_numbers_is_ignored_aloud(tmp_path, caplog):
    rows = [row | {"use": row["split"], "split": n % 5} for n, row in enumerate(placed(tmp_path, invented(0)))]
    source = str(as_csv(tmp_path / "m.csv", rows))
    assert not Splits(Data(train=source)).has_test
    assert "is ignored: it has '0'" in caplog.text
    assert len(Splits(Data(train=source, split_column="Use")).test) == sum(split_of(r["use"]) == "test" for r in rows)
    with pytest.raises(InputError, match="has no column fold"):
        _ = Splits(Data(train=source, split_column="fold")).train


@pytest.mark.parametrize(
    "classes", [["bus", "train"], ["invalid", "valid"], ["test_tube", "train_station"], ["test1", "test2"]]
)
def test_classes_that_sound_like_splits_stay_classes(classes, tmp_path):
    placed(tmp_path, [row | {"label": classes[n % 2]} for n, row in enumerate(invented(0))], "{label}/{image}")
    assert Splits(Data(train=str(tmp_path), val_share=0)).train.classes == classes


def test_a_manifest_that_is_named_for_a_split_keeps_its_rows_from_any_folder(tmp_path):
    rows = placed(tmp_path, invented(0), "{split}/{image}", ["split"])
    assert len(Splits(Data(train=str(as_csv(tmp_path / "train.csv", rows)), val_share=0)).train) == len(rows)


def test_a_missing_parquet_shard_is_refused_and_a_single_one_is_said_to_be_a_part(tmp_path, caplog):
    FORMATS["hub parquet"][0](tmp_path, [row | {"split": "train"} for row in invented(0)])
    first, second = sorted(tmp_path.glob("data/*"))
    count = len(Splits(Data(train=str(first), val_share=0)).train)
    assert "is one of 2 shards" in caplog.text
    second.unlink()
    with pytest.raises(InputError, match="only 1 of the 2 shards"):
        _ = Splits(Data(train=str(tmp_path))).train
    assert len(Splits(Data(train=str(tmp_path / "data/*.parquet"), val_share=0)).train) == count


def five_times_in_a_tar(folder):
    """As img2dataset writes COCO: a sample for each caption."""
    pairs = [{f"{n:05}.png": png(n % 30), f"{n:05}.txt": f"caption {n}"} for n in range(150)]
    return as_tar(folder / "00000.tar", (member for pair in pairs for member in pair.items()))


def five_times_as_files(folder):
    for n in range(150):
        (folder / f"{n}.png").write_bytes(png(n % 30))
    return as_csv(folder / "m.csv", [{"image": f"{n}.png", "caption": f"caption {n}"} for n in range(150)])


def in_two_unicode_forms(folder):
    for n in range(30):
        (folder / f"é{n}.png").write_bytes(png(n))
    names = [unicodedata.normalize(form, f"é{n}.png") for form in ("NFC", "NFD") for n in range(30)]
    return as_csv(folder / "m.csv", [{"image": name, "caption": f"caption {n}"} for n, name in enumerate(names)])


@pytest.mark.parametrize("write", [five_times_in_a_tar, five_times_as_files, in_two_unicode_forms])
def test_copies_stay_on_one_side_and_count_as_one_image(write, tmp_path, monkeypatch):
    source, keys, make = write(tmp_path), set(), CaptionCollator.make
    splits = Splits(Data(train=str(source), val_share=0.2))
    train, val = ({image.read() for image, _, _ in records} for records in (splits.train, splits.val))
    assert (len(train), len(val), train & val) == (24, 6, set())

    def noting(self, sample):
        keys.add((sample.image.read(), (pair := make(self, sample)).keys[0]))
        return pair

    monkeypatch.setattr(CaptionCollator, "make", noting)
    settings = SMALL | {"data.train": source, "data.val_share": 0.2, "train.batch_size": 24}
    run = vtssl.pretrain(tiny(None, tmp_path / "run", settings))
    assert len(keys) == len({key for _, key in keys}) == 30
    found = vtssl.evaluate(run, report=False)["retrieval"]
    assert (found["images"], found["captions"], found["text_to_image_r10"]) == (6, len(splits.val), 1)


def test_large_uncompressed_images_that_differ_in_one_place_are_no_copies(tmp_path):
    for n, place in enumerate([(5, 60), (9, 60), (5, 60)]):
        image = Image.new("L", (300, 300))
        image.putpixel(place, 255)
        image.save(tmp_path / f"{n}.png", "BMP")
    assert Splits(Data(train=str(tmp_path), val_share=0)).train.first_copies().tolist() == [0, 1, 0]


def test_a_picture_that_stands_in_for_many_missing_ones_is_not_held_out(tmp_path):
    for n in range(100):
        (tmp_path / f"{n}.png").write_bytes(png(max(n, 60)))
    assert len(Splits(Data(train=str(tmp_path))).val) == 10


def test_copies_across_given_splits_leave_the_training_set_aloud(tmp_path, caplog):
    rows = placed(tmp_path, invented(0))
    train, val, test = (next(r["image"] for r in rows if split_of(r["split"]) == split) for split in SPELLINGS)
    for name in (val, test):
        shutil.copy(tmp_path / train, tmp_path / name)
    vtssl.pretrain(
        tiny(None, tmp_path / "run", SMALL | {"data.train": as_csv(tmp_path / "m.csv", rows), "train.steps": 0})
    )
    assert f"1 training images, such as {train}, are validation images too. They are left out" in caplog.text


def test_a_split_column_is_not_needed_in_a_file_that_is_named_as_a_split(tmp_path):
    rows = placed(tmp_path, invented(0), without=["split"])
    train = as_csv(tmp_path / "m.csv", [row | {"fold": ["train", "test"][n % 2]} for n, row in enumerate(rows[:8])])
    splits = Splits(Data(train=str(train), val=str(as_csv(tmp_path / "v.csv", rows[8:11])), split_column="fold"))
    assert (len(splits.train), len(splits.val), len(splits.test)) == (4, 3, 4)


def test_a_source_with_no_training_split_can_be_taken_whole(tmp_path):
    as_tar(tmp_path / "dev-0000.tar", members(rows := invented(0)))
    with pytest.raises(InputError, match=r"no training split, only val.*--data.split_column null"):
        _ = Splits(Data(train=str(tmp_path))).train
    assert len(Splits(Data(train=str(tmp_path), split_column=None, val_share=0)).train) == len(rows)
