"""Templates, nested fields, workbooks and the other forms that tables come in."""

import datetime
import unicodedata

import datasets
import openpyxl
import pyarrow.parquet
import pytest
from manifests import as_csv, as_parquet, as_workbook, captions_of, dump, png, splits

from vtssl import Config
from vtssl.data.sources.readers.templates import Template
from vtssl.errors import InputError

PAIRS = {"0.png": ["a kite"], "1.png": ["two boats"]}
ROWS = [{"image": name, "caption": own[0]} for name, own in PAIRS.items()]


@pytest.fixture
def folder(tmp_path):
    for n in range(3):
        (tmp_path / f"{n}.png").write_bytes(png(n))
    return tmp_path


@pytest.mark.parametrize(
    ("template", "cells", "caption"),
    [
        ("{colour} {type} for {gender}", "Red|Heels|Women", "Red Heels for Women"),
        ("{colour} {type} for {gender}", "|Heels|", "Heels"),
        ("{colour} {type} for {gender}", "Red||Men", "Red for Men"),
        ("{colour} {type} for {gender}", "||", ""),
        ("{a}, {b}, {c}", "x||z", "x, z"),
        ("{a}, {b}, {c}", "||z", "z"),
        ("a photo of {a} {b}.", "|mug", "a photo of mug."),
        ("{a} in {b} {c}", "mug||clay", "mug in clay"),
        ("{a} ({b}, size {c})", "mug||", "mug"),
        ("{a} ({b}, {c})", "mug|red|", "mug (red)"),
        ("{a} ({b}, {c})", "mug||XL", "mug (XL)"),
        ("{a}, {b} cm wide. Colour: {c}", "mug||red", "mug. Colour: red"),
        ("{a} running shoes in {b}", "Acme|", "Acme running shoes"),
        ("{a} chest X-ray showing {b}", "PA|", "PA chest X-ray"),
        ("A photo of {a} in {b}", "|red", "A photo in red"),
        ("{a} makes a {b} shoe", "Acme|", "Acme makes a shoe"),
        ("{a} in {b} for {c}", "mug||", "mug"),
        ("USB {a} {b}", "2.0|cable", "USB 2.0 cable"),
        ("{a}/{b} - {c}", "|y|", "y"),
        ("{{new}} {a} {b}", "{b} {0}|, ()", "{new} {b} {0} , ()"),
    ],
)
def test_an_empty_cell_takes_its_words_with_it(template, cells, caption):
    assert Template(template).fill(cells.split("|")) == caption


@pytest.mark.parametrize("write", [as_csv, as_workbook, as_parquet, dump])
def test_templates_give_the_same_captions_in_every_format(write, folder):
    rows = [
        {"image": "0.png", "Base Colour": "Red", "size": 7, "Body (HTML)": "<p>Oak &amp; <b>tin</b></p>"},
        {"image": "1.png", "Base Colour": "None", "size": None, "Body (HTML)": "{size}"},
    ]
    path = write(
        folder / {as_csv: "m.csv", as_workbook: "m.xlsx", as_parquet: "m.parquet", dump: "m.json"}[write], rows
    )
    found = captions_of(path, caption_template=["{base colour}, size {size}", "{Body (HTML)}"])
    assert found == {"0.png": ["Red, size 7", "Oak & tin"], "1.png": ["{size}"]}
    with pytest.raises(InputError, match=r"no column sise.*data\.caption_template"):
        captions_of(path, caption_template="{sise}")


def test_a_template_is_a_text_or_a_list(tmp_path):
    for given, value in (("{a} {b}",) * 2, ("[{a}] {b}",) * 2, ('["{a}", "{b}"]', ["{a}", "{b}"]), ("null", None)):
        assert Config.load("demo", {"data.caption_template": given}).data.caption_template == value
    (tmp_path / "a.yaml").write_text("data:\n  caption_template: {title}\n")
    with pytest.raises(InputError, match="needs quotes"):
        Config.load(tmp_path / "a.yaml")
    for text, cause in (("title", "names no column"), ("{title", "lone {")):
        with pytest.raises(InputError, match=cause):
            Template(text)


def result(text):
    return [{"type": "textarea", "value": {"text": [text]}}]


