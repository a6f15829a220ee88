"""Data as other programs export it."""

import json

import pytest
from fuzzing import PARSERS, attempt
from manifests import as_parquet, as_tar, captions_of, dump, png, splits, table
from support import SMALL, serving, tiny

import vtssl
from vtssl.data.sources.readers.cells import captions_in, label_names
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.registry import Needs
from vtssl.settings.sections import Data


@pytest.fixture
def folder(tmp_path):
    for n in range(4):
        (tmp_path / f"{n}.png").write_bytes(png(n))
    return tmp_path


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[]", []),
        (" [ ] ", []),
        ("['a dog', None]", ["a dog"]),
        ('[null, "a cat"]', ["a cat"]),
        ("['a' nan\n \"it's\"]", ["a", "it's"]),
        (r'["a dog \ud83d\ude00", "black\/white"]', ["a dog 😀", "black/white"]),
        (r"['caf\xe9', 'two\nlines']", ["café", "two\nlines"]),
        ("[2019]", ["[2019]"]),
        ("[sic] a dog", ["[sic] a dog"]),
    ],
)
def test_a_list_in_a_cell(cell, expected):
    assert captions_in(cell) == expected


def test_a_list_of_labels_may_have_gaps_and_commas():
    for separator in (",;|", None):
        assert label_names("['Home, Garden', None]", separator) == ["Home, Garden"]


@pytest.mark.parametrize("labels", [[2, -1, 0, None], [[2], [], [0], [-1]]])
def test_parquet_class_numbers_become_their_names(labels, folder):
    rows = [{"image": f"{n}.png", "label": label} for n, label in enumerate(labels)]
    records = splits(as_parquet(folder / "m.parquet", rows, ["a, b", "c", "d"])).train
    assert (records.classes, [record.labels for record in records]) == (["a, b", "c", "d"], [["d"], [], ["a, b"], []])
    with pytest.raises(InputError, match=r"row 1: the label is \[?2\]?, but .* only the classes 0 to 1"):
        _ = splits(as_parquet(folder / "m.parquet", rows, ["a", "b"])).train


@pytest.mark.parametrize("hidden", ["@eaDir/0.png", "#recycle", "$RECYCLE.BIN/S-1", "@Recently-Snapshot/x"])
def test_thumbnails_and_deleted_files_are_no_images(hidden, folder):
    (folder / hidden).mkdir(parents=True)
    (folder / hidden / "THUMB.jpg").write_bytes(png(9))
    assert len(splits(folder).train) == 4


@pytest.mark.parametrize(
    "start", ["/", "/data/upload/", "C:\\Users\\me\\", "/data/local-files/?d=", "http://127.0.0.1:1/data/", "s3://b/"]
)
def test_the_paths_of_a_server_are_found_in_data_images(start, tmp_path):
    for name in ("cats/1.png", "dogs/2.png", "3.png"):
        (tmp_path / "media" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "media" / name).write_bytes(png(0))
    names = ["cats/1.png", "dogs/2.png", "dogs/3.png"]
    source = dump(tmp_path / "export.json", [{"image": start + name, "caption": "a pet"} for name in names])
    found = [(image.name, image.exists()) for image, _, _ in splits(source, images=str(tmp_path / "media")).train]
    assert found == list(zip(names, [True, True, False], strict=True))


def test_images_that_are_not_in_data_images_do_not_ask_for_it(folder):
    with pytest.raises(InputError, match=r"data\.images is .*, but must be the folder"):
        _ = splits(table(folder / "m.csv", {"/srv/a.png": ["a"]}), images=str(folder)).train


@pytest.mark.parametrize("mark", ["#zhc#0 ", "#enc#12\t", "#de-DE#1\t"])
def test_a_token_file_may_name_its_language(mark, folder):
    (source := folder / "zh.caption.txt").write_text(
        f"0.png{mark}一只黑猫。\n1.png{mark}两个孩子。\n", encoding="utf-8"
    )
    assert captions_of(source) == {"0.png": ["一只黑猫。"], "1.png": ["两个孩子。"]}
    assert list(Splits(Data(train=str(source)), Needs(texts=True)).train.captions) == ["一只黑猫。", "两个孩子。"]


