"""How a cell of labels is divided."""

import json

import pytest
from manifests import as_csv, as_parquet, as_tar, json_lines, png, splits
from support import serving

from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.inference.gallery import open_gallery
from vtssl.registry import Needs
from vtssl.settings.sections import Data


def source(folder, cells, name="m.csv", caption="a thing"):
    rows = [{"image": f"{name}{n}.png", "caption": caption, "label": cell} for n, cell in enumerate(cells)]
    if name.endswith(".tar"):
        fields = [{"png": png(n), "txt": caption, "cls": cell} for n, cell in enumerate(cells)]
        return as_tar(folder / name, [(f"{n}.{k}", v) for n, own in enumerate(fields) for k, v in own.items()])
    for n, row in enumerate(rows):
        (folder / row["image"]).write_bytes(png(n))
    return {"csv": as_csv, "jsonl": json_lines, "parquet": as_parquet}[name.partition(".")[2]](folder / name, rows)


def labels_of(records):
    return ["+".join(sorted(record.labels)) for record in records]


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl", "m.parquet", "m.tar"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Home, Garden", "Books"] * 2, None),
        (["tench, Tinca tinca", "goldfish, Carassius auratus"] * 2, None),
        (["mugs (S, M)", "mugs", "cups [a; b]"], None),
        (["[new] mugs [XL]", "[new]", "{a} b {c}", "{a}", "cups"], None),
        (["[new]", "[used]"], None),
        (["Home &amp; Garden", "Men&#039;s", "Garden"], None),
        (["cat, dog", "cat", "dog"] * 2, ["cat+dog", "cat", "dog"] * 2),
        (["cat, dog", "dog, sea"] * 2, ["cat+dog", "dog+sea"] * 2),
        (["red|star", "red|moon", "blue|star"], ["red+star", "moon+red", "blue+star"]),
        (["a;b", "a|c", "a", "c;"], ["a+b", "a+c", "a", "c"]),
        (["1,2", "2,3", "1.0"], ["1+2", "2+3", "1"]),
        (["Home, Garden|Books", "Books", "Home, Garden"], ["Books+Home, Garden", "Books", "Home, Garden"]),
        (["[dog, sea]", "[dog]", "[]", "[mugs [XL], sea]"], ["dog+sea", "dog", "", "mugs [XL]+sea"]),
        (["{dog,sea}", "{dog}"], ["dog+sea", "dog"]),
        (["[3]", "[1 2]"], ["3", "1+2"]),
        (["['a]', 'b']", "['Home, Garden']"], ["a]+b", "Home, Garden"]),
    ],
)
def test_the_column_tells_how_a_cell_is_read(cells, expected, name, tmp_path, caplog):
    assert labels_of(splits(source(tmp_path, cells, name)).train) == (expected or cells)
    assert not caplog.text


@pytest.mark.parametrize("name", ["m.csv", "m.tar"])
@pytest.mark.parametrize(
    "cells",
    [
        ["Home, Garden", "Books"],
        ["Home, Garden", "Home, Kitchen", "Books"] * 2,
        ["Home, Garden", "Garden", "Books"] * 2,
        ["Home, Garden", "cat, dog", "dog, sea", "cat", "dog"] * 2,
        ["Smith, John", "Smith, Jane", "Doe, John", "Doe, Jane"],
        ["1,000 pieces", "2,000 pieces"] * 2,
        ["1,000", "2,000", "1", "2"] * 10,
        ["Paris, France", "Paris, Texas", "Paris", "Lyon, France"] * 10,
        ["Arts; Crafts", "Books"] * 2,
        ["A|B", "Books"] * 2,
    ],
)
def test_a_cell_that_the_column_does_not_explain_is_refused(cells, name, tmp_path):
    path = source(tmp_path, cells, name)
    with pytest.raises(InputError, match=r"(row 2|sample 0): .* --data\.label_separator null") as refusal:
        _ = splits(path).train
    assert repr(cells[0]) in str(refusal.value)
    assert labels_of(splits(path, label_separator=None).train) == cells
    assert len(splits(path, label_separator=",;|").train[0].labels) == 2


@pytest.mark.parametrize("name", ["m.csv", "m.tar"])
def test_a_doubt_stops_only_what_uses_the_labels(name, tmp_path):
    cells = ["Home, Garden", "Books"]
    data = {"train": str(source(tmp_path, cells, name)), "val_share": 0}
    assert labels_of(Splits(Data(**data)).train) == cells
    with pytest.raises(InputError, match="Home, Garden"):
        _ = Splits(Data(**data, hold_out="classes")).train
    source(tmp_path, cells, name, caption="")
    assert len(open_gallery(data["train"]).images) == 2
    assert len(Splits(Data(**data), Needs(images=True)).train) == 2
    with pytest.raises(InputError, match="Home, Garden"):  # They would serve as captions.
        _ = Splits(Data(**data)).train


@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [
        (["cat, dog", "cat", "dog"], ["sea, sky"] * 2, ["sea+sky"] * 2),
        (["cat", "dog"], ["cat, dog"] * 2, ["cat+dog"] * 2),
        (["Home, Garden"] * 2, ["Home, Garden"], ["Home, Garden"]),
        (["[cat, dog]"], ["[cat]"], ["cat"]),
    ],
)
def test_a_validation_set_is_read_as_the_training_set_is(train, val, expected, tmp_path):
    found = splits(source(tmp_path, train), val=str(source(tmp_path, val, "other.csv")))
    assert labels_of(found.val) == expected


def test_a_stream_is_not_downloaded_for_its_labels(tmp_path):
    source(tmp_path, ["Home, Garden"] * 2, "val.tar")
    with serving(tmp_path) as server:  # It has no train.tar.
        assert labels_of(splits(f"{server.url}/{{train,val}}.tar").val) == ["Home, Garden"] * 2


def test_the_rows_of_one_image_are_no_further_evidence(tmp_path):
    rows = [{"image": "a.png", "caption": caption, "label": "cat, dog"} for caption in "xyz"]
    (tmp_path / "a.png").write_bytes(png(0))
    with pytest.raises(InputError, match="one label or several"):
        _ = splits(as_csv(tmp_path / "m.csv", rows)).train


def test_rare_tags_do_not_put_a_large_column_in_doubt(tmp_path):
    cells = ["cat, dog", "cat", "dog, sea"] * 100 + ["kite, string"] * 2 + [f"tag{n}, cat" for n in range(20)]
    lines = (json.dumps({"image": f"{n}.png", "label": cell}) for n, cell in enumerate(cells))
    (tmp_path / "m.jsonl").write_text("\n".join(lines))
    assert len(splits(tmp_path / "m.jsonl").listings()["train"].records().classes) == 25


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Home, Garden", "Books"] * 2, ["Garden+Home", "Books"] * 2),
        (["[dog]", "[cat]"], ["dog", "cat"]),
        (["[new] mugs [XL]", "[new]", "[a]|[b]"], ["[new] mugs [XL]", "[new]", "[a]+[b]"]),
    ],
)
def test_separators_that_are_named_always_divide(cells, expected, tmp_path):
    assert labels_of(splits(source(tmp_path, cells), label_separator=",;|").train) == expected