NESTED = {
    "LLaVA": lambda image, text: {
        "image": image,
        "conversations": [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": text}],
    },
    "messages": lambda image, text: {
        "images": [image],
        "messages": [{"role": role, "content": text if role == "assistant" else "?"} for role in ("user", "assistant")],
    },
    "typed parts": lambda image, text: {
        "messages": [
            {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "What is it?"}]},
            {"role": "assistant", "content": [{"type": "text", "text": text}]},
        ]
    },
    "Label Studio": lambda image, text: {
        "data": {"image": f"/data/upload/{image}"},
        "annotations": [{"result": result(text)}, {"result": result("skipped"), "was_cancelled": True}],
        "predictions": [{"result": result("a guess")}],
    },
    "lists of objects": lambda image, text: {"images": [{"id": 3, "src": image}], "captions": [{"text": text}]},
}


@pytest.mark.parametrize("write", [dump, as_parquet])
@pytest.mark.parametrize("kind", NESTED)
def test_nested_entries(kind, write, folder):
    path = write(folder / ("m.json" if write is dump else "m.parquet"), [NESTED[kind](*row.values()) for row in ROWS])
    assert captions_of(path, images=str(folder)) == PAIRS


def test_any_nested_field_is_reached_by_its_path(folder):
    entries = [{"image": row["image"], "shop": {"de": "x", "en": row["caption"], "title": "Ours"}} for row in ROWS]
    path = dump(folder / "m.json", entries)
    assert captions_of(path) == {name: [] for name in PAIRS}
    assert captions_of(path, caption_column="shop.en") == captions_of(path, caption_template="{shop.en}") == PAIRS


def test_images_and_captions_in_one_list_go_together(folder):
    chat = {"messages": [turn for row in ROWS for turn in NESTED["typed parts"](*row.values())["messages"]]}
    assert captions_of(dump(folder / "m.json", [chat])) == PAIRS
    listed = {"images": [{"src": row["image"], "caption": row["caption"]} for row in ROWS]}
    assert captions_of(dump(folder / "m.json", [listed]), caption_column="images.caption") == PAIRS
    answers = [{"from": "gpt", "value": row["caption"]} for row in ROWS]
    with pytest.raises(InputError, match="nothing says which go together"):
        captions_of(dump(folder / "m.json", [{"images": list(PAIRS), "conversations": answers}]))


