import json
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from manifests import ONE_LINE_A_CAPTION, WRITERS, captions_of, dump, splits, table
from support import column, tiny

import vtssl
from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data

NAMES = ["a.jpg", "b.PNG", "c d.jpg"]
CLEAN = {"a.jpg": ["a dog", "NA"], "b.PNG": ['a "big" cat, asleep']}


@contextmanager
def folder_of_images():
    with tempfile.TemporaryDirectory() as name:
        for image in NAMES:
            Path(name, image).write_text(image)
        yield Path(name)


@pytest.fixture
def folder():
    with folder_of_images() as path:
        yield path


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.real_data
@pytest.mark.parametrize("kind", [*WRITERS, "shards"])
def test_coco_mini_reads_the_same_in_every_format(real_data, tmp_path, kind, command):
    original = Splits(Data(root=str(real_data / "coco-mini"))).train
    images, folder = {image.name: captions for image, captions, _ in original}, tmp_path / "data"
    if kind in ONE_LINE_A_CAPTION:
        images = {name: [caption.replace("\n", " ") for caption in captions] for name, captions in images.items()}
    if kind == "shards":
        command("prepare", "shards", "--data.root", real_data / "coco-mini", "--out", source := folder)
    else:
        folder.mkdir()
        for image, _, _ in original:
            (folder / image.name).symlink_to(Path(str(image)).resolve())
        source = WRITERS[kind](folder, images)
    found = {image.name: (image.read(), captions) for image, captions, _ in splits(source).train}
    assert found == {image.name: (image.read(), images[image.name]) for image, _, _ in original}
    shutil.rmtree(folder)


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["coco_captions.csv", "flickr30k_test.json", "valid_neg_clip.tsv"])
def test_real_manifests_give_every_caption_to_an_image(real_data, name):
    records = splits(real_data / "formats" / name).listings()["train"].records()
    assert all(image.name.endswith(".jpg") and all(" " in c for c in captions) for image, captions, _ in records)
    text = (real_data / "formats" / name).read_text()
    expected = sum(len(entry["caption"]) for entry in json.loads(text)) if "json" in name else text.count(".jpg")
    assert len(records.captions) == expected


@pytest.mark.parametrize("kind", WRITERS)
@given(data=st.data())
def test_any_captions_come_back_as_they_were_written(kind, data):
    excluded = "\0\r\ufeff" + "\n" * (kind in ONE_LINE_A_CAPTION)
    awkward = st.sampled_from([letter for letter in "\"',;|\t\n\\[]#= \x85\u2028" if letter not in excluded])
    letters = st.characters(codec="utf-8", exclude_characters=excluded) | awkward
    caption = st.lists(letters, max_size=12).map("".join).map(str.strip).filter(bool) | st.sampled_from(
        ["NA", "null", "1.0"]
    )
    images = {name: data.draw(st.lists(caption, min_size=1, max_size=3)) for name in NAMES}
    with folder_of_images() as folder:
        assert captions_of(WRITERS[kind](folder, images)) == images


@pytest.mark.parametrize("kind", WRITERS)
@given(
    place=st.floats(0, 1),
    lost=st.integers(0, 30) | st.just(10**6),
    added=st.binary(max_size=3) | st.sampled_from([b'"', b"[", b"null", b"{}", b"1"]),
)
def test_a_damaged_manifest_gives_records_or_our_own_error(kind, place, lost, added):
    with folder_of_images() as folder:
        source = WRITERS[kind](folder, CLEAN)
        file = min(path for path in folder.iterdir() if path.name not in NAMES)
        content = file.read_bytes()
        at = int(place * len(content))
        file.write_bytes(content[:at] + added + content[at + lost :])
        with suppress(vtssl.Error):
            assert all(isinstance(caption, str) for captions in captions_of(source).values() for caption in captions)


ROWS = 'a.jpg,a dog\na.jpg,NA\nb.PNG,"a ""big"" cat, asleep"\n'


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffimage,caption\n{ROWS}".replace("\n", "\r\n"),
        f"image,caption\n{ROWS}".replace("\n", "\r"),
        f"Images,\nFile,old.xlsx,Title,Pets\nsep=,\n\n File Name , TEXT \n,\n{ROWS}\n\n",
        'image;caption;;\na.jpg;a dog;;\n.\\b.PNG; "a ""big"" cat, asleep" ;;\nimage;caption;;\n./a.jpg;NA',
        '\ttitle\tfilepath\n0\ta dog\ta.jpg\n1\tNA\ta.jpg\n2\ta "big" cat, asleep\tb.PNG\n',
        'image_id,caption,image\n1,a dog,a.jpg\n1,NA,a.jpg\n2,"a ""big"" cat, asleep",b.PNG',
    ],
)
def test_a_table_as_people_save_it_reads_as_a_clean_one(folder, text):
    assert captions_of(saved(folder, "pairs.CSV", text)) == CLEAN


