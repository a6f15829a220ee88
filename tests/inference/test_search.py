import hashlib
import itertools
import json
import os
import shutil
import tarfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import vtssl
from vtssl.errors import InputError

TEXT = "a red circle"


def scores(results):
    assert [result["score"] for result in results] == sorted((result["score"] for result in results), reverse=True)
    return {result["image"]: result["score"] for result in results}


def expected(model, files):
    return pytest.approx(dict(zip(files, model.similarity(files, [TEXT])[:, 0].tolist(), strict=True)), abs=1e-5)


def test_the_command_and_the_method_rank_a_whole_folder_by_cosine(command, trained, model, photos, files):
    done = command("search", trained, "--images", photos, "--json", TEXT)
    assert scores(json.loads(done.out)) == expected(model, files)
    assert model.search(TEXT, photos) == json.loads(done.out)
    assert sorted(str(path) for path in photos.rglob("*") if path.is_file()) == files
    lines = command("search", trained, TEXT, "--images", photos, "--top", 2).out.splitlines()
    assert [line[8:] for line in lines] == [result["image"] for result in model.search(TEXT, photos, top=2)]


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_published_model_searches_and_embeds(command, aligned, photos, files, kind):
    done = command("search", aligned(kind), "--images", photos, "--json", TEXT)
    assert scores(json.loads(done.out)) == expected(vtssl.load(aligned(kind)), files)
    assert command("embed", aligned(kind), "--images", photos, "--out", "z.npz", "--projected").code == 0
    assert len(np.load("z.npz")["features"]) == len(files)


def test_a_model_with_no_text_tower_searches_by_its_features(command, fine_tuned, photos, files):
    z = F.normalize(vtssl.load(fine_tuned).encode_images(files))
    done = command("search", fine_tuned, "--images", photos, "--json", "--like", files[2])
    others = {file: score for file, score in zip(files, (z @ z[2]).tolist(), strict=True) if file != files[2]}
    assert scores(json.loads(done.out)) == pytest.approx(others, abs=1e-5)
    assert "--like" in command("search", fine_tuned, "--images", photos, TEXT).err


def test_only_new_and_changed_images_are_encoded(model, photos, files, encoded, monkeypatch):
    model.search(TEXT, photos)
    encoded.clear()
    monkeypatch.chdir(photos.parent)
    model.search("another text", photos.name)
    model.search(TEXT, files)
    assert not encoded
    shutil.copy(files[0], photos / "new.jpg")
    Image.new("RGB", (40, 40), "red").save(files[1], "JPEG")
    Path(files.pop()).unlink()
    assert scores(model.search(TEXT, photos)) == expected(model, [*files, str(photos / "new.jpg")])
    assert sorted(map(str, encoded)) == sorted([files[1], str(photos / "new.jpg")])


def test_a_change_of_weights_in_memory_is_noticed(model, photos, files, encoded):
    model.search(TEXT, photos)
    for weights in (next(model.image_tower.parameters()), next(model.head.parameters()), model.image_tower.mean):
        weights.data.mul_(1.5)
        assert scores(model.search(TEXT, photos)) == expected(model, files)
    assert len(encoded) == 4 * len(files)


def test_unreadable_images_are_named_every_time_and_left_out(command, trained, photos, files):
    (photos / "broken.jpg").write_text("no image")
    (photos / "gone.jpg").symlink_to("nowhere")
    for _ in range(2):
        done = command("search", trained, "--images", photos, "--json", TEXT)
        assert sorted(scores(json.loads(done.out))) == files
        assert "broken.jpg is not in a known image format" in done.err and "gone.jpg is missing" in done.err


def test_lists_may_mix_paths_and_pil_images(model, files, encoded):
    with Image.open(files[1]) as image:
        found = model.search(like=files[1], images=[Path(files[0]), image])
        assert found[0]["image"] is image and found[0]["score"] == pytest.approx(1) and found[1]["image"] == files[0]
        model.search(TEXT, [image.copy()])
    assert len(encoded) == 2
    assert model.search(TEXT, []) == []


def test_one_image_and_a_coco_layout(model, scenes, files):
    assert scores(model.search(TEXT, files[0])) == expected(model, files[:1])
    assert len(model.search(TEXT, scenes, top=1000)) == 72 + 24
    assert len(model.search(TEXT, scenes / "annotations/captions_val2017.json", top=1000)) == 24


def test_a_manifest_gives_each_image_once_by_a_path_that_opens(command, trained, model, photos):
    Path("list.csv").write_text("shot\ntop.jpg\ntest/c.jpg\ntop.jpg\n")
    reading = ["--data.images", photos, "--data.image_column", "shot"]
    done = command("search", trained, "--images", "list.csv", "--json", TEXT, *reading)
    found = json.loads(done.out)
    assert len(found) == 2 and all(Path(result["image"]).is_file() for result in found)
    assert "data.images" in command("search", trained, "--images", "list.csv", TEXT, *reading[2:]).err


@pytest.mark.parametrize("name", ["images.parquet", "images.tar"])
def test_images_inside_a_file_are_encoded_once(model, files, tmp_path, encoded, name):
    source = tmp_path / name
    if name.endswith(".tar"):
        with tarfile.open(source, "w") as tar:
            for number, file in enumerate(files):
                tar.add(file, f"{number}.jpg")
    else:
        cells = [{"path": f"{number}.jpg", "bytes": Path(file).read_bytes()} for number, file in enumerate(files)]
        pyarrow.parquet.write_table(pyarrow.table({"image": cells}), source)
    for _ in range(2):
        found = scores(model.search(TEXT, source))
        assert {file: found[f"{number}.jpg in {source}"] for number, file in enumerate(files)} == expected(model, files)
    assert len(encoded) == len(files)