def test_nested_ids_and_splits_count(folder):
    entries = [
        {"data": {"image": f"{n}.png", "patient_id": n // 2, "split": "test" if n == 2 else "train"}} for n in range(3)
    ]
    for path in (dump(folder / "m.json", entries), as_parquet(folder / "m.parquet", entries)):
        assert splits(path).train.first_in_group().tolist() == [0, 0] and list(splits(path).test.names) == ["2.png"]


def test_columns_that_are_not_needed_do_no_harm(folder):
    other = {"other_images": 3, "image_64": "64x64", "attributes": {"label": "a", "class": "b", "bytes": 3}}
    assert captions_of(dump(folder / "m.json", [row | other for row in ROWS])) == PAIRS
    times = pyarrow.array([2**62, 1], pyarrow.timestamp("us"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS).append_column("added", times), folder / "m.parquet")
    assert captions_of(folder / "m.parquet") == PAIRS
    rows = [{"image1": "0.png", "description": 'a kite\n<img src="k.png?v=1">\nhigh, up', "image2": "1.png"}]
    assert captions_of(as_csv(folder / "m.csv", rows)) == {name: [rows[0]["description"]] for name in PAIRS}


def test_an_image_has_only_the_options_of_its_own_variants(folder):
    lines = [
        "Handle,Title,Option1 Value,Option2 Value,Image Src,Variant Image",
        "tee,Tee,Red,Wool,0.png,",
        "tee,,Blue,Wool,,1.png",
        "Tee,,,,1.png,",
        "mug,Mug,Default Title,,2.png,",
    ]
    (folder / "m.csv").write_text("\n".join(lines))
    found = captions_of(folder / "m.csv", caption_template="{Option1 Value} {Option2 Value} {Title}")
    assert found == {"0.png": ["Wool Tee"], "1.png": ["Blue Wool Tee"], "2.png": ["Mug"]}


def test_variations_go_with_their_parent(folder):
    lines = ["ID,SKU,Description,Images,Parent", "44,,A tee,0.png,", "45,,In red,1.png,id:44", "46,t-b,,2.png,id:44"]
    (folder / "m.csv").write_text("\n".join(lines))
    records = splits(folder / "m.csv").train
    assert (list(records.captions), records.first_in_group().tolist()) == (["A tee", "In red", "A tee"], [0, 0, 0])


def test_ids_without_an_ending(folder):
    rows = [{"image_id": cell, "caption": row["caption"]} for cell, row in zip((0, 1.0), ROWS, strict=True)]
    assert captions_of(as_csv(folder / "m.csv", rows)) == captions_of(as_workbook(folder / "m.xlsx", rows)) == PAIRS
    (folder / "1.jpg").touch()
    with pytest.raises(InputError, match=r"row 3: 1\.0 could be 1\.jpg or 1\.png"):
        captions_of(folder / "m.csv")


def test_urls_are_found_as_they_were_downloaded_and_never_confused(folder):
    (folder / "a b.png").write_bytes(png(5))
    (folder / "c.png?v=1").write_bytes(png(6))
    ends = ["gone.png", "a%20b.png?v=2", "c.png?v=1"]
    path = as_csv(folder / "m.csv", [{"image_url": f"https://cdn.example/p/{end}", "title": "x"} for end in ends])
    found = [image.name if image.exists() else None for image, *_ in splits(path, images=str(folder)).train]
    assert found == [None, "a b.png", "c.png?v=1"]
    with pytest.raises(InputError, match="img2dataset"):
        captions_of(path)
    path = as_csv(folder / "m.csv", [{"image": f"https://cdn.example/{n}/0.png", "title": "x"} for n in "ab"])
    with pytest.raises(InputError, match=r"/b/0\.png and /a/0\.png would both be"):
        captions_of(path, images=str(folder))


def test_a_workbook_as_people_keep_it(folder):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Products")
    for row in (["Spring"], [], [None, "Title", "Photo", "Added"], [None, "a mug", "0.png", datetime.date(2031, 5, 1)]):
        sheet.append(row)
    for row in ([None, None, "1.png"], [], [None, 1984, "2.png"]):
        sheet.append(row)
    sheet.merge_cells("B4:B5")
    book.copy_worksheet(sheet).sheet_state = "hidden"
    book.save(folder / "m.xlsx")
    rows = list(splits(folder / "m.xlsx").listings()["train"].rows)
    assert [(row.place, *row.record.captions) for row in rows] == [
        ("row 4", "a mug"),
        ("row 5", "a mug"),
        ("row 7", "1984"),
    ]
    assert rows[0].fields == {"Title": "a mug", "Added": "2031-05-01"}
    sheet["XFD1048576"] = "stray"
    book.save(folder / "m.xlsx")
    with pytest.raises(InputError, match="stray cell"):
        captions_of(folder / "m.xlsx")


def test_several_sheets_are_splits_or_a_question(folder):
    found = splits(as_workbook(folder / "m.xlsx", [], Train=ROWS[:1], Validation=ROWS[1:]))
    assert (list(found.train.names), list(found.val.names)) == (["0.png"], ["1.png"])
    with pytest.raises(InputError, match="'Mugs', 'Rugs'"):
        captions_of(as_workbook(folder / "m.xlsx", [], Mugs=ROWS, Rugs=ROWS))


def test_a_data_set_that_was_saved_to_disk(tmp_path):
    features = {
        "image": datasets.Image(),
        "text": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["even", "odd"]),
    }

    def part(numbers):
        rows = [{"image": {"bytes": png(n), "path": None}, "text": f"no. {n}", "label": n % 2} for n in numbers]
        return datasets.Dataset.from_list(rows, datasets.Features(features))

    datasets.DatasetDict(train=part(range(4)), test=part([5])).save_to_disk(
        tmp_path, num_shards={"train": 2, "test": 1}
    )
    datasets.load_from_disk(tmp_path)["train"].map(lambda row: {"text": "left in a cache"})
    found = splits(tmp_path)
    assert [(image.read(), *own, *labels) for image, own, labels in [*found.train, *found.test]] == [
        (png(n), f"no. {n}", ["even", "odd"][n % 2]) for n in (0, 1, 2, 3, 5)
    ]


def test_captions_beside_the_images_are_not_passed_over(tmp_path):
    for n, (name, ending) in enumerate((("a/café", ".txt"), ("b/한글", ".caption"))):
        (tmp_path / name).parent.mkdir()
        (tmp_path / unicodedata.normalize("NFD", f"{name}.png")).write_bytes(png(n))
        (tmp_path / f"{name}{ending}").write_text(name[0])
    assert [(*own, *labels) for _, own, labels in splits(tmp_path).train] == [("a",), ("b",)]


def test_a_manifest_among_the_images_is_read(folder):
    as_csv(folder / "prices.csv", [{"image": "0.png", "price": 3}])
    as_csv(folder / "captions.csv", ROWS[:1])
    assert len(captions_of(folder)) == 3
    as_csv(folder / "captions.csv", ROWS)
    assert captions_of(folder) == PAIRS
    as_workbook(folder / "old.xlsx", ROWS)
    with pytest.raises(InputError, match=r"'captions\.csv', 'old\.xlsx'\. Name one as data\.train"):
        captions_of(folder)