def test_a_quote_in_a_tsv_does_not_swallow_the_rows_after_it(folder):
    path = saved(
        folder, "pairs.tsv", 'image\tcaption\na.jpg\t"Stop, it says\nb.PNG\ta disc of 12"\nc d.jpg\t"Go" it says\n'
    )
    assert captions_of(path) == {"a.jpg": ['"Stop, it says'], "b.PNG": ['a disc of 12"'], "c d.jpg": ['"Go" it says']}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "image,caption\na.jpg,café".encode("cp1252"), "set data.encoding"),
        ("a.csv", "image,caption\na.jpg,x".encode("utf-16-le"), "set data.encoding"),
        ("a.csv", "image,title,text\na.jpg,x,y", "title and text .* data.caption_column"),
        ("a.csv", "a.jpg,a dog\nb.PNG,a cat", "no header .* data.image_column"),
        ("a.csv", "image,caption\n\na.jpg,a dog, wet", "row 3 has 3 cells"),
        ("a.csv", 'image,caption\na.jpg,"a dog\nb.PNG,a 12"\n', "row 2: a quote opens here"),
        ("a.csv", "image,caption\nhttp://localhost/a.jpg,x", "row 2: the image is a URL"),
        ("a.csv", "image,caption\nelsewhere.jpg,x", "Set data.images"),
        ("a.csv", "image,caption\n", "lists no image"),
        ("a.csv", "image,caption\na.jpg," + "x" * 100_001, "row 2: a caption has more than 100,000"),
        ("a.csv", "image,caption\na.jpg," + "x" * 1_000_001, "line 2 has more than 1,000,000"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.json", '[{"image": "a.jpg", "caption": {"en": "x", "de": "y"}}]', "caption.en and caption.de"),
        ("a.jsonl", '{"image": "a.jpg"}\n{"image": ', "line 2 is not valid JSON"),
        ("a.csv", "image,caption,caption.1\na.jpg,x,y", "caption and caption.1"),
        ("a.csv", "image,labels\na.jpg,[0 1 0]", "row 2: the labels are a row of 0 and 1"),
        ("a.json", '{"image": {"0": "a.jpg"}, "caption": {"0": "x"}}', "columns, not rows"),
        ("a.json", '[{"bild": "a.jpg"}]', "data.image_column"),
        ("a.xlsx", "", "Save it as CSV"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_past_a_limit_is_refused_with_its_cause(folder, name, content, message):
    with pytest.raises(vtssl.Error, match=message):
        captions_of(saved(folder, name, content))


def test_settings_name_the_encoding_the_columns_the_format_and_the_folder(folder, tmp_path):
    path = saved(tmp_path, "list.dat", "Bild;Titel;text\na.jpg;café;no".encode("cp1252"))
    settings = {"encoding": "cp1252", "image_column": "bild", "caption_column": "Titel", "format": "csv"}
    assert captions_of(path, images=str(folder), **settings) == {"a.jpg": ["café"]}


def test_an_extension_in_another_case_finds_its_file(folder):
    assert splits(table(folder / "a.csv", {"b.png": ["x"]})).train.image(0).read() == b"b.PNG"


@pytest.mark.parametrize(
    "cell", ["dog;sea", '"dog, sea"', "dog|sea", "\"['dog', 'sea']\"", "['dog' 'sea']", '"[dog, sea]"', "{'dog' 'sea'}"]
)
def test_a_cell_holds_one_label_or_several(folder, cell):
    records = splits(saved(folder, "a.csv", f"image,text,labels\na.jpg,x,{cell}\nb.PNG,y,sea\n")).train
    assert ([labels for _, _, labels in records], records.multi_label) == ([["dog", "sea"], ["sea"]], True)


def test_karpathys_splits_are_kept_and_its_test_images_never_train(folder):
    entries = zip([*NAMES, "absent.jpg"], ["train", "restval", "val", "test"], strict=True)
    images = [
        {"filepath": ".", "filename": name, "split": split, "sentences": [{"raw": "x"}]} for name, split in entries
    ]
    found = splits(dump(folder / "dataset.json", {"images": images}))
    assert (list(found.train.names), list(found.val.names)) == (NAMES[:2], NAMES[2:])


def test_class_folders_train_on_their_names_and_feed_the_probe(scenes, tmp_path, caplog):
    for split in ("train", "val"):
        for number, image in enumerate(sorted((scenes / f"{split}2017").iterdir())):
            target = tmp_path / "data" / split / ("train", "night_bus")[number % 2]
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(image, target)
            (target / f"._{image.name}").touch()
    run = vtssl.pretrain(tiny(None, tmp_path / "run", {"data.train": tmp_path / "data"}))
    assert "labels serve as captions" in caplog.text
    assert column(run, "contrastive")[0] > 0
    results = vtssl.evaluate(run)
    assert list(results) == ["zero_shot", "neighbours", "linear", "few_labels"]
    assert [results["linear"][key] for key in ("train_images", "images", "baseline_top1")] == [72, 24, 0.5]


def test_the_held_out_images_do_not_depend_on_the_order_of_the_rows(scenes, tmp_path):
    images = captions_of(scenes)
    paths = [table(tmp_path / f"{way}.csv", dict(list(images.items())[::way])) for way in (1, -1)]
    first, second = (splits(path, images=str(scenes / "train2017"), val_share=None) for path in paths)
    assert (len(first.train), len(first.val), len(first.val.captions)) == (65, 7, 21)
    assert set(first.val.names) == set(second.val.names) == images.keys() - set(first.train.names)


def test_an_image_in_both_splits_leaves_the_training_set(folder):
    val = table(folder / "val.csv", {str(folder / "a.jpg"): ["other"], "c d.jpg": ["x"]})
    found = splits(table(folder / "train.csv", CLEAN), val=str(val))
    assert (list(found.train.names), len(found.val)) == ([name for name in CLEAN if name != "a.jpg"], 2)


def test_captions_that_pandas_printed_as_a_list_are_several(folder):
    cells = {"a.jpg": [str(["a cat", "a dog's bone"])], "b.PNG": ["['a cat' \"a dog's bone\"]"], "c d.jpg": ["[sic]"]}
    assert list(captions_of(table(folder / "a.csv", cells)).values()) == [["a cat", "a dog's bone"]] * 2 + [["[sic]"]]


def test_parquet_rows_with_the_same_bytes_are_one_image(tmp_path):
    rows = [
        {"image": {"bytes": content, "path": None}, "text": text}
        for content, text in zip([b"1", b"2", b"1"], "abc", strict=True)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert list(captions_of(tmp_path / "a.parquet").values()) == [["a", "c"], ["b"]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cat/a.jpg", "dog/a.jpg", "preview.jpg"], "preview.jpg is in none"),
        (["cat/a.jpg", "cat/a.txt", "dog/a.jpg", "dog/b.jpg"], "Only 1 of the 3"),
        (["train/a.jpg", "val/a.jpg", "unlabelled/a.jpg"], "Name the two that you mean"),
    ],
)
def test_a_folder_that_could_mean_two_things_is_refused(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(vtssl.Error, match=message):
        captions_of(tmp_path)


def test_files_that_a_folder_passes_over_are_counted(folder, caplog):
    for name in ("A.TXT", "gone.txt", "phone.dng"):
        saved(folder, name, "a dog")
    assert captions_of(folder)["a.jpg"] == ["a dog"]
    assert "1 .txt" in caplog.text and "1 .dng" in caplog.text


def test_evaluation_holds_out_nothing_that_was_trained_on_and_outlasts_a_probe_that_cannot_fit(
    scenes, tmp_path, caplog
):
    entries = [{"image": name, "caption": own, "label": "same"} for name, own in captions_of(scenes).items()]
    data = {"data.train": dump(tmp_path / "pairs.json", entries), "data.images": scenes / "train2017"}
    run = vtssl.pretrain(tiny(None, tmp_path / "run", data))
    assert "linear" not in vtssl.evaluate(run)
    assert (run / "report.html").exists() and "trained on" not in caplog.text
    assert vtssl.evaluate(run, {"data.val_share": 0.15}, report=False)["retrieval"]["images"] == 7
    with pytest.raises(vtssl.Error, match="too few to hold out"):
        vtssl.evaluate(run, {"data.val_share": 0.5}, report=False)