def test_a_name_that_is_not_unicode(command, trained, photos, files):
    shutil.copy(files[0], odd := photos / os.fsdecode(b"caf\xe9.jpg"))
    assert str(odd) in scores(json.loads(command("search", trained, "--images", photos, "--json", TEXT).out))
    assert command("search", trained, "--images", photos, "--html", "page.html", TEXT).code == 0


def test_the_page_escapes_text_and_replaces_only_its_own(command, trained, photos, files):
    for query in (["<script>" * 1000], ["--like", files[0]], ["<b>bold</b>"]):
        assert command("search", trained, "--images", photos, "--html", "page.html", *query).code == 0
    page = Path("page.html").read_text()
    assert page.count("data:image/jpeg") == len(files) and "&lt;b&gt;bold" in page and "<i>" not in page
    Path("page.html").write_text("mine")
    assert command("search", trained, "--images", photos, "--html", "page.html", TEXT).code == 2
    assert Path("page.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my photos"], "either a text"),
        (["my photos", TEXT, "--like", "a.jpg"], "either a text"),
        (["my photos", " "], "is empty"),
        (["my photos", "--like", "a.jpg"], "a.jpg is missing"),
        (["my photos", TEXT, "--top", "0"], "at least 1"),
        (["my photos", TEXT, "--train.lr", "1"], "no effect"),
        (["empty", TEXT], "holds no image"),
        (["", TEXT], "--images is empty"),
        (["absent", TEXT], "does not exist"),
    ],
)
def test_mistakes_are_explained(command, trained, photos, arguments, message):
    Path("empty").mkdir()
    done = command("search", trained, "--json", "--images", *arguments)
    assert (done.code, done.out) == (2, "") and message in done.err


def test_features_that_are_not_finite_are_not_stored(model, photos, cache):
    next(model.image_tower.parameters()).data.fill_(torch.nan)
    with pytest.raises(InputError, match="not finite"):
        model.search(TEXT, photos)
    assert not list(cache.rglob("rows"))


def test_a_cache_that_cannot_be_made_does_not_stop_a_search(model, photos, files, cache, caplog):
    cache.write_text("a file")
    assert scores(model.search(TEXT, photos)) == expected(model, files)
    assert caplog.text.count("VTSSL_CACHE") == 1


def test_an_index_that_cannot_be_written_is_still_read(model, photos, files, cache, encoded):
    model.search(TEXT, files[1:])
    # Permissions would not stop root.
    (lock := next(cache.rglob("rows")).with_name("append.lock")).unlink(missing_ok=True)
    lock.mkdir()
    encoded.clear()
    assert scores(model.search(TEXT, photos)) == expected(model, files)
    assert list(map(str, encoded)) == files[:1]


def without_checksums(cache, files):
    """Turns the index of `files` into one as earlier releases wrote it."""
    (checked,) = (cache / "search").iterdir()
    folder = checked.rename(checked.with_suffix(""))
    (folder / "rows").unlink()
    names = (f"file {Path(file).stat().st_size} {Path(file).stat().st_mtime_ns} 0 {file}" for file in files)
    (folder / "keys").write_bytes(b"".join(hashlib.sha256(name.encode()).digest()[:16] for name in names))


@pytest.mark.parametrize(
    ("has_checksums", "damage"),
    [
        *itertools.product([True, False], [np.zeros_like, lambda row: row ^ 1 << 30, lambda row: row | 0x7FC00000]),
        (True, lambda row: row ^ 1 << 31),
        (True, lambda row: np.roll(row, 1)),
    ],
)
def test_damaged_rows_are_encoded_again_once(model, files, cache, encoded, has_checksums, damage):
    model.search(TEXT, files)
    if not has_checksums:
        without_checksums(cache, files)
    rows = np.fromfile(stored := next(cache.rglob("embeddings.f32")), np.uint32).reshape(len(files), -1)
    rows[2] = damage(rows[2])
    rows.tofile(stored)
    encoded.clear()
    for _ in range(2):
        assert scores(model.search(TEXT, files)) == expected(model, files)
    assert list(map(str, encoded)) == files[2:3]


@pytest.mark.parametrize(("has_checksums", "swapped"), [(True, "file"), (True, "folder"), (False, "file")])
def test_files_of_one_size_and_time_that_swap_names(model, tmp_path, cache, has_checksums, swapped):
    files = [tmp_path / colour / "a.bmp" for colour in ("red", "blue")]
    for file in files:
        file.parent.mkdir()
        Image.new("RGB", (40, 40), file.parent.name).save(file)
        os.utime(file, (1e9, 1e9))
    model.search(TEXT, files)
    if not has_checksums:
        without_checksums(cache, files)
        time.sleep(0.02)  # The disk's clock must tick.
    first, second = files if swapped == "file" else (file.parent for file in files)
    aside = first.rename(tmp_path / "aside")
    second.rename(first)
    aside.rename(second)
    assert scores(model.search(TEXT, files)) == expected(model, list(map(str, files)))


def test_a_page_spells_out_control_codes_and_keeps_right_to_left_text(command, trained, photos, files):
    shutil.copy(files[0], photos / "a\u202egpj.\x1b[2J\x9b\u2067.jpg")
    query = "\u200fכלב \u2066C++\u2069 \u202bمی\u200cرود\u202c"
    assert command("search", trained, "--images", photos, "--html", "page.html", query).code == 0
    page = Path("page.html").read_text()
    assert r"a\u202egpj.\x1b[2J\x9b.jpg" in page and f'<h1 dir="auto">{query}</h1>' in page