@pytest.mark.parametrize(
    ("names", "settings", "expected"),
    [
        ("1.jpg 1.caption.txt 1.seg.png", {}, {"1.jpg": ["1.caption.txt"]}),
        ("v1.0/1.jpg v1.0/1.jpg.txt", {}, {"v1.0/1.jpg": ["v1.0/1.jpg.txt"]}),
        ("1.rgb.png 1.txt", {}, {"1.rgb.png": ["1.txt"]}),
        ("1.jpg 1.de.txt 1.en.txt", {"caption_column": "en.txt"}, {"1.jpg": ["1.en.txt"]}),
        ("1.rgb.png 1.depth.png 1.txt", {"image_column": "rgb"}, {"1.rgb.png": ["1.txt"]}),
        ("cat.1.jpg cat.1.txt cat.2.jpg cat.3.txt", {}, {"cat.1.jpg": ["cat.1.txt"], "cat.2.jpg": []}),
        ("cat.1.jpg cat.2.jpg", {}, {"cat.1.jpg": [], "cat.2.jpg": []}),
    ],
)
def test_a_shards_key_ends_at_the_first_dot_and_no_packed_image_is_lost(names, settings, expected, tmp_path):
    shard = as_tar(tmp_path / "a.tar", [(name, name) for name in names.split()])
    assert captions_of(shard, **settings) == expected


def test_several_images_for_one_caption_must_be_chosen_among(tmp_path):
    with pytest.raises(InputError, match=r"'rgb\.png', 'depth\.png'\. Choose one with data\.image_column"):
        captions_of(as_tar(tmp_path / "a.tar", [(name, "x") for name in ("1.rgb.png", "1.depth.png", "1.txt")]))


@pytest.mark.parametrize(
    ("texts", "listed", "key"),
    [
        ({"json": json.dumps({"width": 8, "blurb": "a red tile"})}, "'width', 'blurb'", "blurb"),
        ({"en.txt": "a red tile", "id.txt": "7"}, "'en.txt', 'id.txt'", "en.txt"),
    ],
)
def test_shards_without_captions_list_their_fields(texts, listed, key, tmp_path):
    as_tar(tmp_path / "k.tar", [(f"{n}.{field}", v) for n in range(4) for field, v in {"png": png(n), **texts}.items()])
    with serving(tmp_path) as server:
        for source in (tmp_path / "k.tar", f"{server.url}/k.tar"):
            with pytest.raises(InputError, match=f"fields {listed}.*--data.caption_column {key}"):
                vtssl.pretrain(tiny(None, tmp_path / "run", SMALL | {"data.train": source}))
    assert list(captions_of(tmp_path / "k.tar", caption_column=key).values()) == [["a red tile"]] * 4


def test_a_stream_with_test_samples_is_refused(tmp_path):
    about = json.dumps({"caption": "a tile", "split": "test"})
    as_tar(tmp_path / "k.tar", [("0.png", png(0)), ("0.json", about)])
    with serving(tmp_path) as server, pytest.raises(InputError, match="a stream cannot be divided"):
        vtssl.pretrain(tiny(None, tmp_path / "run", SMALL | {"data.train": f"{server.url}/k.tar"}))


@pytest.mark.parametrize("name", PARSERS)
def test_a_mutated_input_gives_a_result_or_our_own_error(name, tmp_path):
    for number in range(100):
        attempt(name, number, tmp_path)


_ALIASES = "".join(f"x{n}: &x{n} [{', '.join([f'*x{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("sweep", "seeds: " + "[" * 2000, "nested hundreds of levels"),
        ("sweep", "seeds: &a [*a]", "holds itself"),
        ("sweep", "title: !!int t", "not what it looks like"),
        ("sweep", "title: 2020-13-45", "not what it looks like"),
        ("sweep", f"seeds: [{'9' * 5000}]", "not what it looks like"),
        ("sweep", f"measure: [linear.top1]\nseeds: [{'4' * 400}]", "far too large"),
        ("sweep", "x0: &x0 1\n" + _ALIASES, "more than 100,000 values"),
        ("shard range", "{0..99999999999}.tar", "more than 300,000 names"),
        ("shard range", "{a,{0..9999}{0..9999}}.tar", "more than 300,000 names"),
        ("shard range", "*" + "/i" * 1500 + ".tar", "more than 200 folders deep"),
        ("shard range", "*{0..99}{0..99}.tar", "more than 2,000 names"),
    ],
    ids=lambda value: value[:30],
)
def test_inputs_that_would_crash_or_hang_a_parser(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        PARSERS[name][0](text, tmp_path)
